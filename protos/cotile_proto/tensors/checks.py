"""What makes a run or a launch valid. The SDK checks to fail early, and the worker to be safe."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from cotile_proto.errors import InvalidArgument
from cotile_proto.tensors import dtypes
from cotile_proto.tensors.shapes import Contract, Shape
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Kernel
from cotile_proto.v1.tile_pb2 import Launch

_Parameter = Kernel.Parameter


def inner_type(text: str) -> tuple[str, str]:
    """Splits "seq(tensor(float))" into "seq" and "tensor(float)"."""
    kind, _, rest = text.partition("(")
    return kind, rest[:-1]


def check_type(what: str, expected: str, value: Any) -> None:
    """Checks a value against the expected type. A tensor is anything with a `dtype` and a `shape`."""
    kind, inner = inner_type(expected)
    if kind == "optional":
        if value is not None:
            check_type(what, inner, value)
    elif kind == "seq" and isinstance(value, list):
        for item in value:
            check_type(f"an item of {what}", inner, item)
    elif not (kind == "map" and isinstance(value, dict)):
        if value is None or isinstance(value, list | dict):
            raise InvalidArgument(
                f"{what} is {'None' if value is None else f'a {type(value).__name__}'}, expected {expected}"
            )
        actual = dtypes.from_numpy(value.dtype)
        if expected != f"tensor({actual.name})":
            wanted = dtypes.of_tensor_type(expected)
            hint = f", which is {wanted.numpy} in NumPy" if wanted else ""
            raise InvalidArgument(f"{what} has dtype {actual.numpy}, expected {expected}{hint}")


def check_inputs(contract: Contract, inputs: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Shape]:
    """Checks a run's inputs, and returns the shapes of the tensors among them."""
    contract.check_names(list(inputs), outputs)
    for name, value in inputs.items():
        if value is not None or name not in contract.dispensable:
            check_type(f"input {name!r}", contract.inputs[name].type, value)
    shapes = {name: tuple(value.shape) for name, value in inputs.items() if hasattr(value, "shape")}
    contract.check_shapes(shapes)
    return shapes


def check_fit(name: str, shape: Shape, target: Any, dense: bool) -> None:
    """Checks that an output fits its target. A dense target may be larger, and the output then fills its start."""
    if not dense and tuple(target.shape) != shape:
        raise InvalidArgument(
            f"output {name!r} has shape {list(shape)}, and its strided view {list(target.shape)}; they must be equal"
        )
    if (needed := math.prod(shape)) > (room := math.prod(target.shape)):
        size = target.dtype.itemsize
        raise InvalidArgument(
            f"the buffer for output {name!r} is too small: shape {list(shape)} needs {needed * size} bytes "
            f"({needed} elements), and it has {room * size}"
        )


def check_stays(contract: Contract, outputs: Sequence[str], into: Sequence[str], keep: Sequence[str]) -> None:
    """Checks the outputs that are to stay on the device."""
    for name in (*into, *keep):
        if name not in outputs:
            raise InvalidArgument(f"{name!r} is not among the outputs of this run: {listed(outputs)}")
        kind = dtypes.of_tensor_type(contract.outputs[name].type)
        if kind is None or kind.number == dtypes.STRING:
            raise InvalidArgument(f"output {name!r} is {contract.outputs[name].type}; a buffer holds only numbers")
        if name in into and name in keep:
            raise InvalidArgument(f"output {name!r} is in both `into` and `keep`")


def is_dense(shape: Shape, strides: Sequence[int]) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=False):
        if size != 1 and stride != step:
            return 0 in shape
        step *= size
    return True


def view_span(shape: Shape, strides: Sequence[int], offset: int, capacity: int) -> tuple[int, int]:
    """The first element that a view reaches and the one past its last, within a buffer of `capacity`."""
    if strides and len(strides) != len(shape):
        raise InvalidArgument(f"a view of rank {len(shape)} has {len(strides)} strides")
    if 0 in shape:
        return 0, 0
    first, end = offset, offset + (1 if strides else math.prod(shape))
    for axis, stride in enumerate(strides):
        reach = (shape[axis] - 1) * stride
        first, end = first + min(reach, 0), end + max(reach, 0)
    if first < 0 or end > capacity:
        raise InvalidArgument(f"the view reaches elements {first} to {end - 1} of a buffer that has {capacity}")
    return first, end


def check_launch(kernel: Kernel, launch: Launch) -> None:
    name, whole, required = kernel.name, list(launch.global_range), list(kernel.required_local)
    local = list(launch.local_range) or required[: len(whole)]
    if not 1 <= len(whole) <= 3 or 0 in whole or math.prod(whole) >= 2**63:
        raise InvalidArgument(f"the global range is {whole}, expected 1 to 3 positive sizes")
    if local and (len(local) != len(whole) or 0 in local or any(w % n for w, n in zip(whole, local, strict=True))):
        raise InvalidArgument(f"the local range {local} must divide the global range {whole} in each dimension")
    if required and [*local, 1, 1, 1][:3] != [*required, 1, 1][:3]:
        raise InvalidArgument(f"kernel {name!r} requires the local range {required}, and got {local or None}")
    if len(launch.arguments) != len(kernel.parameters):
        raise InvalidArgument(
            f"kernel {name!r} takes {len(kernel.parameters)} arguments "
            f"({', '.join(map(_expected, kernel.parameters))}), and got {len(launch.arguments)}"
        )
    for index, (parameter, argument) in enumerate(zip(kernel.parameters, launch.arguments, strict=True)):
        if (given := _given(argument)) != (expected := _expected(parameter)):
            label = f" ({parameter.name})" if parameter.name else ""
            raise InvalidArgument(f"argument {index}{label} of kernel {name!r} is {given}, expected {expected}")


def _scalar(width: int, floating: bool) -> str:
    return f"a float{8 * width}" if floating else f"an int{8 * width} or uint{8 * width}"


def _expected(parameter: Kernel.Parameter) -> str:
    if parameter.kind == _Parameter.SCALAR:
        return _scalar(parameter.width, parameter.floating)
    words = {_Parameter.BUFFER: "a buffer", _Parameter.LOCAL: "local memory"}
    return words.get(parameter.kind, "an image, sampler, vector or structure, which a launch cannot pass")


def _given(argument: Launch.Argument) -> str:
    kind = argument.WhichOneof("kind")
    if kind in ("integer", "floating"):
        return _scalar(len(argument.integer or argument.floating), kind == "floating")
    return "a buffer" if kind == "buffer" else "local memory" if argument.local_bytes else "empty"
