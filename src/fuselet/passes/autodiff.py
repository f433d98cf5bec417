"""Reverse-mode differentiation of a graph, into more nodes of the same graph.

A node's cotangent has its shape, and float32 in place of a half type. The result refers to forward nodes and
is made of ordinary ops, so it can be differentiated again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence

from fuselet.ir import graph
from fuselet.ir.graph import Node, const, resized
from fuselet.ir.sizes import Size
from fuselet.passes.derivatives import ELEMENTWISE, REDUCTIONS, sum_to

# From the cotangent, the result and the operands, to the cotangents of the leading operands.
Derivative = Callable[..., Sequence[Node | None]]


def with_gradient(value: Node, derivative: Derivative, *operands: Node) -> Node:
    """`value`, whose gradient goes to `operands` by `derivative` and not through the ops that made it.

    Graphs get rebuilt, so `derivative` must reach every node and size that it needs through `operands`.
    """
    if not value.dtype.is_float or not any(operand.needs_grad for operand in operands):
        return value
    return Node("with_gradient", [value.detach(), *operands], value.dtype, value.shape, derivative)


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
            g = Node("accumulate", [g, term], g.dtype, g.shape)
        if node in wanted:
            found[node] = g.cast(node.dtype)
        elif node.op == "slice":
            slices[node.args[0]].append((node, g))
        elif node.args:
            operands = node.args[1:] if node.op == "with_gradient" else node.args
            for operand, part in zip(operands, _pull_back(node, g), strict=False):
                if part is not None and operand.needs_grad:
                    part = sum_to(part, operand.shape).expand(operand.shape)
                    parts[operand].append(part.cast(operand.dtype.compute))
    return [found.get(node) for node in inputs]


def _pull_back(node: Node, g: Node) -> Sequence[Node | None]:
    source = node.args[0]
    match node.op:
        case "cast" | "copy" | "expand":
            return [g]
        case "accumulate":
            return [g, g]
        case "with_gradient":
            derivative: Derivative = node.attr
            return derivative(g, node, *node.args[1:])
        case "reduce":
            kind, dims = node.attr
            return [REDUCTIONS[kind](g, node, source, dims)]
        case "reshape":
            return [g.reshape(source.shape)]
        case "permute":
            return [g.permute(map(node.attr.index, range(node.ndim)))]
        case "cat":
            pieces = []
            start: Size = 0
            for piece in node.args:
                pieces.append(g.slice(node.attr, start, piece.shape[node.attr]))
                start = start + piece.shape[node.attr]
            return pieces
    return ELEMENTWISE[node.op](g, node, *node.args)


def _zeros_like(node: Node) -> Node:
    return const(0, node.dtype.compute, node.shape)


def _join_slices(source: Node, slices: list[tuple[Node, Node]]) -> list[Node]:
    """Cotangents of `source` from those of its slices. Slices that lie end to end share one `cat`."""
    runs = [_as_run(node, g) for node, g in slices]
    ends = {(dim, start + g.shape[dim]) for dim, start, g in runs if g.shape[dim] != 0}
    runs.sort(key=lambda run: run[:2] in ends)
    joined = []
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
