"""The families of dtypes that the ops take."""

import torch

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
IDS = (torch.int32, torch.int64)
