"""Refuses the options that a provider could only ignore."""

from cotile_proto.errors import CompileError, InvalidArgument, Unsupported
from cotile_proto.v1.model_pb2 import CompileOptions
from cotiled.drivers.ort.sessions import Sessions


def check_provider(sessions: Sessions, *, sources: int, ship: bool) -> None:
    provider, device, options = sessions.provider, sessions.device, sessions.options
    sessions.config()
    provider.options(device, options, None)
    honoured = provider.honours(device)
    precision = CompileOptions.Precision.Name(options.precision).lower()
    if options.precision and precision not in honoured:
        raise Unsupported(f"{device.name} cannot be asked to compute in {precision}; leave precision out")
    for mode in ("weightless", "host_compile"):
        if getattr(options, mode) and mode not in honoured:
            raise Unsupported(f"{device.name} has no {mode} mode; leave {mode} out")
    if sources > 1 and not provider.shares:
        raise Unsupported(f"{device.name} cannot share weights among models; compile them one at a time")
    if sources > 1 and options.embed:
        raise InvalidArgument("models that share a context cannot each embed it; leave embed out")
    if provider.compiles:
        return
    if CompileOptions.ERROR_IF_NO_NODES_COMPILED in options.flags:
        raise CompileError(f"{device.name} compiles no nodes into a context; leave out the flag that demands it")
    if options.embed and not (ship and options.mode == CompileOptions.AOT):
        raise Unsupported(f"{device.name} makes no context to embed; leave embed out, or ship it in aot mode")
    if not sessions.on_cpu and (ship or options.mode == CompileOptions.JIT):
        raise Unsupported(
            f"{device.name} makes no context, ahead of time or just in time; load the model as it is, "
            "or compile it for ort:cpu, whose result any device loads"
        )
