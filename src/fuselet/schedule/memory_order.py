"""Infers each node's memory order, to choose a reduction's direction and a temporary's strides.

A node's *spacing* has a number for each dim: 0 if no memory lies along it, 1 if neighbours along it are close
in every tensor that the node reads, and otherwise about the largest stride. Whether it is 1 follows from the
form of the strides, never from their values in the example, since the order of summation depends on it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from fuselet.ir import ops
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.loops.nest import SMALL_STRIDE

Spacing = tuple[int, ...]


def is_close(stride: Size) -> bool:
    return isinstance(stride, int) and 0 < abs(stride) <= SMALL_STRIDE


def spacing_of(node: Node, spacings: Mapping[Node, Spacing], shapes: Shapes) -> Spacing:
    """The spacing of `node`, from those of its operands."""
    if node.op is ops.INPUT:
        spacing = _stored_spacing(node, shapes)
    elif not node.args:
        return (0,) * node.ndim
    elif node.op is ops.PERMUTE:
        spacing = [spacings[node.args[0]][dim] for dim in node.attr]
    elif node.op is ops.RESHAPE:
        spacing = _reshaped_spacing(node, spacings[node.args[0]], shapes)
    elif node.op is ops.GATHER:
        spacing = _gathered_spacing(node, spacings)
    elif node.op is ops.SCATTER:
        spacing = [math.prod(shapes.hint_all(node.shape[dim + 1 :])) for dim in range(node.ndim)]
    elif node.op is ops.REDUCE:
        spacing = [
            0 if size == 1 else step for size, step in zip(node.shape, spacings[node.args[0]], strict=True)
        ]
        closest = min(filter(None, spacing), default=None)
        spacing = [1 if step == closest else step for step in spacing]
    else:
        padded = [(0,) * (node.ndim - arg.ndim) + spacings[arg] for arg in node.args]
        spacing = list(map(max, zip(*padded, strict=True)))
    return tuple(0 if size == 1 else step for size, step in zip(node.shape, spacing, strict=True))


def _gathered_spacing(node: Node, spacings: Mapping[Node, Spacing]) -> list[int]:
    """A step along an index jumps at least as far as a step along the dim that it picks from."""
    source, *indices = (spacings[arg] for arg in node.args)
    jump = max((step for step, axis in zip(source, node.attr, strict=True) if axis is None), default=1)
    followed = dict(zip(node.attr, source, strict=True))
    return [
        max(
            [
                followed.get(dim, 0),
                *(
                    max(index[dim], 1) * max(jump, 1)
                    for index, arg in zip(indices, node.args[1:])
                    if arg.shape[dim] != 1
                ),
            ]
        )
        for dim in range(node.ndim)
    ]


def _stored_spacing(node: Node, shapes: Shapes) -> list[int]:
    return [
        0 if stride == 0 else 1 if is_close(stride) else max(2, abs(shapes.hint(stride)))
        for stride in node.attr.strides
    ]


def _reshaped_spacing(node: Node, source_spacing: Spacing, shapes: Shapes) -> list[int]:
    """Each dim takes the spacing of the source dim in which its first step falls."""
    source = [
        (size, step) for size, step in zip(node.args[0].shape, source_spacing, strict=True) if size != 1
    ]
    spacing: list[int] = []
    covered = source_covered = 1
    for size in reversed(node.shape):
        while len(source) > 1 and source_covered * shapes.hint(source[-1][0]) <= covered:
            source_covered *= shapes.hint(source.pop()[0])
        spacing.append(source[-1][1] * max(1, covered // max(1, source_covered)) if source else 0)
        covered *= shapes.hint(size)
    return spacing[::-1]
