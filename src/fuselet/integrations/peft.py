"""PEFT's LoRA layer. Its state is read on each call, or guarded, so whatever PEFT switches is seen."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuselet.capture.fuse import fuse_quietly
from fuselet.integrations import layers
from fuselet.integrations.layers import Route
from fuselet.integrations.methods import is_class, only_runs_class_forward
from fuselet.ops.adapted import Adapter, adapted_linear
from fuselet.ops.lora import lora
from fuselet.runtime.private.modules import has_hooks

_STATE = ("base_layer", "lora_A", "lora_B", "lora_dropout", "lora_variant", "scaling", "active_adapters")
_DORA = "DoraLinearVariant"

# Past this many, launching once for each run of rows is slower than PEFT's gathering them.
_MOST_RUNS = 16


def is_adapter_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("peft.") and hasattr(module, "base_layer")


def route(module: Any) -> Route:
    if not is_class(module, "peft.tuners.lora.layer", "Linear"):
        return Route(None, "PEFT keeps the layers that are not plain linear LoRA")
    if not all(hasattr(module, name) for name in _STATE):
        return Route(None, "this version of PEFT is not known")
    base = layers.route(module.base_layer)
    if base is None or base.forward not in (layers.linear, layers.conv1d):
        return Route(None, "its base layer is quantised, or of an unknown kind")
    variants = {type(variant).__name__ for variant in module.lora_variant.values()}
    if unknown := sorted(variants - {_DORA}):
        return Route(forward, f"LoRA kernels, but PEFT runs {' and '.join(unknown)}")
    return Route(forward, "LoRA kernels, and DoRA's norm without BA" if variants else "LoRA kernels")


@functools.partial(fuse_quietly, recompute=False)
def forward(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    names = kwargs.get("adapter_names")
    is_usual = not args and len(kwargs) == (names is not None) and x.dim() > 1 and x.is_floating_point()
    if is_usual and not self.disable_adapters and not self.merged and _is_bare(self.base_layer):
        runs = [(name, None) for name in self.active_adapters] if names is None else _runs(names, x)
        if runs is not None:
            runs = [(name, rows) for name, rows in runs if name in self.lora_A]
            if all(_is_understood(self, name, rows) for name, rows in runs):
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


def _is_understood(self: Any, name: str, rows: slice | None) -> bool:
    parts = self.lora_A[name], self.lora_B[name]
    if not all(part.__class__ is nn.Linear and part.bias is None and _is_bare(part) for part in parts):
        return False
    if torch.is_tensor(self.scaling[name]):
        return False
    if name not in self.lora_variant:
        return True
    is_dora = self.lora_variant[name].__class__.__name__ == _DORA
    return is_dora and rows is None and not has_hooks(self.lora_magnitude_vector[name])


def _apply(self: Any, x: Tensor, runs: list[tuple[str, Any]]) -> Tensor:
    base = self.base_layer
    weight = base.weight if isinstance(base, nn.Linear) else base.weight.t()
    adapters: list[Adapter] = []
    for name, rows in runs:
        dropped = self.lora_dropout[name](x)
        a, b = self.lora_A[name].weight, self.lora_B[name].weight
        adapters.append((a, b, self.scaling[name], None if dropped is x else dropped, rows))
    # DoRA rescales all that came before it, so the adapters from the first such one on take turns.
    count = next((k for k, (name, _) in enumerate(runs) if name in self.lora_variant), len(runs))
    result = adapted_linear(x, weight, base.bias, *adapters[:count])
    dtype = result.dtype
    for (name, _), (a, b, scale, dropped, _) in zip(runs[count:], adapters[count:], strict=True):
        source = x if dropped is None else dropped
        update = lora(source.to(a.dtype), a, b, scale=scale)
        if name in self.lora_variant:
            gain = self.lora_magnitude_vector[name].weight / _row_norms(weight, a, b, scale)
            if self.training and not isinstance(self.lora_dropout[name], nn.Identity):
                product = F.linear(source, weight)
            else:
                product = result if base.bias is None else result.to(gain.dtype) - base.bias
            update = (gain - 1) * product + gain * update
        result = result + update
    return result.to(dtype)


def _row_norms(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """Of W + s·BA, as ‖W‖² + 2s·⟨B, WAᵀ⟩ + s²·⟨B, B·AAᵀ⟩. As in DoRA's paper, they have no gradient."""
    wide = torch.promote_types(weight.dtype, torch.float32)
    weight, a, b = weight.detach(), a.detach(), b.detach().to(wide)
    with torch.autocast(weight.device.type, enabled=False):
        cross = F.linear(a.to(weight.dtype), weight)
        a = a.to(wide)
        gram = F.linear(F.linear(a, a), b)
    added = (b * (cross.to(wide) * (2 * scale) + gram * (scale * scale)).t()).sum(1)
    return (weight.to(wide).square().sum(1) + added).clamp_min(0).sqrt()
