"""Answers a traced function's questions about tensors, with symbols for their sizes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuselet.capture.symbolic import Numbers, concrete
from fuselet.capture.trace import Trace
from fuselet.capture.trees import tensors_in
from fuselet.capture.values import proxy, strides
from fuselet.capture.values.strides import TensorLayout
from fuselet.errors import Unsupported
from fuselet.ir.sizes import Shape, product
from fuselet.runtime.launching import require_memory

UNANSWERED: Any = object()

# The answers to these follow from the dtype, the device and the number of dims.
_BY_KIND = frozenset(
    "dtype device layout ndim dim ndimension element_size itemsize get_device type is_floating_point "
    "is_complex is_signed is_conj is_neg is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mkldnn is_nested "
    "is_quantized is_sparse is_sparse_csr result_type promote_types can_cast __hash__".split()
)
_OF_SEVERAL = ("result_type", "promote_types", "can_cast")
_OF_NUMBERS = ("sym_max", "sym_min", "sym_int", "sym_float")


def answer(trace: Trace, func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """`UNANSWERED` unless the call is a question that needs no tensor's values."""
    is_bare = len(args) == 1 and not kwargs
    if name in _BY_KIND and (is_bare or name in _OF_SEVERAL):
        for x in tensors_in(args):
            if x not in trace.proxies:
                trace.tensors.find(x).is_checked = True
        return func(*concrete(args), **concrete(kwargs))
    if name == "check_memory" and _is_memory_guarded(trace, *args):
        return None
    if name in _OF_NUMBERS and not tensors_in(args):
        return func(*concrete(args))
    if not args or not isinstance(x := args[0], torch.Tensor):
        return UNANSWERED
    value = proxy.traced(x) if x in trace.proxies else None
    if name in _BY_LAYOUT:
        func(*concrete(args), **concrete(kwargs))  # For its errors.
        layout = (value.shape, value.strides) if value else trace.tensors.find(x).layout(trace.tape.shapes)
        return _BY_LAYOUT[name](trace.numbers, TensorLayout(*layout), *args[1:], **kwargs)
    if name == "requires_grad" and is_bare:
        if value is None:
            trace.tensors.find(x).is_checked = True
        return value.requires_grad if value else x.requires_grad
    source = trace.guards.objects.get(id(x))
    # A replay fetches it before anything runs, so nothing must have had the chance to change it.
    if name == "grad" and is_bare and source and not trace.tensors.epoch:
        return trace.guards.load(source, "attribute", name)
    return UNANSWERED


def _is_memory_guarded(
    trace: Trace, op: str, out: torch.Tensor | None, inputs: dict[str, torch.Tensor]
) -> bool:
    """Whether guards can stand for `ops.overlap.check_memory`, as they do if `out` is far from the inputs."""
    for name, x in {**inputs, "out": out}.items():
        if x is not None and x not in trace.proxies:
            require_memory(op, name, x)
            if (known := trace.tensors.find(x)) in trace.tensors.entries:
                known.start(trace.tape.shapes)  # A replay then checks the storage too.
    try:
        return out is None or trace.storages.is_apart(out, inputs.values())
    except Unsupported:
        return False


def _part(numbers: Numbers, sizes: Shape, dim: Any, whole: Callable[[Any], Any]) -> Any:
    if dim is None:
        return whole([numbers.wrap(size) for size in sizes])
    return numbers.wrap(sizes[concrete(dim)])


def _size(numbers: Numbers, layout: TensorLayout, dim: Any = None) -> Any:
    return _part(numbers, layout.shape, dim, torch.Size)


def _stride(numbers: Numbers, layout: TensorLayout, dim: Any = None) -> Any:
    return _part(numbers, layout.strides, dim, tuple)


def _count(numbers: Numbers, layout: TensorLayout) -> Any:
    return numbers.wrap(product(layout.shape))


def _length(numbers: Numbers, layout: TensorLayout) -> int:
    return numbers.shapes.pin(layout.shape[0])


def _is_contiguous(
    numbers: Numbers, layout: TensorLayout, memory_format: Any = torch.contiguous_format
) -> bool:
    rank = strides.CHANNELS_LAST_RANK.get(memory_format, len(layout.shape))
    return rank == len(layout.shape) and strides.has_format(numbers.shapes, layout, memory_format)


_BY_LAYOUT: dict[str, Callable[..., Any]] = {
    "shape": _size,
    "size": _size,
    "stride": _stride,
    "numel": _count,
    "nelement": _count,
    "__len__": _length,
    "is_contiguous": _is_contiguous,
}
