import argparse
from collections.abc import Iterable

from benchmarks import figures, workloads
from benchmarks.crowd import Crowd
from benchmarks.peers import memory, report, traffic
from benchmarks.peers.contest import contest

TOPICS = ("fixed", "traffic", "memory")
WORKLOADS = {
    "tiny": workloads.tiny,
    "602KB": workloads.large,
    "MiniLM": workloads.minilm,
    "ResNet-18": workloads.resnet,
}
#: By the number of clients.
ROUNDS = {1: 15, 8: 9, 64: 3}


def _summary(rows: Iterable[figures.Figure]) -> str:
    return "\n".join([figures.HEADING, *(figure.row() for figure in rows)])


def _fixed(arguments: argparse.Namespace, publish: bool) -> dict[str, str]:
    results: report.Results = {}
    best_for_a_crowd: dict[str, tuple[str, bool]] = {}
    for clients in arguments.clients or (1, 8):
        for name in (name for name in WORKLOADS if name in (arguments.work or WORKLOADS)):
            with Crowd(clients) as standard:  # New processes each time, or their memory would add up.
                results[name, clients], triton = contest(
                    WORKLOADS[name](),
                    clients,
                    standard,
                    arguments.rounds or ROUNDS[clients],
                    best_for_a_crowd.get(name),
                )
            if clients > 1:
                best_for_a_crowd[name] = triton
            print(f"measured {name} with {clients}", flush=True)
    results = {key: results[key] for key in sorted(results, key=lambda key: (list(WORKLOADS).index(key[0]), key[1]))}
    summary, results = _summary(report.targets(results)), report.without_limits(results)
    if publish:
        report.chart(results, figures.DOCS / "peers.png")
    return {"peer table": report.table(results), "peer targets": summary}


def _traffic(arguments: argparse.Namespace) -> dict[str, str]:
    results, rows = report.Results(), list[figures.Figure]()
    for name in (name for name in traffic.WORKLOADS if name in (arguments.work or traffic.WORKLOADS)):
        case = traffic.contest(traffic.WORKLOADS[name](), arguments.rounds or ROUNDS[traffic.CLIENTS])
        results[name, traffic.CLIENTS] = case
        rows += traffic.figures(name, case)
        print(f"measured {name}", flush=True)
    return {"peer traffic": f"{_summary(rows)}\n\n{report.table(results)}"}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peers",
        description="Without --work or --clients, each topic writes its tables to the docs.",
    )
    parser.add_argument("topics", nargs="*", help=f"Some of: {', '.join(TOPICS)}. By default all.")
    parser.add_argument("--work", action="append", choices=[*WORKLOADS, *traffic.WORKLOADS])
    parser.add_argument("--clients", action="append", type=int, choices=ROUNDS, help="For the topic `fixed`.")
    parser.add_argument("--rounds", type=int)
    arguments = parser.parse_args()
    if unknown := set(arguments.topics) - set(TOPICS):
        parser.error(f"no such topic: {', '.join(unknown)}")
    publish = not (arguments.work or arguments.clients)
    print(figures.machine(), flush=True)
    for topic in arguments.topics or TOPICS:
        if topic == "memory":
            sections = {"peer memory": _summary(memory.figures())}
        else:
            sections = _traffic(arguments) if topic == "traffic" else _fixed(arguments, publish)
        print("", *sections.values(), sep="\n\n", flush=True)
        if publish:
            for section, text in sections.items():
                figures.publish(section, text)


main()
