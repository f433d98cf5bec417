"""Products of a few rows with a matrix, on the CPU."""

from fuselet.targets.cpu.matmul.stages import plan_lora, plan_matmul

__all__ = ["plan_lora", "plan_matmul"]
