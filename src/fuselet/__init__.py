"""A just-in-time fusion compiler for PyTorch."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from fuselet import collector, forks, pickles  # noqa: F401 (the last two register hooks)
from fuselet.counters import stats
from fuselet.errors import FallbackWarning, NotFusable

if TYPE_CHECKING:
    from fuselet.amp import GradScaler
    from fuselet.api.explain import explain
    from fuselet.api.foreach import foreach
    from fuselet.api.fuse import fuse
    from fuselet.integrations.checkpoints.loading import load
    from fuselet.integrations.checkpoints.quantizing import quantize
    from fuselet.integrations.patching import patch, unpatch
    from fuselet.ops.clip import clip_grad_norm_
    from fuselet.ops.embedding import embedding, embedding_backward
    from fuselet.ops.linear_cross_entropy import linear_cross_entropy
    from fuselet.ops.linear_scan import linear_scan
    from fuselet.ops.lora import lora
    from fuselet.ops.matmul import linear, matmul
    from fuselet.ops.unscale import unscale
    from fuselet.ops.weight_norm import weight_norm

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "GradScaler",
    "NotFusable",
    "clip_grad_norm_",
    "embedding",
    "embedding_backward",
    "explain",
    "foreach",
    "fuse",
    "linear",
    "linear_cross_entropy",
    "linear_scan",
    "load",
    "lora",
    "matmul",
    "patch",
    "quantize",
    "stats",
    "unpatch",
    "unscale",
    "weight_norm",
]

# A name's module is imported when the name is first used, which keeps `import fuselet` light.
_HOMES = {
    "GradScaler": "amp",
    "clip_grad_norm_": "ops.clip",
    "embedding": "ops.embedding",
    "embedding_backward": "ops.embedding",
    "explain": "api.explain",
    "foreach": "api.foreach",
    "fuse": "api.fuse",
    "linear": "ops.matmul",
    "linear_cross_entropy": "ops.linear_cross_entropy",
    "linear_scan": "ops.linear_scan",
    "load": "integrations.checkpoints.loading",
    "lora": "ops.lora",
    "matmul": "ops.matmul",
    "patch": "integrations.patching",
    "quantize": "integrations.checkpoints.quantizing",
    "unpatch": "integrations.patching",
    "unscale": "ops.unscale",
    "weight_norm": "ops.weight_norm",
}


def __getattr__(name: str) -> Any:
    if name not in (*_HOMES, "formats", "nn", "optim"):
        raise AttributeError(f"module 'fuselet' has no attribute {name!r}")
    with collector.paused():
        # First, so that the launcher compiles while the rest is imported.
        importlib.import_module("fuselet.runtime.native").prepare()
        if name not in _HOMES:
            return importlib.import_module(f"fuselet.{name}")
        value = globals()[name] = getattr(importlib.import_module(f"fuselet.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
