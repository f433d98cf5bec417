"""The strides that eager gives its results, worked out on symbolic sizes."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuselet.errors import Unsupported
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size
from fuselet.records import NamedTuple

CHANNELS_LAST_RANK = {torch.channels_last: 4, torch.channels_last_3d: 5}


class TensorLayout(NamedTuple):
    shape: Shape
    strides: Shape


def dense(shape: Shape, order: Sequence[int]) -> Shape:
    """Strides with no gaps. `order` lists the dims from the innermost out."""
    strides: list[Size] = [0] * len(shape)
    stride: Size = 1
    for dim in order:
        strides[dim] = stride
        stride = stride * (1 if shape[dim] == 0 else shape[dim])
    return tuple(strides)


def contiguous(shape: Shape) -> Shape:
    return dense(shape, range(len(shape))[::-1])


def format_order(ndim: int, memory_format: torch.memory_format) -> Sequence[int]:
    if memory_format == torch.contiguous_format:
        return range(ndim)[::-1]
    if CHANNELS_LAST_RANK.get(memory_format) != ndim:
        raise Unsupported(f"{memory_format} does not suit {ndim} dims")
    return [1, *range(ndim - 1, 1, -1), 0]


def in_format(shape: Shape, memory_format: torch.memory_format) -> Shape:
    return dense(shape, format_order(len(shape), memory_format))


def has_format(shapes: Shapes, layout: TensorLayout, memory_format: torch.memory_format) -> bool:
    """`Tensor.is_contiguous`."""
    if 0 in layout.shape and memory_format == torch.contiguous_format:
        return True
    return _has_order(shapes, layout, format_order(len(layout.shape), memory_format))


def is_dense(shapes: Shapes, layout: TensorLayout) -> bool:
    """Whether the elements fill a block of memory, each in a place of its own."""
    order = sorted(range(len(layout.shape)), key=lambda dim: shapes.hint(layout.strides[dim]))
    return 0 in layout.shape or _has_order(shapes, layout, order)


def suggested_format(shapes: Shapes, layout: TensorLayout) -> torch.memory_format:
    """The format that ops such as `cat` and `pad` pass on from their input."""
    shape, strides = layout
    candidate = next((f for f, rank in CHANNELS_LAST_RANK.items() if rank == len(shape)), None)
    if candidate is None or 0 in shape or shapes.equal(strides[1], 0):
        return torch.contiguous_format
    least = strides[1]
    for dim in format_order(len(shape), candidate):
        if shapes.less(strides[dim], least) or (dim == 0 and shapes.equal(least, strides[1])):
            return torch.contiguous_format
        least = strides[dim] * shape[dim]
    return candidate


def like(shapes: Shapes, layout: TensorLayout, memory_format: torch.memory_format | None = None) -> Shape:
    """The strides of `torch.empty_like`."""
    if memory_format not in (None, torch.preserve_format):
        assert memory_format is not None
        return in_format(layout.shape, memory_format)
    if is_dense(shapes, layout):
        return layout.strides
    return dense(layout.shape, _sorted_dims(shapes, layout.shape, [layout.strides]))


def pointwise(shapes: Shapes, shape: Shape, operands: Sequence[TensorLayout]) -> Shape:
    """The strides of an elementwise result: the first operand that tells two dims apart orders them."""
    if all(operand.strides == contiguous(operand.shape) for operand in operands):
        return contiguous(shape)
    if all(len(x.shape) == len(shape) and _same_broadcast(x.shape, shape) for x in operands):
        formats = [torch.contiguous_format] + [torch.channels_last] * (len(shape) == 4)
        for memory_format in formats:
            if all(has_format(shapes, operand, memory_format) for operand in operands):
                return in_format(shape, memory_format)
        first = operands[0].strides
        if all(is_dense(shapes, x) and all(map(shapes.equal, x.strides, first)) for x in operands):
            return first
    return by_operands(shapes, shape, operands)


def by_operands(shapes: Shapes, shape: Shape, operands: Sequence[TensorLayout]) -> Shape:
    return dense(shape, _sorted_dims(shapes, shape, [_broadcast_strides(x, shape) for x in operands]))


def _has_order(shapes: Shapes, layout: TensorLayout, order: Sequence[int]) -> bool:
    wanted = dense(layout.shape, order)
    return all(layout.shape[dim] == 1 or shapes.equal(layout.strides[dim], wanted[dim]) for dim in order)


def _same_broadcast(own: Shape, shape: Shape) -> bool:
    return all(a != 1 or b == 1 for a, b in zip(own, shape, strict=True))


def _broadcast_strides(layout: TensorLayout, shape: Shape) -> Shape:
    extra = len(shape) - len(layout.shape)
    kept = zip(layout.shape, layout.strides, shape[extra:], strict=True)
    return (0,) * extra + tuple(0 if own == 1 and size != 1 else stride for own, stride, size in kept)


def _sorted_dims(shapes: Shapes, shape: Shape, all_strides: Sequence[Shape]) -> list[int]:
    """The dims from the innermost out. An insertion sort, because ties depend on the order of the swaps."""

    def lies_outside(a: int, b: int) -> bool | None:
        for strides in all_strides:
            if shapes.equal(strides[a], 0) or shapes.equal(strides[b], 0):
                continue
            if not shapes.equal(strides[a], strides[b]):
                return shapes.less(strides[b], strides[a])
            if shapes.less(shape[b], shape[a]):
                return True
        return None

    order = list(range(len(shape)))[::-1]
    for moving in range(1, len(order)):
        for earlier in reversed(range(moving)):
            swap = lies_outside(order[earlier], order[moving])
            if swap:
                order[earlier], order[moving] = order[moving], order[earlier]
                moving = earlier
            elif swap is not None:
                break
    return order
