"""What holds of a graph's values in every run that succeeds, and whose inputs are as declared.

A size is a number, or an expression in the inputs' sizes. Sizes that are equal here are equal in the run.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Integers(NamedTuple):
    """A scalar or a short vector that follows from the inputs' shapes."""

    element_type: int
    is_scalar: bool
    elements: tuple[Hashable, ...]


@dataclass(frozen=True)
class Facts:
    shapes: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    integers: dict[str, Integers] = field(default_factory=dict)
    #: Those inside each If, by its first output and the name of the branch.
    branches: dict[tuple[str, str], "Facts"] = field(default_factory=dict)
