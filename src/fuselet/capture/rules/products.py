"""Products with a few rows. Those with many are left to torch's BLAS."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from fuselet.capture import blas
from fuselet.capture.rules.arguments import broadcast, compare, same_shape
from fuselet.capture.rules.call import Call, store
from fuselet.capture.rules.indexing.indices import index_values, placed, take
from fuselet.capture.rules.packed_products import packed_sums
from fuselet.capture.rules.registry import bare_rule
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced, to_ir, to_torch
from fuselet.errors import Unsupported, require
from fuselet.ir import ops, sizes
from fuselet.ir.dtypes import float32
from fuselet.ir.graph import Node
from fuselet.passes.autodiff import with_zero_gradient

# Kernels count in 32 bits.
_LARGEST = 1 << 30
# A large batch of matrices that are smaller than this would leave most of each tile empty.
_SMALL_MATRIX, _LARGE_BATCH = 2048, 64
# With a side this short, as an adapter's factors have, a product takes little more than its launch.
_THIN = 64


def _sums(call: Call, x: Node, w: Node) -> Node:
    """`x @ w.mT` in float32, for operands of two dims or more whose leading dims broadcast."""
    shapes, (depth, columns) = call.shapes, (x.shape[-1], w.shape[-2])
    require(x.dtype.is_half or x.dtype is float32, f"a product in {x.dtype}")
    leading = broadcast(shapes, [x.shape[:-2], w.shape[:-2]])
    is_batched = any(size != 1 for size in w.shape[:-2])
    batch = (sizes.product(leading),) if is_batched else ()
    rows = x.shape[-2] if is_batched else sizes.product(x.shape[:-1])
    most = blas.most_rows(call.device, to_torch(x.dtype))
    wider = blas.most_rows(call.device, to_torch(x.dtype), suits_blas=False)
    if shapes.less(most, rows) and shapes.at_least(wider, rows):
        is_thin = any(shapes.at_least(_THIN, size) for size in (depth, columns))
        most = wider if is_thin or not _is_stored(w) else most
    require(shapes.at_least(most, rows), f"it has more than {most} rows")
    require(shapes.equal(depth, w.shape[-1]), "sizes that do not match")
    require(shapes.less(depth + sizes.product(batch) * columns, _LARGEST), "a very large product")
    shape = (*leading, x.shape[-2], columns)
    if is_batched:
        is_worth = shapes.at_least(_LARGE_BATCH, sizes.product(batch)) or shapes.at_least(
            depth * columns, _SMALL_MATRIX
        )
        require(is_worth, "a large batch of small matrices")
        x, w = (call.expand(each, (*leading, *each.shape[-2:])) for each in (x, w))
    return x.reshape((*batch, rows, depth)).product(w.reshape((*batch, columns, depth))).reshape(shape)


def _is_stored(w: Node) -> bool:
    while w.op.is_view or w.op.is_alias:
        w = w.args[0]
    return w.op is ops.INPUT


def _matrix_product(call: Call, x: Traced, w: Traced, *, is_transposed: bool = False) -> Node:
    left, right = call.value(x), call.value(w)
    left = left.reshape((1, *left.shape)) if x.ndim == 1 else left
    right = (
        right.reshape((1, *right.shape)) if w.ndim == 1 else right if is_transposed else right.transposed()
    )
    # As in `W @ x`, the few rows may be the right side's columns.
    is_turned = right.shape[-2] == 1 and left.shape[-2] != 1 and not is_transposed
    sums = _sums(call, right, left).transposed() if is_turned else _sums(call, left, right)
    *leading, rows, columns = sums.shape
    return sums.reshape((*leading, *[rows][: x.ndim > 1], *[columns][: w.ndim > 1]))


def _set_dtype(call: Call, tensors: Sequence[Traced] = (), *, follows_autocast: bool = True) -> None:
    """Without a trial call, which would start torch's BLAS."""
    dtypes, kind = {x.dtype for x in tensors or call.tensors}, call.device.type
    require(all(x.ndim for x in call.tensors[-2:]), "a product of a scalar")
    if follows_autocast and torch.is_autocast_enabled(kind):
        dtypes = {to_ir(torch.get_autocast_dtype(kind)) if t.compute is float32 else t for t in dtypes}
    require(len(dtypes) == 1, "a product of mixed dtypes")
    call.dtypes = tuple(dtypes)


@bare_rule("matmul __matmul__")
def matmul(call: Call, x: Traced, other: Traced) -> Traced:
    _set_dtype(call)
    return call.fresh(_matrix_product(call, x, other).cast(call.dtype))


@bare_rule("mm")
def mm(call: Call, x: Traced, mat2: Traced) -> Traced:
    require(x.ndim == mat2.ndim == 2, "operands that are not matrices")
    return matmul(call, x, mat2)


@bare_rule("bmm")
def bmm(call: Call, x: Traced, mat2: Traced) -> Traced:
    require(x.ndim == mat2.ndim == 3 and call.shapes.equal(x.shape[0], mat2.shape[0]), "batches that differ")
    return matmul(call, x, mat2)


@bare_rule("linear")
def linear(call: Call, x: Traced, weight: Any, bias: Traced | None = None) -> Traced:
    """The bias is added before the one rounding, as BLAS adds it. The weight may be a `PackedWeight`."""
    require(x.ndim > 0 and (bias is None or bias.ndim == 1), "an unusual input or bias")
    if isinstance(weight, tuple):
        _set_dtype(call, [x] if bias is None else [x, bias])
        sums = packed_sums(call, call.value(x), *weight)
    else:
        _set_dtype(call)
        require(weight.ndim == 2, "unusual weights")
        sums = _matrix_product(call, x, weight, is_transposed=True)
    if bias is not None:
        sums = sums + call.expand(call.load(bias), sums.shape)
    return call.fresh(sums.cast(call.dtype))


def _added_product(call: Call, x: Traced, mat1: Traced, mat2: Traced, beta: Any, alpha: Any) -> Node:
    """As in BLAS, what has a factor of zero is not read. Its gradient is zero."""
    require(mat1.ndim == mat2.ndim == 2, "operands that are not matrices")
    require(not compare(call.shapes, "eq", alpha, 0), "a product with a factor of zero")
    sums = _matrix_product(call, mat1, mat2)
    addend = call.expand(call.load(x), sums.shape)
    sums = sums if compare(call.shapes, "eq", alpha, 1) else sums * call.parameter(alpha)
    if compare(call.shapes, "eq", beta, 0):
        return with_zero_gradient(sums, addend).cast(call.dtype)
    addend = addend if compare(call.shapes, "eq", beta, 1) else addend * call.parameter(beta)
    return (sums + addend).cast(call.dtype)


@bare_rule("addmm")
def addmm(call: Call, x: Traced, mat1: Traced, mat2: Traced, *, beta: Any = 1, alpha: Any = 1) -> Traced:
    _set_dtype(call)
    return call.fresh(_added_product(call, x, mat1, mat2, beta, alpha))


@bare_rule("addmm_")
def addmm_in_place(
    call: Call, x: Traced, mat1: Traced, mat2: Traced, *, beta: Any = 1, alpha: Any = 1
) -> Traced:
    _set_dtype(call, follows_autocast=False)
    value = _added_product(call, x, mat1, mat2, beta, alpha)
    require(same_shape(call.shapes, x.shape, value.shape), "a write of another shape")
    require(x.storage not in (mat1.storage, mat2.storage), "a factor overlaps the tensor written")
    return store(call, x, value)


@bare_rule("fuselet.pick_checked")
def pick_checked(call: Call, stack: Traced, picks: Traced) -> Traced:
    shape = (*picks.shape, *stack.shape[1:])
    require(0 not in shape, "indexing with an empty result")
    index = placed(index_values(call, picks), 0, len(shape))
    return call.fresh(take(call, stack.node, [None, *range(picks.ndim, len(shape))], shape, index))


@bare_rule("einsum")
def einsum(call: Call, equation: Any, *operands: Any) -> Traced:
    """Of two tensors, each of whose dims is in the other or in the result. The fewer rows are taken as x."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    require(len(tensors) >= 2 and isinstance(equation, str), "an einsum that is not one product")
    require(not torch.is_autocast_enabled(call.device.type), "an einsum under autocast")
    *terms, result = _subscripts(equation, [x.ndim for x in tensors])
    if all(len(set(term)) == len(term) and set(term) <= set(result) for term in terms):
        _einsum_order(equation, tuple((1,) * x.ndim for x in tensors))  # for torch's check of the equation
        return _outer_product(call, tensors, terms, result)
    require(len(tensors) == 2, "an einsum that is not one product")
    _set_dtype(call)
    order = _einsum_order(equation, tuple(tuple(1 if size == 1 else 2 for size in x.shape) for x in tensors))
    lengths: dict[str, sizes.Size] = {}
    for term, tensor in zip(terms, tensors):
        require(len(set(term)) == len(term), "an einsum of a diagonal")
        for name, size in zip(term, tensor.shape, strict=True):
            require(call.shapes.equal(lengths.setdefault(name, size), size), "an einsum that broadcasts")
    summed = [name for name in lengths if name not in result]
    require(
        bool(summed) and all(set(summed) <= set(term) for term in terms), "an einsum that is not a product"
    )
    batch = [name for name in result if all(name in term for term in terms)]
    own = [[name for name in result if name in term and name not in batch] for term in terms]

    def count(names: list[str]) -> sizes.Size:
        return sizes.product(lengths[name] for name in names)

    require(count(summed) != 1, "a sum of one term, which torch lays out as a map")

    def matrices(side: int) -> Node:
        ordered: Node = tensors[side].node.permute(map(terms[side].index, [*batch, *own[side], *summed]))
        return ordered.reshape(map(count, (batch, own[side], summed)))

    first = int(call.shapes.less(count(own[1]), count(own[0])))
    names = [*batch, *own[first], *own[1 - first]]
    sums = _sums(call, matrices(first), matrices(1 - first)).reshape(lengths[name] for name in names)
    value = sums.permute(map(names.index, result)).cast(call.dtype)
    return call.fresh(value, strides.dense(value.shape, order))


def _outer_product(call: Call, tensors: Sequence[Traced], terms: list[str], result: str) -> Traced:
    """An einsum that sums nothing. As in torch, its operands are lined up and multiplied in turn."""
    factors = []
    for x, term in zip(tensors, terms, strict=True):
        for name in (name for name in result if name not in term):
            x, term = call.run(torch.unsqueeze, x, -1), term + name
        factors.append(x.permute([term.index(name) for name in result]))
    return functools.reduce(functools.partial(call.run, torch.mul), factors)


def _subscripts(equation: str, ranks: list[int]) -> list[str]:
    """Of each operand and of the result, with a letter of its own for each dim of an ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = inputs.split(",")
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    names = [chr(0x100 + dim) for dim in range(max(counts))]
    pairs = zip([*terms, output], [*counts, max(counts)])
    return [term.replace("...", "".join(names[len(names) - count :])) for term, count in pairs]


@functools.lru_cache(maxsize=256)
def _einsum_order(equation: str, shapes: tuple[tuple[int, ...], ...]) -> list[int]:
    """The dims of torch's result, innermost first."""
    try:
        steps = torch.einsum(equation, *(torch.ones(shape, device="cpu") for shape in shapes)).stride()
    except RuntimeError as error:
        raise Unsupported(f"torch may refuse these arguments: {error}") from None
    return sorted(range(len(steps)), key=lambda dim: (steps[dim], -dim))
