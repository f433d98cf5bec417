"""What every target's product kernels do alike: address matrices, and evaluate operands in registers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from fuselet.codegen import halves, intervals
from fuselet.codegen.builder import Function, Pointer, Value
from fuselet.codegen.steps import Evaluator, Reader, decode, storage
from fuselet.ir import ops
from fuselet.ir.dtypes import UNSIGNED, DType, float32, int32, int64
from fuselet.loops.nest import Step
from fuselet.loops.product import BATCH, LINE, RUN, Computed, Matrix

Values = dict[int, Value]


def element(matrix: Matrix, line: Value | int, depth: Value | int, layer: Value | int = 0) -> Pointer:
    """The address of one element, whose indices are not negative. `layer` picks a matrix of the stack."""
    address: Value = matrix.address
    space = address.fn.module.table_space  # tensors live where constants do
    pointer = address.as_pointer(storage(matrix.dtype), space)
    for index, stride in (
        (layer, matrix.stack_stride),
        (line, matrix.line_stride),
        (depth, matrix.depth_stride),
    ):
        if isinstance(index, Value):
            pointer += stride * index.unsigned_bits().cast(int64)
        elif index:
            pointer += stride * index
    return pointer


def read(pointer: Pointer, dtype: DType, lanes: int = 1) -> Value:
    """Consecutive elements of `dtype`, as float32."""
    return decode(pointer.load(lanes), dtype).cast(float32)


def concatenated(parts: Sequence[Value]) -> Value:
    def pair(a: Value, b: Value) -> Value:
        if min(a.lanes, b.lanes) == 1:
            return a.fn.pack([x.lane(lane) for x in (a, b) for lane in range(x.lanes)])
        most = max(a.lanes, b.lanes)
        left, right = (
            x if x.lanes == most else x.shuffle([n % x.lanes for n in range(most)]) for x in (a, b)
        )
        return left.shuffle([*range(a.lanes), *range(most, most + b.lanes)], right)

    if all(part.lanes == 1 for part in parts):
        return parts[0] if len(parts) == 1 else parts[0].fn.pack(parts)
    half = len(parts) // 2
    return pair(concatenated(parts[:half]), concatenated(parts[half:])) if half else parts[0]


def look_up(table: Value, indices: Value) -> Value:
    """A tree of selections, one level for each bit of the index, of which AVX2 does three at once."""
    fn = table.fn
    if "avx2" in fn.module.features and table.dtype.bits == 32 and indices.lanes % 8 == 0:
        eights = [indices.shuffle(range(at, at + 8)) for at in range(0, indices.lanes, 8)]
        options, bit = [], 8
        for first in range(0, table.lanes, 8):
            part = table.shuffle([min(first + n, table.lanes - 1) for n in range(8)]).bitcast(float32)
            found = [fn.call("llvm.x86.avx2.permps", [part, eight], float32, 8) for eight in eights]
            options.append(concatenated(found).bitcast(table.dtype))
    else:
        options, bit = [table.lane(lane) for lane in range(table.lanes)], 1
    while len(options) > 1:
        is_set, bit = (indices & bit).ne(0), bit * 2
        options = [is_set.select(b, a) for a, b in zip(options[::2], [*options[1::2], options[-1]])]
    return options[0]


class OperandEvaluator(Evaluator):
    """Evaluates an `Expression`. A scope holds the values of one line, and is copied for each of its runs."""

    def __init__(self, fn: Function, operand: Computed) -> None:
        super().__init__(fn, operand.expression.nest)
        self.intervals = intervals.intervals(self.nest.steps)
        self._params, self.lanes, self.result = (
            operand.params,
            operand.expression.lanes,
            len(self.nest.steps) - 1,
        )

    @classmethod
    def layer_of(cls, matrix: Matrix, member: Value) -> Value:
        """The matrix of the stack that this member of the batch takes."""
        if matrix.pick is None:
            return member
        evaluator = cls(member.fn, matrix.pick)
        return evaluator.run(evaluator.line(member, member.like(0)), member.like(0))

    def line(self, member: Value, line: Value, known: Values | None = None) -> Values:
        """A scope with all that stays the same along the line. `known` has the results of its reductions."""
        values = {BATCH: member.cast(int64), LINE: line.cast(int64), **(known or {})}
        self.prepare(values, self.result)
        return values

    def prepare(self, values: Values, number: int) -> None:
        self.hoist([number], 1 << RUN, values, self._parameter)

    def at(self, values: Values, run: Value, wanted: Iterable[int]) -> Values:
        inner = {**values, RUN: run.cast(int64)}
        self.evaluate(wanted, inner, self._parameter)
        return inner

    def run(self, values: Values, run: Value) -> Value:
        return self.at(values, run, [self.result])[self.result].splat(self.lanes)

    def raw_run(self, values: Values, run: Value) -> Value:
        """As it would be stored."""
        return self.encode(self.result, self.at(values, run, [self.result])).splat(self.lanes)

    @functools.cached_property
    def streams(self) -> list[int]:
        """The addresses of the reads that move along a line, if they depend on no read and on no lane."""
        steps, irregular = self.nest.steps, (ops.READ, ops.LANES, ops.SHUFFLE)
        moving = (step.args[0] for step in steps if step.op is ops.READ and step.axes >> LINE == 0b11)
        return [n for n in moving if not any(steps[each].op in irregular for each in self.nest.needed([n]))]

    def stream_scope(self, member: Value, line: Value) -> Values:
        """A scope for `addresses`. It reads nothing, so the line need not exist."""
        values = {BATCH: member.cast(int64), LINE: line.cast(int64)}
        for number in self.streams:
            self.prepare(values, number)
        return values

    def addresses(self, scope: Values, run: Value) -> list[Pointer]:
        """Those of the `streams`, to prefetch."""
        values = self.at(scope, run, self.streams)
        return [values[number].as_pointer(UNSIGNED[8], self.fn.module.table_space) for number in self.streams]

    def _parameter(self, step: Step, args: list[Value]) -> Value:
        if step.op is ops.SCALAR:
            param: Value = self._params[step.attr.slot]
            return param.bitcast(step.dtype)
        (offsets, alignment), dtype = step.attr, storage(step.dtype)
        if args[0].lanes > 1:
            return self.fn.pack([self._parameter(step, [args[0].lane(n)]) for n in range(args[0].lanes)])
        pointer, count = args[0].as_pointer(dtype, self.fn.module.table_space), max(offsets) + 1
        if alignment >= 4 > dtype.itemsize and count * dtype.itemsize % 4 == 0:
            loaded = pointer.to(int32).load(count * dtype.itemsize // 4, align=alignment).bitcast(dtype)
        else:
            loaded = pointer.load(count, align=alignment)
        return loaded if count == 1 or offsets == tuple(range(count)) else loaded.shuffle(offsets)

    def _step(self, step: Step, args: list[Value], read: Reader) -> Value:
        match step.op:
            case ops.LANES:
                return self.fn.vector(step.attr, int64)
            case ops.SHUFFLE:
                return self._shuffle(step, args)
            case ops.LOOKUP:
                return look_up(args[0].splat(step.attr), args[1].cast(int32))
            case ops.CAST if step.dtype.is_half and self._is_exact(step, args[0]):
                return halves.exactly(args[0].cast(float32), step.dtype)
            case ops.CHECK:  # On the CPU, an earlier kernel has looked for bad indices.
                return args[0]
        return super()._step(step, args, read)

    def _is_exact(self, cast: Step, value: Value) -> bool:
        is_packed = isinstance(value, halves.Half) and "cuda" in self.fn.module.features
        return not is_packed and intervals.fits(self.intervals[cast.args[0]], cast.dtype)

    def _shuffle(self, step: Step, args: list[Value]) -> Value:
        counts, picks = step.attr
        joined = concatenated([arg.splat(count) for arg, count in zip(args, counts, strict=True)])
        return joined if picks == tuple(range(joined.lanes)) else joined.shuffle(picks)
