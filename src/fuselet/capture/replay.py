"""Builds the launcher's program from a finished trace: its guards first, and then its steps."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.python.guards import Check
from fuselet.capture.python.sources import Source, is_unchanged
from fuselet.capture.tape import (
    CallStep,
    CheckStep,
    Construct,
    Effect,
    GuardStep,
    RecheckStep,
    RegionStep,
    Slot,
    Step,
)
from fuselet.capture.trace import Trace
from fuselet.capture.values.real import RealTensor
from fuselet.ir import reals
from fuselet.ir.reals import Number, Real
from fuselet.ir.sizes import Polynomial, Symbol
from fuselet.runtime.instructions import Holder
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.overlap import clash
from fuselet.runtime.program import Handle, Program, ProgramBuilder

Handler = Callable[..., Any]


def build(
    trace: Trace, state: ThreadModes, result: Any, handler_after: Callable[[Effect, bool], Handler]
) -> Program:
    """`handler_after(effect, is_of_state)` takes over a call that goes unlike the trace after that effect.

    What differs is Python's state if `is_of_state`, and otherwise the result of a torch call.
    """
    replay = _Replay(trace)
    replay.check_entry(state)
    effect = Effect.NONE
    for step in trace.tape.steps:
        if step.effect > effect:
            effect = step.effect
            replay.commit(handler_after(effect, False))
        # Before any effect a check just misses, so torch raises, inside the function's own `try`.
        if isinstance(step, CheckStep) and effect:
            replay.commit(step.raise_error)
            replay.add(step)
            replay.commit(handler_after(effect, False))
        elif not isinstance(step, GuardStep):
            replay.add(step)
        elif step.sources or step.checks:
            replay.commit(handler_after(effect, True))
            replay.check_again(step)
            replay.commit(handler_after(effect, False))
    return replay.finish(result)


class _Replay:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._shapes = trace, trace.tape.shapes
        self._b = b = ProgramBuilder()
        self._handles: dict[Slot, Handle] = {}
        self._roots = {"args": b.args, "kwargs": b.kwargs}
        self._built: dict[int, Handle] = {}
        self._held: list[tuple[Holder, Handle, object, object]] = []
        self._guards = list(self._shapes.guards)
        self._fallible = [number for step in trace.tape.steps for number in _reals_in(step)]

    def check_entry(self, state: ThreadModes) -> None:
        b, trace = self._b, self._trace
        b.check_state(state)
        tensors = set(trace.tensors.entries.values())
        for check in trace.guards.checks:
            if not (check.test == "type" and check.source in tensors):
                self._check(check)
        self._check_held()
        for source, symbol in trace.guards.symbols.items():
            self._bind_number(source, symbol)
        for known, source in trace.tensors.entries.items():
            self._bind(known, self._fetch(source))
        self._check_distinct()
        self._check_apart()
        self._check_guards()
        b.end_guards()

    def commit(self, handler: Handler) -> None:
        assert not self._guards, f"{self._guards} cannot be checked before the first effect"
        self._b.commit(handler)

    def check_again(self, step: GuardStep) -> None:
        b = self._b
        for source in step.sources:
            assert source.parent is not None
            old, new = self._fetch(source), self._read(source, self._fetch(source.parent))
            if source.kind in ("lookup", "item", "class_attribute"):
                b.check_is(old, new)
            else:
                b.check_is(b.call(b.constant(is_unchanged), [old, new]), b.constant(True))
        for check in step.checks:
            self._check(check)

    def add(self, step: CallStep | RegionStep | RecheckStep) -> None:
        b = self._b
        if isinstance(step, RecheckStep):
            self._bind(step.new, self._handles[step.old])
        elif isinstance(step, CheckStep):
            b.check_region(step.region, step.flag, [self._handles[operand] for operand in step.operands])
        elif isinstance(step, RegionStep):
            outputs = b.region(step.region, [self._handles[operand] for operand in step.operands])
            for slot, handle in zip(step.result, outputs, strict=True):
                self._bind(slot, handle)
        else:
            function, args = b.constant(step.function), list(map(self._build, step.args))
            if step.modes not in (None, self._trace.tape.modes):
                function, args = b.constant(step.modes.call), [function, *args]
            kwargs = {name: self._build(value) for name, value in step.kwargs.items()}
            self._bind(step.result, b.call(function, args, kwargs))
        self._check_guards()

    def finish(self, result: Any) -> Program:
        assert not self._guards, f"nothing gives the sizes in {self._guards}"
        return self._b.finish(self._build(result))

    def _check_distinct(self) -> None:
        """Objects that were found twice have a check that they still are one. This is its converse."""
        guards = self._trace.guards
        groups: dict[type, list[Source]] = collections.defaultdict(list)
        for key, source in guards.objects.items():
            if issubclass(type(source.value), torch.Tensor):
                groups[torch.Tensor].append(source)
            elif key in guards.identified:
                groups[type(source.value)].append(source)
        for group in groups.values():
            if len(group) > 1 and not all(source.is_fixed for source in group):
                self._b.check_distinct(list(map(self._fetch, group)))

    def _fetch(self, source: Source) -> Handle:
        missing = []
        while source not in self._handles and source.parent and not source.is_fixed:
            missing.append(source)
            source = source.parent
        if source not in self._handles:
            self._handles[source] = (
                self._b.constant(source.value) if source.is_fixed else self._roots[source.kind]
            )
        handle = self._handles[source]
        for source in reversed(missing):
            handle = self._handles[source] = self._read(source, handle)
        return handle

    def _read(self, source: Source, parent: Handle) -> Handle:
        b = self._b
        if source.kind in ("call", "attribute"):
            self._check_held()  # It may run code, which the function would reach only if those hold.
        if source.kind == "call":
            return b.call(parent, list(map(self._build, source.key)))
        if source.kind == "view":
            return b.call(b.constant(tuple), [b.call(b.constant(source.key), [parent])])
        if source.kind == "lookup":
            return b.entry(parent, self._build(source.key))
        return Handle(getattr(b, source.kind)(parent, source.key))

    def _check(self, check: Check) -> None:
        b, (test, source, expected) = self._b, check
        if test == "is" and source.parent and (holder := _holder_of(source)) is not None:
            self._held.append((holder, self._fetch(source.parent), source.key, expected))
            return
        handle = self._fetch(source)
        if test == "is":
            b.check_is(handle, b.constant(expected))
        elif test == "equals" and hasattr(expected, "tobytes"):
            # Equality of numpy's scalars does not tell -0.0 from 0.0.
            b.check_type(handle, type(expected))
            b.check_equals(b.call(b.attribute(handle, "tobytes")), expected.tobytes())
        elif test == "same":
            b.check_is(handle, self._fetch(expected))
        else:
            getattr(b, f"check_{test}")(handle, expected)

    def _check_held(self) -> None:
        self._b.check_holds(self._held)
        self._held = []

    def _bind_number(self, source: Source, symbol: Symbol) -> None:
        b, handle, kind = self._b, self._fetch(source), type(source.value)
        plain = int if hasattr(kind, "__index__") else float
        if kind is not plain:
            b.check_type(handle, kind)
            handle = b.call(b.constant(plain), [handle])
        (b.bind_int if plain is int else b.bind_float)(handle, symbol)

    def _bind(self, template: Any, handle: Handle) -> None:
        b = self._b
        if isinstance(template, tuple):
            b.check_length(handle, len(template))
            for position, item in enumerate(template):
                self._bind(item, b.item(handle, position))
        elif template in self._handles:
            b.check_is(handle, self._handles[template])
        elif isinstance(template, RealTensor):
            self._bind_tensor(template, handle)
        elif template is not ...:
            b.check_is(handle, b.constant(template))

    def _bind_tensor(self, known: RealTensor, handle: Handle) -> None:
        b, shape = self._b, known.shape
        if known.is_checked and shape is None:
            b.tensor(handle, known.kind, None, None)
        elif known.is_checked and shape is not None:
            if known.needs_conforming:
                handle = b.call(b.constant(_conform), [handle, self._build(known.strides)])
            # A stride that addresses nothing is free, unless it is the one that gives a symbol its value.
            strides = [
                None if (size == 1 or 0 in shape) and self._is_bound(stride, shape) else stride
                for size, stride in zip(shape, known.strides, strict=True)
            ]
            b.tensor(handle, known.kind, shape, strides, known.address)
        self._handles[known] = handle

    def _is_bound(self, number: Number, also: Iterable[Number] = ()) -> bool:
        given = frozenset().union(*map(reals.symbols, also))
        return all(
            symbol in given
            or self._b.is_bound(symbol)
            or (symbol.definition is not None and self._is_bound(symbol.definition))
            for symbol in reals.symbols(number)
        )

    def _check_guards(self) -> None:
        """Each as soon as it can be. Arithmetic that Python may refuse counts as a guard."""
        waiting = []
        for guard in self._guards:
            if self._is_bound(guard.value):
                self._b.check(guard)
            else:
                waiting.append(guard)
        self._guards = waiting
        for number in filter(self._is_bound, self._fallible):
            self._b.evaluate(number)
        self._fallible = list(itertools.filterfalse(self._is_bound, self._fallible))

    def _check_apart(self) -> None:
        overlaps, shapes = self._trace.tensors.overlaps, self._shapes
        written = dict.fromkeys(pair[0] for pair in overlaps.apart)
        read = dict.fromkeys(pair[1] for pair in overlaps.apart if pair[1] not in written)
        extents = overlaps.extents
        if clash((extents[x].start, extents[x].stop, x in written) for x in (*written, *read)):
            for a, b in overlaps.apart:
                self._b.check_apart([a.bounds(shapes)], [b.bounds(shapes)])
        elif written:
            self._b.check_apart([x.bounds(shapes) for x in written], [x.bounds(shapes) for x in read])

    def _build(self, template: Any) -> Handle:
        b = self._b
        if isinstance(template, Source):
            return self._fetch(template)
        if isinstance(template, Slot):
            return self._handles[template]
        if isinstance(template, Real) and (kind := self._trace.numbers.kind_of(template)) is not float:
            return b.call(b.constant(kind), [b.box(template)])
        if isinstance(template, Polynomial | Real):
            return b.box(template)
        if _is_constant(template):
            return b.constant(template)
        if id(template) not in self._built:
            self._built[id(template)] = self._build_container(template)
        return self._built[id(template)]

    def _build_container(self, template: Any) -> Handle:
        b = self._b
        if isinstance(template, Construct):
            return b.call(b.constant(template.function), list(map(self._build, template.args)))
        if isinstance(template, slice):
            return b.call(
                b.constant(slice), list(map(self._build, (template.start, template.stop, template.step)))
            )
        if isinstance(template, dict):
            return b.dict(template, list(map(self._build, template.values())))
        return (b.list if isinstance(template, list) else b.tuple)(list(map(self._build, template)))


def _holder_of(source: Source) -> Holder | None:
    assert source.parent is not None
    if source.kind == "lookup" and len(source.inputs) == 1:
        return Holder.DICT
    if source.key == "__code__" and type(source.parent.value) is FunctionType:
        return Holder.FUNCTION
    return Holder.CLASS if source.kind == "class_attribute" else None


def _is_constant(template: Any) -> bool:
    if isinstance(template, slice):
        return all(map(_is_constant, (template.start, template.stop, template.step)))
    if isinstance(template, tuple) and not isinstance(template, Construct):
        return all(map(_is_constant, template))
    return not isinstance(template, Slot | Polynomial | Real | Construct | list | dict)


def _reals_in(step: Step) -> list[Real]:
    if isinstance(step, CallStep):
        return [leaf for leaf in trees.leaves((step.args, step.kwargs)) if isinstance(leaf, Real)]
    return step.region.fallible if isinstance(step, RegionStep) else []


def _conform(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """Torch may choose another layout for other sizes, when it is too late for a guard to miss."""
    if tensor.stride() == strides or all(
        n < 2 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides)
    ):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
