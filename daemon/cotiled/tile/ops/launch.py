"""Kernel launches."""

import numpy as np

from cotile_proto import launches
from cotile_proto.errors import InvalidArgument
from cotile_proto.text import listed
from cotile_proto.v1.model_pb2 import Kernel
from cotile_proto.v1.tile_pb2 import Launch
from cotiled.drivers.base import KernelArgument, LocalMemory, Operation, Stream
from cotiled.tile.memory.buffer import Buffer
from cotiled.tile.memory.handles import BufferTable
from cotiled.tile.ops.command import PreparedCommand
from cotiled.tile.ops.shape_plan import ModelHandle
from cotiled.tile.scheduling.loop import unlocked


class PreparedLaunch(PreparedCommand):
    """A Launch message, checked against the kernel's signature."""

    kind = "launch"
    buffers: list[Buffer]

    def __init__(self, message: Launch, handle: ModelHandle, buffers: BufferTable) -> None:
        self.handle, model = handle, handle.model
        if model.program is None or message.kernel not in model.kernels:
            raise InvalidArgument(f"there is no kernel {message.kernel!r}; the program has {listed(model.kernels)}")
        launches.check_launch(kernel := model.kernels[message.kernel], message)
        self.buffers, self.kernels, self.prints = [], (kernel.name,), kernel.prints
        arguments = [self._argument(kernel, *each, buffers) for each in enumerate(message.arguments)]
        whole, local = tuple(message.global_range), tuple(message.local_range)
        self._launch = model.program.prepare(message.kernel, whole, local, arguments, tuple(message.global_offset))
        # An integer argument is often a loop's count, so launches are timed by its order of magnitude.
        scale = [int(value).bit_length() for value in arguments if isinstance(value, np.integer)]
        self.cost = model.cost((message.kernel, whole, *scale))

    @unlocked
    def operation(self, stream: Stream) -> Operation:
        return self._launch

    def _argument(self, kernel: Kernel, index: int, argument: Launch.Argument, buffers: BufferTable) -> KernelArgument:
        match argument.WhichOneof("kind"):
            case "buffer":
                self.buffers.append(buffers[argument.buffer])
                launches.check_pointer(kernel, index, 0, dense=True, writable=argument.buffer not in buffers.read_only)
                return self.buffers[-1].memory
            case "tensor":
                view = buffers.view(argument.tensor, stays=True)
                writable = argument.tensor.buffer.handle not in buffers.read_only
                launches.check_pointer(kernel, index, view.start, dense=view.dense, writable=writable)
                self.buffers.append(view.buffer)
                return view.ref._replace(offset=view.start)
            case "integer" | "floating" as kind:
                data = argument.integer or argument.floating
                scalar: np.generic = np.frombuffer(data, f"<{'u' if kind == 'integer' else 'f'}{len(data)}")[0]
                return scalar
            case "local_bytes":
                return LocalMemory(argument.local_bytes)
            case "value":
                return argument.value
            case "null":
                return None
        raise InvalidArgument(f"{launches.label(kernel, index)} is a parameter, which only a command list can have")
