"""Keeps account of a trace's real tensors: where a replay finds each, and which call makes it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch

from fuselet.capture import templates
from fuselet.capture.python.guards import Guards
from fuselet.capture.python.sources import Source
from fuselet.capture.symbolic import Numbers, Symbolic
from fuselet.capture.tape import RecheckStep, Tape
from fuselet.capture.values.real import AliasSet, Memory, Overlaps, RealTensor
from fuselet.ir.sizes import Shape


class TensorTable:
    def __init__(self, tape: Tape, guards: Guards, numbers: Numbers) -> None:
        self._tape, self._guards, self._numbers = tape, guards, numbers
        self._known: dict[int, RealTensor] = {}
        self._described: list[RealTensor] = []
        self.entries: dict[RealTensor, Source] = {}
        """The tensors that the function found, rather than computed."""
        self.overlaps = Overlaps(tape.shapes)
        self.epoch = self.largest = 0

    def find(self, tensor: torch.Tensor) -> RealTensor:
        known = self.lookup(tensor) or self._enter(tensor)
        if known.epoch != self.epoch and not known.aliases.private:
            known = self.recheck(tensor, known)
        return known

    def lookup(self, tensor: torch.Tensor) -> RealTensor | None:
        known = self._known.get(id(tensor))
        return known if known and known.reference() is tensor else None

    def add(self, tensor: torch.Tensor, aliases: AliasSet) -> RealTensor:
        known = self._known[id(tensor)] = RealTensor(tensor, aliases)
        known.epoch = self.epoch
        self._described.append(known)
        return known

    def add_computed(self, tensor: torch.Tensor, aliases: AliasSet, shape: Shape, strides: Shape) -> Memory:
        """For a tensor whose layout the trace has worked out."""
        known = self.add(tensor, aliases)
        known.shape, known.strides, self.largest = shape, strides, max(self.largest, tensor.numel())
        return Memory(tensor, known)

    def move(self, memory: Memory, tensor: torch.Tensor) -> None:
        """`tensor` is now the object that stands for `memory`."""
        self._known.pop(id(memory.tensor), None)
        self._known[id(tensor)] = memory.known
        memory.tensor, memory.known.reference = tensor, weakref.ref(tensor)

    def recheck(self, tensor: torch.Tensor, old: RealTensor) -> RealTensor:
        """Describes `tensor` anew. Unless told otherwise, a replay expects its layout to have stayed."""
        has_moved = tensor.data_ptr() != old.example_address
        new = self.add(tensor, AliasSet(private=False) if has_moved else old.aliases)
        new.operands, new.predict = [old], self._unchanged_from(old)
        self._tape.add(RecheckStep(old, new))
        return new

    def template(self, value: Any) -> Any:
        """How a replay comes by `value`, in which every tensor is real."""
        return templates.describe(value, self._slot, self._tape.forbid_replay)

    def expose_all(self) -> None:
        """Code that the trace cannot see into is about to run, and may keep or change any tensor."""
        self.epoch += 1
        for known in self._known.values():
            known.aliases.private = False

    def forget(self) -> None:
        """`torch.utils.swap_tensors` refuses a tensor that has a weak reference."""
        for known in self._described:
            known.reference = lambda: None

    def _slot(self, value: Any) -> Any:
        if isinstance(value, Symbolic):
            is_loaded = value.origin and value.numbers is self._numbers and value.is_narrow
            return value.origin.source if value.origin and is_loaded else self._numbers.unwrap(value)
        if isinstance(value, torch.Tensor):
            if vars(value) and id(value) not in self._guards.objects:
                self._tape.forbid_replay(f"it gives a tensor the attribute {next(iter(vars(value)))}")
            return self.find(value)
        return self._guards.objects.get(id(value))

    def _enter(self, tensor: torch.Tensor) -> RealTensor:
        known = self.add(tensor, AliasSet(private=False))
        known.aliases.root, known.epoch, known.is_checked = known, 0, True
        if source := self._guards.objects.get(id(tensor)):
            self.entries[known] = source
        else:
            self._tape.forbid_replay("it uses a tensor that a later call could not find again")
        return known

    def _unchanged_from(self, old: RealTensor) -> Callable[[RealTensor], None]:
        def predict(known: RealTensor) -> None:
            if known.example == old.example:
                known.shape, known.strides = old.layout(self._tape.shapes)
            else:
                old.pin(self._tape.shapes)
                known.shape, known.strides = known.example

        return predict
