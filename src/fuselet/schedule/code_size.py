"""Bounds the code size of a nest, since LLVM's time grows faster than a function's length."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator

from fuselet.ir import ops
from fuselet.ir.graph import Node
from fuselet.schedule.reductions import AnnotatedGraph

# In simple instructions. A math function or an access to memory is heavy.
_LARGEST_NEST = 2048
_HEAVY = 16
# Each piece of a `cat` adds parameters to the nest that reads it, and older CUDA drivers take only 4 KB.
_MOST_PIECES = 32


def _is_wide(node: Node) -> bool:
    return node.op is ops.CAT and len(node.args) > _MOST_PIECES


def values_over_budget(annotated: AnnotatedGraph) -> Iterator[Node]:
    """The nodes to store, so that none takes too much code to compute from memory."""
    if len(annotated.nodes) * _HEAVY <= _LARGEST_NEST and not any(map(_is_wide, annotated.nodes)):
        return
    outputs, heavy = set(annotated.outputs), 0
    needs: dict[Node, int] = {}  # a mask of positions in `annotated.nodes`
    for position, node in enumerate(annotated.nodes):
        own, masks = 1 << position, [needs[arg] for arg in node.args]
        # The pieces of a `cat` mostly get loops of their own.
        mask = (
            max(masks, key=int.bit_count) if node.op is ops.CAT else functools.reduce(operator.or_, masks, 0)
        )
        mask |= own
        is_over = (
            node.op.is_elementwise and mask.bit_count() + _HEAVY * (mask & heavy).bit_count() > _LARGEST_NEST
        )
        is_over |= _is_wide(node) and node not in outputs
        is_stored = is_over or node in annotated.stored
        if is_stored or node in outputs or node.op.is_costly or node.op in (ops.INPUT, ops.SLICE):
            heavy |= own
        needs[node] = own if is_stored else mask
        if is_over:
            yield node
