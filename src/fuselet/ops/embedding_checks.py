"""What the embedding's functions demand of their arguments."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from fuselet.ops.dtypes import FLOATS, IDS

_INTS: tuple[type[Any], ...] = (int, torch.SymInt, Integral)

# Below this, no difference of an id and an index wraps around into a table.
_INDEX_LIMIT = 2**62


def lookup(ids: Any, weight: Any, padding_idx: Any, start_index: Any, vocabulary: Any) -> None:
    op = "embedding"
    _tensor(op, "ids", ids, IDS, None)
    _tensor(op, "weight", weight, FLOATS, ids)
    if weight.dim() != 2:
        raise ValueError(f"{op}: weight has shape {tuple(weight.shape)} but must have two dims")
    for name, number in (("start_index", start_index), ("vocabulary", vocabulary)):
        if number is not None:
            index(op, name, number)
    if padding_idx is not None and start_index is not None:
        index(op, "padding_idx", padding_idx)
    elif padding_idx is not None:
        index(op, "padding_idx", padding_idx, -weight.shape[0], weight.shape[0])


def gradient(
    grad: Any, ids: Any, num_rows: Any, start_index: Any, padding_idx: Any, out: Any, *flags: Any
) -> None:
    op = "embedding_backward"
    _tensor(op, "ids", ids, IDS, None)
    _tensor(op, "grad", grad, FLOATS, ids)
    if grad.dim() == 0 or grad.shape[:-1] != ids.shape:
        raise ValueError(
            f"{op}: grad has shape {tuple(grad.shape)} but must have that of ids, {tuple(ids.shape)}, "
            "and one more dim"
        )
    index(op, "num_rows", num_rows)
    index(op, "start_index", start_index)
    if padding_idx is not None:
        index(op, "padding_idx", padding_idx)
    for name, flag in zip(("accumulate", "deterministic"), flags):
        if not isinstance(flag, bool):
            raise TypeError(f"{op}: {name} is {flag!r} but must be True or False")
    if out is not None:
        _out(op, out, grad, ids, (num_rows, grad.shape[-1]))
    elif flags[0]:
        raise ValueError(f"{op}: out is None but accumulate=True needs a tensor to add to")


def index(op: str, name: str, number: Any, lowest: int = 0, limit: int = _INDEX_LIMIT) -> None:
    if isinstance(number, bool) or not isinstance(number, _INTS):
        raise TypeError(f"{op}: {name} is a {type(number).__name__} but must be an int")
    if number < lowest or number >= limit:
        bound = "2**62" if limit == _INDEX_LIMIT else limit
        raise ValueError(f"{op}: {name} is {number} but must be at least {lowest} and below {bound}")


def table_dtype(op: str, dtype: Any) -> None:
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"{op}: dtype is {dtype} but must be {' or '.join(map(str, FLOATS))}")


def _tensor(op: str, name: str, x: Any, dtypes: tuple[torch.dtype, ...], ids: Tensor | None) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{op}: {name} is a {type(x).__name__} but must be a tensor")
    if x.dtype not in dtypes:
        raise TypeError(f"{op}: {name} has dtype {x.dtype} but must have {' or '.join(map(str, dtypes))}")
    if ids is not None and x.device != ids.device:
        raise ValueError(f"{op}: {name} is on {x.device} but ids is on {ids.device}")


def _out(op: str, out: Any, grad: Tensor, ids: Tensor, shape: tuple[int, int]) -> None:
    wide_enough = tuple(d for d in FLOATS if d == grad.dtype or d.itemsize > grad.dtype.itemsize)
    _tensor(op, "out", out, wide_enough, ids)
    if out.shape != shape:
        raise ValueError(f"{op}: out has shape {tuple(out.shape)} but must have {shape}")
    if any(size > 1 and stride == 0 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"{op}: out cannot be written, since its elements overlap")
    if torch.is_grad_enabled() and (out.requires_grad or grad.requires_grad):
        raise RuntimeError(
            f"{op}: {'out' if out.requires_grad else 'grad'} requires a gradient but a call with out= cannot "
            "be differentiated: detach it, or use torch.no_grad()"
        )
