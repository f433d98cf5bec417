"""Products of a few rows with a matrix, on CUDA."""

from fuselet.targets.cuda.kernels.product.lora import plan_lora
from fuselet.targets.cuda.kernels.product.split_k import plan_matmul

__all__ = ["plan_lora", "plan_matmul"]
