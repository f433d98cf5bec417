"""`generate` on patched Llamas with random weights: the time of a token, from the second on."""

from __future__ import annotations

import copy
import tempfile
import time
from collections.abc import Iterator
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

import fuselet
from fuselet.bench import llama_cpp, llamas
from fuselet.bench.checking import Mismatch
from fuselet.bench.llama_cpp import LLAMA_CPP
from fuselet.bench.meters import SELF_TIMED, WALL_TIME, Call, Meter, run_time
from fuselet.bench.suite import COMPILE, EAGER, FUSELET, Suite, Workload
from fuselet.bench.targets import at_most, faster, within

ALONE, GREEDY = "the products alone", "greedy, one row, 128 tokens"

_CONTEXT = 128
_TOKEN_TIME = Meter(WALL_TIME.name, "seconds", SELF_TIMED.sampler, rounds=5)
_SAMPLING: dict[str, Any] = {"do_sample": True, "temperature": 0.8, "top_k": 50, "top_p": 0.9}


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu = device.type == "cuda"
    sizes = {size: partial(_greedy, size, device) for size in list(llamas.SHAPES)[: 3 if on_gpu else 2]}
    goals = [at_most(seconds, size) for size, seconds in zip(sizes, (0.75e-3, 1.2e-3, 5.7e-3))]
    goals = goals if on_gpu else [faster(1, LLAMA_CPP), within(1.08, ALONE, "1B")]
    title = f"a token after {_CONTEXT}, bfloat16"
    yield Suite("generate/greedy", title, _TOKEN_TIME, {**sizes}, goals, [EAGER, COMPILE, LLAMA_CPP])

    cases = {
        "135M, top-k and top-p": partial(_varied, "135M", device, **_SAMPLING),
        "top-k and top-p": partial(_varied, "1B", device, **_SAMPLING),
        "batch 16": partial(_varied, "1B", device, rows=16),
        "4096 tokens": partial(_varied, "1B", device, context=4096),
        "rank-16 LoRA": partial(_varied, "1B", device, adapter="lora"),
    }
    goals = [
        within(1.1, GREEDY, "*top-p"),
        at_most(1.6e-3, "batch*") if on_gpu else faster(1.5, EAGER, "batch*"),
        within(1.15 if on_gpu else 1.25, GREEDY, "4096*"),
        within(1.4 if on_gpu else 1.1, GREEDY, "*LoRA"),
    ]
    yield Suite("generate/options", "a step of the 1B model", _TOKEN_TIME, {**cases}, goals, [EAGER])

    starts = {name: partial(_startup, device, name == "warm") for name in ("empty cache", "warm")}
    goals = [at_most(seconds, name) for name, seconds in zip(starts, (4, 2) if on_gpu else (3, 1.5))]
    title = "time that `patch` adds to the first two tokens, 135M"
    yield Suite("generate/startup", title, SELF_TIMED, {**starts}, goals, [COMPILE])


class _Clock:
    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        del self.times[:3]  # the prompt, and the tokens that wait for it and for the cache's copy


def _token_time(model: Any, count: int, rows: int = 1, context: int = _CONTEXT, **options: Any) -> Call:
    """The context is random keys and values: a long prompt would take a CPU minutes."""
    from transformers import DynamicCache

    config, ids = model.config, torch.randint(1000, (rows, context), device=model.device)
    past = torch.randn(rows, config.num_key_value_heads, context - 1, config.head_dim, device=model.device)

    def seconds() -> float:
        given, clock = {}, _Clock()
        if "cache_implementation" not in options:
            given[llamas.cache_keyword()] = cache = DynamicCache(config=config)
            for layer in range(config.num_hidden_layers):
                cache.update(past.bfloat16(), past.bfloat16(), layer)
        lengths = {"min_new_tokens": count + 3, "max_new_tokens": count + 3, "pad_token_id": 0}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), streamer=clock, **lengths, **given, **options
        )
        return (clock.times[-1] - clock.times[0]) / count

    return seconds


@lru_cache(maxsize=1)
def _plain(size: str, device: torch.device) -> Any:
    return llamas.build("plain", torch.bfloat16, device, llamas.SHAPES[size])


def _twin(model: Any) -> Any:
    """It shares the weights."""
    return copy.deepcopy(model, {id(x): x for x in model.parameters()})


def patched_token_time(model: Any, count: int, **options: Any) -> Call:
    report = fuselet.patch(other := _twin(model))
    (call := _token_time(other, count, **options))()
    if not any("one executable" in note for note in report.replaced.values()):
        raise Mismatch("its step is not one executable")
    return call


def _counts(size: str, device: torch.device) -> tuple[int, int]:
    """How many tokens are timed, for fuselet and for slower contenders."""
    return (120, 8) if device.type == "cuda" else (32, 16) if size == "135M" else (8, 4)


def _greedy(size: str, device: torch.device) -> Workload:
    model, (count, few) = _plain(size, device), _counts(size, device)

    def by_llama_cpp() -> Call:
        folder = tempfile.TemporaryDirectory()
        path = llama_cpp.write(model, Path(folder.name, "model.gguf"))
        return lambda kept=folder: llama_cpp.seconds(path, context=_CONTEXT, new=count) / count  # type: ignore[misc]

    contenders = {
        EAGER: lambda: _token_time(model, few),
        COMPILE: lambda: _token_time(_twin(model), count, **llamas.compiling()),
        FUSELET: lambda: patched_token_time(model, count),
        **({LLAMA_CPP: by_llama_cpp} if llama_cpp.is_installed() and device.type == "cpu" else {}),
    }
    return Workload(contenders, check=lambda seconds: None, yardsticks={ALONE: _products(model, device)})


def _products(model: Any, device: torch.device) -> Call:
    """`fuselet.linear` on four merged weights for each layer, and on the head's."""
    weights = [model.lm_head.weight.data]
    for layer in model.model.layers:
        own, mlp = layer.self_attn, layer.mlp
        groups = (
            (own.q_proj, own.k_proj, own.v_proj),
            [own.o_proj],
            (mlp.gate_proj, mlp.up_proj),
            [mlp.down_proj],
        )
        weights += (torch.cat([part.weight.data for part in group]) for group in groups)
    xs = [weight[:1].clone() for weight in weights]
    return run_time(device).sampler(lambda: [*map(fuselet.linear, xs, weights)], device)


def _varied(size: str, device: torch.device, adapter: str = "plain", **options: Any) -> Workload:
    base, (count, few) = _plain(size, device), _counts(size, device)
    model = base if adapter == "plain" else llamas.adapted(_twin(base), adapter, rank=16)
    contenders = {
        EAGER: lambda: _token_time(model, few, **options),
        FUSELET: lambda: patched_token_time(model, count, **options),
    }
    return Workload(
        contenders, check=lambda seconds: None, yardsticks={GREEDY: patched_token_time(base, count)}
    )


def _startup(device: torch.device, is_warm: bool) -> Workload:
    def timed(contender: str) -> Call:
        seconds = llamas.added_seconds(contender, device)[is_warm]
        return lambda: seconds

    return Workload({name: partial(timed, name) for name in (FUSELET, COMPILE)}, check=lambda seconds: None)
