"""A call of the model on one token and a cache, as transformers' loop or a user's makes it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fuselet.integrations.decoding.cache import why_foreign, why_unusable
from fuselet.integrations.decoding.decoder import Decoder

UNFIT = "its inputs are not those of one more token"
_IDS = (torch.int64, torch.int32)
_MASKS = (*_IDS, torch.bool, torch.float32, torch.float16, torch.bfloat16)


def forward(decoder: Decoder, model: Any, tokens: Tensor, cache: Any, options: dict[str, Any]) -> Any:
    """None if the model must run it itself. `options` are the call's other keywords."""
    mask, position_ids = options.pop("attention_mask", None), options.pop("position_ids", None)
    if reason := why_unusual(model, options) or why_foreign(cache):
        return decoder.state.decline(reason)
    if not (length := cache.get_seq_length()):
        return None
    if not fits(cache, tokens, mask, position_ids, length + 1):
        return decoder.state.decline(why_unusable(cache) or UNFIT)
    if (session := decoder.open(model, cache)) is None:
        return None
    with decoder.closing(session):
        own = session.cache
        own.mask[:, : length + 1] = True if mask is None else mask
        own.feed(tokens, position_ids)
        if (output := decoder.step(model, session, position_ids is not None, trusts=False)) is None:
            return None
        logits = output.logits.clone()
        decoder.lend(session, cache)
    return output.kind(**{"logits": logits, decoder.cache_name: cache})


def why_unusual(model: Any, options: dict[str, Any]) -> str | None:
    """Of a call's keywords besides its tensors and its cache."""
    for name in ("use_cache", "return_dict"):
        if (given := options.get(name)) is not True and (
            given is not None or not getattr(model.config, name, 0)
        ):
            return f"{name} is off"
    for name, value in options.items():
        is_off = value is None or (value is False and name.startswith("output_"))
        keeps_logits = name == "logits_to_keep" and type(value) is int and value in (0, 1)
        if not (is_off or keeps_logits or name in ("use_cache", "return_dict", "tokenizer")):
            return f"it is given {name}"
    return None


def fits(cache: Any, tokens: Tensor, mask: Any, position_ids: Any, length: int) -> bool:
    """Whether these are for a batch of `length` tokens, as transformers makes them."""
    keys = getattr(next(iter(getattr(cache, "layers", ())), None), "keys", None)
    if type(keys) is not Tensor or not keys.dim():
        return False
    wanted = [(tokens, [(len(keys), 1)], _IDS), (mask, [(len(keys), length)], _MASKS)]
    return all(
        x is None
        or (type(x) is Tensor and x.shape in shapes and x.dtype in dtypes and x.device == keys.device)
        for x, shapes, dtypes in [*wanted, (position_ids, [(len(keys), 1), (1, 1)], _IDS)]
    )
