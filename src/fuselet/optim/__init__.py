"""Optimizers that unscale, check, clip and update in two passes over the gradients."""

from fuselet.optim.adamw import AdamW
from fuselet.optim.sgd import SGD

__all__ = ["SGD", "AdamW"]
