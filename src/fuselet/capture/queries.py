"""Answers a traced function's questions about tensors, with symbols for their sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from fuselet.capture.rules import strides
from fuselet.capture.rules.strides import Layout
from fuselet.capture.symbolic import Numbers, concrete
from fuselet.ir.sizes import Shape, product

# The answers to these follow from the dtype, the device and the number of dims.
BY_KIND = frozenset(
    "dtype device layout ndim dim ndimension element_size itemsize get_device type is_floating_point "
    "is_complex is_signed is_conj is_neg is_cpu is_cuda is_meta is_mps is_xpu is_xla is_mkldnn is_nested "
    "is_quantized is_sparse is_sparse_csr result_type promote_types can_cast __hash__".split()
)


def _part(numbers: Numbers, sizes: Shape, dim: Any, whole: Callable[[Any], Any]) -> Any:
    if dim is None:
        return whole([numbers.wrap(size) for size in sizes])
    return numbers.wrap(sizes[concrete(dim)])


def _size(numbers: Numbers, layout: Layout, dim: Any = None) -> Any:
    return _part(numbers, layout.shape, dim, torch.Size)


def _stride(numbers: Numbers, layout: Layout, dim: Any = None) -> Any:
    return _part(numbers, layout.strides, dim, tuple)


def _count(numbers: Numbers, layout: Layout) -> Any:
    return numbers.wrap(product(layout.shape))


def _length(numbers: Numbers, layout: Layout) -> int:
    return numbers.shapes.pin(layout.shape[0])


def _is_contiguous(numbers: Numbers, layout: Layout, memory_format: Any = torch.contiguous_format) -> bool:
    rank = {torch.channels_last: 4, torch.channels_last_3d: 5}.get(memory_format, len(layout.shape))
    return rank == len(layout.shape) and strides.has_format(numbers.shapes, layout, memory_format)


BY_LAYOUT: dict[str, Callable[..., Any]] = {
    "shape": _size,
    "size": _size,
    "stride": _stride,
    "numel": _count,
    "nelement": _count,
    "__len__": _length,
    "is_contiguous": _is_contiguous,
}
