"""Brings any list of gradients to what list kernels take: dense, local tensors on one device."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselet.api.foreach import Foreach
from fuselet.ops import shards
from fuselet.ops.dtypes import HALVES
from fuselet.ops.overlap import overlaps_itself
from fuselet.runtime.launching import PLAIN_TYPES, require_memory
from fuselet.runtime.lists.memo import Memo
from fuselet.runtime.lists.native import walker
from fuselet.runtime.lists.walking import is_usable
from fuselet.runtime.private import without_function_modes


class Survey(NamedTuple):
    """A list `is_simple` if it has only dense, ordinary tensors, on one device.

    `overlapping` and `inference` are the positions of tensors whose elements share memory, and of those that
    only inference mode may write.
    """

    is_simple: bool
    devices: tuple[torch.device, ...]
    dtypes: frozenset[torch.dtype]
    shapes: tuple[torch.Size, ...]
    overlapping: tuple[int, ...] = ()
    inference: tuple[int, ...] = ()


_surveys = Memo[Survey]()


def survey(op: str, name: str, tensors: Sequence[Tensor]) -> Survey:
    """Refuses a tensor that lacks its memory. Takes no Python for each tensor of a list like one before."""
    walk = None if torch.compiler.is_compiling() else walker().walk((tuple(tensors),))
    if walk and (known := _surveys.get(walk)):
        return known
    for position, x in enumerate(tensors):
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: {name}[{position}] is {type(x).__name__} but must be a tensor")
    devices = tuple(dict.fromkeys(x.device for x in tensors))
    is_simple = len(devices) == 1 and all(
        type(x) in PLAIN_TYPES and x.layout == torch.strided for x in tensors
    )
    found = Survey(is_simple, devices, frozenset(x.dtype for x in tensors), tuple(x.shape for x in tensors))
    if walk:
        with without_function_modes():
            found = _with_memory_checked(op, name, tensors, found)
    # The signature says no more than the type of a tensor that kernels cannot use.
    if walk and all(address or is_usable(x) for address, x in zip(walk.addresses, tensors)):
        _surveys.put(walk, found)
    return found


def _with_memory_checked(op: str, name: str, tensors: Sequence[Tensor], found: Survey) -> Survey:
    with torch.no_grad():
        dense = {n: local(x) for n, x in enumerate(tensors) if x.layout == torch.strided}
    for position, x in dense.items():
        require_memory(op, f"{name}[{position}]", x)
    return found._replace(
        overlapping=tuple(n for n, x in dense.items() if _is_scattered(x) and overlaps_itself(x)),
        inference=tuple(n for n, x in dense.items() if x.is_inference()),
    )


def _is_scattered(x: Tensor) -> bool:
    return not x.is_contiguous() and is_usable(x)


def require_writable(op: str, name: str, found: Survey) -> None:
    """Torch would refuse such a tensor too, but only after the ones before it had been written."""
    for position in found.overlapping:
        raise RuntimeError(f"{op}: elements of {name}[{position}] share memory, so it cannot be written")
    if found.inference and not torch.is_inference_mode_enabled():
        raise RuntimeError(
            f"{op}: {name}[{found.inference[0]}] is an inference tensor, which only inference mode may write"
        )


def require_dtypes(
    op: str, name: str, tensors: Sequence[Tensor], found: Survey, wanted: Sequence[torch.dtype]
) -> None:
    if not found.dtypes.issubset(wanted):
        position, dtype = next((n, x.dtype) for n, x in enumerate(tensors) if x.dtype not in wanted)
        names = " or ".join(sorted(str(each).removeprefix("torch.") for each in wanted))
        raise TypeError(f"{op}: {name}[{position}] is {dtype} but must be {names}")


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def scaled(x: Tensor, factor: Tensor | float) -> Tensor:
    """`x * factor` in float32 or wider, whatever the factor's dtype and `x`'s rank."""
    x = widened(x)
    if isinstance(factor, Tensor):
        factor = factor.to(torch.float64 if x.dtype in (torch.float64, torch.complex128) else torch.float32)
    return x * factor


def is_sharded(x: Tensor) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def local(x: Any) -> Any:
    """This rank's part of a DTensor, which shares its memory under `no_grad`. Anything else is itself."""
    if not is_sharded(x):
        return x
    part = x.to_local()
    return part.wait() if hasattr(part, "wait") else part


def stored_values(grad: Tensor) -> Tensor:
    """Coalesces a sparse gradient in place first: values at one index overflow only once they are added."""
    if grad.layout == torch.strided:
        return local(grad)  # type: ignore[no-any-return]
    if grad.is_sparse and not grad.is_coalesced():
        grad.copy_(grad.coalesce())
    return grad.values()


class GradientGroup(NamedTuple):
    """Dense local tensors. If they are shards, `split` says which dims of the `mesh` they differ along.

    The rows of a sharded table are plain tensors, and have a `process_group` instead.
    """

    device: torch.device
    tensors: Sequence[Tensor]
    mesh: Any = None
    split: tuple[bool, ...] = ()
    process_group: Any = None

    def from_all_ranks(self, values: Tensor) -> Tensor:
        """A vector of this rank's, joined with that of each rank that has other shards."""
        if self.process_group is not None:
            pieces = [torch.empty_like(values) for _ in range(self.process_group.size())]
            torch.distributed.all_gather(pieces, values, self.process_group)
            return torch.cat(pieces)
        if not any(self.split):
            return values
        from torch.distributed.tensor import DTensor, Replicate, Shard

        placements = [Shard(0) if differs else Replicate() for differs in self.split]
        joined: Any = DTensor.from_local(values, self.mesh, placements, run_check=False).full_tensor()
        return joined.wait() if hasattr(joined, "wait") else joined  # type: ignore[no-any-return]


def groups(grads: Sequence[Any], found: Survey, *, summed: bool = False) -> list[GradientGroup]:
    """The tensors are the gradients' own memory, except that `summed` adds up those pending across ranks."""
    tables = shards.groups_by_gradient() if shards.tables else {}
    if found.is_simple and not tables:
        return [GradientGroup(found.devices[0], grads)]
    tensors: dict[tuple[torch.device, Any, tuple[bool, ...], Any], list[Tensor]] = {}
    for grad in grads:
        mesh, split = None, tuple[bool, ...]()
        if is_sharded(grad):
            grad = _summed(grad) if summed else grad
            mesh, split = grad.device_mesh, tuple(not each.is_replicate() for each in grad.placements)
        values = stored_values(grad)
        tensors.setdefault((values.device, mesh, split, tables.get(id(grad))), []).append(values)
    return [GradientGroup(key[0], values, *key[1:]) for key, values in tensors.items()]


def _summed(grad: Any) -> Any:
    from torch.distributed.tensor import Replicate

    placements = tuple(Replicate() if each.is_partial() else each for each in grad.placements)
    return grad if placements == grad.placements else grad.redistribute(placements=placements)


def moved(value: Any, device: torch.device) -> Any:
    """A tensor on `device`, or anything else as it is."""
    if not isinstance(value, Tensor) or value.device == device:
        return value
    return value.to(device, non_blocking=device.type != "cpu")


def measure(fn: Foreach, parts: Sequence[GradientGroup], home: torch.device, *shared: Any) -> list[Tensor]:
    """`fn` gives a tuple of single values for a gradient. This gives a vector of each, over all ranks."""
    results = []
    for part in parts:
        vectors = fn.stacked(list(part.tensors), *(moved(value, part.device) for value in shared))
        results.append([moved(part.from_all_ranks(vector), home) for vector in vectors])
    return results[0] if len(results) == 1 else [torch.cat(pieces) for pieces in zip(*results, strict=True)]
