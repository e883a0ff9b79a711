"""Refuses the options that a compile could only ignore."""

from cotile_proto.errors import CompileError, InvalidArgument, Unsupported
from cotile_proto.v1.model_pb2 import CompileOptions
from cotiled.drivers.ort.sessions import Sessions

#: These shape a context as it is made, and can do nothing to one that exists.
_FOR_A_SOURCE = ("mode", "embed", "dims", "shapes", "precision", "weightless", "host_compile")


def check_values(options: CompileOptions) -> None:
    for field, value in options.ListFields():
        for number in value if field.name == "flags" else [value]:
            if field.enum_type and number not in field.enum_type.values_by_number:
                raise InvalidArgument(f"{field.name}: this daemon does not know the value {number}; upgrade it")
    if options.build_options:
        raise InvalidArgument("build_options are for OpenCL C, not for a model; leave them out")


def check_compiled(options: CompileOptions, *, ship: bool) -> None:
    """For a source that is a compiled result itself."""
    if ship:
        raise InvalidArgument("the model is compiled already; load it as it is, or compile its source")
    for field, _ in options.ListFields():
        if field.name in _FOR_A_SOURCE:
            raise InvalidArgument(f"the model is compiled already, so {field.name} cannot apply; leave it out")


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
