"""A measured ratio beside its target, and how such figures are printed and put in the docs."""

import os
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"


@dataclass(frozen=True)
class Figure:
    what: str
    #: One for each round.
    values: Sequence[float]
    #: Such as "<= 0.4" or ">= 6"; empty where a figure is only reported.
    target: str = ""
    #: The absolute figures behind it.
    detail: str = ""

    @property
    def met(self) -> bool:
        median, (sign, _, bound) = statistics.median(self.values), self.target.partition(" ")
        return not self.target or (median <= float(bound) if sign == "<=" else median >= float(bound))

    def row(self) -> str:
        spread = f"{min(self.values):.3g} to {max(self.values):.3g}" if len(self.values) > 1 else ""
        target = self.target.replace("<=", "≤").replace(">=", "≥") + ("" if self.met else " **missed**")
        return row(self.what, f"{statistics.median(self.values):.3g}", spread, target, self.detail)


HEADING = "| ratio or figure | median | spread | target | behind it |\n|---|--:|--:|---|---|"


def row(*cells: object) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def show(value: float, unit: str) -> str:
    if unit == "s":
        return (
            f"{value * 1e6:.0f} µs" if value < 1e-3 else f"{value * 1e3:.3g} ms" if value < 0.9995 else f"{value:.2f} s"
        )
    return f"{value / 1e6:,.0f} MB" if unit == "B" else f"{value:,.0f}{unit}"


def ratio(what: str, ours: Iterable[float], theirs: Iterable[float], target: str, unit: str) -> Figure:
    """Round by round."""
    pairs = list(zip(ours, theirs, strict=True))
    detail = " against ".join(show(statistics.median(side), unit) for side in zip(*pairs, strict=True))
    return Figure(what, [one / other for one, other in pairs], target, detail)


def machine() -> str:
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {name[1] if name else os.uname().machine}, onnxruntime {metadata.version('onnxruntime')}"


def publish(section: str, text: str) -> None:
    """Replaces what stands between the section's two markers in the docs, and names the machine below it."""
    begin, end = f"<!-- {section} -->\n", f"<!-- end of {section} -->"
    [page] = (page for page in DOCS.glob("*.md") if begin in page.read_text())
    before, rest = page.read_text().split(begin)
    page.write_text(f"{before}{begin}{text}\n\nMeasured on {machine()}.\n{end}{rest.split(end)[1]}")
