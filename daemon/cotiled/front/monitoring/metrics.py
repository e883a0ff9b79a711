"""Prometheus metrics, made from the same status that clients see. No label holds a client's free text."""

import asyncio
from collections.abc import Callable, Iterator, Sequence

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from cotile_proto.errors import InvalidArgument
from cotile_proto.v1.status_pb2 import Memory, Status
from cotiled.front.monitoring.warnings import KINDS
from cotiled.logs import log

_COUNTED = {
    "requests": "Runs and launches that ended.",
    "failures": "Those of them that failed.",
    "merged": "Those of them that ran in a batch.",
    "device_seconds": "The tile's time that they took.",
}


class _Collector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._get_status, self._loop = status, asyncio.get_running_loop()

    async def _status(self) -> Status:
        return self._get_status()

    def collect(self) -> Iterator[Metric]:
        """Makes the metrics. It is called on the HTTP server's thread."""
        now = asyncio.run_coroutine_threadsafe(self._status(), self._loop).result(10)
        yield GaugeMetricFamily("cotile_clients", "Connected clients.", len(now.clients))
        yield GaugeMetricFamily("cotile_models", "Loaded model instances.", len(now.models))
        yield GaugeMetricFamily("cotile_warnings", "What needs an operator; see the status.", len(now.warnings))
        warning = GaugeMetricFamily("cotile_warning", "Those warnings, by kind.", labels=["kind"])
        for kind in KINDS:
            warning.add_metric([kind], sum(detail.kind == kind for detail in now.warning_details))
        yield warning
        yield GaugeMetricFamily("cotile_resident_bytes", "Of all the daemon's processes.", now.memory.resident_bytes)
        yield GaugeMetricFamily("cotile_compiling", "Compiles under way or waiting.", now.totals.compiling)
        yield CounterMetricFamily("cotile_compiles", "Compiles that finished.", now.totals.compiles)
        yield CounterMetricFamily("cotile_cache_hits", "Entries that the cache had.", now.totals.cache_hits)
        yield CounterMetricFamily("cotile_uploaded_bytes", "Model bytes received.", now.totals.uploaded_bytes)
        policy = GaugeMetricFamily("cotile_policy", "1 where a safety policy is on.", labels=["policy"])
        for name in now.policy.DESCRIPTOR.fields_by_name:
            policy.add_metric([name], getattr(now.policy, name))
        yield policy
        for name, text in _COUNTED.items():
            by_device = CounterMetricFamily(f"cotile_{name}", text, labels=["device"])
            by_model = CounterMetricFamily(f"cotile_model_{name}", text, labels=["device", "name"])
            for device in now.devices:
                by_device.add_metric([device.name], getattr(device.usage, name))
            for model in now.models:
                for model_name in model.names:
                    by_model.add_metric([model.device, model_name], getattr(model.usage, name))
            yield from (by_device, by_model)
        yield from _devices(now)
        yield _model_latency(now)


def _buckets(counts: Sequence[int]) -> list[tuple[str, float]]:
    """From 32 µs to 67 s, each twice the one before."""
    return [*((f"{2**power / 1e6}", sum(counts[: power + 1])) for power in range(5, 27)), ("+Inf", sum(counts))]


def _model_latency(now: Status) -> Metric:
    latency = HistogramMetricFamily(
        "cotile_model_latency_seconds", "From arrival at the worker to the answer.", labels=["device", "name"]
    )
    for model in now.models:
        for name in model.names:
            latency.add_metric([model.device, name], _buckets(model.latency_histogram), model.usage.latency_seconds)
    return latency


def _devices(now: Status) -> Iterator[Metric]:
    queued = GaugeMetricFamily("cotile_queued", "Work that is accepted and unfinished.", labels=["device"])
    restarts = CounterMetricFamily("cotile_worker_restarts", "Workers that were lost.", labels=["device"])
    memory = GaugeMetricFamily("cotile_memory_bytes", "A worker's memory, by kind.", labels=["device", "kind"])
    crossed = CounterMetricFamily(
        "cotile_transfer_bytes", "Tensor bytes that crossed between host and device.", labels=["device", "direction"]
    )
    latency = HistogramMetricFamily(
        "cotile_latency_seconds", "From arrival at the worker to the answer.", labels=["device"]
    )
    fences = CounterMetricFamily("cotile_fences", "LTS fences that have passed.", labels=["device"])
    fenced = CounterMetricFamily("cotile_fence_seconds", "The time that frees waited in them.", labels=["device"])
    for device in now.devices:
        queued.add_metric([device.name], device.usage.queued)
        restarts.add_metric([device.name], device.restarts)
        crossed.add_metric([device.name, "to_device"], device.usage.bytes_to_device)
        crossed.add_metric([device.name, "from_device"], device.usage.bytes_from_device)
        for kind in Memory.DESCRIPTOR.fields_by_name:
            memory.add_metric([device.name, kind.removesuffix("_bytes")], getattr(device.memory, kind))
        latency.add_metric([device.name], _buckets(device.latency_histogram), device.usage.latency_seconds)
        fences.add_metric([device.name], device.usage.fences)
        fenced.add_metric([device.name], device.usage.fence_seconds)
    yield from (queued, restarts, memory, crossed, latency, fences, fenced)


def serve_metrics(address: str, status: Callable[[], Status]) -> None:
    registry = CollectorRegistry()
    registry.register(_Collector(status))
    host, _, port = address.rpartition(":")
    try:
        server, _ = start_http_server(int(port), host.strip("[]"), registry)
    except OSError as error:
        raise InvalidArgument(f"metrics_listen: cannot listen on {host}:{port}: {error.strerror}") from None
    log.info("serving metrics", host=host, port=server.server_port)
