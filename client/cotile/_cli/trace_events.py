"""Writes a trace as Chrome's trace-event JSON, which Perfetto and chrome://tracing open.

Each tile and each client is a process there. Events on one row must nest, so those that overlap get further rows.
"""

import heapq
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TextIO

from cotile_proto.v1.trace_pb2 import Phase, Span, Trace

Event = dict[str, Any]

_CATEGORIES = ("waiting", "copying", "running")
_PHASES = {number: name.lower().replace("_", " ") for name, number in Phase.Kind.items()}
#: Each phase's place in `_CATEGORIES`. Omitted phases are those of a command list under way.
_CATEGORY = defaultdict[int, int](int, {Phase.COPYING: 1, Phase.RUNNING: 2, Phase.OMITTED: 2})


class Names:
    def __init__(self, trace: Trace) -> None:
        self.clients = {client.id: client for client in trace.clients}
        self._models = {model.id: model.names[0] if model.names else model.label for model in trace.models}

    def client(self, number: int) -> str:
        client = self.clients.get(number)
        return f"{client.name or 'client'} #{number}" if client else f"client #{number}" if number else "the daemon"

    def model(self, span: Span) -> str:
        return self._models.get(span.model) or f"model {span.model}"

    def work(self, span: Span) -> str:
        subject = self.model(span) if span.model else ", ".join(span.kernels)
        return f"{span.kind} {subject}".strip()


def _phases(span: Span) -> Iterator[tuple[Phase, float]]:
    """Each phase, with its end."""
    return zip(span.phases, [*(phase.start for phase in span.phases[1:]), span.end], strict=True)


def seconds_by_category(span: Span) -> list[float]:
    """How long a request was waiting, copying and running."""
    seconds = [0.0] * len(_CATEGORIES)
    for phase, end in _phases(span):
        seconds[_CATEGORY[phase.kind]] += end - phase.start
    return seconds


class _Slice(NamedTuple):
    start: float
    end: float
    name: str
    category: str
    arguments: dict[str, Any]
    children: "list[_Slice]"


def _request(span: Span, device: str, names: Names, members: dict[int, list[int]]) -> _Slice:
    seconds = zip(_CATEGORIES, seconds_by_category(span), strict=True)
    arguments: dict[str, Any] = {f"{name}_ms": round(1000 * each, 4) for name, each in seconds} | {"device": device}
    arguments |= {name: value for name in ("error", "unfinished", "inline") if (value := getattr(span, name))}
    children = []
    for phase, end in _phases(span):
        name, about = _PHASES.get(phase.kind, "unknown"), {}
        if phase.batch:
            others = list(members[phase.batch])
            others.remove(span.client)
            name = f"running in a batch of {phase.batch_size}"
            about = {"batch": phase.batch, "batch_size": phase.batch_size, "batched_with": [*map(names.client, others)]}
            arguments |= about
        children.append(_Slice(phase.start, end, name, _CATEGORIES[_CATEGORY[phase.kind]], about, []))
    return _Slice(span.phases[0].start, span.end, names.work(span), "request", arguments, children)


def _on_tile(spans: list[Span], names: Names, members: dict[int, list[int]]) -> dict[str, list[_Slice]]:
    """What ran on a tile, with each batch once, and its fences."""
    rows: dict[str, list[_Slice]] = {"running": [], "LTS fences": []}
    drawn = set[int]()
    for span in spans:
        for phase, end in _phases(span):
            if phase.kind == Phase.WAITING_IN_A_FENCE:
                about = {"client": names.client(span.client)}
                rows["LTS fences"].append(_Slice(phase.start, end, "fence", "fence", about, []))
            elif phase.kind == Phase.RUNNING and not phase.batch:
                about = {"client": names.client(span.client)}
                rows["running"].append(_Slice(phase.start, end, names.work(span), "tile", about, []))
            elif phase.batch and phase.batch not in drawn:
                drawn.add(phase.batch)
                name = f"batch of {phase.batch_size}: {names.model(span)}"
                batch = {"batch": phase.batch, "members": [*map(names.client, members[phase.batch])]}
                rows["running"].append(_Slice(phase.start, end, name, "batch", batch, []))
    return rows


class _Events:
    """Makes events. Times become whole nanoseconds first, so that a child never passes its parent by rounding."""

    def __init__(self, origin: float) -> None:
        self._origin, self._processes, self._threads = origin, 0, 100_000

    def process(self, name: str, rows: dict[str, list[_Slice]]) -> Iterator[Event]:
        pid = self._processes = self._processes + 1
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        for title, slices in rows.items():
            busy: list[tuple[float, int]] = []
            free: list[int] = []
            for each in sorted(slices, key=lambda each: each.start):
                while busy and busy[0][0] < each.start:
                    heapq.heappush(free, heapq.heappop(busy)[1])
                if not free:
                    self._threads += 1
                    free.append(self._threads)
                    yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": free[0], "args": {"name": title}}
                heapq.heappush(busy, (each.end, tid := heapq.heappop(free)))
                yield from (self._complete(part, pid, tid) for part in (each, *each.children))

    def _complete(self, each: _Slice, pid: int, tid: int) -> Event:
        start, end = (round((time - self._origin) * 1e9) for time in (each.start, each.end))
        event = {"ph": "X", "name": each.name, "cat": each.category, "pid": pid, "tid": tid}
        event |= {"ts": start / 1000, "dur": (end - start) / 1000}
        return event | {"args": each.arguments} if each.arguments else event


def _events(trace: Trace, origin: float) -> Iterator[Event]:
    names, events = Names(trace), _Events(origin)
    by_device: dict[str, list[Span]] = defaultdict(list)
    for piece in trace.pieces:
        by_device[piece.device].extend(piece.spans)
    by_client: dict[int, list[_Slice]] = defaultdict(list)
    for device, spans in sorted(by_device.items()):
        members: dict[int, list[int]] = defaultdict(list)
        for span in spans:
            for batch in {phase.batch for phase in span.phases} - {0}:
                members[batch].append(span.client)
        yield from events.process(f"tile {device}", _on_tile(spans, names, members))
        for span in spans:
            by_client[span.client].append(_request(span, device, names, members))
    for number, requests in sorted(by_client.items()):
        title = names.client(number)
        if client := names.clients.get(number):
            facts = (f"{name} {getattr(client, name)}" for name in ("pid", "uid", "rank") if client.HasField(name))
            job = [f"job {client.job}"] if client.job else []
            title += f" ({', '.join([*facts, *job, client.transport])})"
        yield from events.process(title, {"requests": requests})


def write(trace: Trace, file: TextIO) -> None:
    origin = min([trace.start, *(span.phases[0].start for piece in trace.pieces for span in piece.spans)])
    about = {
        "format": 1,
        "monotonic_origin_seconds": origin,
        "all_users": trace.all_users,
        "cut_short": trace.cut_short,
    }
    file.write(f'{{"displayTimeUnit": "ms", "otherData": {json.dumps(about)}, "traceEvents": [')
    encode = json.JSONEncoder(separators=(",", ":")).encode
    for index, event in enumerate(_events(trace, origin)):
        file.write(f"{',' if index else ''}\n{encode(event)}")
    file.write("\n]}\n")
