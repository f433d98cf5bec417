"""Products of a few rows with a matrix, on CUDA."""

from fuselet.targets.cuda.matmul.lora import plan_lora
from fuselet.targets.cuda.matmul.product import plan_matmul

__all__ = ["plan_lora", "plan_matmul"]
