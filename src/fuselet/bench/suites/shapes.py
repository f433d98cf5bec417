"""Shapes and layouts that suit neither vectors nor threads. No case should be slower than a peer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuselet.bench.checking import close_to, size_in_bytes
from fuselet.bench.contenders import Function, three_ways
from fuselet.bench.functions import bias_gelu, rms_norm, softmax, swiglu
from fuselet.bench.meters import run_time
from fuselet.bench.suite import COMPILE, EAGER, Suite, Workload
from fuselet.bench.targets import faster

_ELEMENTS = {"cpu": 1 << 21, "cuda": 1 << 26}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Permuted:
    """The shape of a transposed matrix, or of channels-last images."""

    shape: Shape


@dataclass(frozen=True)
class Stepped:
    """The shape of a view of every second element along the last dim."""

    shape: Shape


Argument = Shape | Permuted | Stepped


def scale_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return x * scale + shift


def add_relu(x: Tensor, y: Tensor) -> Tensor:
    return (x + y).relu()


def unit_length(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1)


def squared_distance(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).square().sum(-1)


def layer_norm(x: Tensor, weight: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, shift)


def batch_norm(x: Tensor, weight: Tensor, shift: Tensor) -> Tensor:
    return F.batch_norm(x, None, None, weight, shift, training=True).relu()


def frozen_norm(x: Tensor, mean: Tensor, log_variance: Tensor) -> Tensor:
    return (x - mean) * torch.rsqrt(log_variance.exp() + 1e-5)


def group_norm(x: Tensor, weight: Tensor, shift: Tensor) -> Tensor:
    return F.silu(F.group_norm(x, 8, weight, shift))


def channel_softmax(x: Tensor) -> Tensor:
    return x.softmax(1)


def channel_means(x: Tensor) -> Tensor:
    return x.square().mean([0, *range(2, x.ndim)])


def row_energy(x: Tensor) -> Tensor:
    return x.square().sum(-1)


def to_planes(x: Tensor) -> Tensor:
    return (x / 255).contiguous()


def regrouped(x: Tensor) -> Tensor:
    return x.T.reshape(x.shape).relu()


def paired_rotary(x: Tensor, angles: Tensor) -> Tensor:
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2)


def _cases(n: int) -> dict[str, tuple[Any, ...]]:
    """Each is a function and the shapes of its arguments, of which the first has about `n` elements."""

    def rows(length: int) -> tuple[int, int]:
        return n // length, length

    def images(channels: int, side: int) -> Shape:
        return n // (channels * side * side), channels, side, side

    return {
        "odd/bias_gelu_1001": (bias_gelu, rows(1001), (1001,)),
        "odd/scale_shift_77": (scale_shift, rows(77), (77,), (77,)),
        "odd/layer_norm_1001": (layer_norm, rows(1001), (1001,), (1001,)),
        "odd/softmax_197": (softmax, rows(197)),
        "odd/batch_norm_7x7": (batch_norm, images(512, 7), (512,), (512,)),
        "short/unit_length_3": (unit_length, rows(3)),
        "short/squared_distance_4": (squared_distance, rows(4), rows(4)),
        "short/softmax_8": (softmax, rows(8)),
        "short/layer_norm_16": (layer_norm, rows(16), (16,), (16,)),
        "short/softmax_24": (softmax, rows(24)),
        "short/rms_norm_64": (rms_norm, rows(64), (64,)),
        "short/channel_means_3": (channel_means, rows(3)),
        "short/channel_means_runs_of_7": (channel_means, (n // (512 * 7), 512, 7)),
        "long/softmax_50257": (softmax, rows(50257)),
        "long/softmax_4_rows": (softmax, rows(n // 4)),
        "long/rms_norm_1_row": (rms_norm, rows(n), (n,)),
        "long/squared_distance": (squared_distance, (n,), (n,)),
        "transposed/add_relu": (add_relu, rows(2048), Permuted(rows(2048))),
        "transposed/swiglu_1000": (swiglu, rows(1000), Permuted(rows(1000))),
        "transposed/softmax": (softmax, Permuted(rows(1024))),
        "transposed/layer_norm_96": (layer_norm, Permuted(rows(96)), (96,), (96,)),
        "transposed/channel_softmax_21": (channel_softmax, images(21, 128)),
        "transposed/reshape_1000": (regrouped, rows(1000)),
        "stepped/row_energy": (row_energy, Stepped(rows(1024))),
        "channels_last/to_planes_3": (to_planes, Permuted(images(3, 224))),
        "channels_last/batch_norm": (batch_norm, Permuted(images(64, 56)), (64,), (64,)),
        "channels_last/frozen_norm": (frozen_norm, Permuted(images(64, 56)), (64, 1, 1), (64, 1, 1)),
        "channels_last/group_norm": (group_norm, Permuted(images(128, 32)), (128,), (128,)),
        "channels_last/add_relu": (add_relu, Permuted(images(64, 56)), images(64, 56)),
        "broadcast/pixels_3": (scale_shift, Permuted(images(3, 224)), (3, 1, 1), (3, 1, 1)),
        "broadcast/scale_rows_3": (scale_shift, rows(3), (n // 3, 1), (3,)),
        "broadcast/bias_gelu_10": (bias_gelu, rows(10), (10,)),
        "broadcast/paired_rotary": (paired_rotary, (n // (256 * 128), 256, 128), (256, 64)),
    }


def suites(device: torch.device) -> Iterator[Suite]:
    cases = {
        f"{name}/{str(dtype).removeprefix('torch.')}": partial(_workload, fn, arguments, dtype, device)
        for name, (fn, *arguments) in _cases(_ELEMENTS[device.type]).items()
        for dtype in (torch.float32, torch.bfloat16)
        if device.type == "cpu" or fn is not group_norm  # On CUDA, that one is left to torch.
    }
    yield Suite("shapes", "awkward shapes", run_time(device), cases, [faster(1, EAGER), faster(1, COMPILE)])


def _workload(
    fn: Function, arguments: Sequence[Argument], dtype: torch.dtype, device: torch.device
) -> Workload:
    args = [_tensor(argument, dtype, device) for argument in arguments]
    check = close_to(lambda: fn(*(x.float() for x in args)))
    return Workload(three_ways(fn, lambda f: partial(f, *args)), size_in_bytes([args, fn(*args)]), check)


def _tensor(argument: Argument, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(argument, Stepped):
        *others, length = argument.shape
        return _tensor((*others, 2 * length), dtype, device)[..., ::2]
    if not isinstance(argument, Permuted):
        return torch.randn(argument, dtype=dtype, device=device)
    first, second, *others = argument.shape
    if others:
        return _tensor((first, *others, second), dtype, device).movedim(-1, 1)
    return _tensor((second, first), dtype, device).T
