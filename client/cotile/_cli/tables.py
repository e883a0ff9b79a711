"""Lays a table out for a terminal's width. No name is ever broken or cut."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from cotile_proto.terminal import wrap
from cotile_proto.text import printable

_GAP = 2
#: The last column's text is wrapped, but to no less than this.
_NARROWEST_TEXT = 20


class Table:
    """A column whose heading ends in ">" is aligned right.

    Where the table is too wide, its longest cells stand out of their columns, and such a row goes on in the next line.
    """

    def __init__(self, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        self._right = [column.endswith(">") for column in columns]
        self._headings = [column.rstrip(">") for column in columns]
        self._rows = [[printable("-" if cell in (None, "") else str(cell)) for cell in row] for row in rows]

    def lay_out(self, width: int) -> list[list[str]]:
        """The lines of the headings, and then those of each row."""
        sizes, starts, start = self._sizes(width), [], 0
        for size in sizes:
            starts.append(start := _GAP if start and start + size > width else start)
            start += size + _GAP
        return [self._lines(row, starts, sizes, width) for row in (self._headings, *self._rows)]

    def _sizes(self, width: int) -> list[int]:
        """The columns' widths, which hold as many of the cells as they can."""
        columns = [list(map(cell_len, column)) for column in zip(self._headings, *self._rows, strict=True)]
        if not self._right[-1]:
            columns[-1][1:] = [min(size, _NARROWEST_TEXT) for size in columns[-1][1:]]
        for longest in sorted({size for column in columns for size in column}, reverse=True):
            sizes = [
                max([heading, *(size for size in cells if right or size <= longest)])
                for (heading, *cells), right in zip(columns, self._right, strict=True)
            ]
            if sum(sizes) + _GAP * (len(sizes) - 1) <= width:
                break
        return sizes

    def _lines(self, row: Sequence[str], starts: Sequence[int], sizes: Sequence[int], width: int) -> list[str]:
        lines = [""]
        for cell, start, size, right in zip(row, starts, sizes, self._right, strict=True):
            start += right * (size - cell_len(cell))
            parts = wrap(cell, width - start) if start == starts[-1] else [cell]
            if start + max(map(cell_len, parts)) > width:
                start = min(start, _GAP)
                parts = wrap(cell, width - start)
                start *= start + max(map(cell_len, parts)) <= width
            for part in parts:
                if lines[-1] and cell_len(lines[-1]) + _GAP > start:
                    lines.append("")
                lines[-1] += " " * (start - cell_len(lines[-1])) + part
        return [line.rstrip() for line in lines]
