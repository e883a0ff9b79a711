import argparse
from importlib import import_module

from benchmarks import figures

TOPICS = (
    "overhead",
    "release",
    "sharing",
    "batching",
    "decoders",
    "policies",
    "kernels",
    "sycl_models",
    "loading",
    "first_answer",
    "scheduling",
    "neighbours",
    "service",
    "recovery",
)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.bench", description="Measures cotile against its targets."
    )
    parser.add_argument("topics", nargs="*", help=f"Some of: {', '.join(TOPICS)}. By default all.")
    parser.add_argument("--rounds", type=int, default=21)
    parser.add_argument("--publish", action="store_true", help="Write the tables to the docs.")
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(unknown)}")
    print(figures.machine())
    for topic in arguments.topics or TOPICS:
        lines = [figures.HEADING]
        print(f"\n{topic}\n{figures.HEADING}", flush=True)
        for figure in import_module(f"{__package__}.{topic}").measure(arguments.rounds):
            lines.append(figure.row())
            print(lines[-1], flush=True)
        if arguments.publish:
            figures.publish(topic, "\n".join(lines))


main()
