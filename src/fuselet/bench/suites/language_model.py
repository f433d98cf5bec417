"""A language model's head with its loss, and a whole training step, which needs transformers."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fuselet
from fuselet.bench import llamas
from fuselet.bench.checking import size_in_bytes
from fuselet.bench.contenders import three_ways, with_backward
from fuselet.bench.meters import PEAK_MEMORY, WALL_TIME, Call
from fuselet.bench.suite import COMPILE, EAGER, FUSELET, Suite, Workload
from fuselet.bench.targets import at_most, faster, within

_MATMULS = "its three matmuls"
_GIB = 1 << 30


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu = device.type == "cuda"
    tokens, depth, width = shape = (8192, 2048, 128256) if on_gpu else (2048, 576, 49152)
    title = f"linear and cross-entropy, {tokens}×{depth}×{width}, forward + backward"
    goal, meter = within(1.1 if on_gpu else 1.15, _MATMULS), replace(WALL_TIME, rounds=7)
    yield Suite("language_model/head", title, meter, {"time": partial(_head, shape, True, device)}, [goal])

    cases = {
        "trained": partial(_head_memory, shape, True, device),
        "frozen": partial(_head_memory, shape, False, device),
        "ten times the tokens": partial(_head_memory, (10 * tokens, depth, width), True, device),
    }
    goals = [at_most(1.6 * _GIB), at_most(0.6 * _GIB, "frozen")]
    beyond = replace(PEAK_MEMORY, sampler=_beyond_result)
    yield Suite("language_model/head_memory", f"{title}, beyond the gradients", beyond, cases, goals, [])

    title = (
        "a training step of a 1B Llama on 4×1024 tokens"
        if on_gpu
        else "a step of a 135M Llama on 1×1024 tokens"
    )
    cases = {name: partial(_step, name == "logits", device) for name in ("logits", "no logits")}
    yield Suite("language_model/step", title, meter, cases, [faster(1.12 if on_gpu else 1.1, COMPILE)])
    yield Suite("language_model/step_memory", title, PEAK_MEMORY, cases, [within(1, COMPILE)])


def _beyond_result(call: Call, device: torch.device) -> Callable[[], float]:
    peak = PEAK_MEMORY.sampler(call, device)
    return lambda: peak() - size_in_bytes(call())


def _operands(shape: tuple[int, int, int], trains_weight: bool, device: torch.device) -> list[Tensor]:
    (tokens, depth, width), dtype = shape, torch.bfloat16 if device.type == "cuda" else torch.float32
    h = torch.randn(tokens, depth, device=device, dtype=dtype, requires_grad=True)
    w = (torch.randn(width, depth, device=device, dtype=dtype) * depth**-0.5).requires_grad_(trains_weight)
    return [h, w, torch.randint(width, (tokens,), device=device)]


def _loss(h: Tensor, w: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(h, w).float(), labels)


def _head(shape: tuple[int, int, int], trains_weight: bool, device: torch.device) -> Workload:
    args, one = _operands(shape, trains_weight, device), [torch.ones((), device=device)]
    h, w = (x.detach() for x in args[:2])
    # Real values, since a GPU's clock follows the power that they draw.
    logits, gradient = h @ w.t(), (h @ w.t()).softmax(-1)

    def matmuls() -> Any:
        return torch.mm(h, w.t(), out=logits), gradient @ w, gradient.t() @ h

    return Workload(three_ways(_loss, lambda f: with_backward(f, args, one)), yardsticks={_MATMULS: matmuls})


def _head_memory(shape: tuple[int, int, int], trains_weight: bool, device: torch.device) -> Workload:
    args, one = _operands(shape, trains_weight, device), [torch.ones((), device=device)]
    return Workload({FUSELET: lambda: with_backward(fuselet.fuse(_loss), args, one)}, check=lambda _: None)


def _step(keep_logits: bool, device: torch.device) -> Workload:
    on_gpu = device.type == "cuda"
    dtype, shape = (torch.bfloat16, llamas.SHAPES["1B"]) if on_gpu else (torch.float32, llamas.SHAPES["135M"])
    model = llamas.build("plain", dtype, device, shape).train()
    ids = torch.randint(shape["vocab_size"], (4 if on_gpu else 1, 1024), device=device)

    def use(contender: str) -> Call:
        own: Any = copy.deepcopy(model)
        if contender == FUSELET:
            fuselet.patch(own, keep_logits=keep_logits)
        make: Any = fuselet.optim.AdamW if contender == FUSELET else partial(torch.optim.AdamW, fused=True)
        optimizer, forward = (
            make(own.parameters(), lr=1e-6),
            torch.compile(own) if contender == COMPILE else own,
        )

        def step() -> Tensor:
            loss: Tensor = forward(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach().bfloat16()

        return step

    return Workload({name: partial(use, name) for name in (EAGER, COMPILE, FUSELET)})
