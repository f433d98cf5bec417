"""`load`: a checkpoint as a patched model whose quantised weights stay packed."""

from __future__ import annotations

import contextlib
import importlib.util
import os
from typing import Any

import torch

from fuselet.integrations.patching import patch
from fuselet.ops.dtypes import FLOATS


def load(
    path_or_hub_name: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """A patched transformers model, from a folder, a GGUF file or a repository on the hub.

    `gguf_file` names a file in the folder or repository; of a split one, any shard. `dtype` is that of the
    activations and of the weights that are not packed, by default the checkpoint's. A bad checkpoint raises
    `fuselet.formats.CheckpointError`. Nothing is unpickled, and no code of the checkpoint's runs.
    """
    if not isinstance(path_or_hub_name, str | os.PathLike):
        raise TypeError(
            f"load: the checkpoint is a {type(path_or_hub_name).__name__} but must be a path or name"
        )
    if dtype is not None and dtype not in FLOATS:
        raise TypeError(f"load: dtype is {dtype!r} but must be torch.float16, bfloat16, float32 or float64")
    target = torch.empty(0, device=device).device
    if target.type == "meta":
        raise ValueError("load: device is meta, but packing the weights needs one that holds their values")
    location, name = os.path.expanduser(path_or_hub_name), None if gguf_file is None else os.fspath(gguf_file)
    if name is None and os.path.isfile(location):
        location, name = os.path.split(os.path.abspath(location))
    for needed in ("transformers", *["gguf"] * (name is not None)):
        if importlib.util.find_spec(needed) is None:
            raise ImportError(f"load needs {needed}: pip install 'fuselet[models]'")
    from fuselet.integrations.checkpoints.folder import Folder

    # Files are read on the CPU. Setting the default device slows every call, so it is done only if needed.
    on_cpu = contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
    with torch.inference_mode(False), torch.no_grad(), on_cpu:
        if name is None:
            from fuselet.integrations.checkpoints import from_safetensors

            model = from_safetensors.load(Folder(location), target, dtype)
        else:
            from fuselet.integrations.checkpoints import from_gguf

            model = from_gguf.load(Folder(location), name, target, dtype)
    patch(model)
    return model
