"""An embedding whose rows are divided among the ranks of a process group."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fuselet.nn import checkpoints
from fuselet.ops import embedding_checks as checks
from fuselet.ops.embedding import embedding, shard_embedding
from fuselet.ops.gradients import is_sharded

_NAME = "VocabParallelEmbedding"

# The table is drawn about this many elements at a time, so that no rank ever holds it whole.
_DRAWN_AT_ONCE = 1 << 24
# The CPU draws normal numbers in blocks of 16. Pieces of whole blocks get the numbers of one large draw.
_BLOCK = 16


@dataclass(frozen=True)
class _Ranks:
    """Copies of a module share this, since a process group cannot be copied."""

    group: dist.ProcessGroup | None
    rank: int
    size: int

    def __deepcopy__(self, memo: dict[int, Any]) -> _Ranks:
        return self


class VocabParallelEmbedding(nn.Module):
    """`nn.Embedding`, of which this rank holds the rows from `vocab_start_index` up to `vocab_end_index`.

    Every rank of the group passes the same ids and gets the whole output. `process_group=None` stands for the
    default group or, if none has been set up, for this process alone.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        checks.index(_NAME, "num_embeddings", num_embeddings)
        checks.index(_NAME, "embedding_dim", embedding_dim)
        if padding_idx is not None:
            checks.index(_NAME, "padding_idx", padding_idx, -num_embeddings, num_embeddings)
        checks.table_dtype(_NAME, dtype)
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        self.padding_idx = None if padding_idx is None else int(padding_idx % num_embeddings)

        self._ranks = _find_ranks(process_group)
        rank, size = (self._ranks.rank, self._ranks.size) if self._ranks else (0, 1)
        share = -(-self.num_embeddings // size)
        self.vocab_start_index = min(rank * share, self.num_embeddings)
        self.vocab_end_index = min(rank * share + share, self.num_embeddings)
        rows = self.vocab_end_index - self.vocab_start_index
        self.weight = nn.Parameter(torch.empty(rows, self.embedding_dim, device=device, dtype=dtype))
        self.reset_parameters()
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._register()

    def _register(self) -> None:
        self._knows_owners = False
        if self._is_split:
            checkpoints.register(self)

    def _find_owners(self) -> None:
        """The search is slow, so it is repeated only after a load, when an optimizer may have loaded too."""
        if self._is_split and not self._knows_owners:
            checkpoints.find_owners()
            self._knows_owners = True

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        is_replaced = name in self._parameters and param is not self._parameters[name]
        super().register_parameter(name, param)
        if is_replaced and self._is_split:
            checkpoints.find_owners()  # It may be an output layer's weight.

    @property
    def _is_split(self) -> bool:
        return self._ranks is not None and self._ranks.size > 1

    @property
    def process_group(self) -> Any:
        return self._ranks and (self._ranks.group or dist.group.WORLD)

    @property
    def whole_shape(self) -> tuple[int, int]:
        return self.num_embeddings, self.embedding_dim

    @property
    def shard(self) -> Tensor | None:
        """`weight`, while it is a plain parameter."""
        weight = self._parameters.get("weight")
        return None if weight is None or is_sharded(weight) else weight

    @classmethod
    def from_embedding(
        cls, embedding: nn.Embedding, process_group: dist.ProcessGroup | None = None
    ) -> VocabParallelEmbedding:
        """Copies this rank's rows of `embedding`, which must be the same on every rank."""
        found = f"from_embedding: embedding is a {type(embedding).__name__}"
        if not isinstance(embedding, nn.Embedding):
            raise TypeError(f"{found} but must be an nn.Embedding")
        if type(embedding).forward is not nn.Embedding.forward:
            raise TypeError(f"{found}, whose own forward would be lost, but must only look rows up")
        for name, usual in (("max_norm", None), ("scale_grad_by_freq", False), ("sparse", False)):
            if getattr(embedding, name) != usual:
                raise ValueError(f"from_embedding: {name} is {getattr(embedding, name)} but must be {usual}")
        table, padding_idx = embedding.weight, embedding.padding_idx
        count, width = table.shape
        module = cls(count, width, padding_idx, process_group=process_group, device="meta", dtype=table.dtype)
        module._parameters["weight"] = nn.Parameter(module.own_rows(table), table.requires_grad)
        return module.train(embedding.training)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each rank draws all rows and keeps its own, so a seed means one table at any world size."""
        if self.weight.is_meta:
            return
        start, end = self.vocab_start_index, self.vocab_end_index
        step = max(_DRAWN_AT_ONCE // max(self.embedding_dim, 1) // _BLOCK, 1) * _BLOCK
        firsts = range(0, max(self.num_embeddings - _BLOCK, 1), step)
        for first, stop in itertools.pairwise([*firsts, self.num_embeddings]):
            drawn = self.weight.new_empty(stop - first, self.embedding_dim).normal_()
            if (low := max(first, start)) < (high := min(stop, end)):
                self.weight[low - start : high - start] = drawn[low - first : high - first]
        if self.padding_idx is not None and start <= self.padding_idx < end:
            self.weight[self.padding_idx - start] = 0

    def forward(self, input: Tensor) -> Tensor:
        if self._ranks is None:
            return embedding(input, self.weight, self.padding_idx)
        group, weight = self._ranks.group, self.weight
        try:
            rows = shard_embedding(
                input, weight, self.padding_idx, self.vocab_start_index, self.num_embeddings
            )
        except IndexError:
            # A rank that was given other ids must not be left waiting, nor with a result that looks right.
            dist.all_reduce(weight.new_full((*input.shape, self.embedding_dim), torch.nan), group=group)
            raise
        if torch.compiler.is_compiling():
            total = rows.detach().clone()
            dist.all_reduce(total, group=group)
            is_own = (input >= self.vocab_start_index) & (input < self.vocab_end_index)
            return torch.where(is_own.unsqueeze(-1), rows, total)
        return _SumOverRanks.apply(rows, group)  # type: ignore[no-any-return, no-untyped-call]

    def sharded(self, rows: Tensor) -> Tensor:
        """A tensor like `weight` as this rank's part of a DTensor, which shares its memory."""
        if is_sharded(rows) and rows.shape == self.whole_shape:
            return rows
        if rows.shape != self.weight.shape:
            got, wanted = tuple(rows.shape), tuple(self.weight.shape)
            raise ValueError(f"{_NAME}: rows has shape {got} but must have that of weight, {wanted}")
        if not self._is_split:
            return rows
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard

        mesh = DeviceMesh.from_group(self.process_group, "cpu" if rows.is_meta else rows.device.type)
        shape = torch.Size(self.whole_shape)
        return DTensor.from_local(rows, mesh, [Shard(0)], shape=shape, stride=(self.embedding_dim, 1))

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        shard = "" if self._ranks is None else f", rows {self.vocab_start_index} to {self.vocab_end_index}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}{shard}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._find_owners()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (key := prefix + "weight") in destination:
            destination[key] = self.sharded(destination[key])

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *rest: Any) -> None:
        self._knows_owners = False
        key, whole = prefix + "weight", self.whole_shape
        if isinstance(table := state_dict.get(key), Tensor):
            if table.shape != whole:
                errors = rest[-1]
                errors.append(
                    f"{_NAME}: {key} has shape {tuple(table.shape)} but must be the whole table, {whole}"
                )
                return
            state_dict = {**state_dict, key: self.own_rows(table)}
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def own_rows(self, table: Any) -> Tensor:
        """A copy of this rank's rows, from a whole table or a DTensor."""
        if hasattr(table, "placements"):
            ours: Any = self.sharded(self.weight.detach())
            if _layout(table) == _layout(ours):
                return table.to_local().detach().clone()  # type: ignore[no-any-return]
            table = table.full_tensor()
        return table.detach()[self.vocab_start_index : self.vocab_end_index].clone()  # type: ignore[no-any-return]


def _layout(x: Any) -> object:
    return (x.placements, x.device_mesh.mesh.tolist()) if hasattr(x, "placements") else None


def _find_ranks(group: dist.ProcessGroup | None) -> _Ranks | None:
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return None
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{_NAME}: process_group is {group!r} but must be a ProcessGroup that has this rank")
    return _Ranks(group, dist.get_rank(group), dist.get_world_size(group))


class _SumOverRanks(torch.autograd.Function):
    """Each rank goes on to compute the same loss, so each already has the whole gradient of the sum."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        ctx.mark_dirty(rows)
        dist.all_reduce(rows, group=group)
        return rows

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _SameOnAllRanks.apply(grad, ctx.group) if torch.is_grad_enabled() else grad, None  # type: ignore[no-untyped-call]


class _SameOnAllRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _SumOverRanks.apply(grad.clone(memory_format=torch.contiguous_format), ctx.group), None  # type: ignore[no-untyped-call]
