"""The calls that describe the server and its models."""

from cotile_proto import __version__
from cotile_proto.errors import NotFound
from cotile_proto.tensors import dtypes
from cotile_proto.v1 import inference_pb2 as pb
from cotile_proto.v1.model_pb2 import Port, Signature
from cotiled.front.kserve.tensors import NAMES, VERSION
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.quarantine import Quarantine
from cotiled.front.models.registry import NamedModel, Registry

_PLATFORM = "onnxruntime_onnx"


def _datatype(port: Port) -> str:
    """The protocol's name for a port's type, or onnxruntime's where the protocol has none."""
    kind = dtypes.of_tensor_type(port.type)
    return NAMES.get(kind.number if kind else 0, port.type)


def _data_type(port: Port) -> pb.DataType.ValueType:
    name = _datatype(port)
    return getattr(pb, "TYPE_STRING" if name == "BYTES" else f"TYPE_{name}", pb.TYPE_INVALID)


def _dims(port: Port) -> list[int]:
    return [dim.size if dim.HasField("size") else -1 for dim in port.shape] if port.ranked else [-1]


class Descriptions:
    """Answers the metadata, readiness and statistics calls. Each has a method of its own name."""

    def __init__(self, lifecycle: Lifecycle, registry: Registry, quarantine: Quarantine) -> None:
        self._lifecycle, self._registry, self._quarantine = lifecycle, registry, quarantine
        #: For each name: successes and their nanoseconds, failures and theirs, and the time of the latest.
        self._counts: dict[str, list[int]] = {}

    async def named(self, name: str, version: str) -> NamedModel:
        named = await self._registry.get(name)
        if version and version != VERSION:
            raise NotFound(f"{name!r} has no version {version[:40]!r}; a named model has only version {VERSION!r}")
        return named

    async def models_arrived(self) -> None:
        await self._registry.arrived()

    def count(self, name: str, failed: bool, nanoseconds: int, now: float) -> None:
        if not (counts := self._counts.get(name)):
            self._counts = {known: kept for known, kept in self._counts.items() if known in self._registry.all}
            counts = self._counts[name] = [0] * 5
        counts[2 * failed] += 1
        counts[2 * failed + 1] += nanoseconds
        counts[4] = int(now * 1000)

    async def _signature(self, name: str, version: str) -> tuple[NamedModel, Signature]:
        named = await self.named(name, version)
        assert named.instance.record
        return named, named.instance.record.signature

    def _state(self, name: str) -> tuple[str, str]:
        names = self._registry
        if named := names.all.get(name):
            if self._quarantine.holds(named.instance.key):
                return "UNAVAILABLE", "it is set aside in quarantine for crashing the worker"
            return "READY", ""
        return ("LOADING", "") if name in names.arriving else ("UNAVAILABLE", "it could not be loaded")

    async def ServerLive(self, _: pb.ServerLiveRequest) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=True)

    async def ServerReady(self, _: pb.ServerReadyRequest) -> pb.ServerReadyResponse:
        names = self._registry
        return pb.ServerReadyResponse(
            ready=not (self._lifecycle.stopping.is_set() or names.arriving.keys() - names.all)
        )

    async def ModelReady(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        return pb.ModelReadyResponse(ready=request.version in ("", VERSION) and self._state(request.name)[0] == "READY")

    async def ServerMetadata(self, _: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        extensions = ["model_configuration", "schedule_policy", "statistics"]
        return pb.ServerMetadataResponse(name="cotile", version=__version__, extensions=extensions)

    async def ModelMetadata(self, request: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        _, signature = await self._signature(request.name, request.version)
        response = pb.ModelMetadataResponse(name=request.name, versions=[VERSION], platform=_PLATFORM)
        for ports, described in ((signature.inputs, response.inputs), (signature.outputs, response.outputs)):
            for port in ports:
                described.add(name=port.name, datatype=_datatype(port), shape=_dims(port))
        return response

    async def ModelConfig(self, request: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        named, signature = await self._signature(request.name, request.version)
        config = pb.ModelConfig(name=request.name, platform=_PLATFORM, backend=named.device)
        for optional, ports in ((False, signature.inputs), (True, signature.initializers)):
            for port in ports:
                config.input.add(name=port.name, data_type=_data_type(port), dims=_dims(port), optional=optional)
        for port in signature.outputs:
            config.output.add(name=port.name, data_type=_data_type(port), dims=_dims(port))
        return pb.ModelConfigResponse(config=config)

    async def ModelStatistics(self, request: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        if request.name:
            await self.named(request.name, request.version)
        response = pb.ModelStatisticsResponse()
        for name in [request.name] if request.name else sorted(self._registry.all):
            entry = response.model_stats.add(name=name, version=VERSION)
            good, bad = entry.inference_stats.success, entry.inference_stats.fail
            good.count, good.ns, bad.count, bad.ns, entry.last_inference = self._counts.get(name, [0] * 5)
            entry.inference_count = entry.execution_count = good.count
        return response

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest) -> pb.RepositoryIndexResponse:
        names, response = self._registry, pb.RepositoryIndexResponse()
        for name in sorted({*names.all, *names.arriving, *names.failed}):
            state, reason = self._state(name)
            if state == "READY" or not request.ready:
                response.models.add(name=name, version=VERSION, state=state, reason=reason)
        return response
