"""Whether a transformers model's step can be traced, and which of its modules are layers."""

from __future__ import annotations

import inspect
import traceback
import types
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers.integrations import moe

from fuselet.integrations.methods import has_foreign_forward, is_defined_as
from fuselet.integrations.report import line_of
from fuselet.runtime.private import modules

# These hooks do nothing unless the call asks for hidden states or attentions.
_OUTPUT_HOOKS = "transformers.utils.output_capturing"
# Gradient checkpointing leaves this one on the embedding. A step has no gradients.
_GRADIENT_HOOK = (
    "transformers.modeling_utils",
    "PreTrainedModel.enable_input_require_grads.<locals>.make_inputs_require_grads",
)
_EXPERTS = ("auto", "eager", "grouped_mm", None)


def why_unusable(model: Any) -> str | None:
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"{line_of(type(model).forward)}: its class does not say that it works with a static cache"
    if "attention_mask" not in inspect.signature(model.forward).parameters:
        return f"{line_of(type(model).forward)}: it takes no attention_mask"
    if (attention := model.config._attn_implementation) not in ("sdpa", "eager"):
        return f"its attention is {attention}"
    for name, module in model.named_modules():
        if has_foreign_forward(module):
            return f"{line_of(module.forward)}: {name or 'it'} has a forward of its own, as offloading gives"
        for hook in modules.forward_hooks(module) if name else ():
            if getattr(hook, "__module__", None) != _OUTPUT_HOOKS and not is_defined_as(
                hook, *_GRADIENT_HOOK
            ):
                return f"{line_of(hook)}: {name} has a hook"
    return None


def layers_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its outermost lists."""
    for child in module.children():
        yield from child if isinstance(child, nn.ModuleList) else layers_of(child)


def redirect(function: Any) -> Any:
    """Experts are picked by index. Their other implementations sort or count, which needs the host."""
    if type(function) is types.FunctionType and is_defined_as(function, *_GRADIENT_HOOK):
        return _nothing
    is_choice = type(function) is types.MethodType and function.__self__ is moe.ALL_EXPERTS_FUNCTIONS
    return _experts if is_choice and function.__name__ == "get_interface" else function


def _nothing(*_: object) -> None:
    pass


def _experts(implementation: str | None, default: Any) -> Any:
    return moe.ALL_EXPERTS_FUNCTIONS["batched_mm" if implementation in _EXPERTS else implementation]


def describe(error: Exception) -> str:
    """With the innermost line of the model's own code."""
    frames = traceback.walk_tb(error.__traceback__)
    lines = [
        f"{frame.f_code.co_filename}:{line}: "
        for frame, line in frames
        if not frame.f_globals.get("__name__", "").startswith(("fuselet.", "torch."))
    ]
    return f"{''.join(lines[-1:])}with a static cache it raises {type(error).__name__}: {error}"
