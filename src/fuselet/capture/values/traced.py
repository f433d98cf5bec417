"""Tensors as the rules see them: a graph value, with eager's shape, strides and aliasing."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from fuselet.errors import Unsupported
from fuselet.ir import graph, ops
from fuselet.ir.dtypes import FLOAT8, TENSOR_DTYPES, DType
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size, product
from fuselet.runtime import private

IR_DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.name): dtype for dtype in TENSOR_DTYPES}

# The name of one of Node's view methods, and its arguments.
View = tuple[Any, ...]


def to_ir(dtype: torch.dtype) -> DType:
    if found := IR_DTYPES.get(dtype) or _float8(dtype):
        return found
    raise Unsupported(f"{dtype} has no kernels")


@functools.cache
def _float8(dtype: torch.dtype) -> DType | None:
    """What an overflow gives depends on torch's version."""
    for each in FLOAT8:
        if getattr(torch, each.name) is dtype:
            with private.without_function_modes():
                overflow = torch.tensor(1e9, dtype=torch.float32, device="cpu").to(dtype).float()
                return DType(each.name, "float", 8, each.mantissa_bits, saturates=bool(overflow.isfinite()))
    return None


def to_torch(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)  # type: ignore[no-any-return]


class AccessOrder(Protocol):
    """Orders the reads and writes of storages that the traced function can see."""

    def read(self, tensor: Traced) -> Node: ...

    def write(self, tensor: Traced, node: Node) -> None: ...


class NeedsFlush(Exception):
    """This read or write can be traced only once the pending kernels have run."""


class Storage:
    """What a tensor shares with its views. `value` is the contents, and `base_strides` their layout."""

    __slots__ = ("__weakref__", "base_strides", "device", "keeper", "value")

    def __init__(self, value: Node, base_strides: Shape, device: torch.device) -> None:
        self.value, self.base_strides, self.device = value, base_strides, device
        self.keeper: AccessOrder | None = None

    @property
    def is_real(self) -> bool:
        return self.value.op is ops.INPUT


class Traced:
    """`views` lead from the storage's value to this tensor's. `offset` counts elements from its start."""

    __slots__ = (
        "_seen",
        "offset",
        "origin",
        "parent",
        "shape",
        "storage",
        "strides",
        "views",
    )

    def __init__(
        self, storage: Storage, shape: Shape, strides: Shape, offset: Size = 0, views: tuple[View, ...] = ()
    ) -> None:
        self.storage, self.shape, self.strides, self.offset = storage, shape, strides, offset
        self.views = views
        self.parent: Traced | None = None
        self.origin: Any = None
        self._seen: tuple[Node, Node] | None = None

    @staticmethod
    def fresh(node: Node, strides: Sequence[Size], device: torch.device) -> Traced:
        """A tensor with memory of its own."""
        assert len(strides) == node.ndim, "one stride a dim"
        return Traced(Storage(node.copy(), tuple(strides), device), node.shape, tuple(strides))

    @property
    def dtype(self) -> DType:
        return self.storage.value.dtype

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def is_detached(self) -> bool:
        return ("detach",) in self.views

    @property
    def requires_grad(self) -> bool:
        return self.storage.value.needs_grad and not self.is_detached

    @property
    def node(self) -> Node:
        keeper = self.storage.keeper
        return keeper.read(self) if keeper else self.seen_in(self.storage.value)

    def seen_in(self, contents: Node) -> Node:
        """This tensor's value when its storage holds `contents`. Each view is a node of its own."""
        stale, tensor = [], self
        while tensor.parent and (tensor._seen is None or tensor._seen[0] is not contents):
            stale.append(tensor)
            tensor = tensor.parent
        node = tensor._seen[1] if tensor._seen else contents
        for tensor in reversed(stale):
            name, *args = tensor.views[-1]
            seen = getattr(node, name)(*args)
            node = seen.copy() if seen is node and node.needs_grad else seen
            tensor._seen = contents, node
        return node

    def write(self, node: Node) -> None:
        assert node.dtype is self.dtype and node.ndim == self.ndim, "a write keeps dtype and shape"
        if self.storage.keeper:
            self.storage.keeper.write(self, node)
        else:
            self.storage.value = self.written_into(self.storage.value, node, Shapes()).copy()

    def written_into(self, contents: Node, node: Node, shapes: Shapes) -> Node:
        """What the storage holds after `node` is written through this tensor into `contents`."""
        outer = [contents]
        for name, *args in self.views[:-1]:
            outer.append(getattr(outer[-1], name)(*args))
        for view, before in zip(reversed(self.views), reversed(outer), strict=False):
            node = _undo(view, before, node, shapes)
        return node

    # Views

    def _view(self, view: View, shape: Shape, strides: Sequence[Size], offset: Size = 0) -> Traced:
        child = Traced(self.storage, shape, tuple(strides), self.offset + offset, (*self.views, view))
        child.parent = self
        return child

    def alias(self) -> Traced:
        return self._view(("reshape", self.shape), self.shape, self.strides)

    def detach(self) -> Traced:
        return self._view(("detach",), self.shape, self.strides)

    def view(self, shape: Sequence[Size], strides: Sequence[Size]) -> Traced:
        return self._view(("reshape", tuple(shape)), tuple(shape), strides)

    def permute(self, order: Sequence[int]) -> Traced:
        shape = tuple(self.shape[dim] for dim in order)
        return self._view(("permute", tuple(order)), shape, [self.strides[dim] for dim in order])

    def slice(self, dim: int, start: Size, length: Size, step: int = 1) -> Traced:
        shape = graph.resized(self.shape, dim, length)
        strides = graph.resized(self.strides, dim, self.strides[dim] * step)
        return self._view(("slice", dim, start, length, step), shape, strides, start * self.strides[dim])

    def expand(self, shape: Sequence[Size]) -> Traced:
        added = len(shape) - self.ndim
        strides: list[Size] = [0] * len(shape)
        for dim in reversed(range(len(shape))):
            if dim >= added:
                grows = self.shape[dim - added] == 1 and shape[dim] != 1
                strides[dim] = 0 if grows else self.strides[dim - added]
            elif shape[dim] == 1 and self.ndim:
                strides[dim] = shape[dim + 1] * strides[dim + 1]
        return self._view(("expand", tuple(shape)), tuple(shape), strides)


def _undo(view: View, before: Node, part: Node, shapes: Shapes) -> Node:
    """`before`, with what `view` shows of it replaced by `part`."""
    match view:
        case ("permute", order):
            return part.permute(order.index(dim) for dim in range(len(order)))
        case ("expand", shape) if product(shape) != product(before.shape):
            # Which of the repeats was written is lost by now; real memory needs no telling.
            raise NeedsFlush
        case ("slice", dim, start, length, step):
            if step != 1:
                raise NeedsFlush
            end = start + length
            head = before.slice(dim, 0, shapes.dimension(start))
            tail = before.slice(dim, end, shapes.dimension(shapes.resolve(before.shape[dim] - end)))
            return graph.cat([head, part, tail], dim).reshape(before.shape)
    return part.reshape(before.shape)
