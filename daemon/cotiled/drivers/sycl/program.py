"""Programs, and launches whose arguments are laid out once as the runtime takes them."""

import ctypes
import math
import struct
from collections.abc import Sequence
from ctypes import c_int, c_size_t, c_void_p
from pathlib import Path

from cotile_proto.errors import CompileError, InvalidArgument
from cotile_proto.v1.model_pb2 import Record
from cotiled.drivers.base import KernelArgument, LocalMemory, Operation, Program
from cotiled.drivers.memory import Memory, TensorRef
from cotiled.drivers.spec import CANNOT_BUILD
from cotiled.drivers.sycl import modules, native
from cotiled.drivers.sycl.build_log import build_log
from cotiled.drivers.sycl.commands import Command, Deferred
from cotiled.drivers.sycl.context import Context
from cotiled.drivers.sycl.memory import DeviceMemory
from cotiled.drivers.sycl.offsets import with_offsets

# dpctl is compiled with SYCL's promise that ids fit an int.
MOST_ITEMS = 2**31 - 1


class SyclLaunch(Command):
    def __init__(
        self,
        name: str,
        kernel: native.Kernel,
        global_range: Sequence[int],
        local_range: Sequence[int],
        arguments: Sequence[KernelArgument],
    ) -> None:
        self.what, self.head = f"to launch {name}, which may declare too much local memory", (kernel,)
        #: What `values` points to.
        self._held: list[object] = []
        count = len(arguments)
        values, kinds = (c_void_p * count)(), (c_int * count)()
        for index, argument in enumerate(arguments):
            values[index], kinds[index] = self._bind(argument)
        # SYCL's last dimension is OpenCL's first.
        ranges = [(c_size_t * 3)(*reversed(sizes)) for sizes in (global_range, local_range) if sizes]
        self.function = native.submit_nd_range if local_range else native.submit_range
        self.rest = (values, kinds, c_size_t(count), *ranges, c_size_t(len(global_range)))

    def _bind(self, argument: KernelArgument) -> tuple[int | None, int]:
        if isinstance(argument, Memory):
            assert isinstance(argument, DeviceMemory)
            return argument.address, native.POINTER_ARGUMENT
        if isinstance(argument, TensorRef):
            return argument.memory.address + argument.offset, native.POINTER_ARGUMENT
        if argument is None:
            return None, native.POINTER_ARGUMENT
        if isinstance(argument, bytes):
            self._held.append(raw := native.raw_argument(argument, len(argument)))
            return raw.value, native.RAW_ARGUMENT
        if isinstance(argument, LocalMemory):
            self._held.append(local := native.work_group_memory(argument.size))
            return local.value, native.LOCAL_ARGUMENT
        self._held.append(scalar := ctypes.create_string_buffer(argument.tobytes(), 8))
        return ctypes.addressof(scalar), native.SCALAR_ARGUMENTS[argument.itemsize]


class SyclProgram(Program):
    def __init__(self, context: Context, folder: Path, record: Record) -> None:
        device, self._context, self._module = context.device, context, (folder / record.main).read_bytes()
        self._names = [kernel.name for kernel in record.kernels]
        self._options = record.options.build_options.encode()
        self._kernels = self._build(self._module)
        self._kernels_with_offsets: dict[str, native.Kernel] = {}
        self._required = {kernel.name: tuple(kernel.required_local) for kernel in record.kernels}
        self._most_in_group = {name: native.work_group_size(kernel) for name, kernel in self._kernels.items()}
        self._most_sizes: tuple[int, ...] = tuple(reversed(device.max_work_item_sizes3d))
        self._most_local_bytes: int = device.local_mem_size

    def _build(self, module: bytes) -> dict[str, native.Kernel]:
        context, options = self._context, self._options
        if (kernels := modules.build(context, module, self._names, options)) is None:
            context.check()
            log = build_log(context, module, options)
            raise CompileError(
                f"{context.name} {CANNOT_BUILD}. Look for a function that is declared but not "
                "defined, or for a type or an extension that the device lacks" + (log and f". Its driver says:\n{log}")
            )
        return kernels

    def prepare(
        self,
        kernel: str,
        global_range: Sequence[int],
        local_range: Sequence[int],
        arguments: Sequence[KernelArgument],
        offset: Sequence[int] = (),
    ) -> Operation:
        if math.prod(global_range) > MOST_ITEMS:
            raise InvalidArgument(
                f"the global range {tuple(global_range)} has more than {MOST_ITEMS} items; "
                "split the launch, or let each work-item do more"
            )
        local_range = local_range or self._required[kernel][: len(global_range)]
        if local_range:
            self._check_group(kernel, tuple(global_range), tuple(local_range))
        local_bytes = [argument.size for argument in arguments if isinstance(argument, LocalMemory)]
        if 0 in local_bytes or sum(local_bytes) > self._most_local_bytes:
            raise InvalidArgument(
                f"{kernel} is given local memory of {local_bytes} bytes; each must be at least 1, "
                f"and this device has {self._most_local_bytes} in all"
            )
        if not any(offset):
            return SyclLaunch(kernel, self._kernels[kernel], global_range, local_range, arguments)
        if any(start + size > MOST_ITEMS for start, size in zip(offset, global_range, strict=True)):
            raise InvalidArgument(f"with the offset {tuple(offset)}, a global id would pass {MOST_ITEMS}")
        arguments = [*arguments, struct.pack("<4Q", *[*offset, 0, 0, 0][:4])]
        return Deferred(lambda: SyclLaunch(kernel, self._with_offset(kernel), global_range, local_range, arguments))

    def _with_offset(self, kernel: str) -> native.Kernel:
        self._kernels_with_offsets = self._kernels_with_offsets or self._build(with_offsets(self._module))
        return self._kernels_with_offsets[kernel]

    def _check_group(self, kernel: str, whole: tuple[int, ...], group: tuple[int, ...]) -> None:
        too_long = any(size > most for size, most in zip(group, self._most_sizes, strict=False))
        if too_long or math.prod(group) > self._most_in_group[kernel]:
            raise InvalidArgument(
                f"the local range {group} is too large: on this device a work-group of {kernel} has at most "
                f"{self._most_in_group[kernel]} items, and at most {self._most_sizes} along the dimensions"
            )
        if 0 in group or any(size % part for size, part in zip(whole, group, strict=True)):
            raise InvalidArgument(f"the global range {whole} must be a multiple of the local range {group}")
