"""Sizes as sympy expressions, and their translation for the inference library and into Formulas."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import onnx_ir as ir
import sympy

from cotile_proto.v1.model_pb2 import Formula

Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

#: Each level is two protobuf messages, and protobuf reads no more than 100 inside one another.
_DEEPEST = 36
_LONGEST = 1000
_SYMBOL = re.compile(r"\b[a-z_]+\d+\b")
_FOLDS = {sympy.Min: Formula.MIN, sympy.Max: Formula.MAX, sympy.Mod: Formula.MODULO}


class Sizes:
    """The sizes of one model. A symbol that stands for no input axis depends on the data."""

    def __init__(self, axes: Mapping[str, Formula]) -> None:
        self._axes = axes
        self._unknowns = 0
        self._by_text: dict[str, Size] = {}
        self._dims: dict[Size, ir.SymbolicDim] = {}
        self._formulas: dict[Size, Formula] = {}
        self._broadcasts: dict[Size, frozenset[Size]] = {}
        #: Those that are some tensor's dimension, and so are not negative in any run that succeeds.
        self.extents: set[Size] = set()

    def unknown(self) -> Size:
        self._unknowns += 1
        return self.read(f"unknown{self._unknowns}")

    def read(self, dim: int | str | ir.SymbolicDim | None) -> Size:
        """Parses the library's dimension. All symbols are ours or the library's, so no model text is parsed."""
        if isinstance(dim, int):
            return sympy.Integer(dim)
        text = dim.value if isinstance(dim, ir.SymbolicDim) else dim
        if not text or len(text) > _LONGEST:
            return self.unknown()
        if text not in self._by_text:
            names = {
                name: self._by_text.get(name, sympy.Symbol(name, integer=True, nonnegative=True))
                for name in _SYMBOL.findall(text)
            }
            self._by_text[text] = names[text] if text in names else sympy.parse_expr(text, names)
        return self._by_text[text]

    def write(self, size: Size) -> int | ir.SymbolicDim:
        """Converts a size for the library. Min and Max get an alias, or it would simplify Min(1, n) away."""
        if size.is_Integer:
            return int(size)
        if size not in self._dims:
            text = f"alias{len(self._dims)}" if size.has(sympy.Min, sympy.Max) else str(size)
            self._dims[size] = ir.SymbolicDim(text)
            self._by_text[text] = size if len(str(size)) <= _LONGEST else self.unknown()
        return self._dims[size]

    def natural(self, size: Size) -> bool:
        return size in self.extents or bool(size.is_nonnegative)

    def broadcast(self, shapes: Iterable[Shape]) -> Shape:
        shapes = list(shapes)
        axes = range(-max(map(len, shapes)), 0)
        return tuple(self._widest({shape[axis] for shape in shapes if -axis <= len(shape)}) for axis in axes)

    def _widest(self, sizes: set[Size]) -> Size:
        sizes = {part for size in sizes for part in self._broadcasts.get(size, [size]) if part != 1}
        if fixed := [size for size in sizes if size.is_Integer]:
            return max(fixed)
        for size in sorted(sizes, key=sympy.default_sort_key):
            # One that is 1 whenever another is, as Min(512, n) is to n, never decides the result.
            if any(other != size and size.subs(other, 1) == 1 for other in sizes):
                sizes.remove(size)
        if len(sizes) <= 1:
            return sizes.pop() if sizes else sympy.Integer(1)
        widest = sympy.Max(*sizes) * sympy.Min(1, *sizes)
        self._broadcasts[widest] = frozenset(sizes)
        return widest

    def formula(self, size: Size) -> Formula:
        if size not in self._formulas:
            try:
                self._formulas[size] = self._convert(size, _DEEPEST)
            except ValueError:
                self._formulas[size] = Formula()
        return self._formulas[size]

    def _convert(self, size: Size, room: int) -> Formula:
        """Makes a Formula. Raises ValueError for what depends on the data, is no whole number, or nests too deeply."""

        def fold(operator: Formula.Operator.ValueType, operands: Iterable[Size]) -> Formula:
            converted = [self._convert(operand, room - 1) for operand in operands]
            return Formula(operation=Formula.Operation(operator=operator, operands=converted))

        if size.is_Integer:
            return Formula(constant=int(size))
        if size.is_Symbol and size.name in self._axes:
            return self._axes[size.name]
        if room and size.is_Add:
            return fold(Formula.ADD, size.args)
        if room and size.is_Mul:
            return fold(Formula.MULTIPLY, size.args)
        if room and size.is_Pow and size.exp.is_Integer and 0 < size.exp < 8:
            return fold(Formula.MULTIPLY, [size.base] * int(size.exp))
        if room and size.func in _FOLDS:
            return fold(_FOLDS[size.func], size.args)
        if room and size.func in (sympy.floor, sympy.ceiling):
            above, below = size.args[0].as_numer_denom()
            rounding = below - 1 if size.func is sympy.ceiling else 0
            return fold(Formula.FLOOR_DIVIDE, [above + rounding, below])
        raise ValueError(size)
