"""A packed matrix that `F.linear` takes in place of a tensor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.api.fuse import fuse_quietly
from fuselet.capture import blas, trees
from fuselet.ops.dtypes import FLOATS, IDS
from fuselet.ops.packed import tiles
from fuselet.ops.packed.layout import Packing, row_values
from fuselet.ops.products import is_autocast
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private.tensors import direct_apply

_READ_ONLY = "a packed weight cannot be changed in place, as merging an adapter or resizing would"


class PackedWeight(NamedTuple):
    """Of shape [out_features, in_features]. Under `fuse`, its product with a few rows is a kernel.

    It is a tuple so that a trace finds the tensors in it. Other functions of torch get its expansion.
    """

    out_features: int
    packing: Packing

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.out_features, self.packing.in_features))

    @property
    def dtype(self) -> torch.dtype:
        return self.packing.dtype

    @property
    def device(self) -> torch.device:
        return self.packing.arrays.codes.device  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        return 2

    @property
    def requires_grad(self) -> bool:
        return False

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The weights as a tensor, by default of the model's dtype. In float32 they are exact."""
        result = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)
        for part, weights in tiles.tiles(self.packing, self.out_features, result.dtype):
            result[part] = weights.T
        return result

    def rows(self, ids: Tensor) -> Tensor:
        """`F.embedding(ids, self)`."""
        if ids.dtype not in IDS:
            raise TypeError(f"embedding: the ids are {ids.dtype} but must be int32 or int64")
        # This fails for the ids that an embedding refuses, the last tile's padding among them.
        checked = F.embedding(ids, torch.arange(self.out_features, device=self.device)[:, None])
        values = row_values(self.packing, checked.flatten()).to(self.dtype).contiguous()
        return values.view(*ids.shape, self.packing.in_features)

    def moved(self, device: torch.device, dtype: torch.dtype) -> PackedWeight:
        """As a parameter's do, its tensors move as the same objects, so that tied weights stay tied."""

        def move(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor) or leaf.device == device:
                return leaf
            if leaf.is_meta or device.type == "meta":
                return leaf.to(device)
            leaf.data = leaf.to(device)
            return leaf

        return self._replace(packing=trees.map_leaves(move, self.packing)._replace(dtype=dtype))

    def overwritten_by(self, other: PackedWeight) -> PackedWeight:
        """The other's values, in this one's memory if they fit, where a tied layer sees them too."""
        pairs = [*zip(trees.leaves(self), trees.leaves(other), strict=True)]
        if any(_form(mine) != _form(theirs) for mine, theirs in pairs):
            return other
        for mine, theirs in pairs:
            if isinstance(mine, Tensor):
                mine.copy_(theirs)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a packed weight has no attribute {name!r}")
        if name == "data" or name.endswith("_"):
            raise AttributeError(_READ_ONLY)
        return getattr(self.dequantize(), name)

    def __repr__(self) -> str:
        return f"PackedWeight({self.packing.encoding.bits} bits, shape {tuple(self.shape)}, on {self.device})"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear:
            return _linear(*args, **kwargs)
        written = [*args[:1], kwargs.get("tensor")] if func.__name__.endswith("_") else []
        is_write = any(isinstance(x, cls) for x in (*written, kwargs.get("out")))
        if is_write:
            raise RuntimeError(_READ_ONLY)
        return func(*map(_expanded, args), **{name: _expanded(x) for name, x in kwargs.items()})


def _on_expansion(name: str) -> Callable[..., Any]:
    return lambda self, *others: getattr(self.dequantize(), name)(*map(_expanded, others))


# Or they would be a tuple's.
for _name in "getitem neg add radd sub rsub mul rmul truediv matmul rmatmul".split():
    setattr(PackedWeight, f"__{_name}__", _on_expansion(f"__{_name}__"))


def _form(leaf: Any) -> Any:
    return (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _expanded(value: Any) -> Any:
    if isinstance(value, PackedWeight):
        return value.dequantize()
    return trees.like(value, [*map(_expanded, value)]) if type(value) in (list, tuple) else value


class _Offered(PackedWeight):
    """Has been offered to the kernels. If a call comes back here, as when fusing is off, none took it."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        x, weight, bias = args
        return tiles.linear(x, *weight, bias)  # type: ignore[call-arg]


@fuse_quietly
def _on_kernels(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    return F.linear(x, weight, bias)


def _linear(input: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """The result has the dtype of the input, or autocast's."""
    x, device, (outputs, packing) = input, input.device, weight
    if x.dtype not in FLOATS:
        raise TypeError(f"linear: x is {x.dtype} but must be float16, bfloat16, float32 or float64")
    if not x.dim() or x.size(-1) != packing.in_features:
        raise ValueError(f"linear: x has shape {tuple(x.shape)} but weight has {packing.in_features} columns")
    if bias is not None and bias.shape != (outputs,):
        raise ValueError(f"linear: bias has shape {tuple(bias.shape)} but weight has {outputs} rows")
    if device != weight.device:
        raise ValueError(f"linear: weight is on {weight.device} but x is on {device}")
    if is_autocast(x) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(device.type))
    return _product(x, None if bias is None else bias.to(x.dtype), weight, False)


def _product(x: Tensor, bias: Tensor | None, weight: PackedWeight, is_backward: bool) -> Tensor:
    """`x @ weight.T + bias`, or `x @ weight`."""
    if is_autocast(x):
        with torch.autocast(x.device.type, enabled=False):
            return _product(x, bias, weight, is_backward)
    if torch.is_grad_enabled():
        # Under `torch.func`, which is not supported, the public way gives a clear error.
        apply: Any = _Tracked.apply if ThreadModes.current().intercepted else _tracked
        result: Tensor = apply(x, bias, weight, is_backward)
        return result
    return tiles.matmul(x, *weight) if is_backward else _forward(x, weight, bias)


def _forward(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    outputs, packing = weight
    kind = x.device, x.dtype, packing.encoding
    rows, most = x.numel() // packing.in_features, blas.most_packed_rows(*kind)
    if 0 < rows <= most:
        return _on_kernels(x, _Offered(*weight), bias)
    if not (rows and most and blas.prefers_packed_kernels(*kind)):
        return tiles.linear(x, outputs, packing, bias)
    result = x.new_empty(*x.shape[:-1], outputs)
    for part, out in zip(x.reshape(rows, -1).split(most), result.view(rows, -1).split(most), strict=True):
        out.copy_(_on_kernels(part, _Offered(*weight), bias))
    return result


class _Tracked(torch.autograd.Function):
    """Each of the two products is the other's gradient, and neither saves a tensor."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: PackedWeight, is_backward: bool) -> Tensor:
        ctx.weight, ctx.is_backward = weight, is_backward
        ctx.set_materialize_grads(False)
        return tiles.matmul(x, *weight) if is_backward else _forward(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        for_x, for_bias, *_ = ctx.needs_input_grad
        return (
            _product(grad, None, ctx.weight, not ctx.is_backward) if for_x else None,
            grad.reshape(-1, grad.shape[-1]).sum(0) if for_bias else None,
            None,
            None,
        )


_tracked = direct_apply(_Tracked)
