"""What a format of quantised weights must say about itself."""

from __future__ import annotations

import abc
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuselet.ops.packed.layout import Groups

Shape = tuple[int, int]
"""A layer's outputs and inputs."""

Tensors = Mapping[str, Tensor]
"""One layer's, by the last part of their names in a state dict."""

SCALE_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


class CheckpointError(ValueError):
    """A checkpoint is damaged, disagrees with its config, or is of a kind that fuselet cannot read."""


class BadTensor(CheckpointError):
    """Whoever knows the layer and the file adds them."""

    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name} {self.cause}"


class Spec(NamedTuple):
    dtypes: Collection[torch.dtype]
    shape: tuple[int, ...]


class Format(abc.ABC):
    """Turns a layer's stored tensors into `Groups`, and back."""

    kept: tuple[str, ...] = ()
    """The small tensors that `pack` cannot make again. A layer keeps them as they came."""

    @abc.abstractmethod
    def specs(self, shape: Shape) -> dict[str, Spec]:
        """The tensors that a layer of this shape has."""

    @abc.abstractmethod
    def unpack(self, tensors: Tensors, shape: Shape, rows: range) -> Groups:
        """`rows` starts at a multiple of 32."""

    @abc.abstractmethod
    def pack(self, groups: Groups) -> dict[str, Tensor]:
        """A whole layer's tensors, but for those that are `kept`."""

    def quantize(self, weight: Tensor) -> dict[str, Tensor]:
        """The tensors of the nearest weights that the format has."""
        raise TypeError(f"quantize: {type(self).__name__} can be read, but does not say how to round")

    def check(self, tensors: Tensors, shape: Shape) -> None:
        """Raises `BadTensor` unless `unpack` can take them."""
        for name, (dtypes, wanted) in self.specs(shape).items():
            if name not in tensors:
                raise BadTensor(name, "is missing")
            tensor = tensors[name]
            if tensor.dtype not in dtypes:
                raise BadTensor(name, f"is {tensor.dtype} but must be {' or '.join(map(str, dtypes))}")
            if tensor.shape != wanted:
                raise BadTensor(name, f"has shape {tuple(tensor.shape)} but the config makes it {wanted}")


def setting(config: Mapping[str, Any], name: str, choices: Collection[Any], default: Any = None) -> Any:
    """An entry of a checkpoint's quantisation config."""
    value = default if config.get(name) is None else config[name]
    value = value.lower() if isinstance(value, str) else value
    if type(value) not in (bool, int, str) or value not in choices:
        known = "a positive integer" if choices is POSITIVE else f"one of {', '.join(map(repr, choices))}"
        raise CheckpointError(f"{name} is {value!r} but must be {known}")
    return value


class _Positive(frozenset[int]):
    def __contains__(self, value: object) -> bool:
        return type(value) is int and 0 < value < 1 << 31


POSITIVE = _Positive()


def group_size(config: Mapping[str, Any]) -> int | None:
    """None if a group is a whole row."""
    return None if config.get("group_size") == -1 else setting(config, "group_size", POSITIVE)


def count_groups(features: int, group: int | None) -> int:
    return -(-features // (group or features))


def check_group_index(name: str, index: Tensor, group: int | None) -> None:
    count = count_groups(len(index), group)
    if bad := index[(index < 0) | (index >= count)][:1].tolist():
        raise BadTensor(name, f"has the group index {bad[0]}, which is out of range for {count} groups")
    if group and (most := int(index.bincount().max())) > group:
        raise BadTensor(name, f"puts {most} weights in one group, but the group size is {group}")


def reordering(index: Tensor | None, group: int | None) -> Tensor | None:
    """`index`, unless the groups follow one another anyway."""
    if index is None or group is None:
        return None
    return None if bool((index == torch.arange(len(index), device=index.device) // group).all()) else index
