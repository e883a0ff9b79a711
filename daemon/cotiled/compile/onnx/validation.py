"""Refuses the options that a compile could only ignore."""

from cotile_proto.errors import InvalidArgument
from cotile_proto.v1.model_pb2 import CompileOptions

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
    """Refuses the options that do not apply to a source that is compiled already."""
    if ship:
        raise InvalidArgument("the model is compiled already; load it as it is, or compile its source")
    for field, _ in options.ListFields():
        if field.name in _FOR_A_SOURCE:
            raise InvalidArgument(f"the model is compiled already, so {field.name} cannot apply; leave it out")
