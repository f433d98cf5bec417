"""Writes through index tensors. Of several values for one element the last stays, on every device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuselet.capture.rules import arguments
from fuselet.capture.rules.call import Call, store
from fuselet.capture.rules.indexing.gathers import (
    ALONG_DIM_DTYPES,
    along_one_dim,
    also_without_dims,
    axes_along,
    lines_of,
)
from fuselet.capture.rules.indexing.indices import advanced, in_range, index_values, placed, require_few
from fuselet.capture.rules.registry import bare_rule, rule
from fuselet.capture.values.aliasing import may_overlap
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph, ops
from fuselet.ir.dtypes import bool_, int32, int64, uint8
from fuselet.ir.graph import Node, resized
from fuselet.passes.autodiff import with_gradient

_KINDS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_OLD_KINDS = {None: "set", "add": "add", "multiply": "mul"}


def put(call: Call, base: Node, kind: str, axes: Sequence[int | None], values: Node, *indices: Node) -> Node:
    require(0 not in base.shape, "indexing an empty tensor")
    require(
        kind == "set" or not base.dtype.is_float8,
        f"a reducing scatter of {base.dtype}",
    )
    if base.dtype is bool_ and kind != "set":
        kind = "maximum" if kind in ("add", "maximum") else "minimum"
        return put(call, base.cast(uint8), kind, axes, values.cast(uint8), *indices).cast(bool_)
    last = axes[-1]
    if last is not None and all(index.shape[last] == 1 for index in indices):
        require_few(call, base.shape[:-1], resized(values.shape, last, 1), base.shape[-1:])
    else:
        require_few(call, base.shape, values.shape)
    return base.scatter(kind, axes, values, *indices)


def _values(call: Call, x: Traced, source: Traced) -> Node:
    require(source.dtype is x.dtype and source.device == x.device, "values of another dtype or device")
    require(not call.writes or not may_overlap(call.shapes, x, source), "values that overlap the tensor")
    return source.node


def _reduced(
    call: Call,
    x: Traced,
    reduce: str,
    include_self: bool,
    axes: Sequence[int | None],
    values: Node,
    *picks: Node,
) -> Node:
    kind, base = _KINDS[reduce], x.node
    require(x.dtype is not bool_ or reduce != "mean", "a mean of bools")
    values = values.widen()
    if not include_self:
        start = values.like(ops.identity(kind, x.dtype.compute), values.shape)
        base = put(call, base, "set", axes, start, *picks)
    if reduce == "mean":
        counts = put(
            call,
            graph.const(include_self, int32, x.shape),
            "add",
            axes,
            graph.const(1, int32, values.shape),
            *picks,
        )
        total, count = (
            put(call, base.widen(), kind, axes, values, *picks),
            counts.apply("maximum", 1).cast(values.dtype),
        )
        return total.apply("div" if x.dtype.is_float else "floor_div", count).cast(x.dtype)
    result = put(call, base, kind, axes, values, *picks)
    if include_self or kind in ("add", "mul"):
        return result

    def derivative(g: Node, y: Node, old: Node, values: Node, *picks: Node) -> list[Node]:
        """Eager counts an old value among the ties, though it was left out."""
        own, theirs = ops.scatter_cotangents(kind, (*axes,), g, y, old, values, *picks)
        return [own.scatter("set", axes, values.like(0, values.shape), *picks), theirs]

    return with_gradient(result, derivative, x.node, values, *picks)


# Along one dim, with an index for each element


def _elements(
    call: Call, x: Traced, dim: Any, index: Traced, source: Any
) -> tuple[list[int | None], Node, list[Node]]:
    """The arguments of a scatter. Where the index is smaller than `x`, more indices pick the lines."""
    at = call.dim(dim, x.ndim)
    lines = lines_of(call, x, at, index.shape).shape
    picked = in_range(call, index_values(call, index, ALONG_DIM_DTYPES), x.shape[at], RuntimeError)
    if isinstance(source, Traced):
        _values(call, x, source)
        values = call.respell(lines_of(call, source, -1, index.shape), index.shape)
        fits = not source.requires_grad or arguments.same_shape(call.shapes, source.shape, index.shape)
        require(fits, "eager cannot differentiate values that are larger than the index")
    else:
        values = call.parameter(source, x.dtype).expand(index.shape)
    axes = [None if axis == at or lines[axis] != x.shape[axis] else axis for axis in range(x.ndim)]
    picks = [
        picked if axis == at else graph.iota(index.shape, axis)
        for axis in range(x.ndim)
        if axes[axis] is None
    ]
    return axes, values, picks


@rule("scatter", probed=False)
@also_without_dims
def scatter(
    call: Call, x: Traced, dim: Any, index: Traced, src: Any = None, *, value: Any = None, reduce: Any = None
) -> Traced:
    require(reduce is None or not isinstance(src, Traced), "eager warns of this spelling")
    require(reduce is None or not x.requires_grad, "eager cannot differentiate this spelling")
    axes, values, picks = _elements(call, x, dim, index, value if src is None else src)
    return call.fresh(put(call, x.node, _OLD_KINDS[reduce], axes, values, *picks))


@rule("scatter_add", probed=False)
@also_without_dims
def scatter_add(call: Call, x: Traced, dim: Any, index: Traced, src: Traced) -> Traced:
    require(isinstance(src, Traced), "values that are no tensor")
    axes, values, picks = _elements(call, x, dim, index, src)
    return call.fresh(put(call, x.node, "add", axes, values, *picks))


@rule("scatter_reduce", probed=False)
@also_without_dims
def scatter_reduce(
    call: Call, x: Traced, dim: Any, index: Traced, src: Traced, reduce: str, *, include_self: bool = True
) -> Traced:
    require(isinstance(src, Traced) and isinstance(include_self, bool), "unusual arguments")
    axes, values, picks = _elements(call, x, dim, index, src)
    return call.fresh(_reduced(call, x, reduce, include_self, axes, values, *picks))


# Along one dim, with a vector of indices


def _slices(
    call: Call,
    x: Traced,
    dim: Any,
    index: Traced,
    source: Traced,
    error: type[Exception],
    dtypes: Any = (int64, int32),
) -> tuple[list[int | None], Node, Node]:
    at, shape, picked = along_one_dim(call, x, dim, index, dtypes)
    require(arguments.same_shape(call.shapes, source.shape, shape), "sizes that do not match")
    values = call.respell(_values(call, x, source), shape)
    return axes_along(at, x.ndim), values, in_range(call, picked, x.shape[at], error)


@rule("index_add", probed=False)
@also_without_dims
def index_add(call: Call, x: Traced, dim: Any, index: Traced, source: Traced, *, alpha: Any = 1) -> Traced:
    require(x.dtype.is_float or not arguments.is_real(alpha), "a real alpha for integers")
    is_plain = call.compare("eq", alpha, 1)
    require(is_plain or x.dtype is not bool_, "an alpha for bools")
    # Eager hands some of these to `scatter_add`, which raises another type.
    is_passed_on = (
        x.ndim > 1 and is_plain and index.dtype is int64 and call.dim(dim, x.ndim) in (0, x.ndim - 1)
    )
    axes, values, picked = _slices(call, x, dim, index, source, RuntimeError if is_passed_on else IndexError)
    values = values if is_plain else values.widen() * call.parameter(alpha, x.dtype).widen()
    return call.fresh(put(call, x.node, "add", axes, values, picked))


@rule("index_reduce", probed=False)
def index_reduce(
    call: Call, x: Traced, dim: Any, index: Traced, source: Traced, reduce: str, *, include_self: bool = True
) -> Traced:
    require(reduce in _KINDS and reduce != "sum" and x.dtype.is_float, "unusual arguments")
    return call.fresh(
        _reduced(call, x, reduce, include_self, *_slices(call, x, dim, index, source, IndexError))
    )


@rule("index_copy", probed=False)
@also_without_dims
def index_copy(call: Call, x: Traced, dim: Any, index: Traced, source: Traced) -> Traced:
    return call.fresh(put(call, x.node, "set", *_slices(call, x, dim, index, source, IndexError, [int64])))


@bare_rule("fuselet.put_checked")
def put_checked(call: Call, x: Traced, dim: Any, index: Traced, source: Traced) -> Traced:
    at, shape, picked = along_one_dim(call, x, dim, index, [int64])
    require(arguments.same_shape(call.shapes, source.shape, shape), "sizes that do not match")
    values = call.respell(_values(call, x, source), shape)
    return store(call, x, put(call, x.node, "set", axes_along(at, x.ndim), values, picked))


@rule("index_fill", probed=False)
def index_fill(call: Call, x: Traced, dim: Any, index: Traced, value: Any) -> Traced:
    at, shape, picked = along_one_dim(call, x, dim, index, [int64])
    if isinstance(value, Traced):
        require(value.ndim == 0 and not value.requires_grad, "a value with dims or a gradient")
    filler = _values(call, x, value) if isinstance(value, Traced) else call.parameter(value, x.dtype)
    picked = in_range(call, picked, x.shape[at], IndexError, wraps=True)
    return call.like(put(call, x.node, "set", axes_along(at, x.ndim), filler.expand(shape), picked), x)


# Advanced indexing


def assigned(call: Call, x: Traced, picks: dict[int, Traced], value: Any, kind: str = "set") -> Node:
    """What `x` holds after `x[...] = value`."""
    axes, shape, indices, _ = advanced(call, x, picks)
    node = _values(call, x, value) if isinstance(value, Traced) else call.parameter(value, x.dtype)
    return put(call, x.node, kind, axes, call.expand(node, shape), *indices)


def masked(call: Call, x: Traced, picks: dict[int, Traced], value: Any) -> Node:
    """What `x` holds after `x[mask] = value`. With a single value, no shape depends on the mask."""
    require(len(picks) == 1 and not (isinstance(value, Traced) and value.ndim), "indexing by a mask")
    ((dim, mask),) = picks.items()
    fits = arguments.same_shape(call.shapes, mask.shape, x.shape[dim : dim + mask.ndim])
    require(fits and mask.device == x.device, "a mask of another shape or device")
    node = _values(call, x, value) if isinstance(value, Traced) else call.parameter(value, x.dtype)
    return graph.where(*call.align(placed(mask.node, dim, x.ndim), node, x.node))


@rule("index_put", probed=False)
def index_put(
    call: Call, x: Traced, indices: Sequence[Traced], values: Traced, accumulate: bool = False
) -> Traced:
    require(isinstance(indices, tuple | list) and 0 < len(indices) <= x.ndim, "the wrong number of indices")
    require(isinstance(values, Traced) and isinstance(accumulate, bool), "unusual arguments")
    return call.like(assigned(call, x, dict(enumerate(indices)), values, "add" if accumulate else "set"), x)


@bare_rule("fill_diagonal_")
def fill_diagonal_(call: Call, x: Traced, fill_value: Any, wrap: bool = False) -> Traced:
    require(x.ndim == 2 and not wrap and not isinstance(fill_value, Traced), "more than a matrix's diagonal")
    is_on = graph.iota(x.shape, 0).eq(graph.iota(x.shape, 1))
    return store(call, x, graph.where(is_on, call.parameter(fill_value, x.dtype), x.node))


@bare_rule("fuselet.add_rows")
def add_rows(call: Call, table: Traced, rows: Traced, values: Traced, ordered: bool) -> Traced:
    require_few(call, table.shape[:1], table.shape[1:], rows.shape)
    keys = placed(index_values(call, rows), 0, values.ndim)
    terms = call.respell(values.node.widen(), (*rows.shape, table.shape[1]))
    return call.fresh(table.node.scatter("add", (None, rows.ndim), terms, keys, ordered=ordered))
