"""Linear layers and embeddings whose weights stay packed."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuselet.api.fuse import fuse_quietly
from fuselet.formats.format import BadTensor, Format, Shape, Tensors
from fuselet.ir.packing import TILE
from fuselet.ops.packed.layout import deinterleave, interleave
from fuselet.ops.packed.weight import PackedWeight

# So many weights are repacked at once. They stay in a CPU's cache, and take little memory beside the layer's.
_CPU_CHUNK, _GPU_CHUNK = 1 << 20, 1 << 25


def repack(format: Format, tensors: Tensors, shape: Shape, dtype: torch.dtype, device: Any) -> PackedWeight:
    """From a format's tensors, which have been checked, to the kernels' layout."""
    (outputs, inputs), device = shape, torch.device(device)
    step = max((_CPU_CHUNK if device.type == "cpu" else _GPU_CHUNK) // inputs // TILE, 1) * TILE
    # An ordinary tensor, even in inference mode, can be moved and loaded into later.
    with torch.inference_mode(False), torch.no_grad():
        tensors = {name: tensor.to(device) for name, tensor in tensors.items()}
        rows = (range(first, min(first + step, outputs)) for first in range(0, outputs, step))
        chunks = (format.unpack(tensors, shape, each) for each in rows)
        weight = PackedWeight(outputs, interleave(chunks, outputs, dtype, device))
    # glibc seldom reuses the holes that aligned temporaries leave, so they would add up to the model's size.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
    return weight


class PackedModule(nn.Module):
    """Its `weight` is a `PackedWeight`, and its state dict has the format's own tensors."""

    weight: Any
    format: Format
    is_tied = False
    """Whether the weight is another module's, which saves and loads it."""

    def set_weight(self, format: Format, tensors: Tensors, weight: PackedWeight) -> None:
        self.format = format
        self.kept = {name: tensors[name].to("cpu", copy=True) for name in format.kept}
        self._hold(weight)

    def _hold(self, weight: PackedWeight) -> None:
        self.weight = weight
        for name, array in weight.packing.arrays.present().items():
            self.register_buffer(f"packed_{name}", array, persistent=False)  # for whoever counts memory

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """The packed tensors move, but keep their dtypes. A cast changes the dtype of the layer's result."""
        weight = self.weight
        like = fn(torch.empty(0, dtype=weight.dtype, device=weight.device))
        for name in weight.packing.arrays.present():
            delattr(self, f"packed_{name}")
        try:
            weight = weight.moved(like.device, like.dtype)
            return super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self._hold(weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if not self.is_tied:
            for name, tensor in self._stored().items():
                destination[prefix + name] = tensor.to(self.weight.device)
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _stored(self) -> dict[str, Tensor]:
        with torch.no_grad():
            return self.format.pack(deinterleave(self.weight.packing, self.weight.out_features)) | self.kept

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, missing_keys, _, errors = args
        old, shape = self.weight, tuple(self.weight.shape)
        names = [] if self.is_tied else [*dict.fromkeys([*self.format.specs(shape), *self.format.kept])]
        given = {name: state_dict[prefix + name] for name in names if prefix + name in state_dict}
        missing_keys += [prefix + name for name in names if name not in given]
        if given:
            tensors = given if len(given) == len(names) else self._stored() | given
            try:
                self.format.check(tensors, shape)
            except BadTensor as error:
                errors.append(prefix + str(error))
            else:
                new = repack(self.format, tensors, shape, old.dtype, old.device)
                self.set_weight(self.format, tensors, old.overwritten_by(new))
        others = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in names}
        super()._load_from_state_dict(others, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, format={type(self.format).__name__}"


class PackedLinear(PackedModule, nn.Linear):
    """It keeps `nn.Linear`'s `forward`, so that PEFT and `patch` take it for one."""


class PackedEmbedding(PackedModule, nn.Embedding):
    @fuse_quietly
    def forward(self, input: Tensor) -> Tensor:
        rows: Tensor = self.weight.rows(input)
        return rows


def pack_module(module: nn.Module, format: Format, tensors: Tensors, weight: PackedWeight) -> PackedModule:
    """Turns a linear layer, a `Conv1D` or an embedding into a packed one, as the same object."""
    kind: Any = type(module)
    if not isinstance(module, nn.Linear | nn.Embedding):
        kind = nn.Linear
        vars(module).update(out_features=weight.shape[0], in_features=weight.shape[1])
    del module.weight
    module.__class__ = _packed_class(kind)
    assert isinstance(module, PackedModule)
    module.set_weight(format, tensors, weight)
    return module


def unpack_module(module: PackedModule) -> None:
    """Turns it into a plain linear layer or embedding, as the same object."""
    weight = module.weight
    expansion = nn.Parameter(weight.dequantize())
    for name in weight.packing.arrays.present():
        delattr(module, f"packed_{name}")
    for name in ("weight", "format", "kept", "is_tied"):
        vars(module).pop(name, None)
    plain: Any = next(kind for kind in type(module).__bases__ if not issubclass(kind, PackedModule))
    module.__class__ = plain
    module.weight = expansion


@functools.cache
def _packed_class(kind: type[nn.Module]) -> type[PackedModule]:
    """A subclass, such as an embedding that scales its rows, keeps its `forward` around the packed one."""
    packed = PackedLinear if issubclass(kind, nn.Linear) else PackedEmbedding
    if kind in (nn.Linear, nn.Embedding):
        return packed

    def reduce(self: nn.Module, protocol: int) -> Any:
        return _new_packed, (kind,), self.__getstate__()

    return type(f"Packed{kind.__name__}", (kind, packed), {"__reduce_ex__": reduce, "__module__": __name__})


def _new_packed(kind: Any) -> PackedModule:
    return object.__new__(_packed_class(kind))
