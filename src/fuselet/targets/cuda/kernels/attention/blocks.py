"""What attention's kernels share: what their code depends on, and how a block starts."""

from __future__ import annotations

from fuselet.codegen import arguments
from fuselet.codegen.builder import Function, Value
from fuselet.ir.dtypes import int64
from fuselet.loops.attention import PIECE, Attention, Form
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads

# A thread loads so many neighbours of a line.
RUN = 8
CACHE_LINE = 128


class AttentionCode(NamedTuple):
    form: Form
    cluster: int
    is_aligned: bool
    shares_mask: bool
    """Whether all the rows of a key head take the same keys."""
    prefetches: bool


def start(
    tree: Attention, code: AttentionCode, features: frozenset[str], resident: int
) -> tuple[Function, Attention, Value]:
    """A kernel that has not yet waited, its parameters, and its block's unit. A cluster takes all pieces."""
    cluster = {"cluster_dim": code.cluster} if code.cluster > 1 else {}
    fn = threads.early_entry_point("attention", features, PIECE, releases=True, minctasm=resident, **cluster)
    block, clusters = threads.block_index(fn), threads.block_count(fn) // code.cluster
    unit = block % code.cluster * clusters + block // code.cluster
    return fn, arguments.replace(tree, lambda _: fn.parameter(int64)), unit
