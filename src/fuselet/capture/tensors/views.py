"""Makes real views, by repeating on a real tensor the calls that the function made on its proxy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.symbolic import Numbers
from fuselet.capture.tape import CallStep, Modes, Tape
from fuselet.capture.tensors.table import TensorTable
from fuselet.capture.values.real import Memory, memory_of
from fuselet.capture.values.traced import Traced, View
from fuselet.ir.sizes import Shape


class ViewCall:
    """A call that gives views of `parent`. Each of those has this and its position as `Traced.origin`."""

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        modes: Modes,
        parent: Traced,
        layouts: list[tuple[Shape, Shape]],
        is_sequence: bool = False,
        memories: list[Memory] | None = None,
    ) -> None:
        self.function, self.args, self.kwargs, self.modes = function, args, kwargs, modes
        self.parent, self.layouts, self.is_sequence, self.memories = parent, layouts, is_sequence, memories


def is_one_of_several(tensor: Traced | None) -> bool:
    """Whether it descends from a call such as `chunk`, whose results autograd does not let change."""
    while tensor and not (tensor.origin and tensor.origin[0].is_sequence):
        tensor = tensor.parent
    return tensor is not None


class Views:
    def __init__(self, tape: Tape, tensors: TensorTable, numbers: Numbers) -> None:
        self._tape, self._tensors, self._numbers = tape, tensors, numbers

    def memory(self, tensor: Traced) -> Memory:
        """The real tensor for a view of a real storage, or for all of it."""
        missing, ancestor = [], tensor
        while ancestor.parent and (origin := self._origin(ancestor)).memories is None:
            missing.append(origin)
            ancestor = origin.parent
        for origin in reversed(missing):
            self._repeat(origin)
        return _existing(tensor)

    def _origin(self, tensor: Traced) -> ViewCall:
        if tensor.origin is None:
            # A rule made this view on the way to something else.
            parent = tensor.parent
            assert parent is not None
            modes, layouts = self._tape.modes._replace(grad=True), [(tensor.shape, tensor.strides)]
            tensor.origin = ViewCall(_take_view, (parent, tensor.views[-1]), {}, modes, parent, layouts), 0
        return tensor.origin[0]  # type: ignore[no-any-return]

    def _repeat(self, origin: ViewCall) -> None:
        parent, arguments = _existing(origin.parent), (origin.args, origin.kwargs)
        args, kwargs = trees.map_leaves(
            lambda leaf: parent.tensor if isinstance(leaf, Traced) else self._numbers.example(leaf), arguments
        )
        result = origin.modes.call(origin.function, *args, **kwargs)
        pairs = zip(result if origin.is_sequence else [result], origin.layouts, strict=True)
        aliases = parent.known.aliases
        origin.memories = [self._tensors.add_computed(view, aliases, *layout) for view, layout in pairs]
        slots = tuple(memory.known for memory in origin.memories)
        args, kwargs = trees.map_leaves(
            lambda leaf: parent.known if isinstance(leaf, Traced) else leaf, arguments
        )
        made = slots if origin.is_sequence else slots[0]
        self._tape.add(CallStep(origin.function, args, kwargs, made, origin.modes, computes=False))


def _existing(tensor: Traced) -> Memory:
    if tensor.parent is None:
        return memory_of(tensor.storage)
    origin, position = tensor.origin
    return origin.memories[position]  # type: ignore[no-any-return]


def _take_view(tensor: torch.Tensor, view: View) -> torch.Tensor:
    match view:
        case ("slice", dim, start, length, step):
            return tensor[(slice(None),) * dim + (slice(start, start + length * step, step),)]
        case ("reshape", shape):
            return tensor.view(shape)
    name, *args = view
    return getattr(tensor, name)(*args)  # type: ignore[no-any-return]
