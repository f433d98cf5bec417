"""llama.cpp as a peer, where `llama-bench` is on the PATH. It must be built with GGML_NATIVE=ON."""

from __future__ import annotations

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import torch

from fuselet.bench import gguf_models

LLAMA_CPP = "llama.cpp"


def is_installed() -> bool:
    return shutil.which("llama-bench") is not None


def write(model: Any, path: Path) -> Path:
    """A Llama's weights as BF16, with no vocabulary. It is only timed, so q and k are not permuted."""
    import gguf

    config = model.config
    writer = gguf_models.begin(path, config.to_dict(), config.max_position_embeddings, config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        values = weight.data.float() if weight.dim() == 1 else weight.data.bfloat16().view(torch.int16)
        kind = None if weight.dim() == 1 else gguf.GGMLQuantizationType.BF16
        writer.add_tensor(str(names.get_name(name, [".weight"])), values.cpu().numpy(), raw_dtype=kind)
    gguf_models.finish(writer)
    return path


def seconds(path: Path, *, context: int = 0, prompt: int = 0, new: int = 0) -> float:
    """To read `prompt` tokens at once, or to make `new` ones in turn, after `context` tokens."""
    counts = {"-d": context, "-p": prompt, "-n": new, "-t": torch.get_num_threads(), "-r": 1}
    options = [str(part) for pair in counts.items() for part in pair]
    command = ["llama-bench", "-m", str(path), "-o", "json", *options]
    (row,) = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    return float(row["avg_ns"]) / 1e9
