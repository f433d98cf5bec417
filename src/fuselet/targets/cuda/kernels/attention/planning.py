"""Chooses attention's kernel, and how the partials of its blocks meet."""

from __future__ import annotations

import functools
import math

from fuselet.codegen import arguments
from fuselet.codegen.builder import Module
from fuselet.ir.dtypes import int64
from fuselet.loops.attention import PIECE, Attention, Form, Heads, divided
from fuselet.loops.plan import Kernel, Launch, Plan
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import VECTOR_BYTES
from fuselet.targets.cuda.kernels.attention import merging, plain_cores, tensor_cores
from fuselet.targets.cuda.kernels.attention.blocks import RUN, AttentionCode

# Without tensor cores, a block asks for all its keys and values at once if the whole grid's are so few.
_MOST_BYTES_TO_PREFETCH = 20_000_000


def add_launches(plan: Plan, a: Attention, form: Form, features: frozenset[str]) -> None:
    shapes, dtype = plan.shapes, a.q.dtype
    has_cores = "sm_80" in features and dtype.is_half and dtype is a.k.dtype is a.v.dtype
    kind = tensor_cores if has_cores else plain_cores
    pieces, is_merged = kind.pieces(shapes, a.keys, threads.has_clusters(features))
    a, form = divided(plan, a, form, kind.tiles(form), pieces, is_merged=is_merged)
    blocks = a.pieces * a.batch * a.key_heads * a.tiles
    is_aligned = not (form.depth % RUN or form.value_depth % RUN) and all(
        _is_aligned(plan, x) for x in (a.q, a.k, a.v)
    )
    nbytes = blocks * PIECE * (form.depth + form.value_depth) * dtype.itemsize
    shares_mask = not form.is_causal and (a.mask is None or a.mask.head_stride == a.mask.line_stride == 0)
    prefetches = has_cores or shapes.at_least(_MOST_BYTES_TO_PREFETCH, nbytes)
    code = AttentionCode(form, pieces if is_merged else 1, is_aligned, shares_mask, prefetches)
    tree, params = arguments.split(a)
    kernel = Kernel("attention", (tree, code), functools.partial(kind.emit, tree, code, features))
    plan.launches.append(Launch(kernel, params, blocks, PIECE))
    if a.partials is not None:
        kernel = Kernel("attention_merge", (tree, form), functools.partial(_emit_merge, tree, form, features))
        blocks = a.batch * a.key_heads * a.group * a.rows * math.ceil(form.value_depth / merging.COLUMNS)
        plan.launches.append(Launch(kernel, params, blocks, merging.COLUMNS))


def _is_aligned(plan: Plan, x: Heads) -> bool:
    strides = x.batch_stride, x.head_stride, x.line_stride
    return plan.is_aligned(x.address, VECTOR_BYTES) and all(plan.shapes.divisible(s, RUN) for s in strides)


def _emit_merge(tree: Attention, form: Form, features: frozenset[str]) -> Module:
    fn = threads.early_entry_point("attention_merge", features, merging.COLUMNS, minctasm=1)
    merging.merge_stored(fn, arguments.replace(tree, lambda _: fn.parameter(int64)), form)
    fn.finish()
    return fn.module
