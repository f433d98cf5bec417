"""Sums of squares of widened floats. Widening is their slow part, so they are first tried in float32."""

from __future__ import annotations

from fuselet.codegen.squares import narrow_root
from fuselet.loops.nest import Nest
from fuselet.targets.cpu.emit.reduction_loop import Pass, Sum


def narrowed(nest: Nest, each: Pass) -> tuple[Pass, dict[int, Pass]]:
    """The pass to try, and by the position of each sum that it narrows, a pass that does that sum exactly."""
    if each.stores and nest.overwrites:
        return each, {}
    roots = enumerate(narrow_root(nest, one.kind, one.value) for one in each.sums)
    narrow = {at: Sum("add", root, of_squares=True) for at, root in roots if root is not None}
    sums = [narrow.get(at, one) for at, one in enumerate(each.sums)]
    quick = each._replace(sums=sums, wanted=[*(one.value for one in narrow.values()), *each.wanted])
    return quick, {
        at: Pass([], [each.sums[at]], [each.sums[at].value], [], False, each.finds) for at in narrow
    }
