"""Seeded random graphs of views, cats, broadcasts, reductions and writes, whose results are exact.

For a long run: `python tests/support/random_graphs.py FIRST_SEED LAST_SEED [DEVICE]`.
"""

import random
import sys

import torch

from cpu_variants import AS_IF_LARGE, check_between_guard_pages, cpu_region
from fuselet import compiler
from fuselet.ir import sizes
from fuselet.ir.dtypes import TENSOR_DTYPES, bool_, float32, float64, int16, int32, int64, uint8
from fuselet.ir.graph import Buffer, Graph, cat, const, iota, read, resized, scalar, where
from fuselet.schedule.indexing import dense_strides
from graph_checks import Example

LENGTHS = [2, 2, 3, 4, 5, 7, 8, 12, 16, 17, 36, 67]
MOST_ELEMENTS = 200_000


class RandomGraph:
    """Arithmetic is on integers of one type. Memory has any dtype, and small sums go through floats."""

    def __init__(self, seed, steps=8):
        self.random, self.example = random.Random(seed), Example()
        choice, choices = self.random.choice, self.random.choices
        self.dtype = choice([int32, int32, int64, int16])
        self.extents = [*self.example.sizes(*choices(LENGTHS, k=3)) * 2, 1, 2, 3, choice([0, *range(1, 12)])]
        self.nodes = [self.input(choices(self.extents, k=choice([0, 1, 2, 2, 2, 3, 3, 4])))]
        moves = [self.combine] * 3 + [self.reduce, self.normalise, self.slice, self.cat] * 2
        moves += [self.permute, self.merge, self.regroup, self.stack, self.expand, self.number, self.pad]
        for _ in range(self.random.randint(1, steps)):
            self.nodes.append(choice(moves)(choice(self.nodes[-3:])))
            if not self.is_small():
                self.nodes.pop()
        wanted = [self.nodes[-1], *choices(self.nodes, k=self.random.randint(0, 2))]
        if self.random.random() < 0.2:
            wanted += self.rows_and_columns(choice(self.nodes))
        self.overwritten = []
        self.graph = Graph([self.output(node) for node in wanted])

    def is_small(self):
        shapes = [each.shape for each in [*self.nodes, *self.example.memory.values()]]
        return all(sizes.evaluate(sizes.product(s), self.example.values) < MOST_ELEMENTS for s in shapes)

    def resize(self):
        """Other values for the symbols, often of the same parity, so that the first plan may serve them."""
        before = list(self.example.values.values())
        self.example.resize(*(self.random.choice([n, n + 4, 2 * n, *LENGTHS[::4]]) for n in before))
        if not self.is_small():
            self.example.resize(*before)

    # Memory

    def strides(self, shape, gaps=True):
        shape = [1 if size == 0 else size for size in shape]
        order = [1] * len(shape) if self.random.random() < 0.6 else [self.random.random() for _ in shape]
        if not gaps or self.random.random() < 0.7:
            return dense_strides(shape, order)
        step = self.random.choice([1, 2, 3, 7, self.extents[0]])
        padded = [size + self.random.randint(0, 1) for size in shape]
        return tuple(stride * step for stride in dense_strides(padded, order))

    def stored_dtype(self):
        return self.random.choice([self.dtype, self.random.choice(TENSOR_DTYPES)])

    def input(self, shape):
        return self.example.input(shape, self.stored_dtype(), self.strides(shape)).cast(self.dtype)

    def output(self, node):
        buffers = self.example.memory.values()
        fitting = [b for b in buffers if b.shape == node.shape and b not in self.overwritten]
        if self.random.random() < 0.6:
            buffer = Buffer(self.stored_dtype(), node.shape, self.strides(node.shape, gaps=False))
        elif fitting and self.random.random() < 0.7:
            buffer = self.random.choice(fitting)
        else:
            buffer = self.example.buffer(node.shape, self.stored_dtype(), self.strides(node.shape))
        self.overwritten.append(buffer)
        return node.cast(buffer.dtype), buffer

    # Moves

    def dims(self, node):
        return self.random.sample(range(node.ndim), self.random.randint(min(1, node.ndim), node.ndim))

    def combine(self, node):
        fitting = [other for other in self.nodes if other.shape == node.shape]
        fitting += [read(b).cast(self.dtype) for b in self.example.memory.values() if b.shape == node.shape]
        shape = [size if self.random.random() < 0.7 else 1 for size in node.shape]
        other = self.random.choice(fitting) if self.random.random() < 0.5 else self.input(shape)
        op = self.random.choice(["add", "sub", "mul", "xor", "maximum", "where", "floor_div"])
        if op == "where":
            return where(node > other, node + 1, other)
        return node.apply(op, (other & 15) + 1 if op == "floor_div" else other)

    def reduce(self, node, dims=None):
        kind = self.random.choice(["add", "add", "maximum", "minimum"])
        dims = self.dims(node) if dims is None else dims
        dtype = self.random.choice([self.dtype, self.dtype, float32, float32, float64, uint8, bool_])
        if dtype.is_float:
            kind = "add" if 0 in node.shape else kind
            return (node & 7).cast(dtype).reduce(kind, dims).cast(int32).cast(self.dtype)
        return node.cast(dtype).reduce(kind, dims).cast(self.dtype)

    def normalise(self, node):
        return node - self.reduce(node)

    def rows_and_columns(self, node):
        """As in a norm's backward pass."""
        split = self.random.randint(0, node.ndim)
        centred = node - self.reduce(node, range(split, node.ndim))
        return [centred, self.reduce(centred, range(split))]

    def number(self, node):
        if node.ndim and self.random.random() < 0.7:
            return node + iota(node.shape, self.dims(node)[0]).cast(self.dtype)
        return node + scalar(self.extents[0]).cast(self.dtype)

    def expand(self, node):
        return node.expand(self.random.choice(self.extents) if size == 1 else size for size in node.shape)

    def permute(self, node):
        return node.permute(self.random.sample(range(node.ndim), node.ndim))

    def slice(self, node):
        for dim in self.dims(node):
            # A symbolic length must stay above 0 whatever values the symbols take.
            if (sizes.lower_bound(size := node.shape[dim]) or 0) >= 2:
                half = size // 2
                choices = [(0, half, 1), (half, size - half, 1), (1, size - 1, 1), (size - 1, size, -1)]
                choices += [(0, (size + 1) // 2, 2), (1, half, 2), (size - 1, 1, 1), (0, (size + 2) // 3, 3)]
                choices += [(size - 1, half, -2)]
                return node.slice(dim, *self.random.choice(choices))
        return node

    def cat(self, node):
        for dim in self.dims(node):
            rest = resized(node.shape, dim, 0)
            others = [n for n in self.nodes if n.ndim == node.ndim and resized(n.shape, dim, 0) == rest]
            others.append(self.input(resized(node.shape, dim, self.random.choice(self.extents))))
            pieces = [node, *self.random.choices(others, k=self.random.randint(1, 2))]
            return cat(self.random.sample(pieces, len(pieces)), dim)
        return node

    def pad(self, node):
        for dim in self.dims(node)[:2]:
            before, after = (const(9, self.dtype, resized(node.shape, dim, n)) for n in (1, self.extents[0]))
            node = cat([before, node, after], dim)
        return node

    def stack(self, node):
        dim = self.random.randint(0, node.ndim)
        shape = (*node.shape[:dim], 1, *node.shape[dim:])
        return cat([node.reshape(shape), self.combine(node).reshape(shape)], dim)

    def merge(self, node):
        first = self.random.randint(0, node.ndim)
        last = self.random.randint(first, node.ndim)
        return node.reshape((*node.shape[:first], sizes.product(node.shape[first:last]), *node.shape[last:]))

    def regroup(self, node):
        return node.reshape(self.random.sample(node.shape, node.ndim))


def check_seed(seed, device):
    """On the CPU, odd seeds cut every reduction into tiny pieces and treat every input as a large one."""
    drawn = RandomGraph(seed, steps=16 if seed % 5 == 0 else 8)
    if device == "cpu" and seed % 2:
        region = cpu_region(drawn.graph, AS_IF_LARGE)
    else:
        region = compiler.compile_graph(drawn.graph, torch.device(device))
    for _ in range(3):
        drawn.example.check(drawn.graph, device, region=region, tolerance=0)
        drawn.resize()
    if device == "cpu":
        check_between_guard_pages(drawn.example, drawn.graph, AS_IF_LARGE if seed % 2 else {}, tolerance=0)


if __name__ == "__main__":
    first, last, *where_to = sys.argv[1:]
    for seed in range(int(first), int(last) + 1):
        print(f"\rseed {seed}", end="", flush=True)
        check_seed(seed, *where_to or ["cpu"])
    print(": all agree")
