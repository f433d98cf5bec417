"""`patch` on a model of SmolLM2-135M's shape, with random weights. It needs transformers and PEFT."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import nn

import fuselet
from fuselet.bench.checking import Mismatch
from fuselet.bench.llamas import ADAPTERS, build, decoder
from fuselet.bench.meters import PEAK_MEMORY, WALL_TIME, Call, Meter
from fuselet.bench.suite import COMPILE, EAGER, FUSELET, Suite, Workload
from fuselet.bench.targets import at_most, faster, within

_BATCH, _LENGTH = 4, 256
_COMPILED = Meter("kernels compiled or loaded", "count", lambda call, device: call)


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu = device.type == "cuda"
    goals = zip(ADAPTERS, (1.4, 2.5, 3) if on_gpu else (1.3, 1.5, 3))
    targets = [faster(times, EAGER, case) for case, times in goals]
    cases = {case: partial(_decoding, case, device) for case in ADAPTERS}
    yield Suite("patch/decode", "one token at batch 1, bfloat16", WALL_TIME, cases, targets)

    title, step = f"a LoRA step on {_BATCH}×{_LENGTH} tokens", {"lora": partial(_training, device)}
    targets = [faster(1.3, EAGER)] if on_gpu else [faster(1.1, EAGER), faster(1.05, COMPILE)]
    yield Suite("patch/train", title, WALL_TIME, step, targets)
    yield Suite("patch/memory", title, PEAK_MEMORY, step, [within(1, EAGER)], [EAGER])

    title = "for prompts of 50 new lengths"
    yield Suite("patch/lengths", title, _COMPILED, {"lora": partial(_lengths, device)}, [at_most(0)], [])


def _three_ways(model: nn.Module, use: Callable[[Any], Call]) -> dict[str, Callable[[], Call]]:
    def patched() -> Call:
        fuselet.patch(other := copy.deepcopy(model))
        return use(other)

    def compiled() -> Call:
        torch.compiler.reset()
        return use(torch.compile(copy.deepcopy(model), dynamic=True))

    return {EAGER: partial(use, model), COMPILE: compiled, FUSELET: patched}


def _decoding(adapter: str, device: torch.device) -> Workload:
    model = build(adapter, torch.bfloat16, device)

    @cache
    def reference() -> tuple[torch.Tensor, float]:
        exact = decoder(copy.deepcopy(model).float(), device)()
        return exact, float((decoder(model, device)() - exact).norm())

    def check(logits: torch.Tensor) -> None:
        exact, eagers_error = reference()
        if not (error := float((logits - exact).norm())) <= 1.5 * eagers_error:
            raise Mismatch(f"is {error:.3g} from the float32 logits, where eager is {eagers_error:.3g}")

    return Workload(_three_ways(model, partial(decoder, device=device)), check=check)


def _training(device: torch.device) -> Workload:
    model = build("lora", torch.bfloat16 if device.type == "cuda" else torch.float32, device).train()
    ids = torch.randint(1000, (_BATCH, _LENGTH), device=device)

    def use(model: Any) -> Call:
        parameters = [p for p in model.parameters() if p.requires_grad]

        def step() -> torch.Tensor:
            loss: torch.Tensor = model(input_ids=ids, labels=ids, use_cache=False).loss
            torch.autograd.grad(loss, parameters)
            return loss.detach().bfloat16()

        return step

    return Workload(_three_ways(model, use))


def _lengths(device: torch.device) -> Workload:
    def kernels() -> Call:
        fuselet.patch(model := build("lora", torch.bfloat16, device))
        counts = []
        for lengths in [(1, 2, 3, 5, 8, 9, 40, 200), range(10, 260, 5)]:
            for length in lengths:
                decoder(model, device, length)()
            counts.append(fuselet.stats().compiled + fuselet.stats().loaded)
        return lambda: counts[1] - counts[0]

    return Workload({FUSELET: kernels}, check=lambda count: None)
