"""Plans of kernels that run over all the items of some lists at once.

Each item is cut into pieces of one fixed size, so that the order of its sums follows from its length alone.
Two kinds of stage take turns. One over *pieces* maps elements, and leaves a partial result of each reduction
for each piece. One over *items* combines those, and computes whatever else an item has only one of.

All stages read one table. Each item has a row there, with a word for each of the plan's columns.
"""

from __future__ import annotations

from typing import Literal

from fuselet.loops.nest import Nest
from fuselet.records import NamedTuple


class Argument(NamedTuple):
    """Where a nest's parameter comes from. `saved` and `partials` are addresses in the scratch memory."""

    source: Literal["number", "shared", "column", "length", "pieces", "saved", "partials"]
    position: int = 0


class ListStage(NamedTuple):
    over: Literal["pieces", "items"]
    nest: Nest
    arguments: tuple[Argument, ...]


class ListPlan(NamedTuple):
    """Pure structure. The scratch memory has `saved` words for each item and `partials` for each piece."""

    stages: tuple[ListStage, ...]
    piece: int
    shared: int
    columns: int
    saved: int
    partials: int
