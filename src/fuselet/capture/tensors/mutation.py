"""Orders a trace's reads and writes. A value not yet computed is replaced; real memory waits its turn."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence

import torch

from fuselet.capture.tensors import views
from fuselet.capture.tensors.regions import PendingWrite
from fuselet.capture.tensors.table import TensorTable
from fuselet.capture.values import proxy
from fuselet.capture.values.aliasing import coincide, may_overlap
from fuselet.capture.values.proxy import Proxies
from fuselet.capture.values.real import AliasSet, Memory, is_readable, memory_of
from fuselet.capture.values.traced import NeedsFlush, Storage, Traced
from fuselet.errors import require
from fuselet.ir import ops
from fuselet.ir.graph import Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size


class Storages:
    """The `AccessOrder` of every storage that the traced function can see."""

    def __init__(self, shapes: Shapes, tensors: TensorTable, proxies: Proxies) -> None:
        self._shapes, self._tensors, self._proxies = shapes, tensors, proxies
        self.partial_writes = 0
        """How many writes to part of a tensor have been traced."""
        self.pending: list[PendingWrite] = []
        """Writes to real memory that no kernel has made yet. No two of them overlap."""
        self.operands: Sequence[Traced] = ()
        """Those of the call that is being traced."""

    def traced(self, tensor: torch.Tensor) -> Traced:
        if tensor in self._proxies:
            return proxy.traced(tensor)
        known = self._tensors.find(tensor)
        if (storage := known.storage()) is None:
            require(is_readable(tensor), "a tensor whose memory does not simply hold its values")
            node = (known.memory() or Memory(tensor, known)).read(self._shapes)
            storage = Storage(node, known.strides, tensor.device)
            storage.keeper, known.storage = self, weakref.ref(storage)
        return _whole(storage)

    def make_real(self, storage: Storage, memory: Memory) -> None:
        storage.value, memory.known.storage = memory.read(self._shapes), weakref.ref(storage)

    def take_pending(self) -> list[PendingWrite]:
        taken, self.pending = self.pending, []
        return taken

    def may_share(self, write: PendingWrite, aliases: AliasSet) -> bool:
        return self._tensors.overlaps.may_share(write.memory.known.aliases, aliases)

    def is_apart(self, written: torch.Tensor, others: Iterable[torch.Tensor]) -> bool:
        """Whether `written` is sure to share no memory with itself or the `others`."""
        target, overlaps = self.traced(written), self._tensors.overlaps
        for storage in (self.traced(other).storage for other in others):
            both = (target.storage, storage)
            if storage is target.storage or (
                all(each.is_real for each in both)
                and overlaps.may_share(*(memory_of(each).known.aliases for each in both))
            ):
                return False
        return self._has_distinct_elements(target)

    def read(self, tensor: Traced) -> Node:
        if tensor.storage.is_real and (write := self._written(tensor)):
            # To read a scatter before it is made would copy the whole tensor.
            if tensor.requires_grad or _is_scatter(write.node):
                raise NeedsFlush
            return write.node
        return tensor.seen_in(tensor.storage.value)

    def write(self, tensor: Traced, node: Node) -> None:
        require(self._has_distinct_elements(tensor), "a write to elements that share memory")
        require(not (tensor.is_detached and node.needs_grad), "a gradient for a detached view")
        self.partial_writes += _is_partial(tensor)
        if tensor.is_detached and tensor.storage.value.needs_grad:
            # Autograd does not see this write, so the tensor must keep the place in its graph that it has.
            if not tensor.storage.is_real:
                raise NeedsFlush
            self._postpone(PendingWrite(tensor, node))
        elif not tensor.storage.is_real:
            self._replace(tensor, node)
        elif not self._take_over(tensor, node):
            self._postpone(PendingWrite(tensor, node))

    def _written(self, tensor: Traced) -> PendingWrite | None:
        """The pending write to just these elements. Any other that touches them must be made first."""
        for write in self.pending:
            if coincide(write.target, tensor):
                return write
            is_shared = self.may_share(write, memory_of(tensor.storage).known.aliases)
            if is_shared and not self._are_apart(write.target, tensor):
                raise NeedsFlush
        return None

    def _are_apart(self, a: Traced, b: Traced) -> bool:
        """Whether they are slices of one tensor that have no element in common, as `x[0]` and `x[1]` are."""
        if a.storage is not b.storage or any(view[0] == "expand" for view in (*a.views, *b.views)):
            return False
        return not may_overlap(self._shapes, a, b) and self._has_distinct_elements(_whole(a.storage))

    def _replace(self, tensor: Traced, node: Node) -> None:
        storage, old = tensor.storage, tensor.storage.value
        if node.needs_grad or tensor.requires_grad:
            require(not views.is_one_of_several(tensor), "autograd refuses to change one of several views")
        storage.value = tensor.written_into(old, node, self._shapes).copy()

    def _take_over(self, tensor: Traced, node: Node) -> bool:
        """A tensor that only this trace has seen needs no write: its object can stand for the new value."""
        memory = memory_of(tensor.storage)
        known, is_parameter = memory.known, memory.tensor.is_leaf and memory.tensor.requires_grad
        if not known.aliases.private or known.aliases.members > 1 or is_parameter or _is_partial(tensor):
            return False
        if self._written(tensor):
            return False
        self._replace(tensor, node)
        self._tensors.move(memory, self._proxies.take_over(memory.tensor, _whole(tensor.storage)))
        known.storage = lambda: None
        return True

    def _postpone(self, write: PendingWrite) -> None:
        is_frozen = write.memory.tensor.is_inference() and not torch.is_inference_mode_enabled()
        require(not is_frozen, "a write to an inference tensor")
        for operand in self.operands:
            if operand.storage is not write.target.storage and operand.storage.is_real:
                is_near = self.may_share(write, memory_of(operand.storage).known.aliases)
                require(not is_near, "an operand may overlap the tensor written")
        earlier = self._written(write.target)
        if earlier and write.node.needs_grad:
            raise NeedsFlush
        self.pending = [*(other for other in self.pending if other is not earlier), write]

    def _has_distinct_elements(self, tensor: Traced) -> bool:
        reach: Size = 1
        dims = [(stride, size) for stride, size in zip(tensor.strides, tensor.shape) if size != 1]
        for stride, size in sorted(dims, key=lambda dim: self._shapes.hint(dim[0])):
            if 0 not in tensor.shape and self._shapes.less(stride, reach):
                return False
            reach = reach + stride * (size - 1)
        return True


def _whole(storage: Storage) -> Traced:
    return Traced(storage, storage.value.shape, storage.base_strides)


def _is_scatter(node: Node) -> bool:
    while node.op.is_alias:
        node = node.args[0]
    return node.op is ops.SCATTER


def _is_partial(tensor: Traced) -> bool:
    return any(view[0] == "slice" for view in tensor.views)
