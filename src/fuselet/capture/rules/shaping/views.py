"""Views that reorder, add, drop or repeat dims."""

from __future__ import annotations

from typing import Any

from fuselet.capture.rules.arguments import broadcast, dimension, integers, wrap_dims
from fuselet.capture.rules.call import Call
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.sizes import Size


@bare_rule("detach")
def detach(call: Call, x: Traced) -> Traced:
    return x.detach()


@bare_rule("positive __pos__")
def positive(call: Call, x: Traced) -> Traced:
    require(x.dtype.kind != "bool", "the unary plus of booleans")
    return x


@bare_rule("conj conj_physical conj_physical_ resolve_conj resolve_neg real Tensor.real")
def same(call: Call, x: Traced) -> Traced:
    return x


@bare_rule("permute")
def permute(call: Call, x: Traced, *order: Any, dims: Any = None) -> Traced:
    wrapped = wrap_dims(call.shapes, order if dims is None else dims, x.ndim)
    require(len(wrapped) == x.ndim, "the wrong number of dims")
    return x.permute(wrapped)


@bare_rule("transpose swapdims")
def transpose(call: Call, x: Traced, dim0: Any, dim1: Any) -> Traced:
    a, b = call.dim(dim0, x.ndim), call.dim(dim1, x.ndim)
    return x.permute([{a: b, b: a}.get(dim, dim) for dim in range(x.ndim)])


@bare_rule("swapaxes")
def swapaxes(call: Call, x: Traced, axis0: Any, axis1: Any) -> Traced:
    return transpose(call, x, axis0, axis1)


@bare_rule("t")
def t(call: Call, x: Traced) -> Traced:
    require(x.ndim <= 2, "more than 2 dims")
    return transpose(call, x, 0, -1)


@bare_rule("Tensor.T Tensor.H")
def matrix_transpose(call: Call, x: Traced) -> Traced:
    require(x.ndim == 2, "not a matrix")
    return x.permute([1, 0])


@bare_rule("Tensor.mT Tensor.mH adjoint")
def batch_transpose(call: Call, x: Traced) -> Traced:
    require(x.ndim >= 2, "fewer than 2 dims")
    return transpose(call, x, -2, -1)


@bare_rule("movedim moveaxis")
def movedim(call: Call, x: Traced, source: Any, destination: Any) -> Traced:
    sources, destinations = (wrap_dims(call.shapes, dims, x.ndim) for dims in (source, destination))
    moved = dict(zip(destinations, sources, strict=True))
    others = (dim for dim in range(x.ndim) if dim not in sources)
    return x.permute([moved[dim] if dim in moved else next(others) for dim in range(x.ndim)])


@bare_rule("unsqueeze")
def unsqueeze(call: Call, x: Traced, dim: Any) -> Traced:
    at = call.dim(dim, x.ndim + 1)
    stride = x.shape[at] * x.strides[at] if at < x.ndim else 1
    return x.view((*x.shape[:at], 1, *x.shape[at:]), (*x.strides[:at], stride, *x.strides[at:]))


@bare_rule("squeeze")
def squeeze(call: Call, x: Traced, *dims: Any, dim: Any = None) -> Traced:
    chosen = wrap_dims(call.shapes, dims or dim, x.ndim) if dims or dim is not None else range(x.ndim)
    kept = [at for at in range(x.ndim) if x.shape[at] != 1 or at not in chosen]
    return x.view([x.shape[at] for at in kept], [x.strides[at] for at in kept])


@bare_rule("expand broadcast_to")
def expand(call: Call, x: Traced, *sizes: Any, size: Any = None) -> Traced:
    wanted = integers(sizes if size is None else size)
    added = len(wanted) - x.ndim
    require(added >= 0, "fewer sizes than dims")
    shape: list[Size] = [dimension(call.shapes, length) for length in wanted[:added]]
    for own, length in zip(x.shape, wanted[added:], strict=True):
        keeps = call.shapes.equal(length, -1) or call.shapes.equal(length, own)
        require(keeps or own == 1, "only a dim of size 1 can grow")
        shape.append(own if keeps else dimension(call.shapes, length))
    return x.expand(shape)


@bare_rule("expand_as")
def expand_as(call: Call, x: Traced, other: Traced) -> Traced:
    return expand(call, x, other.shape)


@bare_rule("broadcast_tensors")
def broadcast_tensors(call: Call, *tensors: Traced) -> tuple[Traced, ...]:
    shape = broadcast(call.shapes, [x.shape for x in tensors])
    return tuple(x if x.shape == shape else expand(call, x, shape) for x in tensors)
