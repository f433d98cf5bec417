"""Models whose weights stay packed, against llama.cpp on the same file, and against plain weights."""

from __future__ import annotations

import copy
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fuselet
from fuselet.bench import gguf_models, llama_cpp, llamas
from fuselet.bench.caches import empty_caches
from fuselet.bench.checking import Mismatch
from fuselet.bench.contenders import rotating
from fuselet.bench.gguf_models import MIXES
from fuselet.bench.llama_cpp import LLAMA_CPP
from fuselet.bench.meters import SELF_TIMED, WALL_TIME, Call, run_time
from fuselet.bench.suite import FUSELET, Suite, Workload
from fuselet.bench.suites.generate import patched_token_time
from fuselet.bench.targets import at_most, faster, within

PLAIN = "plain weights"

_CONTEXT, _ROTATED_BYTES = 128, 400_000_000
_FIRST_TOKEN = """
import sys, time, torch, transformers.models.llama.modeling_llama
start = time.perf_counter()
import fuselet
model = fuselet.load(sys.argv[1], device=sys.argv[2])
model.generate(torch.arange(16, device=model.device)[None], max_new_tokens=1, pad_token_id=0).cpu()
print(time.perf_counter() - start)
"""


def suites(device: torch.device) -> Iterator[Suite]:
    on_gpu, in_turns = device.type == "cuda", replace(SELF_TIMED, rounds=5)
    models = [("8B", kind) for kind in ("int4", "Q4_K_M", "nf4")]
    models = models if on_gpu else [(size, mix) for size in ("135M", "1B") for mix in MIXES]
    cases = {" ".join(each): partial(_decoding, *each, device) for each in models}
    goals = [at_most(2.9e-3, "*int4"), at_most(3.3e-3, "*K_M", "*nf4")] if on_gpu else [faster(1, LLAMA_CPP)]
    yield Suite("packed/decode", f"a token after {_CONTEXT}", in_turns, {**cases}, goals, [LLAMA_CPP])

    cases = {" ".join(each): partial(_prompt, *each, device) for each in models}
    goal = faster(0.7, PLAIN) if on_gpu else faster(0.6, LLAMA_CPP)
    yield Suite("packed/prompt", f"a prompt of {_CONTEXT} tokens", in_turns, {**cases}, [goal], [LLAMA_CPP])

    cases = {
        f"{kind}, {m}×4096": partial(_product, kind, m, device)
        for kind in ("int4", "int8", "nf4")
        for m in (1, 8, 16)
    }
    goals = [at_most(15e-6, "int4, [18]×*"), at_most(20e-6, "int4, 16×*")] if on_gpu else []
    yield Suite("packed/linear", "a packed layer of 14336 outputs", run_time(device), {**cases}, goals, [])

    size = "1B" if on_gpu else "135M"
    title, meter = "a LoRA step on 4×256 tokens, NF4", replace(WALL_TIME, rounds=5)
    yield Suite(
        "packed/train", title, meter, {size: partial(_training, size, device)}, [within(1.25, PLAIN)], []
    )

    title = "`load` and the first token, empty cache"
    yield Suite("packed/load", title, SELF_TIMED, {"1B Q4_K_M": partial(_loading, device)}, [at_most(10)], [])


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory()


@cache
def _file(size: str, mix: str) -> Path:
    return gguf_models.write(llamas.SHAPES[size], mix, Path(_folder().name, f"{size}-{mix}.gguf"))


def _plain(size: str, device: torch.device) -> Any:
    return llamas.build("plain", torch.bfloat16, device, llamas.SHAPES[size])


@cache
def _packed(size: str, kind: str, device: torch.device) -> Any:
    if kind in MIXES:
        return fuselet.load(_file(size, kind), device=device)
    return fuselet.quantize(_plain(size, device), kind)


def _timed(ours: Any, theirs: Any, kind: str, device: torch.device, **yardsticks: Call) -> Workload:
    has_peer = device.type == "cpu" and kind in MIXES and llama_cpp.is_installed()
    contenders = {FUSELET: ours, **({LLAMA_CPP: lambda: theirs} if has_peer else {})}
    return Workload(contenders, check=lambda seconds: None, yardsticks=yardsticks)


def _decoding(size: str, kind: str, device: torch.device) -> Workload:
    count = 120 if device.type == "cuda" else 64 if size == "135M" else 16

    def theirs() -> float:
        return llama_cpp.seconds(_file(size, kind), context=_CONTEXT, new=count) / count

    return _timed(lambda: patched_token_time(_packed(size, kind, device), count), theirs, kind, device)


def _prompt(size: str, kind: str, device: torch.device) -> Workload:
    def reading(model: Any) -> Call:
        fuselet.patch(model)
        ids = torch.randint(1000, (1, _CONTEXT), device=device)

        @torch.no_grad()
        def seconds() -> float:
            start = time.perf_counter()
            is_finite = bool(model(ids, logits_to_keep=1).logits.isfinite().all())
            if not is_finite:
                raise Mismatch("its logits are not finite")
            return time.perf_counter() - start

        seconds()
        return seconds

    def theirs() -> float:
        return llama_cpp.seconds(_file(size, kind), prompt=_CONTEXT)

    yardsticks = {PLAIN: reading(_plain(size, device))} if device.type == "cuda" else {}
    return _timed(lambda: reading(_packed(size, kind, device)), theirs, kind, device, **yardsticks)


def _product(kind: str, rows: int, device: torch.device) -> Workload:
    layer: Any = nn.Linear(4096, 14336, bias=False, device=device, dtype=torch.bfloat16).requires_grad_(False)
    x, plain = torch.randn(rows, 4096, device=device).bfloat16(), layer.weight.data
    weight = fuselet.quantize(layer, kind).weight
    product, exact = fuselet.fuse(lambda x, w: nn.functional.linear(x, w)), x.float() @ weight.float().T

    def cycled(w: Any, nbytes: int) -> Call:
        return rotating(product, [(x, copy.deepcopy(w)) for _ in range(_ROTATED_BYTES // nbytes)])

    def check(result: torch.Tensor) -> None:
        if not (error := float((result - exact).norm() / exact.norm())) < 2**-8:
            raise Mismatch(f"is {error:.3g} from the float32 expansion's")

    contenders = {FUSELET: lambda: cycled(weight, weight.packing.arrays.codes.nbytes)}
    return Workload({**contenders}, check=check, yardsticks={PLAIN: cycled(plain, plain.nbytes)})


def _training(size: str, device: torch.device) -> Workload:
    """In float32 on a CPU, where torch's half-precision backward kernels would take most of the time."""
    ids = torch.randint(1000, (4, 256), device=device)
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    plain = llamas.build("plain", dtype, device, llamas.SHAPES[size])
    packed = fuselet.quantize(copy.deepcopy(plain), "nf4")

    def stepping(base: Any) -> Call:
        fuselet.patch(model := llamas.adapted(base, "lora").train())
        parameters = [p for p in model.parameters() if p.requires_grad]

        def step() -> Any:
            return torch.autograd.grad(model(input_ids=ids, labels=ids, use_cache=False).loss, parameters)

        return step

    def check(gradients: Any) -> None:
        if not all(gradient.isfinite().all() and gradient.any() for gradient in gradients):
            raise Mismatch("a gradient is zero, or not finite")

    contenders = {FUSELET: lambda: stepping(packed)}
    return Workload({**contenders}, check=check, yardsticks={PLAIN: stepping(plain)})


def _loading(device: torch.device) -> Workload:
    def timed() -> Call:
        command = [sys.executable, "-c", _FIRST_TOKEN, str(_file("1B", "Q4_K_M")), str(device)]
        with empty_caches() as settings:
            done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
        return lambda: float(done.stdout.splitlines()[-1])

    return Workload({FUSELET: timed}, check=lambda seconds: None)
