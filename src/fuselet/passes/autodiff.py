"""Reverse-mode differentiation of a graph, into more nodes of the same graph.

A node's cotangent has its shape, and float32 in place of a half type. The result refers to forward nodes and
is made of ordinary ops, so it can be differentiated again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from fuselet.ir import graph, ops
from fuselet.ir.graph import Node, const, resized
from fuselet.ir.ops import Derivative
from fuselet.ir.sizes import Size

_MOST_PHASES = 8


def with_gradient(value: Node, derivative: Derivative, *operands: Node) -> Node:
    """`value`, whose gradient goes to `operands` by `derivative` and not through the ops that made it.

    Graphs get rebuilt, so `derivative` must reach every node and size that it needs through `operands`.
    """
    if not value.dtype.is_float or not any(operand.needs_grad for operand in operands):
        return value
    return Node(ops.WITH_GRADIENT, [value.detach(), *operands], value.dtype, value.shape, derivative)


def with_zero_gradient(value: Node, *operands: Node) -> Node:
    """`value`, which needs a gradient if any of `operands` does, and gives them zeros."""
    count = len(operands)
    return with_gradient(value, lambda g, y, *xs: [*map(_zeros_like, xs[:count]), g], *operands, value)


def gradients(
    outputs: Sequence[Node], cotangents: Sequence[Node | None], inputs: Sequence[Node]
) -> list[Node | None]:
    """The gradient of each input, or None where no cotangent reaches it."""
    wanted = set(inputs)
    parts: dict[Node, list[Node]] = defaultdict(list)
    slices: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
    for output, cotangent in zip(outputs, cotangents, strict=True):
        if cotangent is not None and output.needs_grad:
            parts[output].append(cotangent.cast(output.dtype.compute))

    found: dict[Node, Node] = {}
    for node in reversed(graph.in_order(list(parts), lambda node: not node.needs_grad)):
        terms = parts.pop(node, []) + _join_slices(node, slices.pop(node, []))
        if not terms:
            continue
        g = terms[0]
        for term in terms[1:]:
            g = Node(ops.ACCUMULATE, [g, term], g.dtype, g.shape)
        if node in wanted:
            found[node] = g.cast(node.dtype)
        elif node.op is ops.SLICE:
            slices[node.args[0]].append((node, g))
        elif node.args:
            assert node.op.derivative, f"{node.op} has no derivative"
            for operand, part in zip(node.args, node.op.derivative(g, node, *node.args), strict=False):
                if part is not None and operand.needs_grad:
                    part = part.sum_to(operand.shape).expand(operand.shape)
                    parts[operand].append(part.cast(operand.dtype.compute))
    return [found.get(node) for node in inputs]


def _zeros_like(node: Node) -> Node:
    return const(0, node.dtype.compute, node.shape)


def _join_slices(source: Node, slices: list[tuple[Node, Node]]) -> list[Node]:
    """Cotangents of `source` from those of its slices. Slices that lie end to end share one `cat`."""
    woven, slices = _interleave(source, slices)
    runs = [_as_run(node, g) for node, g in slices]
    ends = {(dim, start + g.shape[dim]) for dim, start, g in runs if g.shape[dim] != 0}
    runs.sort(key=lambda run: run[:2] in ends)
    joined = woven
    while runs:
        dim, start, g = runs.pop(0)
        pieces, end = [g], start + g.shape[dim]
        while (at := next((i for i, run in enumerate(runs) if run[:2] == (dim, end)), None)) is not None:
            pieces.append(runs.pop(at)[2])
            end = end + pieces[-1].shape[dim]
        before, after = (
            const(0, g.dtype, resized(g.shape, dim, n)) for n in (start, source.shape[dim] - end)
        )
        joined.append(graph.cat([before, *pieces, after], dim))
    return joined


def _interleave(source: Node, slices: list[tuple[Node, Node]]) -> tuple[list[Node], list[tuple[Node, Node]]]:
    """Slices such as `x[0::2]` and `x[1::2]` share one `cat` along a new dim. Gives those, and the rest."""
    phases: dict[tuple[int, int], dict[Size, Node]] = defaultdict(dict)
    rest = []
    for node, g in slices:
        dim, start, step = node.attr
        is_phase = 1 < step <= _MOST_PHASES and node.shape[dim] * step == source.shape[dim]
        if is_phase and start in range(step) and start not in phases[dim, step]:
            phases[dim, step][start] = g.reshape((*g.shape[: dim + 1], 1, *g.shape[dim + 1 :]))
        else:
            rest.append((node, g))
    woven = []
    for (dim, step), found in phases.items():
        for some in list(found.values())[:1]:
            columns = [found.get(phase, some.like(0, some.shape)) for phase in range(step)]
            woven.append(graph.cat(columns, dim + 1).reshape(source.shape))
    return woven, rest


def _as_run(node: Node, g: Node) -> tuple[int, Size, Node]:
    """A slice's cotangent as (dim, start, values) with step 1, and zeros where the slice skips."""
    dim, start, step = node.attr
    length = node.shape[dim]
    if length == 0:
        return dim, 0, g
    if step < 0:
        g, start, step = g.slice(dim, length - 1, length, -1), start + (length - 1) * step, -step
    if step == 1 or length == 1:
        return dim, start, g
    column = g.reshape((*g.shape[: dim + 1], 1, *g.shape[dim + 1 :]))
    spread = graph.where(graph.iota(resized(column.shape, dim + 1, step), dim + 1).eq(0), column, 0)
    flat = spread.reshape(resized(g.shape, dim, length * step))
    return dim, start, flat.slice(dim, 0, (length - 1) * step + 1)
