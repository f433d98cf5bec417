"""Reshape elimination: removes the index divisions of reshapes such as `x.T.reshape(x.shape)`.

The divisions cancel if the loops run over the source's shape, which a contiguous result often allows. They
also cancel if the source is contiguous, so any other large one is first written out that way.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from fuselet.ir import ops, sizes
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.sizes import Shape
from fuselet.schedule.fusion import Fusion, OperandPlaces, Place
from fuselet.schedule.indexing import Loops, dense_strides
from fuselet.schedule.lowering import Term
from fuselet.schedule.reductions import AnnotatedGraph


def dividing_reshapes(
    fusion: Fusion,
    lowered: Mapping[tuple[Node, Place], Term],
    gathers: int,
    loops: Loops,
    least_elements: int | None,
) -> Collection[Node]:
    """`gathers` masks the loads whose address is not affine."""
    if least_elements is None or not gathers:
        return ()
    return dict.fromkeys(
        node
        for (node, place), term in lowered.items()
        if node.op is ops.RESHAPE
        and term.sources & gathers
        and _divides_along_last_dim(place, fusion.routes[node][place], loops)
        and loops.shapes.at_least(sizes.product(node.shape), least_elements)
    )


def _divides_along_last_dim(place: Place, route: OperandPlaces | None, loops: Loops) -> bool:
    if route is None:
        return False
    ((source, inner),) = route.operands
    before = max(map(loops.division_depth, place.index), default=0)
    is_dense = source.op is ops.COPY or (source.op is ops.INPUT and _is_contiguous(source.attr))
    return not is_dense and any(loops.division_depth(at) > before for at in inner.index[-1:])


def reshape_outputs(
    annotated: AnnotatedGraph, dividing: Collection[Node], fresh: Mapping[int, Buffer]
) -> list[int]:
    """Gives those of the `fresh` outputs that can take it the shape of their source, and lists them."""
    reshaped = []
    for number, buffer in fresh.items():
        output = annotated.outputs[number]
        if _is_contiguous(buffer) and (source := _only_source(annotated, output, dividing)) is not None:
            annotated.outputs[number] = view = Node(ops.RESHAPE, [output], output.dtype, source.shape)
            annotated.nodes.append(view)
            annotated.spacings[view] = annotated.spacings[source]
            reshaped.append(number)
    return reshaped


def _only_source(annotated: AnnotatedGraph, output: Node, dividing: Collection[Node]) -> Node | None:
    """A source, if `output` is pointwise in reshapes of its shape, in contiguous inputs and in numbers."""
    sources: dict[Shape, Node] = {}
    pending, seen = [output], set()
    while pending:
        node = pending.pop()
        if node in seen or sizes.product(node.shape) == 1:
            continue
        seen.add(node)
        if node.shape != output.shape or node in annotated.stored:
            return None
        if node in dividing:
            sources[node.args[0].shape] = node.args[0]
        elif node.op.is_elementwise or node.op in (ops.CAST, ops.COPY, ops.EXPAND):
            pending += node.args
        elif node.op is not ops.INPUT or not _is_contiguous(node.attr):
            return None
    return sources.popitem()[1] if len(sources) == 1 else None


def store_sources(annotated: AnnotatedGraph, dividing: Iterable[Node]) -> None:
    for reshape in dividing:
        copy = reshape.args[0].copy()
        reshape.args = (copy,)
        annotated.nodes.insert(annotated.nodes.index(reshape), copy)
        annotated.spacings[copy] = tuple(range(copy.ndim, 0, -1))
        annotated.stored.add(copy)


def viewed(buffer: Buffer, shape: Shape) -> Buffer:
    """A contiguous `buffer` in another shape."""
    return Buffer(buffer.dtype, shape, dense_strides(shape, range(len(shape), 0, -1)), buffer.address)


def _is_contiguous(buffer: Buffer) -> bool:
    dims = zip(buffer.shape, buffer.strides, viewed(buffer, buffer.shape).strides, strict=True)
    return all(size == 1 or stride == dense for size, stride, dense in dims)
