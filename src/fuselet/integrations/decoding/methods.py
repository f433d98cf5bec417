"""The `forward` and `generate` of a patched language model. They import the rest once it decodes."""

from __future__ import annotations

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from fuselet import compiler, config
from fuselet.api.fuse import is_tracing
from fuselet.integrations.decoding.state import Decoding, is_left_alone
from fuselet.integrations.methods import is_defined_as
from fuselet.runtime.modes import ThreadModes

if TYPE_CHECKING:
    from fuselet.integrations.decoding.decoder import Decoder

TRANSFORMERS = (5, 17), (6, 0)
"""The versions whose loop and cache are known: from the first, and before the second."""

_STATE = "__fuselet_decoding__"
_CACHES = ("cache", "past_key_values")


def decodes(module: Any) -> bool:
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    return isinstance(module, mixin) and not getattr(vars(module).get("config"), "is_encoder_decoder", 0)


def decoding_of(module: nn.Module) -> Decoding | None:
    return vars(module).get(_STATE)


def attributes(model: Any) -> dict[str, Any]:
    """What a patched instance gets beside its `forward`."""
    if not decodes(model):
        return {}
    found: dict[str, Any] = {_STATE: decoding_of(model) or Decoding()}
    own = getattr(vars(model).get("generate"), "__func__", None)
    if "generate" not in vars(model) or getattr(own, "__globals__", None) is globals():
        found["generate"] = types.MethodType(_generate_for(type(model).generate), model)
    return found


def _decoder(state: Decoding, model: Any) -> Decoder:
    from fuselet.integrations.decoding.decoder import Decoder

    state.decoder = state.decoder or Decoder(model, state)
    return state.decoder  # type: ignore[no-any-return]


def with_steps(plain: Callable[..., Any]) -> Callable[..., Any]:
    def run(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_tracing() or torch.is_grad_enabled() or is_left_alone.get():
            return plain(model, *args, **kwargs)
        options = dict(kwargs)
        tokens = [*args, options.pop("input_ids", None)]
        caches = [cache for name in _CACHES if (cache := options.pop(name, None)) is not None]
        is_step = isinstance(tokens[0], torch.Tensor) and tokens[0].shape[1:] == (1,) and len(caches) == 1
        if is_step and tokens[1:] in ([], [None]) and (state := decoding_of(model)):
            if reason := _why_not_here(tokens[0].device):
                state.decline(reason)
            else:
                from fuselet.integrations.decoding.forward import forward

                if output := forward(_decoder(state, model), model, tokens[0], caches[0], options):
                    return output
        return plain(model, *args, **kwargs)

    return run


def _why_not_here(device: torch.device) -> str | None:
    version = sys.modules["transformers"].__version__
    if not TRANSFORMERS[0] <= tuple(map(int, version.split(".")[:2])) < TRANSFORMERS[1]:
        return "transformers is {}, but whole steps need {}.{} or a later 5".format(version, *TRANSFORMERS[0])
    if device.type in config.disabled_devices():
        return "FUSELET_DISABLE is set"
    if ThreadModes.current().intercepted or (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    ):
        return "a torch mode, a transform or a CUDA graph must see each op"
    return compiler.unsupported(device)


@functools.lru_cache(maxsize=64)
def _generate_for(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def generate(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        plain, state = type(model).generate, decoding_of(model)
        if state is None or is_tracing():
            return plain(model, *args, **kwargs)
        if reason := _why_not_here(model.device):
            state.decline(reason)
        elif is_defined_as(
            inspect.unwrap(plain), "transformers.generation.utils", "GenerationMixin.generate"
        ):
            from fuselet.integrations.decoding.loop import generate

            return generate(_decoder(state, model), model, args, kwargs)
        return plain(model, *args, **kwargs)

    return generate
