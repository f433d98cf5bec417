"""The arguments of product and scatter kernels: nested tuples of sizes in a plan, values in a kernel.

Each number in them, symbolic or not, is a parameter. Everything else, such as a dtype, a bool or None, is
part of the code. The plan and the kernel thus use the same names, and cannot disagree on an order.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from fuselet.ir.reals import Number, Real
from fuselet.ir.sizes import Polynomial

Word = Any
"""A `Size` in a plan, and an int64 `Value` in a kernel."""

Tree = TypeVar("Tree")


@dataclass(frozen=True)
class Static(Generic[Tree]):
    """A part of the code, though it has numbers in it."""

    value: Tree


def replace(tree: Tree, word: Callable[[Number], object]) -> Tree:
    """`tree` with `word(size)` in place of each size, taken in a fixed order."""
    result: Any = tree
    if isinstance(tree, tuple):
        result = tuple.__new__(type(tree), [replace(part, word) for part in tree])
    elif type(tree) in (int, float) or isinstance(tree, Polynomial | Real):
        result = word(result)
    return result  # type: ignore[no-any-return]


def split(tree: Tree) -> tuple[Tree, list[Number]]:
    """What the code depends on, which has 0 for every size, and the parameters."""
    params: list[Number] = []

    def take(size: Number) -> int:
        params.append(size)
        return 0

    return replace(tree, take), params
