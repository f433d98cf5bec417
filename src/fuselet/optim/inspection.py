"""An optimizer's first pass: one read of the gradients, for overflow and for their norm."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fuselet.api.foreach import Foreach
from fuselet.api.fuse import fuse_quietly
from fuselet.ops import clip, gradients
from fuselet.ops.gradients import Survey, scaled


def factor_and_norm(
    grads: Sequence[Tensor], found: Survey, scale: Tensor | None, skip: Tensor | None, limit: float | None
) -> tuple[Tensor, Tensor | None]:
    """What unscales the gradients and clips them to `limit`, and their norm. An overflow sets `skip`."""
    home = found.devices[0] if skip is None else skip.device
    careful = clip.needs_care(found, 2)
    parts = gradients.groups(grads, found, summed=True)
    finite, *norms = gradients.measure(_inspect, parts, home, scale, limit is not None, careful)
    return _decide(finite, norms[0] if norms else None, skip, scale, limit, careful)


@Foreach
def _inspect(grad: Tensor, scale: Tensor | None, wants_norm: bool, careful: bool) -> tuple[Tensor, ...]:
    finite = (grad if scale is None else scaled(grad, 1 / scale)).isfinite().all()
    return (finite, clip.norm(grad, 2, careful)) if wants_norm else (finite,)


@fuse_quietly
def _decide(
    finite: Tensor,
    norms: Tensor | None,
    skip: Tensor | None,
    scale: Tensor | None,
    limit: float | None,
    careful: bool,
) -> tuple[Tensor, Tensor | None]:
    if skip is not None:
        skip.masked_fill_(~finite.all(), 1)
    factor = finite.new_ones((), dtype=torch.float64) if scale is None else 1 / scale.double()
    if norms is None or limit is None:
        return factor, None
    total = clip.norm(norms, 2, careful) * factor
    return factor * clip.clipping_factor(total, limit), total
