"""Real tensors in a trace: their symbolic layouts, and which of them may share memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

import torch

from fuselet import compiler, config
from fuselet.capture.tape import Slot
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Storage, to_ir
from fuselet.ir import graph
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.shapes import Shapes, span
from fuselet.ir.sizes import Shape, Size
from fuselet.runtime.launching import require_memory
from fuselet.runtime.private import tensors as private
from fuselet.runtime.program import TensorKind

DISABLED = "FUSELET_DISABLE is set"


class AliasSet:
    """Tensors over one storage. It is `private` while nothing outside the trace can have seen it."""

    def __init__(self, *, private: bool) -> None:
        self.private, self.members = private, 0
        self.root: RealTensor | None = None
        """The argument or other outside tensor whose memory it is."""


class RealTensor(Slot):
    """A real tensor. It has no layout until something asks, so that one merely passed on costs no guard."""

    def __init__(self, tensor: torch.Tensor, aliases: AliasSet) -> None:
        self.kind, self.aliases = TensorKind.of(tensor), aliases
        self.example = tuple(tensor.shape), tensor.stride()
        self.example_address = tensor.data_ptr()
        self.reference: Callable[[], torch.Tensor | None] = weakref.ref(tensor)
        self.shape: Shape | None = None
        self.strides: Shape = ()
        self.address: Size | None = None
        self.is_checked = False
        self.needs_conforming = False
        """Whether the call that gives it may choose other strides for other sizes."""
        self.operands: Sequence[RealTensor] = ()
        self.predict: Callable[[RealTensor], None] | None = None
        """Sets the layout, from those of `operands`."""
        self.epoch = 0
        """How many calls that can change any tensor had run when it was described."""
        self.is_saved_by_eager = False
        """Whether eager's backward too would refuse a later change to it."""
        self.memory: Callable[[], Memory | None] = lambda: None
        self.storage: Callable[[], Storage | None] = lambda: None
        """Both are weak references, so that a trace frees tensors as early as eager does."""
        aliases.members += 1

    def layout(self, shapes: Shapes) -> tuple[Shape, Shape]:
        pending = [self]
        while pending:
            known = pending[-1]
            if known.shape is not None:
                pending.pop()
            elif missing := [operand for operand in known.operands if operand.shape is None]:
                pending += missing
            elif known.predict:
                known.predict(known)
            else:
                known.shape = tuple(n if n < 2 else shapes.symbol("s", n, 2).size for n in known.example[0])
                known.strides = match_strides(shapes, known.shape, *known.example)
            known.is_checked = True
        assert self.shape is not None
        return self.shape, self.strides

    def pin(self, shapes: Shapes) -> None:
        shape, steps = self.layout(shapes)
        for size in (*shape, *steps):
            shapes.pin(size)

    def describes(self, tensor: torch.Tensor) -> bool:
        return self.example == (tuple(tensor.shape), tensor.stride())

    def start(self, shapes: Shapes) -> Size:
        self.layout(shapes)
        if self.address is None:
            self.address = shapes.symbol("p", self.example_address).size
        return self.address

    def bounds(self, shapes: Shapes) -> tuple[Size, Size]:
        """The address of its first byte, and the address after its last."""
        start = self.start(shapes)
        return start, start + span(*self.layout(shapes)) * self.kind.dtype.itemsize


class Memory:
    """Holds a real tensor alive. The object changes when a proxy takes the tensor over."""

    def __init__(self, tensor: torch.Tensor, known: RealTensor) -> None:
        self.tensor, self.known = tensor, known
        known.memory = weakref.ref(self)

    def read(self, shapes: Shapes) -> Node:
        known = self.known
        layout = known.layout(shapes) if known.shape is None else (known.shape, known.strides)
        buffer = Input(to_ir(known.kind.dtype), *layout)
        buffer.memory = self
        return graph.read(buffer, known.kind.requires_grad)


class Input(Buffer):
    """The `attr` of an input node while it is being traced."""

    memory: Memory


def memory_of(storage: Storage) -> Memory:
    assert isinstance(storage.value.attr, Input), "the storage is real"
    return storage.value.attr.memory


def match_strides(shapes: Shapes, shape: Shape, lengths: Sequence[int], steps: Sequence[int]) -> Shape:
    """The example's strides in terms of `shape`. One that fits no pattern is a new symbol."""
    patterns: dict[int, Size] = {0: 0, 1: 1}
    matched: list[Size] = [0] * len(shape)
    for dim in sorted(range(len(shape)), key=lambda dim: (steps[dim], lengths[dim] < 2, -dim)):
        step = steps[dim]
        if step not in patterns and lengths[dim] > 1:
            patterns[step] = shapes.symbol("t", step, 2).size
        matched[dim] = patterns.get(step, step)
        if lengths[dim] > 1:
            patterns[step * lengths[dim]] = matched[dim] * shape[dim]
    return tuple(matched)


def dense_like(shape: Shape, steps: Sequence[int]) -> Shape:
    """Strides with no gaps, in the order of an example's. A broadcast example has no order to follow."""
    dims = range(len(shape))[::-1]
    return strides.dense(shape, dims if 0 in steps else sorted(dims, key=steps.__getitem__))


class Overlaps:
    """Tells which alias sets may share memory. `apart` has the outside tensors that a replay must find so."""

    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self.apart: dict[tuple[RealTensor, RealTensor], None] = {}
        self.extents: dict[RealTensor, range] = {}

    def may_share(self, written: AliasSet, other: AliasSet) -> bool:
        if written is other or written.private or other.private:
            return written is other
        if written.root is None or other.root is None:
            return True
        if _meet(self._extent(written.root), self._extent(other.root)):
            return True
        self.apart[written.root, other.root] = None
        return False

    def _extent(self, known: RealTensor) -> range:
        if known not in self.extents:
            self.extents[known] = range(*self._shapes.hint_all(known.bounds(self._shapes)))
        return self.extents[known]


def _meet(a: range, b: range) -> bool:
    return max(a.start, b.start) < min(a.stop, b.stop)


def why_foreign(tensor: torch.Tensor) -> str | None:
    """Why a function that meets this tensor must run as plain torch."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"{type(tensor).__name__} is a tensor subclass"
    if tensor.device.type in config.disabled_devices():
        return DISABLED
    if reason := compiler.unsupported(tensor.device):
        return reason
    if not (private.is_plain(tensor) or tensor.is_neg() or tensor.is_conj()):
        return "a tensor is sparse, nested, quantized or wrapped by a transform"
    return None


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether a kernel finds every element's value where the strides say. Raises if torch would not."""
    require_memory("fuse", "a tensor", tensor)
    if not private.is_plain(tensor):
        return False
    return (tensor.numel() == 0 or tensor.data_ptr() != 0) and tensor.data_ptr() % tensor.itemsize == 0
