"""Seeded random graphs of views, cats, broadcasts, reductions and writes, in exact integer arithmetic."""

import random

from graph_checks import Example

from fuselet.ir import sizes
from fuselet.ir.dtypes import int16, int32, int64
from fuselet.ir.graph import Buffer, Graph, cat, iota, read, resized, where
from fuselet.schedule.indexing import dense_strides


class RandomGraph:
    def __init__(self, seed, steps=8):
        self.random, self.example = random.Random(seed), Example()
        self.dtype = self.random.choice([int32, int32, int64, int16])
        self.extents = [*self.example.sizes(*self.random.choices([2, 3, 4, 5, 8, 17, 36], k=3)), 1, 2, 3]
        self.nodes = [self.input(self.random.choices(self.extents, k=self.random.choice([0, 1, 2, 2, 3, 3, 4])))]
        moves = [self.combine] * 3 + [self.reduce, self.normalise, self.slice, self.cat] * 2
        moves += [self.permute, self.merge, self.regroup, self.stack, self.expand, self.number]
        for _ in range(self.random.randint(1, steps)):
            node = self.random.choice(moves)(self.random.choice(self.nodes[-3:]))
            if self.hint(sizes.product(node.shape)) < 200_000:
                self.nodes.append(node)
        wanted = [self.nodes[-1], *self.random.sample(self.nodes, self.random.randint(0, 2) % len(self.nodes))]
        self.overwritten = []
        self.graph = Graph([(node, self.destination(node)) for node in wanted])

    def hint(self, size):
        return sizes.evaluate(size, self.example.values)

    def strides(self, shape, gaps=True):
        order = [1] * len(shape) if self.random.random() < 0.6 else [self.random.random() for _ in shape]
        if not gaps or self.random.random() < 0.7:
            return dense_strides(shape, order)
        step = self.random.choice([1, 2, 3, 7])
        padded = [size + self.random.randint(0, 1) for size in shape]
        return tuple(stride * step for stride in dense_strides(padded, order))

    def input(self, shape):
        return self.example.input(shape, self.dtype, self.strides(shape))

    def destination(self, node):
        if self.random.random() < 0.6:
            return Buffer(node.dtype, node.shape, self.strides(node.shape, gaps=False))
        fitting = [b for b in self.example.memory.values() if b.shape == node.shape and b not in self.overwritten]
        fresh = self.example.buffer(node.shape, node.dtype, self.strides(node.shape))
        self.overwritten += [self.random.choice([*fitting, *fitting, fresh]), fresh]
        return self.overwritten[-2]

    def dims(self, node):
        return self.random.sample(range(node.ndim), self.random.randint(min(1, node.ndim), node.ndim))

    def combine(self, node):
        fitting = [other for other in self.nodes if other.shape == node.shape]
        fitting += [read(b) for b in self.example.memory.values() if b.shape == node.shape]
        shape = [size if self.random.random() < 0.7 else 1 for size in node.shape]
        other = self.random.choice(fitting) if self.random.random() < 0.5 else self.input(shape)
        op = self.random.choice(["add", "sub", "mul", "xor", "maximum", "where"])
        return where(node > other, node + 1, other) if op == "where" else node.apply(op, other)

    def reduce(self, node):
        return node.reduce(self.random.choice(["add", "add", "maximum", "minimum"]), self.dims(node))

    def normalise(self, node):
        return node - self.reduce(node)

    def number(self, node):
        return node + iota(node.shape, self.dims(node)[0]).cast(self.dtype) if node.ndim else node

    def expand(self, node):
        return node.expand(self.random.choice(self.extents) if size == 1 else size for size in node.shape)

    def permute(self, node):
        return node.permute(self.random.sample(range(node.ndim), node.ndim))

    def slice(self, node):
        for dim in self.dims(node):
            if (size := node.shape[dim]) != 1:
                half = size // 2
                choices = [(0, half, 1), (half, size - half, 1), (1, size - 1, 1), (size - 1, size, -1)]
                choices += [(0, (size + 1) // 2, 2), (1, half, 2), (size - 1, 1, 1)]
                start, length, step = self.random.choice(choices)
                # A symbolic length must stay above 0 whatever values the symbols take.
                if (sizes.lower_bound(size) or 0) >= 2:
                    return node.slice(dim, start, length, step)
        return node

    def cat(self, node):
        for dim in self.dims(node):
            others = [n for n in self.nodes if n.ndim == node.ndim and resized(n.shape, dim, 0) == resized(node.shape, dim, 0)]
            others.append(self.input(resized(node.shape, dim, self.random.choice(self.extents))))
            pieces = [node, *self.random.choices(others, k=self.random.randint(1, 2))]
            return cat(self.random.sample(pieces, len(pieces)), dim)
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
