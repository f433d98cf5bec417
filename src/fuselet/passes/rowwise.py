"""Finds the part of a graph that treats each row of some products apart, and rewrites it for a chunk of rows.

Such a value has at most one *axis*, which runs along a row. Its other dims number the rows.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from fuselet.errors import Unsupported, require
from fuselet.ir import graph, ops
from fuselet.ir.graph import Buffer, Node, resized
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size, product
from fuselet.records import NamedTuple

Axis = int | None
RowViews = tuple[tuple[Shape, ops.OpDef, tuple[Size, ...]], ...]
"""Slices and permutations of the rows, in order: the rows' shape, the op, and its arguments."""

_POINTWISE = (ops.CAST, ops.COPY, ops.DETACH, ops.EXPAND, ops.ACCUMULATE, ops.CHECK)
_DEEPEST = 200
# Narrower rows are cheap to hold whole.
_WIDE = 128


def _is_pointwise(node: Node) -> bool:
    return node.op.is_elementwise or node.op in _POINTWISE


def row_dims(shape: Shape, axis: Axis) -> list[int]:
    return [dim for dim, size in enumerate(shape) if dim != axis and size != 1]


def _aligned(operand: Node, ndim: int) -> Node:
    return operand.reshape((*(1,) * (ndim - operand.ndim), *operand.shape))


class Analysis:
    """`axes` holds the row-wise nodes between `products` and `roots`, and `results` those that others use.

    Nothing after one of `stops` counts as row-wise.
    """

    def __init__(
        self, shapes: Shapes, products: Collection[Node], roots: Sequence[Node], stops: Collection[Node]
    ) -> None:
        self.shapes = shapes
        self.axes: dict[Node, Axis] = {node: node.ndim - 1 for node in products}
        self.results: dict[Node, list[Node | None]] = {}
        """Each with the nodes that use it. None stands for a root."""
        self.splits: dict[Node, Node] = {}
        """For a reduction along the axis and across rows, its first half."""
        after: set[Node] = set()
        for node in graph.in_order(roots):
            given = [arg for arg in node.args if arg in self.axes]
            if node in products or not (given or after.intersection(node.args)):
                continue
            try:
                require(after.isdisjoint(node.args) and not any(x in stops for x in given), "it mixes rows")
                self.axes[node] = self._axis(node, given)
            except Unsupported:
                after.add(node)
                for arg in given:
                    self.results.setdefault(self._split(node, arg), []).append(node)
        for root in filter(self.axes.__contains__, roots):
            self.results.setdefault(root, []).append(None)

    def width(self, node: Node) -> Size:
        return 1 if (axis := self.axes[node]) is None else node.shape[axis]

    def _split(self, node: Node, arg: Node) -> Node:
        axis = self.axes[arg]
        is_reduced = node.op is ops.REDUCE and axis in node.attr[1]
        # Tied extremes would share a gradient otherwise than as one reduction has them.
        if axis is None or not is_reduced or (node.attr[0] != "add" and node.needs_grad):
            return arg
        half = self.splits[node] = arg.reduce(node.attr[0], [axis])
        self.axes[half] = None
        return half

    def _axis(self, node: Node, given: Sequence[Node]) -> Axis:
        source, axis = node.args[0], self.axes.get(node.args[0])
        if _is_pointwise(node):
            return self._broadcast_axis(node, given)
        if node.op is ops.CAT:
            return self._joined_axis(node, given)
        if node.op is ops.WITH_GRADIENT and source not in self.axes and given[0].shape == node.shape:
            source, axis = given[0], self.axes[given[0]]  # Other values were written over it.
        require(source in self.axes, "it has no row-wise source")
        match node.op:
            case ops.WITH_GRADIENT:
                widest = self.widest(given)
                require(all(self._have_same_rows(source, x) for x in given), "its gradient mixes rows")
                for operand in node.args:
                    is_known = operand in self.axes or operand.ndim <= widest.ndim
                    pairs = zip(operand.shape[::-1], widest.shape[::-1])
                    require(
                        is_known and (operand in self.axes or all(self._fits(*p) for p in pairs)), "no fit"
                    )
            case ops.REDUCE:
                require(node.attr[1] == (axis,), "it sums across rows")
                return None
            case ops.SCAN:
                require(node.attr.dim == axis == self._broadcast_axis(node, given), "it runs across rows")
            case ops.ARGTOPK:
                require(axis == node.ndim - 1, "it ranks across rows")
            case ops.PERMUTE:
                return None if axis is None else int(node.attr.index(axis))
            case ops.RESHAPE if axis is not None:
                tail = product(source.shape[axis:]), product(source.shape[axis + 1 :])
                for dim in range(node.ndim):
                    if all(map(self.shapes.equal, tail, (product(node.shape[k:]) for k in (dim, dim + 1)))):
                        return dim
                raise Unsupported("it reshapes a row")
            case ops.GATHER:
                axis, index = self.gathered(node)
                require(all(x is source or x is index for x in given), "its rows depend on values")
                if index in self.axes:
                    require(self._broadcast_axis(node, [index]) == axis, "its index has other rows")
            case _:
                require(node.op in (ops.RESHAPE, ops.SLICE), "it has no row-wise form")
        require(bool(row_dims(node.shape, axis)) and 0 not in node.shape, "it has one row")
        return None if axis is None or node.shape[axis] == 1 else axis

    def _joined_axis(self, node: Node, given: Sequence[Node]) -> Axis:
        """Of a join of parts of the logits, which is what a write to part of them becomes."""
        widest = max(given, key=lambda x: self.shapes.hint(self.width(x)))
        axis = self.axes[widest]
        require(self.shapes.hint(self.width(widest)) >= _WIDE, "it joins results")
        is_column = [self.axes[x] is None and axis == node.attr and x.shape[node.attr] == 1 for x in given]
        require(all(self.axes[x] == axis or one for x, one in zip(given, is_column)), "its parts differ")
        require(axis == node.attr or len(given) == len(node.args), "it adds rows")
        return axis

    def widest(self, nodes: Sequence[Node]) -> Node:
        return max((x for x in nodes if x in self.axes), key=lambda x: (self.axes[x] is not None, x.ndim))

    def gathered(self, node: Node) -> tuple[Axis, Node]:
        """The axis of a gather that keeps to each row, and the index that picks along it."""
        source, indices = node.args[0], iter(node.args[1:])
        axis, picks = self.axes[source], [next(indices) if dim is None else dim for dim in node.attr]
        require(axis is not None and isinstance(index := picks[axis], Node), "it picks rows")
        assert isinstance(index, Node)
        followed = [(dim, picks[dim]) for dim in row_dims(source.shape, axis)]
        kept = [_counted_dim(pick) if isinstance(pick, Node) else pick for _, pick in followed]
        pairs = zip(followed, kept, strict=True)
        is_kept = all(self.shapes.equal(source.shape[dim], node.shape[at]) for (dim, _), at in pairs)
        rest = [dim for dim in row_dims(node.shape, None) if dim not in kept]
        require(is_kept and kept == sorted(set(kept)) and len(rest) <= 1, "it picks rows")
        return next(iter(rest), None), index

    def _fits(self, size: Size, whole: Size) -> bool:
        return size == 1 or self.shapes.equal(size, whole)

    def _have_same_rows(self, a: Node, b: Node) -> bool:
        first, second = ([x.shape[dim] for dim in row_dims(x.shape, self.axes[x])] for x in (a, b))
        return len(first) == len(second) and all(map(self.shapes.equal, first, second))

    def _broadcast_axis(self, node: Node, given: Sequence[Node]) -> Axis:
        found = set()
        for operand in given:
            shift, axis = node.ndim - operand.ndim, self.axes[operand]
            own = [dim + shift for dim in row_dims(operand.shape, axis)]
            found.add(tuple(dim for dim in row_dims(node.shape, None) if dim not in own))
        require(len(found) == 1 and len(rest := found.pop()) <= 1, "it broadcasts rows")
        return next(iter(rest), None)


def _counted_dim(index: Node) -> int:
    """The dim along which an index is 0, 1, 2 and so on, as in `x[arange(n), ids]`."""
    dims, node = row_dims(index.shape, None), index
    while node.op is not ops.IOTA:
        if node.op is ops.WHERE:  # Only the wrapping of a negative index.
            test = node.args[0]
            is_wrap = test.op is ops.OPS["lt"] and test.args[0] is node.args[2] and test.args[1].attr == 0
            require(is_wrap and test.args[1].op is ops.CONST, "it picks rows")
            node = node.args[2]
        else:
            require(node.op in (ops.RESHAPE, ops.COPY, ops.CHECK), "it picks rows")
            node = node.args[0]
    require(len(dims) == 1, "it picks rows")
    return dims[0]


class Leaf(NamedTuple):
    """An input of a chunk, and the matrix that it is cut from: for a product, that of its first operand."""

    placeholder: Node
    matrix: Node
    product: Node | None = None


class Chunk:
    """Rewrites row-wise nodes as matrices of `rows` rows, which read `leaves`."""

    def __init__(self, analysis: Analysis, rows: Size, is_product: Callable[[Node], bool]) -> None:
        self._analysis, self._rows, self._is_product = analysis, rows, is_product
        self._made: dict[tuple[Node, Axis, RowViews], Node] = {}
        self._operands: dict[tuple[Node, Shape, Axis, RowViews], Node] = {}
        self.leaves: dict[Node, Leaf] = {}
        self._depth = 0

    def rewrite(self, node: Node, views: RowViews = ()) -> Node:
        axis = self._analysis.axes[node]
        if (node, axis, views) not in self._made:
            self._made[node, axis, views] = self._nested(self._rewrite, node, axis, views)
        return self._made[node, axis, views]

    def _nested(self, rewrite: Callable[..., Node], *args: object) -> Node:
        self._depth += 1
        require(self._depth < _DEEPEST, "it is too long")
        result = rewrite(*args)
        self._depth -= 1
        return result

    def _rewrite(self, node: Node, axis: Axis, views: RowViews) -> Node:
        analysis, source = self._analysis, node.args[0]
        shape = self._rows, analysis.width(node)
        if self._is_product(node):
            return self._leaf(node, shape, _matrix(source, source.ndim - 1, views), node)
        if _is_pointwise(node) or node.op is ops.SCAN:
            args = [self._operand(x, node.shape, axis, views) for x in node.args]
            attr = node.attr._replace(dim=1) if node.op is ops.SCAN else node.attr
            return Node(node.op, args, node.dtype, shape, attr)
        if node.op is ops.CAT:
            return self._joined(node, axis, views)
        if node.op is ops.WITH_GRADIENT:
            return self._with_gradient(node, axis, views)
        own = analysis.axes[source]
        dims = row_dims(source.shape, own)
        rows = tuple(source.shape[dim] for dim in dims)
        match node.op:
            case ops.REDUCE:
                return self.rewrite(source, views).reduce(node.attr[0], [1])
            case ops.ARGTOPK:
                return Node(node.op, [self.rewrite(source, views)], node.dtype, shape, node.attr)
            case ops.SLICE if node.attr[0] == own:
                return self.rewrite(source, views).slice(1, node.attr[1], shape[1], node.attr[2])
            case ops.SLICE if node.attr[0] in dims:
                dim, start, step = node.attr
                views = ((rows, node.op, (dims.index(dim), start, node.shape[dim], step)), *views)
            case ops.PERMUTE if (order := [dims.index(d) for d in node.attr if d in dims]) != sorted(order):
                views = ((rows, node.op, tuple(order)), *views)
            case ops.GATHER:
                index = self._operand(analysis.gathered(node)[1], node.shape, axis, views)
                return self.rewrite(source, views).gather((0, None), shape, index)
        return self.rewrite(source, views)

    def _joined(self, node: Node, axis: Axis, views: RowViews) -> Node:
        if axis == node.attr:
            parts = [(self._operand(x, x.shape, axis, views), x.shape[node.attr]) for x in node.args]
            return graph.cat([part.expand((self._rows, width)) for part, width in parts], 1)
        # Across rows, only a slice that is one of the parts is ever read.
        dims = row_dims(node.shape, axis)
        start: Size = 0
        require(bool(views) and views[0][:2] == (tuple(node.shape[d] for d in dims), ops.SLICE), "no part")
        for part in node.args:
            wanted = dims.index(node.attr), start, part.shape[node.attr], 1
            if all(map(self._analysis.shapes.equal, views[0][2], wanted)):
                return self.rewrite(part, views[1:])
            start += part.shape[node.attr]
        raise Unsupported("it joins rows")

    def _with_gradient(self, node: Node, axis: Axis, views: RowViews) -> Node:
        """Its derivative names dims by their numbers, so the operands keep their own."""
        axes, widest = self._analysis.axes, self._analysis.widest(node.args)
        args = []
        for x in node.args:
            if x in axes:
                args.append(_placed(self.rewrite(x, views), x.shape, axes[x]))
            else:
                whole = _placed(
                    self._operand(x, widest.shape, axes[widest], views), widest.shape, axes[widest]
                )
                require(all(size == 1 for size in whole.shape[: whole.ndim - x.ndim]), "it has too few dims")
                args.append(whole.reshape(whole.shape[whole.ndim - x.ndim :]))
        return _matrix(Node(node.op, args, node.dtype, args[0].shape, node.attr), axis, ())

    def _operand(self, node: Node, shape: Shape, axis: Axis, views: RowViews) -> Node:
        """`node` as it broadcasts to `shape`."""
        if node in self._analysis.axes:
            return self.rewrite(node, views)
        if (key := (node, shape, axis, views)) not in self._operands:
            self._operands[key] = self._nested(self._independent, *key)
        return self._operands[key]

    def _independent(self, node: Node, shape: Shape, axis: Axis, views: RowViews) -> Node:
        aligned = _aligned(node, len(shape))
        width = 1 if axis is None else aligned.shape[axis]
        if not row_dims(aligned.shape, axis):
            row = node.reshape((1, width))
            is_free = all(x.op is not ops.INPUT for x in graph.in_order([node]))
            return row if is_free else self._leaf(node, (1, width), row)
        if width != 1 and _is_pointwise(node):  # It may be as large as the logits.
            args = [self._operand(x, shape, axis, views) for x in node.args]
            return Node(node.op, args, node.dtype, (self._rows, width), node.attr)
        whole = aligned.expand(shape if axis is None else resized(shape, axis, width))
        return self._leaf(node, (self._rows, width), _matrix(whole, axis, views))

    def _leaf(self, node: Node, shape: Shape, matrix: Node, source: Node | None = None) -> Node:
        placeholder = graph.read(Buffer(node.dtype, shape, ()), node.needs_grad)
        self.leaves[placeholder] = Leaf(placeholder, matrix, source)
        return placeholder


def _matrix(node: Node, axis: Axis, views: RowViews) -> Node:
    """With a row for each of its rows."""
    width, rest = 1 if axis is None else node.shape[axis], [dim for dim in range(node.ndim) if dim != axis]
    node = node if axis is None else node.permute([*rest, axis])
    count = product(node.shape if axis is None else node.shape[:-1])
    for rows, op, args in views:
        node = node.reshape((*rows, width))
        node = node.slice(*args) if op is ops.SLICE else node.permute([*args, len(rows)])  # type: ignore[arg-type, list-item]
        count = product(node.shape[:-1])
    return node.reshape((count, width))


def _placed(matrix: Node, like: Shape, axis: Axis) -> Node:
    """Undoes `_matrix`, with all the rows in the first of the dims that number them."""
    sizes = {row_dims(like, axis)[0]: matrix.shape[0], axis: matrix.shape[1]}
    is_turned = axis is not None and axis < row_dims(like, axis)[0]
    return (matrix.permute([1, 0]) if is_turned else matrix).reshape(
        sizes.get(d, 1) for d in range(len(like))
    )


def restored(matrix: Node, like: Shape, axis: Axis) -> Node:
    """The value of shape `like` whose rows `matrix` has."""
    if axis is None:
        return matrix.reshape(like)
    last = matrix.reshape((*like[:axis], *like[axis + 1 :], like[axis]))
    return last.permute([*range(axis), len(like) - 1, *range(axis, len(like) - 1)])
