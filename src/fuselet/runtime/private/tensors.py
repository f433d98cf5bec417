"""The private names that capture needs: proxies, the mode stack, and autograd's bookkeeping."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from fuselet.runtime.private import dispatch_keys, without_function_modes

_C: Any = torch._C

bump_versions: Callable[[tuple[torch.Tensor, ...]], None] = _C._increment_version


def wrapper(kind: type[Any], sizes: list[int], strides: list[int], **options: Any) -> Any:
    """An instance of the tensor subclass `kind`, with no memory."""
    return torch.Tensor._make_wrapper_subclass(kind, sizes, strides, **options)


def exchange(a: torch.Tensor, b: torch.Tensor) -> None:
    """Swaps what two objects are. Unlike `torch.utils.swap_tensors`, it allows weak references to them."""
    a.__class__, b.__class__ = type(b), type(a)
    _C._swap_tensor_impl(a, b)


def without_top_mode() -> AbstractContextManager[Any]:
    return torch.overrides._pop_mode_temporarily()


def version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def mutates(operator: Any) -> bool | None:
    """Whether something from `torch.ops` may write to its arguments. None for any other function."""
    if isinstance(operator, torch._ops.OpOverloadPacket):
        overloads = [getattr(operator, name) for name in operator.overloads() if "out" not in name]
        return any(map(mutates, overloads))
    return bool(operator._schema.is_mutable) if isinstance(operator, torch._ops.OpOverload) else None


def storage_identity(tensor: torch.Tensor) -> int:
    return int(_C._storage_address(tensor))


def storage_users(tensor: torch.Tensor) -> int:
    """It counts each view of the tensor's memory."""
    return int(_C._storage_Use_Count(tensor.untyped_storage()._cdata))


_top_hooks = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)


def has_saved_tensor_hooks() -> bool:
    """Whether checkpointing or offloading sees what autograd saves."""
    if _top_hooks is not None:
        return _top_hooks(False) is not None
    # Older torch tells only by refusing to turn hooks off while there are some.
    if not _C._autograd._saved_tensors_hooks_is_enabled():
        return False
    try:
        _C._autograd._saved_tensors_hooks_disable("")
    except RuntimeError:
        return True
    finally:
        _C._autograd._saved_tensors_hooks_enable()
    return False


def without_saved_tensor_hooks() -> AbstractContextManager[Any]:
    """Checkpointing ends a recomputation with an exception, and must count no saved tensor after it."""
    if not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)


def direct_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without the Python that prepares for `torch.func` and that looks for `backward`."""
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    return super(torch.autograd.Function, function).apply  # type: ignore[misc, no-any-return]


def copy_saved_tensor(grad_fn: Any, position: int) -> bool:
    """Has a node that is already in autograd's graph keep a copy of one saved tensor, if it can."""
    try:
        grad_fn._raw_saved_tensors[position].register_hooks(lambda x: x.detach().clone(), lambda x: x)
    except RuntimeError:  # Other hooks hold it, or backward has already freed it.
        return False
    return True


@functools.cache
def _plain_keys(device_type: str) -> frozenset[int]:
    found = set()
    for inference in (False, True):
        with without_function_modes(), torch.inference_mode(inference):
            found.add(dispatch_keys(torch.empty(0, device=device_type)))
    return frozenset(found)


@functools.cache
def plain_key_bits(device_type: str) -> int:
    """Every dispatch key that a plain tensor may have."""
    return functools.reduce(int.__or__, _plain_keys(device_type))


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a CPU or CUDA tensor's values are just what its memory holds: not sparse, lazy or wrapped."""
    return dispatch_keys(tensor) in _plain_keys(tensor.device.type)


def attention_backend(*args: Any, **kwargs: Any) -> str:
    """The name of the kernel that `scaled_dot_product_attention` would run."""
    return torch._C._SDPBackend(torch._fused_sdp_choice(*args, **kwargs)).name
