"""How many rows a product may have and still be no slower on fuselet's kernels than on torch's BLAS."""

from __future__ import annotations

import torch

from fuselet import config


def most_rows(device: torch.device, dtype: torch.dtype) -> int:
    if (chosen := config.matmul_rows()) is not None:
        return chosen
    return 8
