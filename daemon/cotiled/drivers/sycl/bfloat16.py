"""Checks that a device's compiler knows SPIR-V's bfloat16 type. Intel's of 2022 takes it for half, and says nothing."""

import struct

import numpy as np

from cotile_proto.errors import Unsupported
from cotiled.drivers.sycl import commands, modules
from cotiled.drivers.sycl.context import Context
from cotiled.drivers.sycl.memory import DeviceMemory
from cotiled.drivers.sycl.program import SyclLaunch

_HEADER_BYTES, _CAPABILITY, _BFLOAT16_TYPE = 20, 17, 5116
#: In bfloat16 these bits are 1.0, and in half 1.875.
_ONE = 0x3F80


def _text(text: bytes) -> tuple[int, ...]:
    padded = text + bytes(4 - len(text) % 4)
    return struct.unpack(f"<{len(padded) // 4}I", padded)


def _probe_module() -> bytes:
    """`kernel void widen(global __bf16 *x, global float *y) { *y = *x; }`"""
    void, narrow, wide, narrows, wides, signature, kernel, x, y, label, loaded, widened, bound = range(1, 14)
    instructions = (
        *((_CAPABILITY, capability) for capability in (4, 6, _BFLOAT16_TYPE)),  # Addresses and Kernel first
        (10, *_text(b"SPV_KHR_bfloat16")),  # OpExtension
        (14, 2, 2),  # OpMemoryModel Physical64 OpenCL
        (15, 6, kernel, *_text(b"widen")),  # OpEntryPoint Kernel
        (19, void),  # OpTypeVoid
        (22, narrow, 16, 0),  # OpTypeFloat, with the encoding that an old compiler ignores
        (22, wide, 32),
        (32, narrows, 5, narrow),  # OpTypePointer CrossWorkgroup
        (32, wides, 5, wide),
        (33, signature, void, narrows, wides),  # OpTypeFunction
        (54, void, kernel, 0, signature),  # OpFunction
        (55, narrows, x),  # OpFunctionParameter
        (55, wides, y),
        (248, label),  # OpLabel
        (61, narrow, loaded, x),  # OpLoad
        (115, wide, widened, loaded),  # OpFConvert
        (62, y, widened),  # OpStore
        (253,),  # OpReturn
        (56,),  # OpFunctionEnd
    )
    words = [0x07230203, 0x10000, 0, bound, 0]
    for opcode, *operands in instructions:
        words += [(len(operands) + 1) << 16 | opcode, *operands]
    return struct.pack(f"<{len(words)}I", *words)


def _is_used(module: bytes) -> bool:
    """Whether it is among the capabilities, which a module starts with."""
    for start in range(_HEADER_BYTES, len(module) - 7, 8):
        opcode, _, capability = struct.unpack_from("<HHI", module, start)
        if opcode != _CAPABILITY:
            break
        if capability == _BFLOAT16_TYPE:
            return True
    return False


def check(context: Context, module: bytes) -> None:
    """Raises Unsupported if the module uses bfloat16, and the device does not widen one rightly."""
    # A device that cannot build the probe refuses the module too, and gives its own reason.
    if _is_used(module) and (seen := _widened(context, _ONE)) not in (None, 1):
        raise Unsupported(
            f"the compiler in the driver of {context.name} does not know bfloat16, and reads 1.0 as {seen}; "
            "update the driver, or compute in float or half"
        )


def _widened(context: Context, bits: int) -> float | None:
    """None if the device cannot build the probe."""
    cell = np.array([bits], np.uint32).view(np.uint8)
    if not (kernels := modules.build(context, _probe_module(), ["widen"])):
        context.check()
        return None
    memory = DeviceMemory(context, cell.size)
    try:
        memory.write(0, cell)
        launch = SyclLaunch("widen", kernels["widen"], (1,), (), [memory, memory])
        context.finish(commands.submit(context, context.transfers, launch, ()))
        memory.read(0, cell)
    finally:
        memory.free()
    return float(cell.view(np.float32)[0])
