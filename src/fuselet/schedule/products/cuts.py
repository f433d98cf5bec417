"""Cuts a graph at its products: which run together, and which values go to memory between them.

A product runs as late as it can, which puts it beside those whose sums meet its own: a base layer beside its
adapter's second product. A product's *epilogue* is the maps of its sums, up to whatever is not a map.
"""

from __future__ import annotations

import math
from collections import defaultdict

from fuselet.ir import ops
from fuselet.ir.graph import Graph, Node
from fuselet.ir.shapes import Shapes


def _is_map(node: Node) -> bool:
    op = node.op
    return (
        op.is_elementwise or op.is_view or op in (ops.CAST, ops.CAT, ops.GATHER, ops.CHECK) or not node.args
    )


class Cuts:
    """`levels[node]` counts the stages of products that must have run before `node` can be computed."""

    def __init__(self, graph: Graph, shapes: Shapes) -> None:
        self._nodes, self._shapes = graph.nodes(), shapes
        self.outputs = {node for node, _ in graph.outputs}
        self.users: dict[Node, list[Node]] = defaultdict(list)
        for node in self._nodes:
            for arg in node.args:
                self.users[arg].append(node)
        self.levels = self._count_levels({})
        self.levels = self._count_levels(self._latest_levels())
        self.products: dict[int, list[Node]] = defaultdict(list)
        self.epilogues: set[Node] = set()
        for node in self._nodes:
            if node.op is ops.PRODUCT:
                self.products[self.levels[node]].append(node)
            if node.op is ops.PRODUCT or self._joins_epilogue(node):
                self.epilogues.add(node)
        self.results: dict[int, dict[Node, None]] = defaultdict(dict)
        """What each level's epilogues must store for later use."""
        self.shared: dict[int, dict[Node, None]] = defaultdict(dict)
        """What is made of a level's reductions and is used by later ones, so it must not be computed anew."""
        self._find_stored()

    def _count_levels(self, least: dict[Node, int]) -> dict[Node, int]:
        levels: dict[Node, int] = {}
        for node in self._nodes:
            level = max((levels[arg] for arg in node.args), default=0)
            levels[node] = max(level + 1, least.get(node, 0)) if node.op is ops.PRODUCT else level
        return levels

    def _latest_levels(self) -> dict[Node, int]:
        latest: dict[Node, int] = {}
        for node in reversed(self._nodes):
            limits = [latest[user] - (user.op is ops.PRODUCT) for user in self.users[node]]
            is_fixed = node in self.outputs or not (_is_map(node) or node.op is ops.PRODUCT)
            latest[node] = self.levels[node] if is_fixed else min(limits)
        return latest

    def _count(self, node: Node) -> int:
        return math.prod(self._shapes.hint_all(node.shape))

    def _joins_epilogue(self, node: Node) -> bool:
        """A map that spreads the sums over many more elements would make a large temporary."""
        sources = [arg for arg in node.args if self.levels[arg] == self.levels[node]]
        if not sources or not all(arg in self.epilogues and arg.op is not ops.SCATTER for arg in sources):
            return False
        if not _is_map(node) or node.op is ops.GATHER:
            return node.op is ops.SCATTER and node in self.outputs and sources == [node.args[1]]
        return node.op is ops.CAT or self._count(node) <= max(map(self._count, sources))

    def _find_stored(self) -> None:
        reduced: set[Node] = set()
        for node in self._nodes:
            level, users = self.levels[node], self.users[node]
            if node in self.epilogues:
                for user in users:
                    if user not in self.epilogues or self.levels[user] > level:
                        self.results[level][self._narrowest(node, user.op is ops.PRODUCT)] = None
            elif not _is_map(node) or any(arg in reduced and self.levels[arg] == level for arg in node.args):
                reduced.add(node)
                is_used_later = any(
                    self.levels[user] > level and user.op is not ops.PRODUCT for user in users
                )
                if is_used_later or (node.op is ops.SCATTER and users):
                    self.shared[level][self._narrowest(node, True)] = None

    def _narrowest(self, node: Node, only_free: bool) -> Node:
        """The value to store for `node`, which follows from it by views, widenings or any unary ops."""
        while node.op is not ops.PRODUCT:
            sources = {arg for arg in node.args if arg.shape}
            if (
                len(sources) != 1
                or not _is_map(node)
                or node.op is ops.GATHER
                or (only_free and node.op.is_elementwise)
            ):
                break
            (source,) = sources
            if node.dtype.bits < source.dtype.bits or (node in self.outputs and not node.op.is_view):
                break
            if node.op is ops.SLICE or (source in self.epilogues) != (node in self.epilogues):
                break
            node = source
        return node
