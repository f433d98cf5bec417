"""Products of a few rows with a matrix, on the CPU."""

from fuselet.targets.cpu.kernels.product.split_k import plan_lora, plan_matmul

__all__ = ["plan_lora", "plan_matmul"]
