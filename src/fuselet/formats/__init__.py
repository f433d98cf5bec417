"""Formats of quantised weights. Each says in plain torch where its codes and scales lie."""

from fuselet.formats import ggml  # noqa: F401 (its types register themselves)
from fuselet.formats.bits import bit_fields, read
from fuselet.formats.blocks import Blocks
from fuselet.formats.format import CheckpointError, Format
from fuselet.ops.packed.layout import Groups

__all__ = ["Blocks", "CheckpointError", "Format", "Groups", "bit_fields", "read"]
