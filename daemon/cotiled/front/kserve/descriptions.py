"""The calls that describe the server and its models."""

from cotile_proto import __version__
from cotile_proto.errors import NotFound
from cotile_proto.tensors import dtypes
from cotile_proto.v1 import inference_pb2 as pb
from cotile_proto.v1.model_pb2 import Port
from cotiled.front.kserve.statistics import Statistics
from cotiled.front.kserve.tensors import NAMES, NO_SHARED_MEMORY, VERSION
from cotiled.front.lifecycle import Lifecycle
from cotiled.front.models.following import NamedModel
from cotiled.front.models.quarantine import Quarantine
from cotiled.front.models.registry import Registry

#: Probes carry no token, and these tell no more than the health service does.
OPEN_TO_ALL = ("ServerLive", "ServerReady")
#: Triton's calls that cotile does not have, and why.
REFUSED = {
    "RepositoryModelLoad": "the daemon opens no path for a client; use `cotile load FILE --name NAME`, or the SDK",
    "RepositoryModelUnload": "use `cotile unload NAME`, or the SDK's client.unload",
    "TraceSetting": "use `cotile trace`, or the daemon's setting slow_request",
    "LogSettings": "change log_level in the daemon's configuration, and reload it",
} | {
    f"{kind}SharedMemory{deed}": NO_SHARED_MEMORY
    for kind in ("System", "Cuda")
    for deed in ("Status", "Register", "Unregister")
}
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
        self.statistics = Statistics(registry)

    async def named(self, name: str, version: str) -> NamedModel:
        named = await self._registry.get(name)
        if version and version != VERSION:
            raise NotFound(f"{name!r} has no version {version[:40]!r}; a named model has only version {VERSION!r}")
        return named

    async def models_arrived(self) -> None:
        await self._registry.arrived()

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
        names, leaving = self._registry, self._lifecycle.stopping.is_set() or self._lifecycle.draining.is_set()
        return pb.ServerReadyResponse(ready=not (leaving or names.arriving.keys() - names.all))

    async def ModelReady(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        return pb.ModelReadyResponse(ready=request.version in ("", VERSION) and self._state(request.name)[0] == "READY")

    async def ServerMetadata(self, _: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        extensions = ["binary_tensor_data", "model_configuration", "schedule_policy", "statistics"]
        return pb.ServerMetadataResponse(name="cotile", version=__version__, extensions=extensions)

    async def ModelMetadata(self, request: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        signature = (await self.named(request.name, request.version)).signature
        response = pb.ModelMetadataResponse(name=request.name, versions=[VERSION], platform=_PLATFORM)
        for ports, described in ((signature.inputs, response.inputs), (signature.outputs, response.outputs)):
            for port in ports:
                described.add(name=port.name, datatype=_datatype(port), shape=_dims(port))
        return response

    async def ModelConfig(self, request: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        signature = (named := await self.named(request.name, request.version)).signature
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
        names = [request.name] if request.name else sorted(self._registry.all)
        return pb.ModelStatisticsResponse(model_stats=map(self.statistics.of, names))

    async def RepositoryIndex(self, request: pb.RepositoryIndexRequest) -> pb.RepositoryIndexResponse:
        names, response = self._registry, pb.RepositoryIndexResponse()
        for name in sorted({*names.all, *names.arriving, *names.failed}):
            state, reason = self._state(name)
            if state == "READY" or not request.ready:
                response.models.add(name=name, version=VERSION, state=state, reason=reason)
        return response
