"""`cotile top`. Its rates are the differences between two of the daemon's status reports."""

import itertools
import math
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Annotated, Any

import typer

import cotile
from cotile._cli.common import Address, render, running, styled
from cotile._cli.formats import (
    describe_memory,
    describe_policy,
    format_duration,
    format_uptime,
    identity,
    identity_columns,
    model_name,
)
from cotile._cli.tables import Table
from cotile_proto import terminal
from cotile_proto.text import format_size

Report = dict[str, Any]

_RATES = ("QUEUED>", "REQ/S>", "BUSY>", "MEAN>")
#: The clients' columns that a narrow screen does without, in this order.
_DISPENSABLE = ("MEAN>", "FAILED>", "QUEUED>")


def top(
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="The time between updates.")
    ] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one interval and exit, as in a pipe.")] = False,
    address: Address = None,
) -> None:
    """Watch devices, clients and models live. q quits."""
    with running(address) as client:
        before = client.status()
        if once or not sys.stdout.isatty():
            time.sleep(interval)
            print("\n".join(frame(before, client.status(), width=terminal.width(sys.stdout))))
        else:
            with suppress(KeyboardInterrupt):
                _watch(client, before, interval)


def _watch(client: cotile.Client, before: Report, interval: float) -> None:
    from rich.live import Live
    from rich.text import Text

    with _keys() as quits, Live(screen=True, auto_refresh=False) as live:
        while True:
            try:
                now = client.status()
                lines, before = frame(before, now, live.console.height, live.console.width), now
            except cotile.Unavailable as error:
                lines = list(render(["waiting for the daemon", str(error)], live.console.width))
            live.update(Text.from_ansi("\n".join(lines)), refresh=True)
            if quits(interval):
                return


@contextmanager
def _keys() -> Iterator[Callable[[float], bool]]:
    """Gives a function that waits for a key, and says whether it was q."""
    if not sys.stdin.isatty():
        yield lambda seconds: bool(select.select([], [], [], seconds)[0])
        return
    mode = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield lambda seconds: bool(select.select([0], [], [], seconds)[0]) and os.read(0, 1) in b"qQ"
    finally:
        with suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(0, termios.TCSADRAIN, mode)


def frame(before: Report, now: Report, height: int = terminal.UNLIMITED, width: int = 80) -> list[str]:
    """Renders one screen, with as many clients and models as fit, the busiest first."""
    seconds = now["uptime_seconds"] - before["uptime_seconds"]
    if seconds <= 0 or before["pid"] != now["pid"]:
        before, seconds = now, 1.0

    def changes(kind: str, key: str) -> list[tuple[Report, Report]]:
        earlier = {entry[key]: entry for entry in before[kind]}
        pairs = [(entry, _since(earlier.get(entry[key]), entry)) for entry in now[kind]]
        return sorted(pairs, key=lambda pair: -pair[1]["device_seconds"]) if key == "id" else pairs

    def rates(entry: Report, change: Report) -> tuple[object, ...]:
        count = change["requests"]
        busy, mean = change["device_seconds"] / seconds, change["latency_seconds"] / count if count else None
        return entry["usage"]["queued"], f"{count / seconds:.0f}", f"{busy:.0%}", format_duration(mean)

    devices = [
        (d["name"], d["worker_pid"], *rates(d, change), _p99(change["histogram"]), _memory(d), d["restarts"])
        for d, change in changes("devices", "name")
    ]
    who = identity_columns(now["clients"])
    clients = [
        (*identity(c, who), c["device"], *rates(c, change), _memory(c), c["usage"]["failures"])
        for c, change in changes("clients", "id")
    ]
    models = [
        (model_name(m), m["device"], m["clients"], *rates(m, change), m["usage"]["failures"])
        for m, change in changes("models", "id") + changes("programs", "id")
    ]
    memory = now["memory"]
    parts: list[str | Table] = [
        f"cotiled {now['version']}, pid {now['pid']}, up {format_uptime(now['uptime_seconds'])}; "
        + describe_policy(now["policy"]),
        f"clients {len(clients)}, models {len(models)}, compiling {now['totals']['compiling']}; "
        f"{format_size(memory['resident_bytes'])} resident, {format_size(memory['allocated_bytes'])} in buffers",
        *(line for d, change in changes("devices", "name") for line in describe_memory(d, change, seconds)),
        *(f"warning: {warning}" for warning in now["warnings"][:1]),
        *["and more: see `cotile status`"] * (len(now["warnings"]) > 1),
        "",
    ]
    parts.append(Table(("DEVICE", "WORKER>", *_RATES, "P99>", "MEMORY>", "RESTARTS>"), devices))
    lines = list(render(parts, width))
    client_rows = _narrowed((*who, "DEVICE", *_RATES, "MEMORY>", "FAILED>"), clients, width)
    model_rows = Table(("MODEL", "DEVICE", "CLIENTS>", *_RATES, "FAILED>"), models).lay_out(width)
    room = height - len(lines)
    lines += _fitted(client_rows, max(room // 2, room - len(_fitted(model_rows, room, width))), width)
    return lines + _fitted(model_rows, height - len(lines), width)


def _narrowed(columns: Sequence[str], rows: Sequence[Sequence[object]], width: int) -> list[list[str]]:
    """Lays a table out in the fewest lines, and leaves out no more of the dispensable columns than that takes."""
    tables = []
    for count in range(len(_DISPENSABLE) + 1):
        kept = [column not in _DISPENSABLE[:count] for column in columns]
        headings, cells = itertools.compress(columns, kept), (list(itertools.compress(row, kept)) for row in rows)
        tables.append(Table(list(headings), cells).lay_out(width))
    return min(tables, key=lambda table: sum(map(len, table)))


def _fitted(table: list[list[str]], room: int, width: int) -> list[str]:
    """An empty line, the headings, and as many of the rows as fit in `room` lines."""
    headings, *rows = table
    lines = ["", *(styled(line, bold=True) for line in headings)]
    heights = [sum(math.ceil(len(line) / width) or 1 for line in row) for row in rows]
    count = len(rows)
    if len(lines) + sum(heights) > room:
        count = sum(len(lines) + height < room for height in itertools.accumulate(heights))
    lines += [line for row in rows[:count] for line in row]
    return lines + [f"and {len(rows) - count} more"] * (count < len(rows))


def _since(before: Report | None, now: Report) -> Report:
    """Returns the usage between two reports. The counts begin again with each worker."""
    if not before or before.get("restarts") != now.get("restarts"):
        return {**now["usage"], "histogram": now.get("latency_histogram", [])}
    if before["usage"]["requests"] > now["usage"]["requests"]:
        return _since(None, now)
    buckets = itertools.zip_longest(now.get("latency_histogram", []), before.get("latency_histogram", []), fillvalue=0)
    change = {name: count - before["usage"][name] for name, count in now["usage"].items()}
    return change | {"histogram": [later - earlier for later, earlier in buckets]}


def _p99(histogram: list[int]) -> str | None:
    if not (rank := math.ceil(0.99 * sum(histogram))):
        return None
    bucket = next(index for index, count in enumerate(itertools.accumulate(histogram)) if count >= rank)
    return f"<{format_duration(2**bucket / 1e6)}"


def _memory(entry: Report) -> str:
    return format_size(entry["memory"]["allocated_bytes"] + entry["memory"]["shared_bytes"])
