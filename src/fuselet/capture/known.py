"""Real tensors in a trace: their symbolic layouts, and which of them may share memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fuselet import compiler, config
from fuselet.capture.tape import Slot
from fuselet.ir import sizes
from fuselet.ir.graph import Buffer
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size
from fuselet.runtime.private import tensors as private
from fuselet.runtime.program import TensorKind


class Family:
    """Tensors over one storage. It is `private` while nothing outside the trace can have seen it."""

    def __init__(self, *, private: bool) -> None:
        self.private, self.members = private, 0
        self.root: Known | None = None
        """The argument or other outside tensor whose memory it is."""


class Known(Slot):
    """A real tensor. It has no layout until something asks, so that one merely passed on costs no guard."""

    def __init__(self, tensor: torch.Tensor, family: Family) -> None:
        self.kind, self.family = TensorKind.of(tensor), family
        self.example = tuple(tensor.shape), tensor.stride()
        self.example_address = tensor.data_ptr()
        self.reference = weakref.ref(tensor)
        self.shape: Shape | None = None
        self.strides: Shape = ()
        self.address: Size | None = None
        self.is_checked = False
        self.needs_conforming = False
        """Whether the call that gives it may choose other strides for other sizes."""
        self.operands: Sequence[Known] = ()
        self.predict: Callable[[Known], None] | None = None
        """Sets the layout, from those of `operands`."""
        family.members += 1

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

    def start(self, shapes: Shapes) -> Size:
        self.layout(shapes)
        if self.address is None:
            self.address = shapes.symbol("p", self.example_address).size
        return self.address


@dataclass(eq=False)
class Memory:
    """Holds a real tensor alive. The object changes when a proxy takes the tensor over."""

    tensor: torch.Tensor
    known: Known


class Input(Buffer):
    """The `attr` of an input node while it is being traced."""

    memory: Memory


def match_strides(shapes: Shapes | None, shape: Shape, lengths: Sequence[int], steps: Sequence[int]) -> Shape:
    """The example's strides in terms of `shape`. One that fits no pattern is a new symbol, or else a number."""
    patterns: dict[int, Size] = {0: 0, 1: 1}
    strides: list[Size] = [0] * len(shape)
    for dim in sorted(range(len(shape)), key=lambda dim: (steps[dim], lengths[dim] < 2, -dim)):
        step = steps[dim]
        if step not in patterns:
            patterns[step] = step if shapes is None else shapes.symbol("t", step, 2).size
        strides[dim] = patterns[step]
        if lengths[dim] > 1:
            patterns[step * lengths[dim]] = strides[dim] * shape[dim]
    return tuple(strides)


def span(shape: Sequence[Size], strides: Sequence[Size]) -> Size:
    """The elements from a tensor's first to just past its last."""
    if 0 in shape:
        return 0
    return 1 + sizes.total((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def may_share(shapes: Shapes, a: Family, b: Family) -> bool:
    """Guards that two outside tensors stay apart if they are apart in the example."""
    if a is b or a.private or b.private:
        return a is b
    if a.root is None or b.root is None:
        return True
    first, second = sorted((a.root, b.root), key=lambda root: root.example_address)
    lengths = [span(*root.layout(shapes)) * root.kind.dtype.itemsize for root in (first, second)]
    if 0 in lengths:
        return False
    distance = second.start(shapes) - first.start(shapes)
    # They overlap for just the distances at which this is zero, whichever of them comes first.
    gap = (distance + lengths[1] - 1) // (lengths[0] + lengths[1] - 1)
    return shapes.hint(gap) == 0 or shapes.equal(gap, 0)


def why_foreign(tensor: torch.Tensor) -> str | None:
    """Why a function that meets this tensor must run as plain torch."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"{type(tensor).__name__} is a tensor subclass"
    if tensor.device.type in config.disabled_devices():
        return f"FUSELET_DISABLE covers {tensor.device.type}"
    if reason := compiler.unsupported(tensor.device):
        return reason
    if not (private.is_plain(tensor) or tensor.is_neg() or tensor.is_conj()):
        return "a tensor is sparse, nested, quantized or wrapped by a transform"
    return None


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether a kernel finds every element's value where the strides say."""
    if not private.is_plain(tensor):
        return False
    end = (tensor.storage_offset() + span(tensor.shape, tensor.stride())) * tensor.itemsize
    assert isinstance(end, int)
    is_covered = tensor.numel() == 0 or (end <= tensor.untyped_storage().nbytes() and tensor.data_ptr() != 0)
    return is_covered and tensor.data_ptr() % tensor.itemsize == 0
