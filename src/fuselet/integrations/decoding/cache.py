"""The cache that a step is traced with: buffers of a fixed size, written at a position that is in memory."""

from __future__ import annotations

import math
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fuselet.api.fuse import fuse_quietly
from fuselet.capture.primitives import put_checked
from fuselet.capture.routines import of_layer
from fuselet.loops.attention import PIECE
from fuselet.runtime.private.tensors import is_plain, storage_users

MOST_ROWS = 32
_LAYERS = DynamicLayer, DynamicSlidingWindowLayer
# In tokens. A cache that is full is copied and its step recorded anew, so it gets room to grow.
_LEAST_ROOM, _MOST_ROOM = 128, 2048


class LayerForm(NamedTuple):
    """`start` is the position of the first key that a layer has room for. A sliding window needs no older."""

    key_shape: tuple[int, int, int]
    value_shape: tuple[int, int, int]
    dtypes: tuple[torch.dtype, torch.dtype]
    window: int | None
    start: int


def why_foreign(cache: Any) -> str | None:
    if type(cache) is not DynamicCache:
        return f"its cache is a {type(cache).__name__}"
    return "its cache is offloaded" if cache.offloading else None


def why_unusable(cache: Any) -> str | None:
    """Whether the step's cache can stand in for a `DynamicCache` that holds a prompt."""
    for layer in cache.layers:
        if type(layer) not in _LAYERS or getattr(layer, "record_past", False):
            return f"its cache has a {type(layer).__name__} that a step cannot stand in for"
        for x in (layer.keys, layer.values):
            if type(x) is not Tensor or x.dim() != 4 or x.requires_grad or not is_plain(x):
                return "its cache has a layer without plain keys and values"
            if x.device != cache.layers[0].keys.device:
                return "its layers are on several devices"
        length = cache.get_seq_length()
        held = min(length, layer.sliding_window - 1) if layer.is_sliding else length
        if layer.get_seq_length() != length or {layer.keys.shape[2], layer.values.shape[2]} != {held}:
            return "its cache's layers differ in length"
    return (
        None
        if not cache.layers or len(cache.layers[0].keys) <= MOST_ROWS
        else f"its batch has more than {MOST_ROWS} rows"
    )


def forms_of(cache: Any) -> list[LayerForm]:
    length = cache.get_seq_length()
    return [
        LayerForm(
            *((*x.shape[:2], x.shape[3]) for x in (layer.keys, layer.values)),  # type: ignore[arg-type]
            dtypes=(layer.keys.dtype, layer.values.dtype),  # type: ignore[misc]
            window=layer.sliding_window if layer.is_sliding else None,
            start=(length - layer.keys.shape[2]) // PIECE * PIECE,
        )
        for layer in cache.layers
    ]


def capacity_for(forms: list[LayerForm], length: int, longest: int | None, spare_bytes: float) -> int:
    """Room for half as many tokens again, or for what `spare_bytes` hold, but none past `longest`."""
    each = sum(math.prod(shape) * dtype.itemsize for x in forms for shape, dtype in zip(x[:2], x.dtypes))
    wanted = length + min(max(length // 2, int(spare_bytes / each), _LEAST_ROOM), _MOST_ROOM)
    return -(-max(min(wanted, longest or wanted), length + 1) // PIECE) * PIECE


def _tensors_of(cache: Any) -> list[Tensor]:
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


class _Layer:
    is_compileable = is_initialized = supports_early_init = True

    def __init__(self, form: LayerForm, capacity: int, slot: Tensor) -> None:
        self.is_sliding, self.sliding_window = form.window is not None, form.window
        self.keys, self.values = (
            slot.new_empty(batch, heads, capacity - form.start, width, dtype=dtype)
            for (batch, heads, width), dtype in zip(form[:2], form.dtypes, strict=True)
        )
        self.slot, self.start = slot, form.start


class StepCache(Cache):  # type: ignore[misc]
    """It also holds the step's other inputs, so that every address stays the same from token to token."""

    def __init__(self, forms: list[LayerForm], capacity: int, device: torch.device) -> None:
        self.forms, self.capacity, self.length = forms, capacity, 0
        self.position = torch.zeros(1, dtype=torch.int64, device=device)
        self.tokens, self.position_ids = (self.position.new_zeros(forms[0][0][0], 1) for _ in range(2))
        self.mask = self.tokens.new_ones(len(self.tokens), capacity, dtype=torch.bool)
        self._starts = {start: self.position.clone() for start in sorted({form.start for form in forms})}
        super().__init__(layers=[_Layer(form, capacity, self._starts[form.start]) for form in forms])
        self._buffers = _tensors_of(self)
        self.nbytes = sum(x.nbytes for x in self._buffers)
        self._views: list[weakref.ref[Tensor]] = []
        self._users = sum(map(storage_users, self._buffers))
        windows = {form.window for form in forms}
        self.window = windows.pop() if len(windows) == 1 else None

    # What a model's code calls

    def update(
        self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        layer = of_layer(self.layers, layer_idx)
        return put_checked(layer.keys, 2, layer.slot, keys), put_checked(layer.values, 2, layer.slot, values)

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.position[0]

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        layer = self.layers[layer_idx]
        return layer.keys.shape[2], self.mask.shape[1] - layer.keys.shape[2] if layer.is_sliding else 0

    def attention_mask(self) -> Tensor:
        """It also hides what a window has passed, for models that leave that to their cache."""
        places = torch.arange(self.mask.shape[1], device=self.mask.device)
        seen = self.mask & (places <= self.position)
        return seen if self.window is None else seen & (places > self.position - self.window)

    # What the decoder calls

    def load(self, cache: Any) -> None:
        self.length, self._views = cache.get_seq_length(), []
        # A masked key still meets a weight of zero, so it must not be NaN.
        torch._foreach_zero_(self._buffers)
        torch._foreach_copy_(self._held(self.length), _tensors_of(cache))

    def feed(self, tokens: Tensor, position_ids: Tensor | None, shift: int = 0) -> None:
        """Sets the next step's inputs. `shift` is added to the `position_ids`."""
        slots = [(slot, self.length - start) for start, slot in self._starts.items()]
        inputs = self.tokens, tokens, self.position_ids, position_ids, shift
        _feed(*inputs, (self.position, self.length), *slots)

    def store(self, cache: Any, *, copies: bool) -> None:
        """Has `cache` hold the keys and values so far. Views are safe, since a key is written only once."""
        held = [x.clone() for x in self._held(self.length)] if copies else self._held(self.length)
        for layer, keys, values in zip(cache.layers, held[::2], held[1::2], strict=True):
            layer.keys, layer.values = keys, values
            if layer.is_sliding:
                layer.cumulative_length = self.length
        self._views = [] if copies else list(map(weakref.ref, held))

    def resume(self, cache: Any) -> bool:
        """Whether `cache` is as `store` left it, or has been cropped since. Then `length` becomes its own."""
        found, length = _tensors_of(cache), cache.get_seq_length()
        if len(found) != len(self._views) or not 0 < length <= self.length:
            return False
        if length == self.length and all(x is view() for x, view in zip(found, self._views)):
            return True
        # The keys that were cropped will be written over, so nothing else may see them.
        is_alone = sum(map(storage_users, self._buffers)) == self._users + len(found)
        if not is_alone or any(layer.start for layer in self.layers):
            return False
        if not all(type(x) is Tensor and x.is_set_to(view) for x, view in zip(found, self._held(length))):
            return False
        self.length = length
        return True

    def is_viewed(self) -> bool:
        return sum(map(storage_users, self._buffers)) > self._users

    def _held(self, length: int) -> list[Tensor]:
        views: list[Tensor] = []
        for layer in self.layers:
            count = min(length, layer.sliding_window - 1) if layer.is_sliding else length
            first = length - count - layer.start
            views += layer.keys.narrow(2, first, count), layer.values.narrow(2, first, count)
        return views


@fuse_quietly
def _feed(
    tokens: Tensor, new: Tensor, position_ids: Tensor, ids: Tensor | None, shift: int, *counts: Any
) -> None:
    tokens.copy_(new)
    if ids is not None:
        position_ids.copy_(ids + shift)
    for counter, value in counts:
        counter.fill_(value)
