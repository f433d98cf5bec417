"""Copies of a graph with some nodes or sizes changed."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fuselet.ir import reals
from fuselet.ir.graph import Buffer, Node, in_order
from fuselet.ir.reals import Real
from fuselet.ir.sizes import Polynomial, Size, Symbol


def map_sizes(change: Callable[[Size], Size], value: Any) -> Any:
    """A shape, a node's `attr` or a buffer, with `change` applied to each symbolic size in it."""
    if isinstance(value, Polynomial):
        return change(value)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map_sizes(change, item) for item in value)
    if isinstance(value, Real):
        return reals.real(value.op, *map_sizes(change, value.args))
    if isinstance(value, Buffer):
        return Buffer(value.dtype, *map_sizes(change, (value.shape, value.strides, value.address)))
    return value


def rebuild(
    roots: Iterable[Node],
    replacements: Mapping[Node, Node],
    change: Callable[[Size], Size] | None = None,
) -> dict[Node, Node]:
    """The copy of every node that `roots` depend on. `needs_grad` follows from the replacements'."""
    copies = dict(replacements)
    for node in in_order(roots, replacements.__contains__):
        if node not in copies:
            shape, attr = map_sizes(change, (node.shape, node.attr)) if change else (node.shape, node.attr)
            copies[node] = Node(node.op, [copies[arg] for arg in node.args], node.dtype, shape, attr)
            if not node.args:
                copies[node].needs_grad = node.needs_grad
    return copies


def symbols_in(value: Any) -> Iterator[Symbol]:
    """The symbols of a shape or an `attr`; those of buffers are left out."""
    if isinstance(value, tuple):
        for item in value:
            yield from symbols_in(item)
    elif isinstance(value, Polynomial | Real):
        yield from reals.symbols(value)
