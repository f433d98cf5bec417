"""One call of a torch function, as a rule sees it; and the spellings that write their result."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch

from fuselet.capture.rules import arguments, standins
from fuselet.capture.rules.lookup import find
from fuselet.capture.rules.registry import Function, Rule
from fuselet.capture.values import strides
from fuselet.capture.values.aliasing import coincide, may_overlap
from fuselet.capture.values.strides import TensorLayout
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph, ops
from fuselet.ir.dtypes import DType
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape

_KEYWORDS = {"input": "x", "self": "x", "axis": "dim", "keepdims": "keepdim"}


class RuleContext(Protocol):
    """What rules need of the trace that they add to."""

    @property
    def shapes(self) -> Shapes: ...

    @property
    def default_device(self) -> torch.device: ...

    def current_gpu(self) -> int: ...

    def seed(self, device: torch.device) -> Node: ...

    def raise_if(self, condition: Node, error: Exception) -> None:
        """For an error that depends on data. On CUDA it is a device-side assertion, so that nothing waits."""

    def compute(self, tensor: Traced) -> None:
        """Has the rule start over with `tensor` in memory, if the function holds it and it is not yet."""


class Call:
    def __init__(self, scope: RuleContext, func: Function, tensors: Sequence[Traced]) -> None:
        self.scope: RuleContext = scope
        self.shapes, self.func, self.tensors = scope.shapes, func, tensors
        self.dtypes: tuple[DType, ...] = ()
        self.writes = False

    @property
    def dtype(self) -> DType:
        """The dtype of the first result, in a probed rule."""
        return self.dtypes[0]

    @property
    def device(self) -> torch.device:
        return _common_device(self.tensors) if self.tensors else self.scope.default_device

    def probe(self, func: Function, *args: Any, **kwargs: Any) -> DType:
        self.dtypes = standins.result_dtypes(func, args, kwargs, self.shapes)
        return self.dtype

    def common_dtype(self, a: Any, b: Any) -> DType:
        return standins.result_dtypes(torch.result_type, (a, b), {}, self.shapes)[0]

    def run(self, func: Function, *args: Any, **kwargs: Any) -> Any:
        """Another torch function, for ops that eager itself composes."""
        found = find(func)
        assert found is not None, f"no rule for {func}"
        return apply(found, func, args, kwargs, self.scope)

    def value(self, operand: Any, dtype: DType | None = None) -> Node:
        """A tensor or a number in `dtype`, by default the result's."""
        dtype = dtype or self.dtype
        node = operand.node if isinstance(operand, Traced) else graph.scalar(arguments.number(operand))
        return node if node.dtype is dtype else node.cast(dtype.compute).cast(dtype)

    def load(self, operand: Any, dtype: DType | None = None) -> Node:
        """`value`, ready for arithmetic."""
        return self.value(operand, dtype).widen()

    def load_all(self, *operands: Any, dtype: DType | None = None) -> list[Node]:
        return self.align(*(self.load(operand, dtype) for operand in operands))

    def parameter(self, number: Any, dtype: DType | None = None) -> Node:
        """A number that eager range-checks. By default it keeps the precision of the arithmetic."""
        dtype = dtype or self.dtype.compute
        arguments.check_range(self.shapes, number, dtype)
        return self.value(number, dtype)

    def align(self, *nodes: Node) -> list[Node]:
        """Checks that `nodes` broadcast together, and spells their equal sizes alike."""
        shape = arguments.broadcast(self.shapes, [node.shape for node in nodes])
        return [self.respell(node, shape) for node in nodes]

    def respell(self, node: Node, shape: Shape) -> Node:
        """`node`, which broadcasts to `shape`, in its sizes. Only sizes that do not resolve alike change."""
        resolve = self.shapes.resolve
        pairs = zip(node.shape, shape[len(shape) - node.ndim :], strict=True)
        return node.reshape(a if a in (1, b) or resolve(a) == resolve(b) else b for a, b in pairs)

    def expand(self, node: Node, shape: Shape) -> Node:
        whole = arguments.broadcast(self.shapes, [shape, node.shape])
        require(whole == shape, "a value that does not broadcast to the shape wanted")
        return self.respell(node, shape).expand(shape)

    def compare(self, op: str, a: Any, b: Any) -> bool:
        return arguments.compare(self.shapes, op, a, b)

    def dim(self, dim: Any, ndim: int) -> int:
        return arguments.wrap_dim(self.shapes, dim, ndim)

    def fresh(self, node: Node, steps: Shape | None = None, device: torch.device | None = None) -> Traced:
        """A new tensor, contiguous by default."""
        steps = strides.contiguous(node.shape) if steps is None else steps
        return Traced.fresh(node, steps, device or self.device)

    def pointwise(
        self, node: Node, *operands: Any, common: DType | None = None, has_condition: bool = False
    ) -> Traced:
        """The result of an elementwise op, rounded to its dtype and laid out after its `operands`.

        If it `has_condition`, that is the first of them, and is not converted to the `common` dtype.
        """
        shape = arguments.broadcast(self.shapes, [node.shape, *(x.shape for x in _traced_in(operands))])
        layouts = [layout(x) for x in operands[:has_condition]]
        layouts += [self._layout(x, common or self.dtype) for x in operands[has_condition:]]
        placed = [x for x in self.tensors if x.device.type != "cpu"]
        if not placed or not all(_is_made_of_numbers(x) for x in self.tensors if x not in placed):
            placed = list(self.tensors)
        steps = strides.pointwise(self.shapes, shape, layouts)
        return self.fresh(self.expand(node.cast(self.dtype), shape), steps, _common_device(placed))

    def like(self, node: Node, x: Traced, memory_format: torch.memory_format | None = None) -> Traced:
        """A new tensor with the shape and strides of `torch.empty_like(x)`."""
        return self.fresh(self.expand(node, x.shape), strides.like(self.shapes, layout(x), memory_format))

    def _layout(self, operand: Any, common: DType) -> TensorLayout:
        if not isinstance(operand, Traced):
            return TensorLayout((), ())
        # The CPU converts operands first, into dense copies.
        if operand.device.type == "cpu" and operand.dtype is not common:
            return TensorLayout(operand.shape, strides.like(self.shapes, layout(operand)))
        return layout(operand)


def _common_device(tensors: Sequence[Traced]) -> torch.device:
    require(len({x.device for x in tensors}) == 1, "tensors on different devices")
    return tensors[0].device


def _is_made_of_numbers(x: Traced) -> bool:
    """Such as `torch.tensor(0.5)`: a CPU scalar, which joins an op on any device, and reads no CPU memory."""
    return x.ndim == 0 and all(node.op is not ops.INPUT for node in graph.in_order([x.storage.value]))


def layout(x: Traced) -> TensorLayout:
    return TensorLayout(x.shape, x.strides)


def _traced_in(values: Any) -> Iterator[Traced]:
    for value in values:
        if isinstance(value, Traced):
            yield value
        elif isinstance(value, list | tuple):
            yield from _traced_in(value)


def apply(
    rule: Rule, func: Function, args: Sequence[Any], kwargs: Mapping[str, Any], scope: RuleContext
) -> Any:
    out = kwargs.get("out")
    plain = {name: value for name, value in kwargs.items() if name not in ("out", "inplace")}
    call = Call(scope, rule.functional or func, list(_traced_in([*args, *plain.values()])))
    in_place = rule.functional is not None or bool(kwargs.get("inplace"))
    writes = call.writes = in_place or out is not None
    require(rule.writable or not writes, f"{rule.name} writing to a tensor")
    if rule.probed:
        if writes:
            call.probe(func, *args, **kwargs)
        call.probe(call.func, *args, **plain)
    result = rule.build(call, *args, **{_KEYWORDS.get(name, name): value for name, value in plain.items()})
    if not writes:
        return result

    target = call.tensors[0] if in_place else out
    require(isinstance(target, Traced) and isinstance(result, Traced), "out= with several tensors")
    assert isinstance(target, Traced)
    if not in_place:
        require(target.dtype is result.dtype, "out= of another dtype")
        require(not any(x.requires_grad for x in [target, *call.tensors]), "out= with gradients")
        require(rule.probed or not any(coincide(target, x) for x in call.tensors), "out= is an operand")
    if result is not target:
        require(target.device == result.device, "tensors on different devices")
        require(arguments.same_shape(scope.shapes, target.shape, result.shape), "a write of another shape")
        store(call, target, result.node)
    return target


def store(call: Call, target: Traced, node: Node) -> Traced:
    """Writes `node`, converted and broadcast, over `target`."""
    # Eager refuses an operand that partly overlaps, or gives what its order of traversal makes of it.
    for operand in call.tensors:
        is_safe = coincide(target, operand) or not may_overlap(call.shapes, target, operand)
        require(is_safe, "an operand overlaps the tensor written")
    converted = node if node.dtype is target.dtype else node.cast(target.dtype.compute).cast(target.dtype)
    target.write(call.expand(converted, target.shape))
    return target
