"""What joins a product, against the bare products on merged weights. The weights are in no cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fuselet
from fuselet.bench.contenders import rotating
from fuselet.bench.meters import DEVICE_TIME, WALL_TIME
from fuselet.bench.suite import EAGER, FUSELET, Suite, Workload
from fuselet.bench.targets import faster, within

ALONE, PLAIN, FLOAT32 = "the products alone", "bfloat16 weights", "float32 BLAS"

_ROTATED_BYTES, _HEAD = 400_000_000, 64

Arguments = list[tuple[Any, ...]]


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu = device.type == "cuda"
    meter = DEVICE_TIME if on_gpu else WALL_TIME

    def suite(name: str, title: str, cases: dict[str, Callable[..., Workload]], *targets: Any) -> Suite:
        placed = {case: partial(make, device) for case, make in cases.items()}
        return Suite(f"products/{name}", title, meter, placed, targets, [EAGER])

    title = "a layer of the 1B Llama, with 128 keys"
    yield suite("layer", title, {"1 row": _layer}, within(1.3 if on_gpu else 1.08, ALONE))
    cases = {f"{rows}×4096 through 14336": partial(_feed_forward, rows) for rows in (1, 8)}
    yield suite("block", "norm, gate and up, SiLU, down, residual", {**cases}, within(1.05, ALONE))
    cases = {f"{m}×4096 to {n}": partial(_linear, m, 4096, n) for m in (16, 32) for n in (4096, 14336)}
    yield suite("rows", "`linear` with more rows", {**cases}, faster(1, EAGER))
    cases = {"int8": partial(_packed, _int8), "4 bits in groups of 128": partial(_packed, _int4)}
    yield suite(
        "packed", "weights that a user unpacks", {**cases}, faster(1.7 if on_gpu else 1.6, PLAIN, "int8")
    )
    yield suite("experts", "2 of 16 experts", {"1×2048 to 8192": _experts}, within(1.15, ALONE))
    if not on_gpu:
        cases = {"128×2048 to 8192": partial(_linear, 128, 2048, 8192)}
        yield suite("prompt", "many bfloat16 rows", {**cases}, faster(0.8, FLOAT32))


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def _rotary(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat((-second, first), -1) * sin


def feed_forward(x: Tensor, norm: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    hidden = _norm(x, norm)
    return x + F.linear(F.silu(F.linear(hidden, gate)) * F.linear(hidden, up), down)


def layer(
    x: Tensor, norm: Tensor, angles: Tensor, caches: Sequence[Tensor], at: Tensor, *weights: Tensor
) -> Tensor:
    hidden = _norm(x, norm)
    q, k, v = (F.linear(hidden, w).view(1, 1, -1, _HEAD).transpose(1, 2) for w in weights[:3])
    q, k, v = (
        _rotary(q, *angles),
        caches[0].index_copy_(2, at, _rotary(k, *angles)),
        caches[1].index_copy_(2, at, v),
    )
    heads = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    attended = heads.transpose(1, 2).flatten(2)
    return feed_forward(x + F.linear(attended, weights[3]), norm, *weights[4:])


def _int8(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    return F.linear(x, codes.to(x.dtype) * scales)


def _int4(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    groups = codes.unflatten(1, (-1, 4, 16))
    values = torch.cat([groups & 15, groups >> 4], -1).flatten(2).to(x.dtype)
    return F.linear(x, ((values - 8) * scales.unsqueeze(-1)).flatten(1))


def _random(device: torch.device, *shape: int) -> Tensor:
    """Matrices repeat a few random rows, which is much quicker to make."""
    if len(shape) == 2 and shape[0] % 64 == 0:
        return torch.randn(64, shape[1], device=device).div_(64).bfloat16().repeat(shape[0] // 64, 1)
    return torch.randn(shape, device=device).bfloat16()


def _copies(*weights: Tensor) -> Arguments:
    count = max(_ROTATED_BYTES // sum(w.nbytes for w in weights), 2)
    return [tuple(w.clone() for w in weights) for _ in range(count)]


def _workload(fn: Callable[..., Tensor], sets: Arguments, **yardsticks: Callable[[], Any]) -> Workload:
    fused = fuselet.fuse(fn)
    return Workload(
        {EAGER: lambda: rotating(fn, sets), FUSELET: lambda: rotating(fused, sets)}, yardsticks=yardsticks
    )


def _alone(rows: int, *weights: Tensor) -> Callable[[], Any]:
    xs = [_random(w.device, rows, w.shape[1]) for w in weights]
    return rotating(lambda *ws: [*map(fuselet.linear, xs, ws)], _copies(*weights))


def _layer(device: torch.device) -> Workload:
    make = partial(_random, device)
    q, k, v, o, gate, up = (make(rows, 2048) for rows in (2048, 512, 512, 2048, 8192, 8192))
    down, caches = make(2048, 8192), [make(1, 8, 128, _HEAD) for _ in range(2)]
    inputs = make(1, 1, 2048), make(2048), make(2, _HEAD), caches, torch.tensor([127], device=device)
    sets = [(*inputs, *weights) for weights in _copies(q, k, v, o, gate, up, down)]
    return _workload(layer, sets, **{ALONE: _alone(1, torch.cat([q, k, v]), o, torch.cat([gate, up]), down)})


def _feed_forward(rows: int, device: torch.device) -> Workload:
    make = partial(_random, device)
    inputs, gate, up, down = (
        (make(rows, 4096), make(4096)),
        make(14336, 4096),
        make(14336, 4096),
        make(4096, 14336),
    )
    sets = [(*inputs, *weights) for weights in _copies(gate, up, down)]
    return _workload(feed_forward, sets, **{ALONE: _alone(rows, torch.cat([gate, up]), down)})


def _linear(rows: int, depth: int, columns: int, device: torch.device) -> Workload:
    x, weight = torch.randn(rows, depth, device=device).bfloat16(), _random(device, columns, depth)
    sets = [(x, w) for (w,) in _copies(weight)]
    contenders = {EAGER: lambda: rotating(F.linear, sets), FUSELET: lambda: rotating(fuselet.linear, sets)}
    wide = [(x.float(), w) for (w,) in _copies(weight.float())] if device.type == "cpu" else []
    return Workload(contenders, yardsticks={FLOAT32: rotating(F.linear, wide)} if wide else {})


def _packed(fn: Callable[..., Tensor], device: torch.device) -> Workload:
    dtype, width, groups = (torch.int8, 4096, 1) if fn is _int8 else (torch.uint8, 2048, 32)
    codes = torch.randint(256, (14336, width), dtype=torch.uint8, device=device).view(dtype)
    x = _random(device, 1, 4096)
    sets = [(x, *packed) for packed in _copies(codes, _random(device, 14336, groups))]
    return _workload(fn, sets, **{PLAIN: _alone(1, _random(device, 14336, 4096))})


def _experts(device: torch.device) -> Workload:
    x, expert = _random(device, 1, 2048), _random(device, 8192, 2048)
    stack = expert.repeat(16, 1, 1)
    sets = [(x, stack, pair) for pair in torch.randperm(16, device=device).view(8, 2)]
    return _workload(
        lambda x, stack, chosen: x @ stack[chosen].mT, sets, **{ALONE: _alone(1, expert, expert)}
    )
