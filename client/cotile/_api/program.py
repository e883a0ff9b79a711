"""Built kernels, and their launches as messages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cotile._api.buffer import BufferBase
from cotile._api.handle import ModelHandle
from cotile._transport.worker import WorkerConnection
from cotile_proto import options
from cotile_proto.errors import InvalidArgument, NotFound
from cotile_proto.tensors import checks
from cotile_proto.text import listed
from cotile_proto.v1 import model_pb2
from cotile_proto.v1.tile_pb2 import Launch


@dataclass(frozen=True)
class LocalMemory:
    """The argument for a `local` pointer: this many bytes for each work-group."""

    nbytes: int


class Kernel:
    """From `program[name]`."""

    def __init__(self, handle: ModelHandle, signature: model_pb2.Kernel) -> None:
        self._handle, self._signature = handle, signature
        self.name = signature.name

    def __repr__(self) -> str:
        return f"<cotile.Kernel {self.name}>"

    def _encode(self, worker: WorkerConnection, whole: Any, local: Any, arguments: Sequence[Any]) -> Launch:
        launch = Launch(program=self._handle.number, kernel=self.name)
        launch.global_range.extend(_sizes("the global range", whole))
        launch.local_range.extend(() if local is None else _sizes("the local range", local))
        parameters = self._signature.parameters
        for index, argument in enumerate(arguments):
            _write(launch.arguments.add(), argument, parameters[index] if index < len(parameters) else None, worker)
        checks.check_launch(self._signature, launch)
        return launch


class Program:
    """From `Client.build`."""

    def __init__(self, handle: ModelHandle) -> None:
        self._handle = handle
        self._kernels = {kernel.name: Kernel(handle, kernel) for kernel in handle.loaded.record.kernels}

    @property
    def spirv(self) -> bytes:
        return self._handle.loaded.spirv

    @property
    def kernels(self) -> list[str]:
        return list(self._kernels)

    def __getitem__(self, name: str) -> Kernel:
        if name not in self._kernels:
            raise NotFound(f"there is no kernel {name!r}; the program has {listed(self._kernels)}")
        return self._kernels[name]

    def close(self) -> None:
        """Gives this client's reference back, as garbage collection would."""
        self._handle.close()


def fingerprint(arguments: Sequence[Any], worker: WorkerConnection) -> list[tuple[object, ...]]:
    """Returns a cache key that is equal for arguments that make the same message."""
    return [
        (argument._check(worker), argument.offset, argument.shape, argument.strides)
        if isinstance(argument, BufferBase)
        else (type(argument), bytes(argument.data) if isinstance(argument, np.generic | np.ndarray) else repr(argument))
        for argument in arguments
    ]


def _sizes(what: str, given: Any) -> list[int]:
    return [options.integer(what, size, 1) for size in (given if np.ndim(given) else [given])]


def _write(
    message: Launch.Argument, given: Any, parameter: model_pb2.Kernel.Parameter | None, worker: WorkerConnection
) -> None:
    if isinstance(given, BufferBase):
        if given.offset or not given._dense:
            raise InvalidArgument("a kernel takes a whole buffer, not a view; pass the offset as an argument")
        message.buffer = given._check(worker)
    elif isinstance(given, LocalMemory):
        message.local_bytes = options.integer("LocalMemory", given.nbytes, 1)
    elif isinstance(given, np.integer | np.floating | np.bool_):
        setattr(message, "floating" if isinstance(given, np.floating) else "integer", given.tobytes())
    elif isinstance(given, int | float):  # A Python number has no width of its own, and takes the parameter's.
        width = (parameter and parameter.width) or 8
        if isinstance(given, float) or (parameter and parameter.floating):
            try:
                with np.errstate(over="raise"):
                    message.floating = np.array(given, f"f{max(width, 2)}").tobytes()
            except ArithmeticError:
                raise InvalidArgument(f"a number does not fit the kernel's float{8 * width} parameter") from None
        elif -(1 << 8 * width - 1) <= given < 1 << 8 * width:
            message.integer = given.to_bytes(width, "little", signed=given < 0)
        else:
            raise InvalidArgument(f"{given} does not fit the kernel's {8 * width}-bit parameter")
    else:
        raise InvalidArgument(f"a kernel takes buffers, numbers and LocalMemory, not a {type(given).__name__}")
