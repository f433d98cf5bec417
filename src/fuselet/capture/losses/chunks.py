"""Runs products on torch's BLAS a chunk of rows at a time, with the kernels of a loss after each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fuselet.capture.gradients.autograd import Differentiable
from fuselet.capture.gradients.formula import Formula, Output
from fuselet.capture.losses import matmuls
from fuselet.capture.tape import Launches
from fuselet.capture.values.strides import contiguous
from fuselet.ir import graph, ops
from fuselet.ir.dtypes import float16
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.sizes import Symbol
from fuselet.passes import autodiff
from fuselet.records import NamedTuple

# Each chunk reads the weight and updates its gradient, so a GPU needs many rows to hide that.
_MOST_ROWS = {"cuda": 2048, "cpu": 512}
_MOST_BYTES = 1 << 29
_ALIGNMENT = 64


class ChunkInput(NamedTuple):
    """An input of the chunk's graph, and the positions of its tensors: a matrix, or x, weight and bias."""

    node: Node
    tensors: tuple[int, ...]

    @property
    def is_product(self) -> bool:
        return len(self.tensors) > 1

    @property
    def is_shared(self) -> bool:
        """Whether all rows read the same values."""
        return self.node.shape[0] == 1


class _ChunkKernels(NamedTuple):
    """The kernels of a chunk. `writing` puts each product's gradient in that product's place.

    `reading` comes first. It gives the `outputs`, the other inputs' gradients, and the rows' statistics.
    """

    reading: Formula
    writing: Formula | None
    outputs: int
    overwritten: list[int]


def _reads_a_row(node: Node) -> bool:
    return node.op in (ops.REDUCE, ops.GATHER)


def _as_output(node: Node | None) -> Output | None:
    return None if node is None else (node, contiguous(node.shape))


class ChunkedLoss:
    """`outputs` have a row for each row of the products. The first of `symbols` is the rows of a chunk.

    The one at `summed` is given as its total. If no other needs a gradient, forward finds the gradients too,
    but for a factor. Otherwise backward computes the products again.
    """

    def __init__(
        self,
        inputs: Sequence[ChunkInput],
        outputs: Sequence[Node],
        summed: int | None,
        symbols: Sequence[Symbol],
        device: torch.device,
        name: str,
    ) -> None:
        self.inputs, self.outputs, self.summed = inputs, outputs, summed
        self._common = symbols, device, name
        self._nodes = [each.node for each in inputs]
        self._results = [(node.copy(), contiguous(node.shape)) for node in outputs]
        # Without the loss scale, float16 gradients would underflow.
        self.is_eager = summed is not None and all(node.dtype is not float16 for node in self._nodes)
        ones = [x.like(1, x.shape) if self.is_eager else None for x in outputs]
        self.forward = self._pass(self._results, [], ones)

    @functools.cached_property
    def backward(self) -> _ChunkKernels:
        cotangents = [graph.read(Buffer(node.dtype, node.shape, ())) for node in self.outputs]
        return self._pass([], cotangents, cotangents)

    def listings(self, name: str, numbers: Sequence[int], lines: Sequence[str]) -> list[Launches]:
        """Of the pass with that name."""
        formulas = filter(None, getattr(self, name)[:2])
        return [formula.listing([_MOST_ROWS["cpu"], *numbers], lines) for formula in formulas]

    def _pass(
        self, results: list[Any], given: list[Node], cotangents: Sequence[Node | None]
    ) -> _ChunkKernels:
        found = [
            x if x is None else x.copy() for x in autodiff.gradients(self.outputs, cotangents, self._nodes)
        ]
        reused = {x: each.node for x, each in zip(found, self.inputs) if x is not None and each.is_product}
        statistics = list(filter(_reads_a_row, graph.in_order(reused, _reads_a_row)))
        first = [*(None if x in reused else x for x in found), *statistics]
        inputs = [*self._nodes, *given]
        return _ChunkKernels(
            Formula(inputs, [*results, *map(_as_output, first)], *self._common),
            Formula([*inputs, *statistics], list(map(_as_output, reused)), *self._common, reused)
            if reused
            else None,
            len(results),
            [k for k, x in enumerate(found) if x in reused],
        )

    def run(
        self,
        chosen: _ChunkKernels,
        numbers: Sequence[int],
        tensors: Sequence[Tensor],
        cotangents: Sequence[Tensor],
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """The outputs that the pass has, and the gradients by position. Sums over rows are left wide."""
        count, end = chosen.outputs, chosen.outputs + len(self.inputs)
        pieces: list[Sequence[Tensor]] = []
        gradients: dict[int, Tensor] = {}
        for rows, operands in self._chunks(tensors):
            args = (rows.stop - rows.start, *numbers), *operands, *(g[rows] for g in cotangents)
            found = chosen.reading.call(args)
            pieces.append(found[:count])
            if chosen.writing:
                chosen.writing.call((*args, *found[end:]))
            for k, (each, gradient) in enumerate(zip(self.inputs, found[count:end], strict=True)):
                if gradient is not None or k in chosen.overwritten:
                    _pass_back(each, operands[k] if gradient is None else gradient, rows, tensors, gradients)
        return [torch.cat(column) for column in zip(*pieces)], gradients

    def whole(self, numbers: Sequence[int], tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs from one chunk, in autograd's graph."""
        operands = [
            torch.nn.functional.linear(*(tensors[k] for k in at)) if len(at) > 1 else tensors[at[0]]
            for _, at in self.inputs
        ]
        return self._differentiable.call((self.rows(tensors), *numbers), operands)

    @functools.cached_property
    def _differentiable(self) -> Differentiable:
        return Differentiable(
            self._nodes, [contiguous(x.shape) for x in self._nodes], self._results, *self._common
        )

    def rows(self, tensors: Sequence[Tensor]) -> int:
        return next(len(tensors[each.tensors[0]]) for each in self.inputs if each.is_product)

    def _chunks(self, tensors: Sequence[Tensor]) -> Iterator[tuple[slice, list[Tensor]]]:
        weights = {each: tensors[each.tensors[1]] for each in self.inputs if each.is_product}
        total, device = self.rows(tensors), self._common[1]
        fitting = _MOST_BYTES // sum(len(w) * w.element_size() for w in weights.values())
        most = max(min(fitting, _MOST_ROWS[device.type]) // _ALIGNMENT, 1) * _ALIGNMENT
        count = max(-(-total // most), 2)
        step = -(-total // (count * _ALIGNMENT)) * _ALIGNMENT
        # A size of 1 would need kernels of its own, so such a chunk borrows a row.
        starts = [min(start, total - 2) for start in range(0, total, step)]
        buffers = {each: w.new_empty(min(step, total), len(w)) for each, w in weights.items()}
        for rows in map(slice, starts, [*starts[1:], total]):
            operands = []
            for each in self.inputs:
                x, *others = (tensors[k] for k in each.tensors)
                if others:
                    operands.append(matmuls.linear(buffers[each][: rows.stop - rows.start], x[rows], *others))
                else:
                    operands.append(x if each.is_shared else x[rows])
            yield rows, operands


def _pass_back(
    each: ChunkInput, gradient: Tensor, rows: slice, tensors: Sequence[Tensor], found: dict[int, Tensor]
) -> None:
    first, *others = each.tensors
    x = tensors[first]
    if each.is_shared:
        found[first] = gradient.to(matmuls.wide(x)) + found.get(first, 0)
    elif x.requires_grad:
        part = (found[first] if first in found else found.setdefault(first, x.new_empty(x.shape)))[rows]
        matmuls.linear(part, gradient, tensors[others[0]].t()) if others else part.copy_(gradient)
    for weight in (k for k in others[:1] if tensors[k].requires_grad):
        if not rows.start:
            found[weight] = torch.empty_like(tensors[weight], dtype=matmuls.wide(x))
        matmuls.accumulate(found[weight], gradient.t(), x[rows], beta=min(rows.start, 1))
    for bias in (k for k in others[1:] if tensors[k].requires_grad):
        found[bias] = gradient.sum(0, dtype=matmuls.wide(x)) + found.get(bias, 0)


class Chunked(torch.autograd.Function):
    """Its tensors are matrices, or biases."""

    @staticmethod
    def forward(ctx: Any, loss: ChunkedLoss, numbers: tuple[int, ...], *tensors: Tensor) -> Any:
        outputs, ctx.ready = loss.run(loss.forward, numbers, tensors, ())
        if loss.summed is not None:
            outputs[loss.summed] = outputs[loss.summed].sum()
        ctx.state = loss, numbers
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*(y for y, node in zip(outputs, loss.outputs) if not node.needs_grad))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        (loss, numbers), tensors, ready = ctx.state, ctx.saved_tensors, ctx.ready
        # Hooks on saved tensors give them back detached.
        tensors = [
            x if x.requires_grad or not n else x.detach().requires_grad_()
            for x, n in zip(tensors, ctx.needs_input_grad[2:])
        ]
        cotangents = [g.expand(loss.rows(tensors), 1) if k == loss.summed else g for k, g in enumerate(grads)]
        is_plain = all(map(loss.forward.reading.accepts, grads, loss.outputs))
        with torch.autocast(tensors[0].device.type, enabled=False):
            if torch.is_grad_enabled() or not is_plain:
                return None, None, *_unchunked(loss, numbers, tensors, cotangents)
            ctx.ready = None
            found = ready or loss.run(loss.backward, numbers, tensors, cotangents)[1]
            scale = grads[loss.summed] if ready else None
            return (
                None,
                None,
                *(
                    matmuls.scaled(found.pop(k), scale, x.dtype) if k in found else None
                    for k, x in enumerate(tensors)
                ),
            )


def _unchunked(
    loss: ChunkedLoss, numbers: Sequence[int], tensors: Sequence[Tensor], cotangents: Sequence[Tensor]
) -> list[Tensor | None]:
    """For `create_graph`, and for batched cotangents."""
    is_tracked = torch.is_grad_enabled()
    with torch.enable_grad():
        # One tensor may be given twice, or be computed from another. Each view gets only its own share.
        own = [x.view_as(x) for x in tensors]
        pairs = [(y, g) for y, g in zip(loss.whole(numbers, own), cotangents) if y.requires_grad]
    wanted = [x for x in own if x.requires_grad]
    outputs, given = zip(*pairs)
    found = iter(torch.autograd.grad(outputs, wanted, given, create_graph=is_tracked, allow_unused=True))
    return [next(found) if x.requires_grad else None for x in own]


def call(loss: ChunkedLoss, numbers: tuple[int, ...], turned: Sequence[int], *tensors: Tensor) -> Any:
    """Those at `turned` are weights with a column, and not a row, for each logit."""
    shaped = list(tensors)
    for node, (first, *others) in loss.inputs:
        width = tensors[first].shape[-1] if others or node.shape[1] != 1 else 1
        shaped[first] = tensors[first].reshape(-1, width)
    for position in turned:
        shaped[position] = tensors[position].t()
    return Chunked.apply(loss, numbers, *shaped)  # type: ignore[no-untyped-call]
