"""Builds the programs that the launcher runs: guards, then regions and torch calls, in a straight line.

    b = ProgramBuilder()
    b.check_length(b.args, 1)
    x = b.item(b.args, 0)
    b.tensor(x, example, [n.size], [1], address)
    b.commit(handler)
    (y,) = b.region(region, keep=[x])
    program = b.finish(y)

Any instruction may fail: a check that does not hold, a read from the wrong kind of object, arithmetic that
overflows or that Python would refuse. Before `commit` that is a miss, and the next program is tried.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NewType, Protocol

import torch

from fuselet.ir import reals
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Number, Real
from fuselet.ir.sizes import Size, Symbol
from fuselet.records import NamedTuple
from fuselet.runtime import private
from fuselet.runtime.arithmetic import ArithmeticBuilder
from fuselet.runtime.instructions import COMPARISONS, MISSING, Holder, Instruction, Op, Program, assemble
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.program_cache import ProgramCache

__all__ = ["MISSING", "Handle", "ObjectBuilder", "Program", "ProgramBuilder", "TensorKind", "ThreadModes"]

Handle = NewType("Handle", int)
"""A register that holds a Python object, which is released after its last use."""

Span = tuple[Size, Size]
"""The address of a first byte, and the address after the last."""

_MOST_PAIRWISE = 12


class Runnable(Protocol):
    """What a program needs of a region."""

    symbols: list[Symbol]
    fallible: list[Real]
    allocated: Sequence[Buffer]
    table: ProgramCache


class TensorKind(NamedTuple):
    """What a program checks of a tensor, besides its sizes and strides."""

    type: type
    dispatch_keys: int
    dtype: torch.dtype
    device_index: int
    ndim: int
    requires_grad: bool

    @staticmethod
    def of(x: torch.Tensor) -> TensorKind:
        with private.without_function_modes():
            return TensorKind(
                type(x), private.dispatch_keys(x), x.dtype, x.get_device(), x.dim(), x.requires_grad
            )


class ObjectBuilder(ArithmeticBuilder):
    """What a function's programs and a region's plans have in common."""

    def __init__(self) -> None:
        super().__init__()
        self._constants: builtins.dict[int, Handle] = {}
        self._last_uses: builtins.dict[Handle, int] = {}
        self._first_commit = 0
        self._held: Sequence[Handle] = ()

    def constant(self, value: object) -> Handle:
        """The program keeps `value` alive."""
        if (handle := self._constants.get(id(value))) is None:
            handle = self._constants[id(value)] = Handle(self._register(value, id(value)))
        return handle

    def lookup(self, mapping: Handle, key: object) -> Handle:
        """`dict.get(mapping, key, MISSING)`, which ignores what a subclass overrides."""
        return self.entry(mapping, self.constant(key))

    def entry(self, mapping: Handle, key: Handle) -> Handle:
        return self._produce(Op.LOOKUP, [mapping, key], mapping, key)

    def bind_int(self, value: Handle, size: Symbol | Size) -> None:
        """Checks for exactly an int. Binds a symbol that is still unknown, or else checks equality."""
        self._unbox(Op.UNBOX_INT, value, size)

    def call(
        self, callee: Handle, args: Sequence[Handle] = (), kwargs: Mapping[str, Handle] | None = None
    ) -> Handle:
        """An exception leaves the program, and reaches its caller."""
        keywords = self.dict(kwargs, [*kwargs.values()]) if kwargs else self.constant(None)
        return self._produce(Op.CALL, [callee, keywords, *args], callee, keywords, *args)

    def dict(self, keys: Iterable[object], items: Sequence[Handle]) -> Handle:
        pairs = zip(map(self.constant, keys), items, strict=True)
        return self._produce(Op.DICT, items, *(handle for pair in pairs for handle in pair))

    def keep(self, handles: Iterable[Handle]) -> None:
        """Keeps these objects alive at least until the latest instruction has run."""
        for handle in handles:
            if handle in self._last_uses:
                self._last_uses[handle] = len(self._code) - 1

    def end_guards(self) -> None:
        """From here on each object is released straight after its last use, as it is after a commit."""
        self._first_commit = self._first_commit or len(self._code)

    def _owner(self) -> Handle:
        handle = Handle(self._register())
        self._last_uses[handle] = len(self._code)
        return handle

    def _use(self, op: Op, used: Iterable[Handle], *operands: int) -> None:
        self._code.append((op, operands))
        self.keep(used)

    def _produce(self, op: Op, used: Iterable[Handle], *operands: int) -> Handle:
        result = self._owner()
        self._use(op, used, result, *operands)
        return result

    def _unbox(self, op: Op, value: Handle, size: Symbol | Size) -> None:
        register = self._register()
        self._use(op, [value], register, value)
        self._match([(size.size if isinstance(size, Symbol) else size, register)])

    def _commit(self, handler: Callable[..., Any], args: Sequence[Handle]) -> None:
        self.end_guards()
        self._use(Op.COMMIT, self._held, self.constant(handler), *args)
        self._held = args

    def _finish(self, results: Sequence[Handle]) -> Program:
        self._use(Op.RETURN, [*results, *self._held], *results)
        # Guards allocate next to nothing, so what they read is released in one go.
        released: builtins.dict[int, list[int]] = {}
        for handle, position in self._last_uses.items():
            released.setdefault(max(position, self._first_commit), []).append(handle)
        code: list[Instruction] = []
        for position, instruction in enumerate(self._code):
            code.append(instruction)
            if position in released and instruction[0] is not Op.RETURN:
                code.append((Op.RELEASE, builtins.tuple(released[position])))
        return assemble(self._frame, self._bits, [*self._last_uses], code, self._first_commit)


class ProgramBuilder(ObjectBuilder):
    """A program for one call: `args` is its tuple of arguments, and `kwargs` its dict of keywords."""

    def __init__(self) -> None:
        super().__init__()
        self.args, self.kwargs = Handle(self._register()), Handle(self._register())

    # Reading

    def item(self, sequence: Handle, index: int) -> Handle:
        """Of a tuple or a list, or of a subclass whatever it overrides. `index` is not negative."""
        return self._produce(Op.ITEM, [sequence], sequence, index)

    def attribute(self, owner: Handle, name: str) -> Handle:
        """`getattr`, or MISSING if it raises AttributeError or, as an empty cell does, ValueError."""
        return self._produce(Op.ATTRIBUTE, [owner], owner, self.constant(sys.intern(name)))

    def own_attribute(self, owner: Handle, name: str) -> Handle:
        """As `attribute`, but without running `__getattribute__` or `__getattr__`."""
        return self._produce(Op.OWN_ATTRIBUTE, [owner], owner, self.constant(sys.intern(name)))

    def class_attribute(self, owner: Handle, name: str) -> Handle:
        """The entry for `name` in the first class of `owner.__mro__` that has one, or MISSING."""
        return self._produce(Op.CLASS_ATTRIBUTE, [owner], owner, self.constant(sys.intern(name)))

    def bind_float(self, value: Handle, bits: Symbol | Size) -> None:
        """As `bind_int`, for the 64 bits of exactly a float."""
        self._unbox(Op.UNBOX_FLOAT, value, bits)

    def tensor(
        self,
        value: Handle,
        example: torch.Tensor | TensorKind,
        sizes: Sequence[Size | None] | None,
        strides: Sequence[Size | None] | None,
        address: Symbol | Size | None = None,
    ) -> None:
        """Checks that the type, dispatch keys, dtype, device, ndim and `requires_grad` are the example's.

        Sizes, strides and the address are bound or checked as by `bind_int`; None ignores one, or all.
        With an address, the storage must cover every element, and be aligned for them.
        """
        exact_type, keys, dtype, device, ndim, requires_grad = (
            example if isinstance(example, TensorKind) else TensorKind.of(example)
        )
        ignored = [None] * ndim
        start = address.size if isinstance(address, Symbol) else address
        wanted = [*(sizes or ignored), *(strides or ignored), start]
        assert len(wanted) == 2 * ndim + 1, f"{sizes} and {strides} do not describe {ndim} dims"
        groups = (sizes or (), strides or (), [start])
        reads = max((n for n, group in enumerate(groups, 1) if any(x is not None for x in group)), default=0)
        registers = [self._register() for _ in wanted]
        kind = self.constant(exact_type), self.constant(dtype), keys, device, ndim, int(requires_grad)
        self._use(Op.TENSOR, [value], registers[0], value, *kind, dtype.itemsize, reads)
        self._match([(size, register) for size, register in zip(wanted, registers) if size is not None])

    # Checking

    def check_type(self, value: Handle, exact_type: type | Handle) -> None:
        wanted = self.constant(exact_type) if isinstance(exact_type, type) else exact_type
        self._use(Op.CHECK_TYPE, [value, wanted], value, wanted)

    def check_is(self, a: Handle, b: Handle) -> None:
        self._use(Op.CHECK_IS, [a, b], a, b, 1)

    def check_is_not(self, a: Handle, b: Handle) -> None:
        self._use(Op.CHECK_IS, [a, b], a, b, 0)

    def check_holds(self, entries: Sequence[builtins.tuple[Holder, Handle, object, object]]) -> None:
        """That each owner has a constant under a constant key. Most guards are of this kind."""
        operands: builtins.list[int] = []
        for holder, owner, key, expected in entries:
            name = sys.intern(key) if type(key) is str else key
            operands += (int(holder), owner, self.constant(name), self.constant(expected))
        if entries:
            self._use(Op.CHECK_HOLDS, [entry[1] for entry in entries], *operands)

    def check_equals(self, value: Handle, expected: Any) -> None:
        """The same type and `==`. Floats compare by their bits; tuples and slices part by part."""
        if type(expected) is float:
            self.bind_float(value, reals.to_bits(expected))
        elif isinstance(expected, builtins.tuple):
            self.check_type(value, type(expected))
            self.check_length(value, len(expected))
            for index, part in enumerate(expected):
                self.check_equals(self.item(value, index), part)
        elif type(expected) in (slice, complex):
            self.check_type(value, type(expected))
            for name in ("start", "stop", "step") if type(expected) is slice else ("real", "imag"):
                self.check_equals(self.attribute(value, name), getattr(expected, name))
        else:
            self._use(Op.CHECK_EQUALS, [value], value, self.constant(expected))

    def check_length(self, value: Handle, length: int) -> None:
        self._use(Op.CHECK_LENGTH, [value], value, length)

    def check_keys(self, mapping: Handle, keys: Iterable[object]) -> None:
        """Exactly these keys, in this order."""
        expected = builtins.tuple(keys)
        self.check_length(mapping, len(expected))
        if expected:
            self.check_equals(self.call(self.constant(builtins.tuple), [mapping]), expected)

    def check_distinct(self, values: Sequence[Handle]) -> None:
        """No two are the same object."""
        if len(values) > _MOST_PAIRWISE:
            identities = self.call(self.constant(map), [self.constant(id), self.tuple(values)])
            self.check_length(self.call(self.constant(set), [identities]), len(values))
            return
        for index, value in enumerate(values):
            for other in values[:index]:
                self.check_is_not(value, other)

    def check_apart(self, written: Iterable[Span], read: Iterable[Span] = ()) -> None:
        """No written span shares a byte with any other span. An empty one shares none."""
        operands: builtins.list[int] = []
        for is_written, spans in enumerate([read, written]):
            for start, stop in spans:
                operands += (self.evaluate(start), self.evaluate(stop), is_written)
        self._emit(Op.CHECK_APART, *operands)

    def check_state(self, state: ThreadModes) -> None:
        """That `ThreadModes.current()` would equal `state`."""

        def ask(function: Callable[..., Any], *args: object) -> Handle:
            return self.call(self.constant(function), [self.constant(arg) for arg in args])

        modes = state.included_keys, state.excluded_keys, int(state.grad_enabled), len(state.function_modes)
        self._emit(Op.CHECK_MODES, *modes, self.constant(state.default_dtype))
        namespace, name = private.FORWARD_AD_LEVEL
        self.check_equals(self.lookup(self.constant(namespace), name), state.forward_ad_level)
        for device_type, dtype in state.autocast:
            self.check_equals(ask(torch.get_autocast_dtype, device_type), dtype)
        for index, mode in enumerate(state.function_modes):
            found = ask(private.function_mode_at, index)
            if isinstance(mode, torch.device):
                self.check_type(found, private.DeviceContext)
                self.check_equals(self.attribute(found, "device"), mode)
            else:
                self.check_type(found, mode)

    def commit(self, handler: Callable[..., Any], *held: Handle) -> None:
        """From here until the next commit, a failure returns `handler(args, kwargs, *held)`."""
        self._commit(handler, [self.args, self.kwargs, *held])

    # Doing

    def box(self, number: Number) -> Handle:
        """A Python int for a size, a bool for a comparison, and otherwise a float."""
        if isinstance(number, int | float):
            return self.constant(number)
        if isinstance(number, Real) and number.op not in COMPARISONS:
            return self._produce(Op.BOX_FLOAT, (), self.evaluate(number))
        integer = self._produce(Op.BOX_INT, (), self.evaluate(number))
        return self.call(self.constant(bool), [integer]) if isinstance(number, Real) else integer

    def region(self, region: Runnable, keep: Iterable[Handle] = ()) -> builtins.list[Handle]:
        """Runs the region's kernels, which use the memory of `keep`. Gives the outputs that it allocates."""
        operands, outputs = self._region_operands(region), [self._owner() for _ in region.allocated]
        self._use(Op.REGION, keep, *operands, *outputs)
        return outputs

    def check_region(self, region: Runnable, flag: Symbol, keep: Iterable[Handle] = ()) -> None:
        """That the region writes False to the address `flag`. A tensor for it would double the cost."""
        self._known[flag] = address = self._register()
        self._use(Op.CHECK_REGION, keep, *self._region_operands(region), address)

    def _region_operands(self, region: Runnable) -> builtins.list[int]:
        inputs = [self._atom(symbol) for symbol in region.symbols]
        for number in region.fallible:
            self.evaluate(number)
        return [self.constant(region.table), len(inputs), *inputs]

    def tuple(self, items: Sequence[Handle]) -> Handle:
        return self._produce(Op.TUPLE, items, *items)

    def list(self, items: Sequence[Handle]) -> Handle:
        return self._produce(Op.LIST, items, *items)

    def finish(self, result: Handle) -> Program:
        return self._finish([result])
