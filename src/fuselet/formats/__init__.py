"""Formats of quantised weights. Each says in plain torch where its codes and scales lie."""

from fuselet.formats import ggml  # noqa: F401 (its types register themselves)
from fuselet.formats.bits import bit_fields, read
from fuselet.formats.blocks import Blocks
from fuselet.formats.format import CheckpointError
from fuselet.ops.packed.layout import Groups

__all__ = ["Blocks", "CheckpointError", "Groups", "bit_fields", "read"]
