"""The table that list kernels read, on either target: 64-bit words in three parts.

1. The `TableHeader`.
2. The plan's shared words.
3. Columns with a word for each item: the number of its first piece, its length, then the plan's columns.
"""

from __future__ import annotations

from fuselet.codegen.builder import Pointer, Value, Variable
from fuselet.loops.lists import Argument, ListPlan, ListStage
from fuselet.loops.plan import Kernel
from fuselet.records import NamedTuple

WORD = 8
FIXED_COLUMNS = 2


class TableHeader(NamedTuple):
    items: int
    pieces: int
    scratch: int


class ListKernel(NamedTuple):
    """On CUDA a block of `threads` takes each piece or item. On the CPU, a thread pays from `grain` of work.

    That work is counted in elements if the stage is over pieces, and otherwise in items.
    """

    kernel: Kernel
    threads: int = 1
    grain: int = 1


def table_words(plan: ListPlan, items: int) -> int:
    return len(TableHeader._fields) + plan.shared + (FIXED_COLUMNS + plan.columns) * items


def kernel_name(stage: ListStage) -> str:
    return f"foreach_{stage.nest.kind}" if stage.over == "pieces" else "foreach_items"


class TableReader:
    """A kernel's view of the table."""

    def __init__(self, words: Pointer, plan: ListPlan) -> None:
        self._fn, self._plan = words.fn, plan
        self.items, self.pieces, self._scratch = ((words + n).load() for n in range(len(TableHeader._fields)))
        self._shared = words + len(TableHeader._fields)
        self._columns = self._shared + plan.shared

    def first_piece(self, item: Value) -> Value:
        return (self._columns + item).load()

    def length(self, item: Value) -> Value:
        return (self._columns + (self.items + item)).load()

    def piece_count(self, item: Value) -> Value:
        return (self.length(item) + (self._plan.piece - 1)) >> (self._plan.piece.bit_length() - 1)

    def item_of(self, piece: Value) -> Value:
        """The last item that starts at or before `piece`, found by bisection."""
        low, left = Variable(self.items.like(0)), Variable(self.items)
        with self._fn.repeat(lambda: left.value > 1, low, left):
            half = left.value >> 1
            middle = low.value + half
            low.value = (self.first_piece(middle) <= piece).select(middle, low.value)
            left.value = left.value - half
        return low.value

    def params(self, stage: ListStage, item: Value) -> list[Value]:
        return [self._param(argument, item) for argument in stage.arguments]

    def _param(self, argument: Argument, item: Value) -> Value:
        source, position = argument
        match source:
            case "number":
                return self._fn.constant(position)
            case "shared":
                return (self._shared + position).load()
            case "column":
                return (self._columns + (self.items * (FIXED_COLUMNS + position) + item)).load()
            case "length":
                return self.length(item)
            case "pieces":
                return self.piece_count(item)
            case "saved":
                return self._scratch + (item * self._plan.saved + position) * WORD
        before = self.items * self._plan.saved + self.pieces * position
        return self._scratch + (before + self.first_piece(item)) * WORD
