"""Value numbering, constant folding and algebraic simplification, where they change no bit.

`x + 0.0` stays, since it changes a negative zero, and so does `x * 0.0`. Scalars merge only when they are the
same symbolic expression: merging equal numbers would make the code depend on their values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable

from fuselet.ir import ops
from fuselet.ir.dtypes import DType, bool_, float32, float64
from fuselet.ir.graph import Graph, Node, const, scalar
from fuselet.ir.reals import Real, real
from fuselet.ir.rewrite import map_sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size

Resolve = Callable[[Size], Size]

_DEEPEST_NUMBER = 6


def simplify(graph: Graph, resolve: Resolve | None = None, shapes: Shapes | None = None) -> Graph:
    """The same values for the same buffers. `resolve` rewrites every size in the nodes.

    With `shapes` to guard it, float64 arithmetic on scalars moves to the launcher, which does it only once.
    """
    simpler: dict[Node, Node] = {}
    numbered: dict[Hashable, Node] = {}
    for node in graph.nodes():
        args = tuple(simpler[arg] for arg in node.args)
        if node.op.is_alias:
            simpler[node] = args[0]
            continue
        shape, attr = node.shape, node.attr
        if resolve:
            # A real is numbered by its identity, so it stays as it is.
            shape, attr = (
                map_sizes(resolve, shape),
                attr if isinstance(attr, Real) else map_sizes(resolve, attr),
            )
        folded = _fold(Node(node.op, args, node.dtype, shape, attr))
        if shapes and (number := _as_number(folded, shapes)) is not None:
            folded = scalar(number)
        simpler[node] = numbered.setdefault(_number(folded), folded)
    return Graph([(simpler[node], buffer) for node, buffer in graph.outputs])


def _number(node: Node) -> Hashable:
    attr = node.attr
    if node.op is ops.SCALAR and isinstance(attr, int | float):
        return node
    if node.op is ops.INPUT:
        attr = attr.strides, attr.address
    elif node.op is ops.CONST:
        attr = repr(attr)
    return node.op, node.args, node.dtype, node.shape, attr


def _is(node: Node, number: float) -> bool:
    return (
        node.op is ops.CONST
        and node.attr == number
        and math.copysign(1, node.attr) == math.copysign(1, number)
    )


def _fold(node: Node) -> Node:
    if not node.args:
        return node
    first = node.args[0]
    if node.op.is_view and first.op is ops.CONST:
        return const(first.attr, node.dtype, node.shape)
    if node.op is ops.REDUCE and any(first.shape[dim] == 0 for dim in node.attr[1]):
        return const(ops.identity(node.attr[0], node.dtype), node.dtype, node.shape)
    if node.op is ops.GATHER and 0 in first.shape:
        return const(0, node.dtype, node.shape)
    if node.op is ops.PRODUCT and 0 in (*node.shape, first.shape[-1]):
        return const(0, node.dtype, node.shape)
    if node.op is ops.RESHAPE and first.op is ops.RESHAPE:
        return first.args[0].reshape(node.shape)
    if (operand := _unchanged_operand(node)) is not None:
        return operand.expand(node.shape)
    if node.op is ops.ACCUMULATE:
        return Node(ops.ADD, node.args, node.dtype, node.shape)
    if node.op is ops.EXP and _is_below_maximum(first):
        return first.apply("exp_up_to_one")
    if node.op is ops.DIV and _has_exact_reciprocal(divisor := node.args[1]):
        return first * const(1 / divisor.attr, node.dtype, divisor.shape)
    return node


def _as_number(node: Node, shapes: Shapes) -> Real | None:
    if node.op not in (ops.ADD, ops.SUB, ops.MUL, ops.DIV) or node.dtype is not float64 or node.shape:
        return None
    if {arg.op for arg in node.args} not in ({ops.SCALAR}, {ops.SCALAR, ops.CONST}):
        return None
    number = real(node.op.name, *(arg.attr for arg in node.args))
    if number.depth > _DEEPEST_NUMBER or (
        node.op is ops.DIV and shapes.holds(real("eq", number.args[1], 0.0))
    ):
        return None
    return number


def _unchanged_operand(node: Node) -> Node | None:
    """The node whose value this one merely repeats, if there is one."""
    first, last = node.args[0], node.args[-1]
    match node.op:
        case ops.ACCUMULATE:
            return last if _is(first, 0) else first if _is(last, 0) else None
        case ops.ADD | ops.MUL:
            neutral = 1 if node.op is ops.MUL else -0.0 if node.dtype.is_float else 0
            return last if _is(first, neutral) else first if _is(last, neutral) else None
        case ops.SUB | ops.DIV if _is(last, int(node.op is ops.DIV)):
            return first
        case ops.NEG | ops.NOT if first.op is node.op:
            return first.args[0]
        case ops.WHERE if first.op is ops.CONST:
            return node.args[1] if first.attr else last
        case ops.WHERE if node.args[1] is last:
            return last
        case ops.CAST if first.op is ops.CAST and first.args[0].dtype is node.dtype:
            return first.args[0] if _holds_all_of(first.dtype, node.dtype) else None
    return None


def _holds_all_of(wide: DType, narrow: DType) -> bool:
    return narrow is bool_ or (wide.is_float == narrow.is_float and wide.bits > narrow.bits)


def _is_below_maximum(node: Node) -> bool:
    """Whether `node` is `x - max(x)`, as in a softmax."""
    if node.op is not ops.SUB:
        return False
    x, top = node.args
    return top.op is ops.REDUCE and top.attr[0] == "maximum" and top.args[0] is x


def _has_exact_reciprocal(node: Node) -> bool:
    if node.op is not ops.CONST or node.dtype not in (float32, float64):
        return False
    mantissa, exponent = math.frexp(node.attr)
    return abs(mantissa) == 0.5 and abs(exponent) < 100
