"""Finds attention that is written out as a product, a softmax and a product, and makes one node of it.

The scores keep every op and every rounding. The weights do not: as in a fused softmax, they stay in float32.
"""

from __future__ import annotations

from fuselet.errors import Unsupported, require
from fuselet.ir import graph, ops, reals, rewrite, sizes
from fuselet.ir.dtypes import DType, float32, float64
from fuselet.ir.graph import Graph, Node, resized
from fuselet.ir.reals import Number, Real
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape
from fuselet.loops.attention import MOST_ROWS, WIDEST_HEAD, Constant, ScoreStep, Scoring, fits_counters


def join_attention(whole: Graph, shapes: Shapes) -> Graph:
    """Only where nothing else uses the scores or the weights."""
    nodes = whole.nodes()
    while sum(node.op is ops.PRODUCT for node in nodes) > 1 and (found := _first(whole, nodes, shapes)):
        copies = rewrite.rebuild((node for node, _ in whole.outputs), found)
        whole = Graph([(copies[node], buffer) for node, buffer in whole.outputs])
        nodes = whole.nodes()
    return whole


def _first(whole: Graph, nodes: list[Node], shapes: Shapes) -> dict[Node, Node]:
    # A cast to a half type goes first, so that the kernel rounds as it stores.
    for node in sorted(nodes, key=lambda node: node.op is not ops.CAST):
        source = _unshaped(node.args[0]) if node.op is ops.CAST and node.dtype.is_half else node
        if source.op is ops.PRODUCT:
            try:
                match = _Match(source, shapes)
            except Unsupported:
                continue
            others = graph.in_order((x for x, _ in whole.outputs), lambda x, node=node: x is node)  # type: ignore[misc]
            if match.scores not in others:
                return {node: match.attention(node.dtype).reshape(node.shape)}
    return {}


class _Match:
    """Walks back from the second product. Raises `Unsupported` where the graph is anything else."""

    def __init__(self, product: Node, shapes: Shapes) -> None:
        self._shapes = shapes
        self._steps: list[ScoreStep] = []
        self._numbers: list[Number] = []
        self._mask: Node | None = None
        self._fill: Constant | None = None
        self._sinks: Node | None = None
        self._mask_keeps = True
        weights = _uncast(_unshaped(product.args[0]))
        is_cut = weights.op is ops.SLICE and weights.attr == (weights.ndim - 1, 0, 1)
        logits = self._softmax_input(_uncast(weights.args[0]) if is_cut else weights)
        if is_cut:
            logits = self._without_sinks(logits, weights.shape)
        self._shape = weights.shape
        self.scores = self._follow(logits)
        *leading, rows, keys = weights.shape
        heads = tuple(leading) if len(leading) == 2 else (1, sizes.product(leading))
        q, k = self.scores.args
        count = sizes.product(heads)
        for each in (q, product.args[0]):
            require(shapes.equal(sizes.product(each.shape[:-2]), count), "heads that are laid out otherwise")
        require(
            shapes.equal(k.shape[-2], keys) and shapes.equal(product.args[0].shape[-1], keys), "other keys"
        )
        require(shapes.at_least(MOST_ROWS, rows) and fits_counters(shapes, count * rows, keys), "many rows")
        require(all(shapes.at_least(WIDEST_HEAD, n) for n in (k.shape[-1], product.shape[-1])), "wide heads")
        self._whole = (*heads, rows, keys)
        q, k, v = (self._as(x, (*heads, *x.shape[-2:])) for x in (q, k, product.args[1]))
        self._operands = [q, _transposed(_transposed(k)), _transposed(v)]

    def attention(self, dtype: DType) -> Node:
        extras = [x.expand(self._shape).reshape(self._whole) for x in [self._mask] if x is not None]
        if self._sinks is not None:
            extras.append(self._sinks.reshape(resized(self._whole, 3, 1)))
        scoring = Scoring(tuple(reversed(self._steps)), self._mask_keeps, self._fill, self._sinks is not None)
        shape = resized(self._whole, 3, self._operands[2].shape[3])
        return Node(
            ops.ATTENTION, [*self._operands, *extras], dtype, shape, (1.0, False, scoring, *self._numbers)
        )

    def _softmax_input(self, node: Node) -> Node:
        require(node.op is ops.MUL and node.dtype is float32 and node.args[1].op is ops.DIV, "no softmax")
        grown, (one, total) = node.args[0], node.args[1].args
        require(one.op is ops.CONST and one.attr == 1 and _reduces(total, "add", grown), "no softmax")
        require(grown.op is ops.OPS["exp_up_to_one"], "no softmax")
        logits = _less_its_maximum(grown.args[0])
        require(logits is not None, "no softmax")
        assert logits is not None
        # Some models subtract the maximum themselves, which a softmax does not notice.
        return logits if (earlier := _less_its_maximum(_uncast(logits))) is None else earlier

    def _without_sinks(self, logits: Node, shape: Shape) -> Node:
        while logits.op is ops.CAST and logits.dtype is float32 and logits.args[0].dtype.is_half:
            logits = logits.args[0]
        require(logits.op is ops.CAT and logits.attr == len(shape) - 1 and len(logits.args) == 2, "no sinks")
        scores, self._sinks = logits.args
        require(self._sinks.shape[-1] == 1 and self._is(scores, shape), "no sinks")
        return scores

    def _follow(self, node: Node) -> Node:
        """Notes the steps that make the logits of the first product's sums, the last first."""
        while _unshaped(node).op is not ops.PRODUCT:
            require(self._is(node, self._shape) and node.dtype.compute is float32, "scores that broadcast")
            require(node.op is ops.CAST or node.op.is_elementwise, "an op that is no map")
            at = next((k for k, x in enumerate(node.args) if self._leads_to_product(x)), None)
            require(at is not None and len(node.args) <= 2 + (node.op is ops.WHERE), "no scores")
            assert at is not None
            others = [x for k, x in enumerate(node.args) if k != at]
            if node.op is ops.WHERE or (others and others[0].shape):
                self._take_mask(node, at, others)
                step = ScoreStep("mask", node.dtype, node.dtype)
            else:
                constant = self._constant(others[0]) if others else None
                step = ScoreStep(node.op.name, node.args[at].dtype, node.dtype, constant, at == 0)
            self._steps.append(step)
            node = node.args[at]
        return _unshaped(node)

    def _take_mask(self, node: Node, at: int, others: list[Node]) -> None:
        """Nothing but casts may follow it, or a key at -inf might count after all."""
        require(self._mask is None and all(step.op == "cast" for step in self._steps), "an early mask")
        require(node.op is ops.ADD or (node.op is ops.WHERE and at > 0), "an operand that is no mask")
        mask, self._mask_keeps = others[0], node.op is ops.ADD or at == 1
        while mask.op is ops.NOT or (
            mask.op is ops.CAST and mask.dtype is float32 and mask.args[0].dtype.is_half
        ):
            mask, self._mask_keeps = mask.args[0], self._mask_keeps != (mask.op is ops.NOT)
        self._mask = mask
        if node.op is ops.WHERE:
            self._fill = self._constant(others[1])
            fill = self._numbers[-1]
            is_low = self._shapes.holds(reals.real("lt", fill, -1.0)) if isinstance(fill, Real) else fill < -1  # type: ignore[operator]
            require(is_low, "a fill that is not negative")

    def _constant(self, node: Node) -> Constant:
        casts: list[DType] = []
        while node.op is ops.CAST:
            casts, node = [node.dtype, *casts], node.args[0]
        require(node.op in (ops.SCALAR, ops.CONST) and all(each.is_float for each in casts), "no number")
        self._numbers.append(reals.as_real(node.attr))
        return Constant(
            len(self._numbers) - 1, (float64, *([node.dtype] if node.dtype.is_float else []), *casts)
        )

    def _leads_to_product(self, node: Node) -> bool:
        def is_beyond(x: Node) -> bool:
            return not (x.op.is_elementwise or x.op in (ops.CAST, ops.RESHAPE))

        return node.dtype.is_float and any(x.op is ops.PRODUCT for x in graph.in_order([node], is_beyond))

    def _is(self, node: Node, shape: Shape) -> bool:
        return node.ndim == len(shape) and all(map(self._shapes.equal, node.shape, shape))

    def _as(self, node: Node, shape: Shape) -> Node:
        """`node.reshape(shape)`, without the views that only lead back to that shape."""
        found = node.reshape(shape)
        while node.op is ops.RESHAPE or (node.op is ops.EXPAND and self._is(node.args[0], node.shape)):
            node = node.args[0]
            found = node if self._is(node, shape) else found
        return found


def _less_its_maximum(node: Node) -> Node | None:
    if node.op is ops.SUB and _reduces(_uncast(node.args[1]), "maximum", node.args[0]):
        return node.args[0]
    return None


def _reduces(node: Node, kind: str, source: Node) -> bool:
    return node.op is ops.REDUCE and node.attr == (kind, (node.ndim - 1,)) and node.args[0] is source


def _uncast(node: Node) -> Node:
    while node.op is ops.CAST and all(x.dtype is float32 or x.dtype.is_half for x in (node, node.args[0])):
        node = node.args[0]
    return node


def _unshaped(node: Node) -> Node:
    return node.args[0] if node.op is ops.RESHAPE else node


def _transposed(node: Node) -> Node:
    return node.args[0] if node.op is ops.PERMUTE and node.attr == (0, 1, 3, 2) else node.transposed()
