"""A model of SmolLM2-135M's shape. Run as a module, it prints how much a contender adds to a cold start."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

from fuselet.bench.caches import empty_caches

SHAPE = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
ADAPTERS = ("plain", "lora", "dora")


def build(adapter: str, dtype: torch.dtype, device: torch.device, shape: dict[str, Any] = SHAPE) -> Any:
    """Adapters are of rank 8, on every linear layer of the blocks, and in PEFT's default of float32."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    with device:
        model = LlamaForCausalLM(LlamaConfig(**shape)).to(dtype)
        if adapter != "plain":
            from peft import LoraConfig, get_peft_model

            options = LoraConfig(r=8, target_modules="all-linear", use_dora=adapter == "dora")
            model = get_peft_model(model, options)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    return model.eval()


def decoder(model: Any, device: torch.device, length: int = 32) -> Callable[[], torch.Tensor]:
    """Reads a prompt. The call that it gives works out the logits of one more token, again and again."""
    ids = torch.arange(length + 1, device=device)[None]
    with torch.no_grad():
        outputs = model(input_ids=ids[:, :-1], use_cache=True, logits_to_keep=1)
    keyword = "cache" if "cache" in outputs else "past_key_values"  # by the version of transformers
    cache = outputs[keyword]

    @torch.no_grad()
    def step() -> torch.Tensor:
        logits: torch.Tensor = model(input_ids=ids[:, -1:], use_cache=True, **{keyword: cache}).logits
        cache.crop(-1)
        return logits

    return step


def added_seconds(contender: str, device: torch.device) -> float:
    with empty_caches() as settings:
        command = [sys.executable, "-m", __name__, contender, str(device)]
        done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
    return float(done.stdout.splitlines()[-1])


def _measure(contender: str, device: torch.device) -> float:
    def seconds(prepare: Callable[[], Any]) -> float:
        start = time.perf_counter()
        decoder(prepare(), device)().cpu()
        return time.perf_counter() - start

    def patched() -> Any:
        import fuselet

        fuselet.patch(model)
        return model

    model = build("plain", torch.bfloat16, device)
    plain = min(seconds(lambda: model) for _ in range(2))
    return seconds(patched if contender == "fuselet" else lambda: torch.compile(model, dynamic=True)) - plain


if __name__ == "__main__":
    print(_measure(sys.argv[1], torch.device(sys.argv[2])))
