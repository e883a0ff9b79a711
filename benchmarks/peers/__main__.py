import argparse

from benchmarks import figures, workloads
from benchmarks.crowd import Crowd
from benchmarks.peers import report
from benchmarks.peers.contest import contest

WORKLOADS = {
    "tiny": workloads.tiny,
    "602KB": workloads.large,
    "MiniLM": workloads.minilm,
    "ResNet-18": workloads.resnet,
}
#: By the number of clients.
ROUNDS = {1: 15, 8: 9, 64: 3}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.peers", description="A whole run writes its tables and its chart to docs/."
    )
    parser.add_argument("--work", action="append", choices=WORKLOADS)
    parser.add_argument("--clients", action="append", type=int, choices=ROUNDS)
    arguments = parser.parse_args()
    results: report.Results = {}
    print(figures.machine(), flush=True)
    best_for_a_crowd: dict[str, tuple[str, bool]] = {}
    for clients in arguments.clients or ROUNDS:
        for name in arguments.work or WORKLOADS:
            with Crowd(clients) as standard:  # New processes each time, or their memory would add up.
                results[name, clients], triton = contest(
                    WORKLOADS[name](), clients, standard, ROUNDS[clients], best_for_a_crowd.get(name)
                )
            if clients > 1:
                best_for_a_crowd[name] = triton
            print(f"measured {name} with {clients}", flush=True)
    results = {key: results[key] for key in sorted(results, key=lambda key: (list(WORKLOADS).index(key[0]), key[1]))}
    summary = "\n".join([figures.HEADING, *(figure.row() for figure in report.targets(results))])
    results = report.without_limits(results)
    print(report.table(results), summary, sep="\n\n")
    if not (arguments.work or arguments.clients):
        figures.publish("peer targets", summary)
        figures.publish("peer table", report.table(results))
        figures.publish("machine", figures.machine() + ".")
        report.chart(results, figures.PAGE.with_name("peers.png"))


main()
