"""One block of memory that a recording takes its temporaries from."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.multiprocessing.reductions import StorageWeakRef

ALIGNMENT = 256


class Arena:
    """A tensor's place is free again once it and its views are gone, as the program's order has it.

    If `needed` comes out above `nbytes`, some tensors lie outside, and the recording must be made again.
    """

    def __init__(self, nbytes: int, device: torch.device) -> None:
        self.nbytes, self.needed, self._device = nbytes, 0, device
        self.memory = torch.UntypedStorage(nbytes, device=device)
        self._taken: dict[StorageWeakRef, range] = {}

    def take(self, sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        count = 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
        length, start = -(-max(count, 1) * dtype.itemsize // ALIGNMENT) * ALIGNMENT, 0
        self._taken = {owner: span for owner, span in self._taken.items() if not owner.expired()}
        for other in sorted(self._taken.values(), key=lambda span: span.start):
            if other.start - start < length:
                start = other.stop
            else:
                break
        self.needed = max(self.needed, start + length)
        fits = start + length <= self.nbytes
        # A slice of a storage is a storage of its own, whose end tells that its last view is gone.
        storage = self.memory[start : start + length] if fits else self.memory.new().resize_(length)
        self._taken[StorageWeakRef(storage)] = range(start, start + length)
        return torch.empty(0, dtype=dtype, device=self._device).set_(storage, 0, sizes, strides)

    def untracked(self, value: object) -> object:
        """For one of its tensors, an alias that does not keep the place taken."""
        if not isinstance(value, torch.Tensor):
            return value
        if (span := self._taken.get(StorageWeakRef(value.untyped_storage()))) is None:
            return value
        offset = span.start // value.itemsize + int(value.storage_offset())
        fits = span.stop <= self.nbytes
        return value.new_empty(0).set_(self.memory, offset, value.shape, value.stride()) if fits else None
