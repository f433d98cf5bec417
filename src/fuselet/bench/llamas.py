"""Llamas with random weights. Run as a module, it prints how much a contender adds to a cold start."""

from __future__ import annotations

import functools
import inspect
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from fuselet.bench.caches import empty_caches

_SIZES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
SHAPES = {
    name: {**dict(zip(_SIZES.split(), sizes)), "tie_word_embeddings": name != "8B"}
    for name, sizes in {
        "135M": (49152, 576, 1536, 30, 9, 3),
        "1B": (128256, 2048, 8192, 16, 32, 8),
        "8B": (128256, 4096, 14336, 32, 32, 8),
    }.items()
}
"""Those of SmolLM2, Llama 3.2 and Llama 3."""

ADAPTERS = ("plain", "lora", "dora")


def build(
    adapter: str, dtype: torch.dtype, device: torch.device, shape: dict[str, Any] = SHAPES["135M"]
) -> Any:
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    with device:
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**shape, max_position_embeddings=8192), dtype=dtype
        )
    return (model if adapter == "plain" else adapted(model, adapter)).eval()


def adapted(model: Any, adapter: str, rank: int = 8) -> Any:
    """On every linear layer of the blocks, in PEFT's default of float32."""
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear", use_dora=adapter == "dora"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    return model.eval()


def compiling() -> dict[str, Any]:
    """The options with which `generate` uses `torch.compile`, on a CPU too."""
    from transformers import CompileConfig

    torch.compiler.reset()
    config = CompileConfig()
    config._compile_all_devices = True
    return {"cache_implementation": "static", "compile_config": config}


def cache_keyword() -> str:
    from transformers import LlamaModel

    return "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"


def decoder(model: Any, device: torch.device, length: int = 32) -> Callable[[], torch.Tensor]:
    """Reads a prompt. The call that it gives works out the logits of one more token, again and again."""
    ids = torch.arange(length + 1, device=device)[None]
    with torch.no_grad():
        outputs = model(input_ids=ids[:, :-1], use_cache=True, logits_to_keep=1)
    cache = outputs[keyword := cache_keyword()]

    @torch.no_grad()
    def step() -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=ids[:, -1:], use_cache=True, **{keyword: cache}).logits
        cache.crop(-1)
        return logits

    return step


@functools.cache
def added_seconds(contender: str, device: torch.device) -> list[float]:
    """With an empty disk cache, and then with the one that this left."""
    command = [sys.executable, "-m", __name__, contender, str(device)]
    with empty_caches() as settings:
        runs = [
            subprocess.run(command, env=settings, capture_output=True, text=True, check=True) for _ in "12"
        ]
    return [float(done.stdout.splitlines()[-1]) for done in runs]


def _measure(contender: str, device: torch.device) -> float:
    def seconds(prepare: Callable[[], dict[str, Any]]) -> float:
        start = time.perf_counter()
        model.generate(ids, min_new_tokens=2, max_new_tokens=2, pad_token_id=0, **prepare()).cpu()
        return time.perf_counter() - start

    def patched() -> dict[str, Any]:
        import fuselet

        fuselet.patch(model)
        return {}

    model, ids = build("plain", torch.bfloat16, device), torch.arange(1, 129, device=device)[None]
    plain = min(seconds(dict) for _ in range(2))
    first = seconds(patched if contender == "fuselet" else compiling)
    # Where the prompt runs faster once patched, that gain must not hide the warm-up.
    return first - min(plain, seconds(dict))


if __name__ == "__main__":
    print(_measure(sys.argv[1], torch.device(sys.argv[2])))
