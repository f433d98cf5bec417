"""Whether two traced tensors may share elements."""

from __future__ import annotations

from fuselet.capture.values.traced import Traced
from fuselet.ir.shapes import Shapes


def coincide(a: Traced, b: Traced) -> bool:
    """Whether they are the same elements in the same places."""
    return a.storage is b.storage and (a.shape, a.strides, a.offset) == (b.shape, b.strides, b.offset)


def may_overlap(shapes: Shapes, a: Traced, b: Traced) -> bool:
    """False when they have different storages, or part ways at slices of one dim that do not meet."""
    if a.storage is not b.storage or 0 in a.shape or 0 in b.shape:
        return False
    fork = next((pair for pair in zip(a.views, b.views, strict=False) if pair[0] != pair[1]), None)
    match fork:
        case ("slice", dim, start, length, step), ("slice", dim2, start2, length2, step2) if dim == dim2:
            interleaved = step == step2 and not shapes.divisible(start - start2, step)
            before = interleaved or shapes.less(start + (length - 1) * step, start2)
            return not (before or shapes.less(start2 + (length2 - 1) * step2, start))
    return True
