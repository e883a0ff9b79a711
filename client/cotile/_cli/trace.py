"""`cotile trace`."""

import os
import signal
from pathlib import Path
from typing import Annotated

import typer

from cotile._cli import trace_events
from cotile._cli.common import Address, complain, running, show, table
from cotile._transport.calls import Calls
from cotile._transport.waiting import FOREVER, finish
from cotile_proto.errors import InvalidArgument
from cotile_proto.text import counted, parse_seconds
from cotile_proto.v1.service_pb2 import Request
from cotile_proto.v1.trace_pb2 import Trace, TraceRequest

_MOST_ROWS = 20


def trace(
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The file to write.")] = Path(
        "cotile-trace.json"
    ),
    seconds: Annotated[str, typer.Option(metavar="N", help="How long to record, up to 60 seconds.")] = "5",
    address: Address = None,
) -> None:
    """Record where requests' time goes, for Perfetto.

    An administrator gets every user's requests, and anyone else their own.
    """
    length = parse_seconds("--seconds", seconds)
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InvalidArgument(f"--output: {output} cannot be written; name a file in a folder that you may write to")
    with running(address) as client:
        recorded = _record(client._link().calls, length)
    with output.open("w") as file:
        trace_events.write(recorded, file)
    if recorded.cut_short:
        complain(f"the trace ended early: {recorded.cut_short}")
    _summarise(recorded, output)


def _record(calls: Calls, seconds: float) -> Trace:
    """A first Ctrl-C ends the recording early, and a second gives it up."""

    def end(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        calls.post(Request(trace=TraceRequest(end=True)))

    def began(_: str) -> None:
        complain(f"recording for {seconds:g} s, or until Ctrl-C")

    before = signal.signal(signal.SIGINT, end)
    try:
        return finish(calls.start(Request(trace=TraceRequest(seconds=seconds)), progress=began).result(FOREVER)).trace
    finally:
        signal.signal(signal.SIGINT, before)


def _summarise(recorded: Trace, output: Path) -> None:
    """Prints the mean times of each client's kinds of work, those that took longest in all first."""
    names, sums = trace_events.Names(recorded), dict[tuple[int, str], list[float]]()
    for span in (span for piece in recorded.pieces for span in piece.spans):
        seconds = trace_events.seconds_by_category(span)
        own = sums.setdefault((span.client, names.work(span)), [0.0] * 5)
        own[:] = own[0] + 1, *map(sum, zip(own[1:4], seconds, strict=True)), max(own[4], sum(seconds))
    rows = [
        (
            names.client(client),
            work,
            int(count),
            *(f"{1000 * each:.3f}" for each in (*(t / count for t in times), most)),
        )
        for (client, work), (count, *times, most) in sorted(sums.items(), key=lambda item: -sum(item[1][1:4]))
    ]
    if rows:
        columns = "CLIENT", "WORK", "COUNT>", "WAITING>", "COPYING>", "RUNNING>", "LONGEST>"
        more = f" {len(rows) - _MOST_ROWS} more rows are left out." if len(rows) > _MOST_ROWS else ""
        show(table(columns, rows[:_MOST_ROWS]), f"Times are in ms, and all but the longest are means.{more}")
    count = counted(sum(len(piece.spans) for piece in recorded.pieces), "request")
    whose = "all users" if recorded.all_users else "yours"
    show(f"wrote {output}: {count} of {whose} in {recorded.end - recorded.start:.1f} s")
