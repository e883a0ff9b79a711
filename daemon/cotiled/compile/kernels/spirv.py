"""Reads what cotile needs to know of a SPIR-V module, from bytes that may be anything.

It is no validator. It catches what a driver would load without complaint and then run wrongly, such as a
module that was cut short.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import TypeAlias

from cotile_proto.errors import InvalidModel
from cotile_proto.v1.model_pb2 import Kernel

_MAGIC = b"\x03\x02\x23\x07"
_HEADER_WORDS = 5
_KERNEL_MODEL, _PHYSICAL_64, _LOCAL_SIZE, _BY_VALUE, _IMPORT = 6, 2, 17, 2, 1
_PARAMETER_ATTRIBUTE, _LINKAGE = 38, 41
_POINTERS = {0: Kernel.Parameter.BUFFER, 4: Kernel.Parameter.LOCAL, 5: Kernel.Parameter.BUFFER}
# Intel's conversions and arithmetic, then Khronos's type, dot product and matrices.
_BFLOAT16_CAPABILITIES = frozenset({6115, 6226, 5116, 5117, 5118})

_Words: TypeAlias = Sequence[int]


class _Op(IntEnum):
    NAME = 5
    EXTENSION = 10
    MEMORY_MODEL = 14
    ENTRY_POINT = 15
    EXECUTION_MODE = 16
    CAPABILITY = 17
    TYPE_INT = 21
    TYPE_FLOAT = 22
    TYPE_POINTER = 32
    FUNCTION = 54
    FUNCTION_PARAMETER = 55
    FUNCTION_END = 56
    FUNCTION_CALL = 57
    VARIABLE = 59
    DECORATE = 71
    GROUP_DECORATE = 74
    TYPE_UNTYPED_POINTER = 4417


@dataclass(frozen=True)
class Module:
    #: The tool that wrote it, in Khronos's registry: 6 is the translator, 43 LLVM's back-end.
    generator_id: int
    extensions: frozenset[str]
    capabilities: frozenset[int]
    uses_bfloat16: bool
    kernels: tuple[Kernel, ...]


def is_spirv(data: bytes) -> bool:
    return data[:4] in (_MAGIC, _MAGIC[::-1])


def read_module(data: bytes) -> Module:
    """Raises InvalidModel, and nothing else, for what is not a whole module of kernels."""
    if not is_spirv(data):
        raise InvalidModel("this is not SPIR-V: it does not begin with the magic number 0x07230203")
    if not data.startswith(_MAGIC):
        raise InvalidModel("the SPIR-V module is big-endian; swap the bytes of each 32-bit word")
    if len(data) % 4 or len(data) < 4 * _HEADER_WORDS:
        raise _damaged("it ends inside its header or inside a word")
    words = struct.unpack(f"<{len(data) // 4}I", data)
    reader = _Reader()
    for opcode, operands in _instructions(words):
        reader.take(opcode, operands)
    return reader.finish(generator_id=words[2] >> 16)


def _damaged(how: str) -> InvalidModel:
    return InvalidModel(f"the SPIR-V module is damaged or cut short: {how}; generate or copy it again")


def _instructions(words: _Words) -> Iterator[tuple[int, _Words]]:
    start = _HEADER_WORDS
    while start < len(words):
        length, opcode = divmod(words[start], 1 << 16)
        if not 0 < length <= len(words) - start:
            raise _damaged(f"the instruction at byte {4 * start} has an impossible length")
        yield opcode, words[start + 1 : start + length]
        start += length


def _string(words: _Words) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode(errors="replace")


class _Reader:
    """What the instructions have declared so far, by id."""

    def __init__(self) -> None:
        self.extensions: set[str] = set()
        self.capabilities: set[int] = set()
        self.addressing: int | None = None
        self.entry_points: dict[str, int] = {}
        self.shaders = False
        self.names: dict[int, str] = {}
        self.imports: list[str] = []
        self.local_sizes: dict[int, _Words] = {}
        self.by_value: set[int] = set()
        self.types: dict[int, Kernel.Parameter] = {}
        #: Each function's parameters, as (type, id).
        self.functions: dict[int, list[tuple[int, int]]] = {}
        self.open_function: list[tuple[int, int]] | None = None
        self.variables: set[int] = set()
        #: The functions and variables that are called, imported or exported.
        self.named: set[int] = set()

    def take(self, opcode: int, operands: _Words) -> None:
        match opcode, operands:
            case _Op.CAPABILITY, [capability]:
                self.capabilities.add(capability)
            case _Op.EXTENSION, text:
                self.extensions.add(_string(text))
            case _Op.MEMORY_MODEL, [addressing, _]:
                self.addressing = addressing
            case _Op.ENTRY_POINT, [model, function, *text] if model == _KERNEL_MODEL:
                self.entry_points[_string(text)] = function
            case _Op.ENTRY_POINT, _:
                self.shaders = True
            case _Op.EXECUTION_MODE, [function, mode, x, y, z] if mode == _LOCAL_SIZE:
                self.local_sizes[function] = (x, y, z)
            case _Op.NAME, [target, *text]:
                self.names[target] = _string(text)
            case _Op.DECORATE, [target, *how] if how == [_PARAMETER_ATTRIBUTE, _BY_VALUE]:
                self.by_value.add(target)
            case _Op.GROUP_DECORATE, [group, *targets] if group in self.by_value:
                self.by_value.update(targets)
            case _Op.DECORATE, [target, decoration, *text, linkage] if decoration == _LINKAGE:
                self.named.add(target)
                if linkage == _IMPORT:
                    self.imports.append(_string(text))
            case _Op.VARIABLE, [_, result, *_]:
                self.variables.add(result)
            case _Op.TYPE_INT, [result, bits, _] if bits in (8, 16, 32, 64):
                self.types[result] = Kernel.Parameter(width=bits // 8)
            # A third operand names an encoding other than IEEE's, which no launch can pass.
            case _Op.TYPE_FLOAT, [result, bits] if bits in (16, 32, 64):
                self.types[result] = Kernel.Parameter(width=bits // 8, floating=True)
            case _Op.TYPE_POINTER | _Op.TYPE_UNTYPED_POINTER, [result, storage, *_] if storage in _POINTERS:
                self.types[result] = Kernel.Parameter(kind=_POINTERS[storage])
            case _Op.FUNCTION, [_, result, _, _] if self.open_function is None:
                self.open_function = self.functions[result] = []
            case _Op.FUNCTION_PARAMETER, [of_type, result] if self.open_function is not None:
                self.open_function.append((of_type, result))
            case _Op.FUNCTION_END, [] if self.open_function is not None:
                self.open_function = None
            case _Op.FUNCTION | _Op.FUNCTION_PARAMETER | _Op.FUNCTION_END, _:
                raise _damaged("its functions do not begin and end in turn")
            case _Op.FUNCTION_CALL, [_, _, function, *_]:
                self.named.add(function)

    def finish(self, generator_id: int) -> Module:
        if self.shaders and not self.entry_points:
            raise InvalidModel(
                "the SPIR-V module holds shaders for Vulkan or OpenGL, not kernels; "
                "send OpenCL C, or SPIR-V for the target spirv64"
            )
        if self.addressing is None:
            raise _damaged("it declares no memory model")
        if self.open_function is not None:
            raise _damaged("its last function has no end")
        if not self.functions.keys() >= {*(self.named - self.variables), *self.entry_points.values()}:
            raise _damaged("it lacks a function that it names")
        if not self.entry_points:
            raise InvalidModel("the program has no kernel; mark at least one function with `kernel`")
        if self.addressing != _PHYSICAL_64:
            raise InvalidModel("the SPIR-V module's pointers are not 64-bit; generate it for the target spirv64")
        # LLVM's back-end leaves Intel's conversions as calls, with no extension or capability to show.
        named = any("bfloat16" in name or "BF16" in name for name in (*self.extensions, *self.imports))
        return Module(
            generator_id=generator_id,
            extensions=frozenset(self.extensions),
            capabilities=frozenset(self.capabilities),
            uses_bfloat16=named or not _BFLOAT16_CAPABILITIES.isdisjoint(self.capabilities),
            kernels=tuple(self._kernel(name, function) for name, function in self.entry_points.items()),
        )

    def _kernel(self, name: str, function: int) -> Kernel:
        kernel = Kernel(name=name, required_local=self.local_sizes.get(function, ()))
        for of_type, result in self.functions[function]:
            parameter = kernel.parameters.add(kind=Kernel.Parameter.OTHER)
            if of_type in self.types and result not in self.by_value:
                parameter.CopyFrom(self.types[of_type])
            parameter.name = self.names.get(result, "")
        return kernel
