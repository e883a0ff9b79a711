"""Sizes as sympy expressions, and their translation for the inference library and into Formulas."""

import itertools
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import onnx_ir as ir
import sympy

from cotile_proto.v1.model_pb2 import Formula

Size: TypeAlias = Any
Shape: TypeAlias = tuple[Size, ...]

#: Each level is two protobuf messages, and protobuf reads no more than 100 inside one another.
_DEEPEST = 36
_LONGEST = 1000
#: The most terms of an expression that sympy is given again, and the most bytes of a Formula.
#: They bound the work for each node, so the analysis grows in proportion to the graph.
_MOST_TERMS, _MOST_BYTES = 12, 32 << 10
#: The most different sizes that one axis may be broadcast from.
_WIDEST = 4
_SYMBOL = re.compile(r"\b[a-z_]+\d+\b")
_FOLDS = {sympy.Min: Formula.MIN, sympy.Max: Formula.MAX, sympy.Mod: Formula.MODULO}


class Sizes:
    """The sizes of one model. A symbol stands for an input axis or a long expression, or else depends on the data."""

    def __init__(self, axes: Mapping[str, Formula]) -> None:
        #: The formula of each symbol that has one, and how deeply it nests.
        self._symbols = {name: (formula, 0) for name, formula in axes.items()}
        self._shortened: dict[Size, Size] = {}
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

    def shorten(self, size: Size) -> Size:
        """Replaces a long expression by a symbol. So too any that depends on the data, however short."""
        if size.is_Atom:
            return size
        if size not in self._shortened:
            terms = [*itertools.islice(sympy.preorder_traversal(size), _MOST_TERMS + 1)]
            if len(terms) <= _MOST_TERMS and all(term.name in self._symbols for term in terms if term.is_Symbol):
                self._shortened[size] = size
            else:
                name = f"long{len(self._shortened)}"
                symbol = sympy.Symbol(name, integer=True, nonnegative=self.natural(size) or None)
                self._shortened[size] = self._by_text[name] = symbol
                if size in self._broadcasts:
                    self._broadcasts[symbol] = self._broadcasts[size]
                with suppress(ValueError):
                    self._symbols[name] = self._convert(size)
        return self._shortened[size]

    def is_known(self, size: Size) -> bool:
        """Whether a shortened size follows from the inputs' shapes."""
        return not size.is_Symbol or size.name in self._symbols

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
        if len(sizes) > _WIDEST:
            return self.unknown()
        if len(sizes) > 1 and not all(map(self.is_known, sizes)):
            return self.unknown()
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
                self._formulas[size] = self._convert(size)[0]
            except ValueError:
                self._formulas[size] = Formula()
        return self._formulas[size]

    def _convert(self, size: Size) -> tuple[Formula, int]:
        """Makes a Formula, and gives its depth.

        Raises ValueError for what depends on the data, is no whole number, or is too large for a message.
        """

        def fold(operator: Formula.Operator.ValueType, operands: Iterable[Size]) -> tuple[Formula, int]:
            formulas, depths = zip(*map(self._convert, operands), strict=True)
            if max(depths) >= _DEEPEST or sum(formula.ByteSize() for formula in formulas) > _MOST_BYTES:
                raise ValueError("the formula is too large")
            return Formula(operation=Formula.Operation(operator=operator, operands=formulas)), max(depths) + 1

        if size.is_Integer:
            return Formula(constant=int(size)), 0
        if size.is_Symbol and size.name in self._symbols:
            return self._symbols[size.name]
        if size.is_Add:
            return fold(Formula.ADD, size.args)
        if size.is_Mul:
            return fold(Formula.MULTIPLY, size.args)
        if size.is_Pow and size.exp.is_Integer and 0 < size.exp < 8:
            return fold(Formula.MULTIPLY, [size.base] * int(size.exp))
        if size.func in _FOLDS:
            return fold(_FOLDS[size.func], size.args)
        if size.func in (sympy.floor, sympy.ceiling):
            above, below = size.args[0].as_numer_denom()
            rounding = below - 1 if size.func is sympy.ceiling else 0
            return fold(Formula.FLOOR_DIVIDE, [above + rounding, below])
        raise ValueError("the size has no formula")
