"""Puts off a product that looks like logits until its uses are known. Then it runs whole, or in chunks."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fuselet.capture import blas
from fuselet.capture.gradients import paths
from fuselet.capture.gradients.formula import Renaming
from fuselet.capture.losses import chunks
from fuselet.capture.tape import CallStep, Modes, TorchCall
from fuselet.capture.trace import Trace
from fuselet.capture.values.real import AliasSet, Memory, is_readable, memory_of
from fuselet.capture.values.strides import contiguous
from fuselet.capture.values.traced import Storage, Traced, to_ir
from fuselet.errors import Unsupported, require
from fuselet.ir import graph, ops, rewrite, sizes
from fuselet.ir.graph import Node
from fuselet.ir.sizes import Shape, Symbol
from fuselet.passes import rowwise
from fuselet.records import NamedTuple

FEWEST_LOGITS = 1 << 22
_FEWEST_ROWS, _FEWEST_CLASSES = 128, 256
# A layer inside a model is narrower than this, and than so many times its input.
_VOCABULARY, _WIDENING = 1 << 14, 4
# What is left of a row must be so many times smaller, or chunks save nothing.
_NARROWING = 8
_MATMULS = (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__, torch.mm, torch.Tensor.mm)
_HEAD = re.compile(r"((?:\.\.\.)?[a-zA-Z]*)([a-zA-Z]),([a-zA-Z]{2})->\1([a-zA-Z])")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Deferred(NamedTuple):
    """The `attr` of such a product."""

    function: Callable[..., Any]
    modes: Modes
    device: torch.device
    line: str | None


class Products:
    """`report` is told of a product that runs whole, and so in torch alone."""

    def __init__(self, trace: Trace, report: Callable[[TorchCall], None]) -> None:
        self._trace, self._shapes, self._report = trace, trace.tape.shapes, report

    def defer(self, call: Deferred, args: Sequence[torch.Tensor]) -> torch.Tensor | None:
        """A proxy for the result, if it looks like logits. A replay checks that they still do, or do not."""
        trace, shapes, is_linear = self._trace, self._shapes, call.function is F.linear
        trace.materializer.flush(args)
        is_large = args[0].shape[:-1].numel() * args[1].shape[not is_linear] >= FEWEST_LOGITS
        # To ask for the sizes of what torch has computed might pin them.
        are_known = all(x.shape is not None or not x.predict for x in map(trace.tensors.find, args))
        if not ((is_large or are_known) and all(map(is_readable, args))):
            return None
        width, depth = trace.storages.traced(args[1]).shape[:: 1 if is_linear else -1]
        if not shapes.at_least(width, _FEWEST_CLASSES):
            return None
        if shapes.at_least(_VOCABULARY, width) and shapes.at_least(_WIDENING * depth, width):
            return None
        operands = [trace.storages.traced(x).storage.value for x in args]
        x, rows = operands[0], sizes.product(operands[0].shape[:-1])
        if not (shapes.at_least(rows, _FEWEST_ROWS) and shapes.at_least(rows * width, FEWEST_LOGITS)):
            return None
        # The example passes these, and a call that does not must leave its error to torch.
        shapes.equal(x.shape[-1], depth)
        all(shapes.equal(bias.shape[0], width) for bias in operands[2:])
        cast = getattr(call.modes, f"{call.device.type}_autocast")
        dtype = to_ir(cast) if cast and args[0].dtype is not torch.float64 else x.dtype
        given = operands if call.modes.tracks else [each.detach() for each in operands]
        node = Node(ops.DEFERRED, given, dtype, (*x.shape[:-1], width), call)
        storage = Storage(node, contiguous(node.shape), call.device)
        storage.keeper, trace.materializer.resolve = trace.storages, self._resolve
        return trace.proxies.make(Traced(storage, node.shape, storage.base_strides))

    def _resolve(self, roots: Sequence[Node], held: Collection[Node]) -> dict[Node, Memory]:
        """Runs the products that `roots` need. Gives those that ran whole. The function has `held`."""
        products = _products_in(roots)
        if not products:
            return {}
        if not self._trace.materializer.exposes_gradients:
            # A gradient must be seen to pass through a value that the function still has.
            stops = [node for node in held if node.needs_grad and set(products) & set(_products_in([node]))]
            passed = set(graph.in_order(roots))
            seen = [*roots, *(node for node in stops if node in passed)]
            for product in products:
                if product in _products_in(roots):
                    self._try_chunks(product, products, seen, stops)
        return {node: self._run_whole(node) for node in _products_in(roots)}

    def _run_whole(self, node: Node) -> Memory:
        trace, (function, modes, _, line) = self._trace, node.attr
        operands = [_memory_under(arg) for arg in node.args]
        assert all(operands)
        tensors = [x.tensor for x in operands if x]
        tensor = modes.call(quickest := blas.in_place_of(function, tensors, {}), *tensors)
        memory = trace.tensors.add_computed(
            tensor, AliasSet(private=True), node.shape, contiguous(node.shape)
        )
        trace.tape.add(CallStep(quickest, [x.known for x in operands if x], {}, memory.known, modes))
        _become(node, memory.read(self._shapes))
        self._report(
            TorchCall(function.__name__.strip("_"), "it has many rows, and all its values are used", line)
        )
        return memory

    def _try_chunks(
        self, product: Node, products: Sequence[Node], roots: Sequence[Node], stops: Collection[Node]
    ) -> None:
        """With every product that shares a loss with it, as a teacher's does."""
        pending = [node for node in products if node.op is ops.DEFERRED]
        rows = Symbol("rows", 2)
        try:
            analysis = rowwise.Analysis(self._shapes, pending, roots, set(stops))
            results = next(
                group
                for group in _connected(list(analysis.results), _products_in)
                if product in _products_in(group)
            )
            narrowest = min(self._shapes.hint(node.shape[-1]) for node in _products_in(results))
            require(
                all(self._shapes.hint(analysis.width(x)) * _NARROWING <= narrowest for x in results), "wide"
            )
            chunk = rowwise.Chunk(analysis, rows.size, lambda node: node.op is ops.DEFERRED)
            rewritten = {node: chunk.rewrite(node) for node in results}
        except Unsupported:
            return

        def leaves(nodes: Sequence[Node]) -> list[Node]:
            return [x for x in graph.in_order(rewritten[node] for node in nodes) if x in chunk.leaves]

        groups = _connected(
            results, lambda nodes: [x for x in leaves(nodes) if chunk.leaves[x].product is not None]
        )
        for group in groups:
            self._run_chunks(
                analysis, {x: rewritten[x] for x in group}, [chunk.leaves[x] for x in leaves(group)], rows
            )

    def _run_chunks(
        self,
        analysis: rowwise.Analysis,
        results: Mapping[Node, Node],
        leaves: Sequence[rowwise.Leaf],
        rows: Symbol,
    ) -> None:
        trace = self._trace
        call, count = next((x.product.attr, x.matrix.shape[0]) for x in leaves if x.product is not None)
        self._shapes.at_least(count, 2)
        operands: list[Node] = []
        places, turned = [], []
        for _, matrix, product in leaves:
            own = (
                [matrix] if product is None else [x.cast(product.dtype) for x in (matrix, *product.args[1:])]
            )
            places.append(tuple(range(len(operands), len(operands) + len(own))))
            turned += [len(operands) + 1] * (product is not None and product.attr.function is not F.linear)
            operands += own
        memories = self._computed(operands, call.device)

        rename = Renaming(self._shapes, kept=[rows])
        reads = {x: graph.read(rewrite.map_sizes(rename, x.attr), x.needs_grad) for x, *_ in leaves}
        copies = rewrite.rebuild(results.values(), reads, rename)
        total = _only_sum(analysis, list(results))
        summed = None if total is None else list(results).index(total[0])
        inputs = list(map(chunks.ChunkInput, reads.values(), places))
        outputs = [copies[node] for node in results.values()]
        loss = chunks.ChunkedLoss(
            inputs, outputs, summed, [rows, *rename.symbols], call.device, trace.tape.name
        )

        modes = trace.tape.modes._replace(
            grad=any(x.needs_grad for x in results), cpu_autocast=None, cuda_autocast=None
        )
        numbers = tuple(self._shapes.hint_all(rename.sizes))
        tensors = modes.call(chunks.call, loss, numbers, tuple(turned), *(x.tensor for x in memories))
        made = []
        for (node, matrix), tensor in zip(results.items(), tensors, strict=True):
            is_summed = total is not None and node is total[0]
            shape: Shape = () if is_summed else (count, matrix.shape[1])
            made.append(trace.tensors.add_computed(tensor, AliasSet(private=True), shape, contiguous(shape)))
            value = made[-1].read(self._shapes)
            if total is not None and is_summed:
                _become(total[1], value.reshape(total[1].shape))
                continue
            _become(node, rowwise.restored(value, node.shape, analysis.axes[node]))
            for whole, half in analysis.splits.items():
                if half is node:
                    _become(whole, half.reduce(*whole.attr))
        arguments = [loss, rename.sizes, tuple(turned), *(x.known for x in memories)]
        trace.tape.add(CallStep(chunks.call, arguments, {}, tuple(x.known for x in made), modes))
        if log := trace.tape.log:
            lines = [call.line] if call.line else []
            log.forward.append(TorchCall("linear", "BLAS runs it in chunks of rows", call.line))
            log.forward += loss.listings("forward", numbers, lines)
            if modes.grad and not loss.is_eager:
                log.backward.append(functools.partial(loss.listings, "backward", numbers, lines))

    def _computed(self, nodes: Sequence[Node], device: torch.device) -> list[Memory]:
        trace = self._trace
        found = {node: _memory_under(node) for node in nodes}
        fresh = {
            node: Traced.fresh(node, contiguous(node.shape), device) for node, x in found.items() if not x
        }
        for value in fresh.values():
            value.storage.keeper = trace.storages
        trace.materializer.flush([trace.proxies.make(value) for value in fresh.values()])
        found |= {node: memory_of(value.storage) for node, value in fresh.items()}
        return [memory for node in nodes if (memory := found[node])]


def einsum_as_product(equation: Any = None, *operands: Any) -> tuple[Callable[..., Any], Sequence[Any]]:
    """The same call as `F.linear` or `matmul`, for an equation such as "btd,vd->btv"."""
    tensors = operands[0] if len(operands) == 1 and isinstance(operands[0], list | tuple) else operands
    parts = _HEAD.fullmatch(equation.replace(" ", "")) if isinstance(equation, str) else None
    if parts and len(tensors) == 2 and isinstance(tensors[0], torch.Tensor):
        rows, depth, weight, column = parts.groups()
        letters = rows.replace("...", "") + depth + column
        has_rank = tensors[0].ndim == len(rows) + 1 if rows.isalpha() else tensors[0].ndim >= len(letters) - 1
        if has_rank and len(set(letters)) == len(letters) and weight in (column + depth, depth + column):
            return F.linear if weight[0] == column else torch.matmul, tensors
    return torch.einsum, ()


def operands_of(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """The tensors of a valid product with a matrix. Empty for any other call."""
    if function is not F.linear and not any(function == each for each in _MATMULS):
        return []
    names = ("input", "weight", "bias") if function is F.linear else ("input", "other")
    given = {**dict(zip(names, args)), **kwargs}
    tensors: list[Any] = [given.get(name) for name in names if name != "bias" or given.get(name) is not None]
    if (
        len(args) + len(kwargs) != len(given)
        or given.keys() - names
        or not all(isinstance(x, torch.Tensor) for x in tensors)
    ):
        return []
    x, weight, *bias = tensors
    if x.ndim < 2 or weight.ndim != 2 or (x.ndim > 2 and function.__name__ == "mm"):
        return []
    width, depth = weight.shape if function is F.linear else weight.shape[::-1]
    dtypes = {each.dtype for each in tensors}
    is_cast = torch.is_autocast_enabled(x.device.type) and torch.float64 not in dtypes
    is_valid = x.shape[-1] == depth > 1 and all(each.shape == (width,) for each in bias)
    is_alike = (
        (is_cast or len(dtypes) == 1) and dtypes.issubset(_FLOATS) and len({t.device for t in tensors}) == 1
    )
    return tensors if is_valid and is_alike else []


def _products_in(roots: Sequence[Node]) -> list[Node]:
    return [node for node in graph.in_order(roots) if node.op is ops.DEFERRED]


def _memory_under(node: Node) -> Memory | None:
    """The tensor that `node` is, but for its shape and for dims of size 1."""
    while node.op is ops.RESHAPE or node.op is ops.DETACH:
        source = node.args[0]
        if node.op is ops.RESHAPE and node.shape[-1:] not in ((1,), source.shape[-1:]):
            return None
        node = source
    return node.attr.memory if node.op is ops.INPUT else None


def _become(node: Node, value: Node) -> None:
    """In place, since any number of traced values may be built on it."""
    node.op, node.args, node.attr = ops.COPY, (value,), None


def _connected(
    nodes: Sequence[Node], sources: Callable[[Sequence[Node]], Sequence[Node]]
) -> list[list[Node]]:
    """Groups of `nodes` that share no source with each other."""
    groups = paths.connected({k: sources([node]) for k, node in enumerate(nodes)})
    return [[nodes[k] for k in group] for group in groups]


def _only_sum(analysis: rowwise.Analysis, results: Sequence[Node]) -> tuple[Node, Node] | None:
    """The one result that needs a gradient, if all that uses it is one sum of it all; and that sum."""
    tracked = [node for node in results if node.needs_grad]
    if (
        len(tracked) != 1
        or analysis.axes[tracked[0]] is not None
        or len(users := analysis.results[tracked[0]]) > 1
    ):
        return None
    total = users[0]
    if total is None or total.op is not ops.REDUCE or total.attr[0] != "add" or set(total.shape) != {1}:
        return None
    return tracked[0], total
