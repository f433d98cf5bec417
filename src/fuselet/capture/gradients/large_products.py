"""Runs a formula whose large products go to torch's BLAS, with kernels before and after them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuselet.capture import blas
from fuselet.capture.values import strides
from fuselet.ir import graph, ops
from fuselet.ir.graph import Node
from fuselet.ir.sizes import Shape

Output = tuple[Node, Shape]
Function = Callable[[tuple[Any, ...]], tuple[Any, ...]]
"""Takes the numbers and then tensors, and gives tensors."""


def first_products(inputs: Sequence[Node], roots: Sequence[Node]) -> list[Node]:
    """The products for BLAS that depend on no other."""
    given, later, found = set(inputs), set[Node](), []
    for node in graph.in_order(roots, given.__contains__):
        if node not in given and not later.isdisjoint(node.args):
            later.add(node)
        elif node not in given and node.op is ops.BLAS_PRODUCT:
            later.add(node)
            found.append(node)
    return found


def around_products(
    inputs: Sequence[Node],
    outputs: Sequence[Output],
    compiled: Callable[[Sequence[Node], Sequence[Output]], Function],
) -> Function:
    """A function of the `inputs`. `compiled` makes one for each of the graphs on either side of BLAS."""
    given = set(inputs)
    outputs = [(_as_product(node, given), steps) for node, steps in outputs]
    products = first_products(inputs, [node for node, _ in outputs])
    # BLAS takes a transposed matrix as it lies.
    factors = [_untransposed(arg, given) for node in products for arg in node.args]
    before = compiled(inputs, [(node, strides.contiguous(node.shape)) for node, _ in factors])
    after = compiled([*inputs, *products], outputs)

    def run(args: tuple[Any, ...]) -> tuple[Any, ...]:
        tensors = [x.mT if flips else x for x, (_, flips) in zip(before(args), factors, strict=True)]
        with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
            results = [blas.matmul(a, b.mT) for a, b in zip(tensors[::2], tensors[1::2], strict=True)]
        return after((*args, *results))

    return run


def kernels_only(inputs: Sequence[Node], outputs: dict[Node, Shape]) -> tuple[list[Node], dict[Node, Shape]]:
    """For `explain`: the products that BLAS makes, and all the values that kernels make."""
    given = set(inputs)
    outputs = {_as_product(node, given): steps for node, steps in outputs.items()}
    nodes = graph.in_order(outputs, given.__contains__)
    products = [node for node in nodes if node.op is ops.BLAS_PRODUCT and node not in given]
    factors = (_untransposed(arg, given)[0] for node in products for arg in node.args)
    return products, {node: strides.contiguous(node.shape) for node in factors} | outputs


def _untransposed(node: Node, given: set[Node]) -> tuple[Node, bool]:
    flips = False
    while node not in given and _is_transpose(node):
        node, flips = node.args[0], not flips
    return node, flips


def _is_transpose(node: Node) -> bool:
    return node.op is ops.PERMUTE and node.attr == (*range(node.ndim - 2), node.ndim - 1, node.ndim - 2)


def _as_product(output: Node, given: set[Node]) -> Node:
    """An output that only transposes a product, or widens it and back, comes from BLAS as it is."""
    node, flips = output, False
    while node not in given and node.dtype in (output.dtype, output.dtype.compute):
        if node.op is ops.BLAS_PRODUCT and node.dtype is output.dtype:
            return node.args[1].blas_product(node.args[0]) if flips else node
        if not (_is_transpose(node) or node.op is ops.CAST):
            break
        node, flips = node.args[0], flips != _is_transpose(node)
    return output
