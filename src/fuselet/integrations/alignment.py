"""Moves weights that no kernel can read where they lie."""

from __future__ import annotations

import torch
from torch import nn

from fuselet.capture.values.real import why_foreign


def align_weights(model: nn.Module) -> None:
    """transformers maps a file's tensors in place, and in older files such as GPT-2's they start at any byte.

    As with `.to()`, the parameters stay the same objects. Those that share memory still do.
    """
    tensors = [x for x in (*model.parameters(), *model.buffers()) if not why_foreign(x) and x.is_cpu]
    moved: dict[torch.UntypedStorage, torch.UntypedStorage] = {}
    for tensor in tensors:
        if tensor.data_ptr() % tensor.itemsize:
            if (storage := tensor.untyped_storage()) not in moved:
                moved[storage] = storage.clone()
            with torch.inference_mode(tensor.is_inference()):
                place = tensor.storage_offset(), tensor.shape, tensor.stride()
                tensor.data = tensor.new_empty(0).set_(moved[storage], *place)
