"""The results as the targets' table, the full table and the chart."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.figures import Figure, ratio, row, show
from benchmarks.peers.contest import (
    BARE,
    BATCHING,
    COTILE,
    EMPTY,
    FULL,
    MLSERVER,
    OPENVINO,
    OWN,
    TRITON,
    TRITONCLIENT,
    Result,
)

#: By workload and number of clients, then by contestant.
Results = dict[tuple[str, int], dict[str, Result]]

_BEST = "the best device"
_TARGETS = [
    ("tiny", 1, "p50", TRITON, COTILE, ">= 6"),
    ("tiny", 8, "rate", COTILE, TRITON, ">= 10"),
    ("tiny", 8, "rate", BARE, TRITON, ""),
    ("602KB", 8, "rate", EMPTY, TRITON, ">= 5"),
    ("602KB", 8, "rate", COTILE, TRITON, ">= 5"),
    ("602KB", 8, "rate", BARE, TRITON, ""),
    ("MiniLM", 1, "p50", COTILE, OWN, "<= 1.05"),
    ("ResNet-18", 1, "p50", COTILE, OWN, "<= 1.05"),
    ("MiniLM", 8, "rate", BATCHING, TRITON, ">= 1"),
    ("MiniLM", 8, "rate", _BEST, TRITON, ">= 1.5"),
    ("MiniLM", 8, "rate", _BEST, OWN, ">= 1.5"),
    ("MiniLM", 8, "rate", FULL, TRITON, ""),
    ("MiniLM", 8, "rate", FULL, OWN, ""),
    ("tiny", 8, "rate", TRITONCLIENT, MLSERVER, ">= 1.5"),
]
_COLOURS = {OWN: "#8c8c8c", COTILE: "#0b5cad", BATCHING: "#3d8fdc", OPENVINO: "#8cc1f0", TRITONCLIENT: "#7a5cc4"}
_COLOURS |= {EMPTY: "#3d8fdc", TRITON: "#5a9e1b", MLSERVER: "#e08a1e"}


def _case(work: str, clients: int) -> str:
    return f"{work}, {clients} client{'s' * (clients > 1)}"


def targets(results: Results) -> Iterator[Figure]:
    for work, clients, measure, one, other, target in _TARGETS:
        if case := results.get((work, clients)):
            word, unit = ("requests/s", "/s") if measure == "rate" else (measure, "s")
            what = f"{_case(work, clients)}, {word}: {one} / {other}"
            if one == _BEST:
                one = max((case[name].typical("rate"), name) for name in (BATCHING, OPENVINO))[1]
                what = what.replace(_BEST, f"{_BEST} ({one})")
            yield ratio(what, case[one].each(measure), case[other].each(measure), target, unit)
    for (work, clients), case in results.items():
        if clients == 8:
            yield ratio(
                f"{_case(work, clients)}: cotile's p99 / its p50",
                case[COTILE].each("p99"),
                case[COTILE].each("p50"),
                "<= 3",
                "s",
            )


def without_limits(results: Results) -> Results:
    return {key: {name: case[name] for name in case if name not in (BARE, FULL)} for key, case in results.items()}


def table(results: Results) -> str:
    lines = [
        row("work", "served by", "p50", "p99", "requests/s", "CPU a request", "memory", "first answer"),
        "|---|---|" + "--:|" * 6,
    ]
    for (work, clients), case in results.items():
        for index, (name, result) in enumerate(case.items()):
            times = [show(result.typical(measure), "s") for measure in ("p50", "p99", "cpu")]
            first = show(result.first_answer, "s") if result.first_answer else ""
            who = f"{name} ({result.note})" if result.note else name
            figures = (*times[:2], show(result.typical("rate"), ""), times[2], show(result.memory, "B"), first)
            lines.append(row("" if index else _case(work, clients), who, *figures))
    return "\n".join(lines)


def chart(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure as Drawing

    cases = {work: case for (work, clients), case in results.items() if clients == 8}
    drawing = Drawing(figsize=(10, 5.2), layout="constrained")
    drawing.suptitle("Requests a second from 8 client processes (more is better)")
    for index, (work, case) in enumerate(cases.items(), 1):
        axes, rates = drawing.add_subplot(2, 2, index), [result.typical("rate") for result in case.values()]
        bars = axes.barh(list(case), rates, color=[_COLOURS[name] for name in case])
        axes.bar_label(bars, [show(rate, "") for rate in rates], padding=3, fontsize=9)
        axes.set(title=work, xticks=[], xlim=(0, 1.2 * max(rates)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    drawing.savefig(path, dpi=100, metadata={"Software": None})
