"""The live tables whose rows are divided among ranks. Their parameters are plain tensors, so cannot tell."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch import Tensor


class Table(Protocol):
    @property
    def shard(self) -> Tensor | None:
        """The parameter that holds this rank's rows."""

    @property
    def process_group(self) -> Any: ...

    def sharded(self, rows: Tensor) -> Tensor: ...

    def own_rows(self, table: Tensor) -> Tensor: ...

    @property
    def whole_shape(self) -> tuple[int, int]: ...


tables = weakref.WeakSet[Table]()


def by_parameter() -> dict[int, Table]:
    """Each table under the `id` of its parameter."""
    return {id(shard): table for table in tables if (shard := table.shard) is not None}


def groups_by_gradient() -> dict[int, Any]:
    """Each table's process group under the `id` of its gradient."""
    return {
        id(grad): table.process_group
        for table in tables
        if (shard := table.shard) is not None and (grad := shard.grad) is not None
    }
