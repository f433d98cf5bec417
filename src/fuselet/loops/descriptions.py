"""Says in a few words what has joined a kernel's products, for `explain`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fuselet.ir import ops
from fuselet.loops.nest import Step
from fuselet.loops.product import Computed, Matrix, Packed, Product

_MOST_NAMES = 6


def describe(products: Sequence[Product], before: Iterable[Step], after: Iterable[Step]) -> str:
    """`before` and `after` are the steps of the nests on either side of the products."""
    xs = [step for each in products if isinstance(each.x, Computed) for step in each.x.expression.steps]
    ws = [step for each in products if isinstance(each.w, Computed) for step in each.w.expression.steps]
    picks = ["pick"] * any(isinstance(each.w, Matrix) and each.w.pick for each in products)
    picks += sorted({f"{each.w.encoding.bits}-bit codes" for each in products if isinstance(each.w, Packed)})
    slots = {"x": _names([*before, *xs]), "weights": picks + _names(ws), "epilogue": _names(after)}
    joined = [
        f"{slot}: {', '.join(names[:_MOST_NAMES])}{', ...' * (len(names) > _MOST_NAMES)}"
        for slot, names in slots.items()
        if names
    ]
    return "; ".join([f"{len(products)} product{'s' * (len(products) > 1)}", *joined])


def _names(steps: Iterable[Step]) -> list[str]:
    """Of the ops on data. Arithmetic on indices and on numbers is left out."""
    names = (
        f"{step.attr} reduction" if step.op is ops.REDUCE else step.op.name
        for step in steps
        if step.axes and step.dtype.bits < 64 + step.dtype.is_float and step.args and not step.op.reads_memory
    )
    return [name for name in dict.fromkeys(names) if name != "shuffle"]
