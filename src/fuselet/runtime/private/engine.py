"""The private names of autograd's engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C

retains_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph
"""Whether the running backward pass leaves each node its saved tensors."""
