"""Builds graphs over symbolic sizes, and compares their kernels with a plain interpreter."""

import functools
import math

import torch

from fuselet import compiler
from fuselet.capture.gradients import evaluation, indexing
from fuselet.capture.gradients.evaluation import torch_function
from fuselet.ir import ops, reals, sizes
from fuselet.ir.dtypes import float32
from fuselet.ir.graph import Buffer, Graph, read
from fuselet.ir.sizes import Symbol
from fuselet.ir.verifier import verify
from fuselet.schedule.indexing import dense_strides
from fuselet.schedule.scheduler import schedule
from fuselet.targets.cpu.planning import LIMITS

MARGIN = 80


class Example:
    """Symbols with their values, and the memory that a graph reads or overwrites."""

    def __init__(self):
        self.values = {}
        self.memory = {}

    def size(self, value):
        symbol = Symbol(f"n{len(self.values)}", lowest=2)
        self.values[symbol] = value
        return symbol.size

    def sizes(self, *values):
        return tuple(map(self.size, values))

    def buffer(self, shape, dtype=float32, strides=None):
        address = Symbol(f"address{len(self.memory)}")
        strides = contiguous(shape) if strides is None else tuple(strides)
        self.memory[address] = Buffer(dtype, tuple(shape), strides, address.size)
        return self.memory[address]

    def input(self, shape, dtype=float32, strides=None):
        return read(self.buffer(shape, dtype, strides))

    def nests(self, graph, limits=LIMITS):
        """The nests of each level."""
        _, levels = schedule(graph, self.values | dict.fromkeys(self.memory, 0), limits)
        return [[part.nest for part in level] for level in levels]

    def kinds(self, graph):
        return [sorted(nest.kind for nest in level) for level in self.nests(graph)]

    def resize(self, *values):
        self.values = dict(zip(self.values, values, strict=True))

    def check(self, graph, device="cpu", *, region=None, tolerance=1e-5, place=None):
        """Runs `graph` on small whole numbers. Every byte of existing memory is compared, margins too.

        `place` gives the memory that a tensor of elements is to lie in, and then there are no margins.
        """
        verify(graph, self.values)
        padded = {address: self._fill(buffer) for address, buffer in self.memory.items()}
        wanted = list(zip(interpret(graph, self.values, padded), (b for _, b in graph.outputs), strict=True))
        expected = {address: store.clone() for address, store in padded.items()}
        for value, buffer in wanted:
            if buffer.address is not None:
                view(buffer, self.values, expected).copy_(value)

        if place:
            stores = {address: place(store[MARGIN:-MARGIN]) for address, store in padded.items()}
            expected = {address: store[MARGIN:-MARGIN] for address, store in expected.items()}
        else:
            stores = {address: store.to(device, copy=True) for address, store in padded.items()}
        addresses = {address: store[0 if place else MARGIN :].data_ptr() for address, store in stores.items()}
        got = (region or compiler.compile_graph(graph, torch.device(device))).run(self.values | addresses)
        new = [value for value, buffer in wanted if buffer.address is None]
        for a, b in zip([*got, *stores.values()], [*new, *expected.values()], strict=True):
            _assert_close(a.cpu(), b, tolerance)

    def _fill(self, buffer):
        length = extent(buffer, self.values) + 2 * MARGIN
        return torch.randint(-4, 5, (length,)).to(torch_dtype(buffer.dtype))


def _assert_close(got, expected, tolerance):
    if got.dtype == expected.dtype and torch.equal(got, expected):
        return
    scale = expected.double().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
    slack = max(tolerance, torch.finfo(got.dtype).eps) if tolerance and got.is_floating_point() else 0
    torch.testing.assert_close(got, expected, rtol=slack, atol=slack * scale, equal_nan=True)


def extent(buffer, values):
    """How many elements lie from the buffer's first to its last."""
    shape, strides = concrete(buffer.shape, values), concrete(buffer.strides, values)
    return 1 + sum(max(size - 1, 0) * stride for size, stride in zip(shape, strides, strict=True))


def contiguous(shape):
    return dense_strides(shape, [1] * len(shape))


def outputs(*nodes):
    return Graph([(node, Buffer(node.dtype, node.shape, contiguous(node.shape))) for node in nodes])


def torch_dtype(dtype):
    return getattr(torch, dtype.name)


def concrete(shape, values):
    return [sizes.evaluate(size, values) for size in shape]


def view(buffer, values, stores):
    (address,) = sizes.symbols(buffer.address) & stores.keys()
    offset = sizes.evaluate(buffer.address - address.size, values) // buffer.dtype.itemsize
    shape, strides = concrete(buffer.shape, values), concrete(buffer.strides, values)
    return stores[address].as_strided(shape, strides, MARGIN + offset)


def interpret(graph, values, stores):
    results = {}
    for node in graph.nodes():
        args = [results[arg] for arg in node.args]
        results[node] = _apply(node, args, values, stores).to(torch_dtype(node.dtype))
    return [results[node].clone() for node, _ in graph.outputs]


def _apply(node, args, values, stores):
    shape = concrete(node.shape, values)
    match node.op:
        case ops.INPUT:
            return view(node.attr, values, stores)
        case ops.CONST | ops.SCALAR:
            return torch.full(shape, reals.evaluate(node.attr, values), dtype=torch_dtype(node.dtype))
        case ops.ACCUMULATE:
            return args[0] + args[1]
        case ops.IOTA:
            return torch.arange(shape[0])
        case ops.RESHAPE | ops.EXPAND:
            return getattr(args[0], node.op.name)(shape)
        case ops.PERMUTE:
            return args[0].permute(node.attr)
        case ops.SLICE:
            dim, start, step = node.attr
            return args[0].index_select(dim, sizes.evaluate(start, values) + step * torch.arange(shape[dim]))
        case ops.CAT:
            return torch.cat(args, node.attr)
        case ops.GATHER:
            return indexing.gather(node.attr, shape, *args)
        case ops.SCATTER:
            return indexing.scatter(*node.attr[:2], *args)
        case ops.SCAN:
            return evaluation.scan(node, [x.double() if node.dtype.is_float else x for x in args])
        case ops.REDUCE:
            kind, dims = node.attr
            if not math.prod(args[0].shape[dim] for dim in dims):
                return torch.full(shape, ops.identity(kind, node.dtype))
            along = {"add": torch.sum, "mul": torch.prod, "maximum": torch.amax, "minimum": torch.amin}[kind]
            wide = args[0].double() if node.dtype.is_float else args[0]
            return functools.reduce(lambda x, dim: along(x, dim, keepdim=True), dims, wide)
    return torch_function(node.op)(*args) if node.op.is_elementwise else args[0]
