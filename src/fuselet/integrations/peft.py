"""PEFT's LoRA layer. Its state is read on each call, or guarded, so whatever PEFT switches is seen."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuselet.api.fuse import fuse_quietly
from fuselet.integrations import layers
from fuselet.integrations.layers import Replacement
from fuselet.integrations.methods import is_class, is_defined_as, only_runs_class_forward
from fuselet.ops.adapted import Adapter, adapted_linear
from fuselet.ops.dtypes import FLOATS
from fuselet.ops.lora import lora

_STATE = ("base_layer", "lora_A", "lora_B", "lora_dropout", "lora_variant", "scaling", "active_adapters")
_VARIANTS, _DORA = "peft.tuners.lora.variants", "DoraLinearVariant"

# Past this many, launching once for each run of rows is slower than PEFT's gathering them.
_MOST_RUNS = 16


def is_adapter_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and hasattr(module, "base_layer")


def route(module: Any) -> Replacement:
    if not is_class(module, "peft.tuners.lora.layer", "Linear"):
        return Replacement(None, "PEFT keeps the layers that are not plain linear LoRA")
    if not all(hasattr(module, name) for name in _STATE):
        return Replacement(None, "this version of PEFT is not known")
    base = layers.route(module.base_layer)
    if base is None or base.forward not in (layers.linear, layers.conv1d):
        return Replacement(None, "its base layer is quantised, or of an unknown kind")
    variants = {type(variant).__name__ for variant in module.lora_variant.values()}
    if unknown := sorted(variants - {_DORA}):
        return Replacement(forward, f"LoRA kernels, but PEFT runs {' and '.join(unknown)}")
    return Replacement(forward, "LoRA kernels, and one for DoRA's norm" if variants else "LoRA kernels")


@functools.partial(fuse_quietly, recompute=False)
def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = kwargs.get("adapter_names")
    is_usual = not args and len(kwargs) == (names is not None) and x.dim() > 1 and x.is_floating_point()
    if is_usual and not self.disable_adapters and not self.merged and _is_bare(self.base_layer):
        runs = [(name, None) for name in self.active_adapters] if names is None else _runs(names, x)
        if runs is not None:
            runs = [(name, rows) for name, rows in runs if name in self.lora_A]
            if all(_is_understood(self, name, rows, x) for name, rows in runs):
                return _apply(self, x, runs)
    return self.__class__.forward(self, x, *args, **kwargs)  # type: ignore[no-any-return]


def _runs(names: Any, x: Tensor) -> list[tuple[str, Any]] | None:
    """Each stretch of the batch that has one adapter."""
    runs, start = [], 0
    for name, group in itertools.groupby(names):
        runs.append((name, slice(start, start := start + len(list(group)))))
    return runs if start == x.shape[0] and len(runs) <= _MOST_RUNS else None


def _is_bare(layer: nn.Module) -> bool:
    """Whether reading its weights is all that calling it comes to."""
    return (layers.is_linear(layer) or layers.is_conv1d(layer)) and only_runs_class_forward(layer)


def _is_understood(self: Any, name: str, rows: slice | None, x: Tensor) -> bool:
    a, b = self.lora_A[name], self.lora_B[name]
    if not all(
        layers.is_linear(part) and part.bias is None and only_runs_class_forward(part) for part in (a, b)
    ):
        return False
    if torch.is_tensor(self.scaling[name]) or not _can_multiply(a.weight.dtype, b.weight.dtype, x):
        return False
    if name not in self.lora_variant:
        return True
    if rows is not None or not is_defined_as(self.lora_variant[name].forward, _VARIANTS, _DORA + ".forward"):
        return False
    magnitude = self.lora_magnitude_vector[name]
    return is_class(magnitude, "peft.tuners.lora.dora", "DoraLinearLayer") and only_runs_class_forward(
        magnitude
    )


def _can_multiply(a: torch.dtype, b: torch.dtype, x: Tensor) -> bool:
    """Whether PEFT would take factors of these dtypes. Otherwise its own code gives the error."""
    if a not in FLOATS or b not in FLOATS:
        return False
    return a == b or (torch.float64 not in (a, b) and torch.is_autocast_enabled(x.device.type))


def _apply(self: Any, x: Tensor, runs: list[tuple[str, Any]]) -> Tensor:
    base = self.base_layer
    weight = base.weight if layers.is_linear(base) else base.weight.t()
    if not any(name in self.lora_variant for name, _ in runs):
        return adapted_linear(x, weight, base.bias, *(_adapter(self, name, rows, x) for name, rows in runs))
    # DoRA rescales all that came before it, so the adapters take turns.
    result = adapted_linear(x, weight, base.bias)
    dtype = result.dtype
    for name, _ in runs:
        a, b, scale = self.lora_A[name].weight, self.lora_B[name].weight, self.scaling[name]
        dropout, is_dora = self.lora_dropout[name], name in self.lora_variant
        drops = not is_dora or (self.training and not isinstance(dropout, nn.Identity))
        source = dropout(x.to(a.dtype)) if drops else x.to(a.dtype)
        wide = torch.promote_types(torch.promote_types(result.dtype, a.dtype), torch.float32)
        update = lora(source, a, b).to(wide) * scale
        if is_dora:
            gain = self.lora_magnitude_vector[name].weight / _row_norms(weight, a, b, scale, wide)
            if drops:
                product = F.linear(source, weight.to(source.dtype))
            else:
                product = result if base.bias is None else result.to(wide) - base.bias
            update = (gain - 1) * product + gain * update
        result = result + update
    return result.to(dtype)


def _adapter(self: Any, name: str, rows: slice | None, x: Tensor) -> Adapter:
    a, b = self.lora_A[name].weight, self.lora_B[name].weight
    scale, dropout = self.scaling[name], self.lora_dropout[name]
    is_usual = is_class(dropout, "torch.nn.modules.dropout", "Dropout") and only_runs_class_forward(dropout)
    if is_usual and dropout.training and 0 < dropout.p < 1:
        # Its factor joins the scale, since x's dtype may be too narrow for the product.
        kept = dropout(torch.ones_like(x)) != 0
        return a, b, scale / (1 - dropout.p), x * kept, rows
    if is_usual and not dropout.training:
        return a, b, scale, None, rows
    if is_class(dropout, "torch.nn.modules.linear", "Identity") and only_runs_class_forward(dropout):
        return a, b, scale, None, rows
    return a, b, scale, dropout(x.to(a.dtype)), rows


def _row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Of W + s·BA. As in DoRA's paper, they have no gradient.

    The sum comes before the square: expanding the square would lose a norm that is small beside W's.
    """
    with torch.autocast(weight.device.type, enabled=False):
        update = torch.mm(b.detach().to(dtype), a.detach().to(dtype))
    norms: Tensor = torch.linalg.vector_norm(weight.detach().to(dtype) + scale * update, dim=1)
    return norms
