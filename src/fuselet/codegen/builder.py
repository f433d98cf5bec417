"""The typed LLVM IR builder: values with Python's operators, pointers, and functions with control flow.

It writes SSA text directly, phi nodes included, so its output needs no IR pass before code generation. It is
about ten times faster than `llvmlite.ir`, which matters at these compile times.

Every operator is one IEEE or two's-complement instruction with no fast-math flag. A Python number takes
the other operand's type, and a one-lane value is broadcast to the other operand's lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.syntax import literal, literals, pointer_type, type_name, type_suffix
from fuselet.ir.dtypes import SIGNED, UNSIGNED, DType, bool_, int32, int64


class Value:
    """A scalar or a vector in a register. `number` is set when every lane is that constant."""

    __slots__ = ("dtype", "fn", "lanes", "number", "ref", "type")

    def __init__(self, fn: Function, ref: str, dtype: DType, lanes: int = 1, number: float | None = None):
        self.fn, self.ref, self.dtype, self.lanes, self.number = fn, ref, dtype, lanes, number
        self.type = type_name(dtype, lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth at compile time: use select or Function.when")

    def like(self, number: float) -> Value:
        """A constant of this value's type."""
        return self.fn.constant(number, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        if self.number is not None:
            return self.fn.constant(self.number, self.dtype, lanes)
        assert self.lanes == 1, f"cannot spread {self.type} over {lanes} lanes"
        vector = type_name(self.dtype, lanes)
        first = self.fn.assign(f"insertelement {vector} poison, {self}, i32 0")
        text = f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer"
        return self.fn.value(text, self.dtype, lanes)

    def unify(self, *others: Operand) -> list[Value]:
        """This value and `others`, all of one type."""
        values, are_alike = [self], True
        for other in others:
            value = other if isinstance(other, Value) else self.like(other)
            assert value.dtype is self.dtype, f"mixed types: {self.dtype} and {value.dtype}"
            values.append(value)
            are_alike &= value.lanes == self.lanes
        if are_alike:
            return values
        lanes = max(x.lanes for x in values)
        return [x.splat(lanes) for x in values]

    def _binary(self, other: Operand, floating: str, signed: str, unsigned: str = "") -> Value:
        a, b = self.unify(other)
        kind = self.dtype.kind
        opcode = floating if kind == "float" else signed if kind == "signed" else unsigned or signed
        assert opcode, f"no such operation on {self.dtype}"
        dtype = bool_ if "cmp" in opcode else self.dtype
        return self.fn.value(f"{opcode} {a.type} {a.ref}, {b.ref}", dtype, a.lanes)

    def __add__(self, other: Operand) -> Value:
        return self._binary(other, "fadd", "add")

    def __sub__(self, other: Operand) -> Value:
        return self._binary(other, "fsub", "sub")

    def __mul__(self, other: Operand) -> Value:
        return self._binary(other, "fmul", "mul")

    def __truediv__(self, other: Operand) -> Value:
        return self._binary(other, "fdiv", "")

    def __floordiv__(self, other: Operand) -> Value:
        """The machine's integer division, which rounds towards zero."""
        return self._binary(other, "", "sdiv", "udiv")

    def __mod__(self, other: Operand) -> Value:
        return self._binary(other, "", "srem", "urem")

    def __and__(self, other: Operand) -> Value:
        return self._binary(other, "", "and")

    def __or__(self, other: Operand) -> Value:
        return self._binary(other, "", "or")

    def __xor__(self, other: Operand) -> Value:
        return self._binary(other, "", "xor")

    def __lshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "shl")

    def __rshift__(self, other: Operand) -> Value:
        return self._binary(other, "", "ashr", "lshr")

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.fn.value(f"fneg {self}", self.dtype, self.lanes) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        if self.dtype.is_float:
            return self.intrinsic("fabs")
        return (self < 0).select(-self, self) if self.dtype.kind == "signed" else self

    def __lt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp olt", "icmp slt", "icmp ult")

    def __le__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ole", "icmp sle", "icmp ule")

    def __gt__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp ogt", "icmp sgt", "icmp ugt")

    def __ge__(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oge", "icmp sge", "icmp uge")

    def eq(self, other: Operand) -> Value:
        return self._binary(other, "fcmp oeq", "icmp eq")

    def ne(self, other: Operand) -> Value:
        return self._binary(other, "fcmp une", "icmp ne")

    def unordered(self, other: Operand) -> Value:
        """Whether either is NaN."""
        return self._binary(other, "fcmp uno", "")

    def is_nan(self) -> Value:
        return self.unordered(self)

    def select(self, if_true: Operand, if_false: Operand) -> Value:
        if isinstance(if_true, Value):
            a, b = if_true.unify(if_false)
        else:
            assert isinstance(if_false, Value), "one side must have a type"
            b, a = if_false.unify(if_true)
        lanes = max(self.lanes, a.lanes)
        return self.fn.value(f"select {self}, {a.splat(lanes)}, {b.splat(lanes)}", a.dtype, lanes)

    def min(self, other: Operand) -> Value:
        """The smaller value; `other` if they are equal or either is NaN."""
        return (self < other).select(self, other)

    def max(self, other: Operand) -> Value:
        """The larger value; `other` if they are equal or either is NaN."""
        return (self > other).select(self, other)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        """`llvm.<name>`, for those whose operands and result share one type (floor, sqrt, copysign...)."""
        operands = self.unify(*others)
        lanes = operands[0].lanes
        return self.fn.call(f"llvm.{name}.{type_suffix(self.dtype, lanes)}", operands, self.dtype, lanes)

    def fma(self, factor: Operand, addend: Operand) -> Value:
        """`self * factor + addend`, rounded once."""
        return self.intrinsic("fma", factor, addend)

    def cast(self, dtype: DType) -> Value:
        """LLVM's conversion. A float outside an integer type's range gives poison."""
        source = self.dtype
        if dtype is source:
            return self
        if dtype is bool_:
            return self.ne(0)
        if source.is_float and dtype.is_float:
            opcode = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif source.is_float:
            opcode = "fptosi" if dtype.kind == "signed" else "fptoui"
        elif dtype.is_float:
            opcode = "sitofp" if source.kind == "signed" else "uitofp"
        elif dtype.bits == source.bits:
            return self.bitcast(dtype)
        else:
            opcode = "trunc" if dtype.bits < source.bits else "sext" if source.kind == "signed" else "zext"
        return self.fn.value(f"{opcode} {self} to {type_name(dtype, self.lanes)}", dtype, self.lanes)

    def bitcast(self, dtype: DType) -> Value:
        """The same bits as another type; the number of lanes follows from the widths."""
        lanes = self.lanes * self.dtype.bits // dtype.bits
        target = type_name(dtype, lanes)
        if target == self.type:
            return Value(self.fn, self.ref, dtype, lanes)
        return self.fn.value(f"bitcast {self} to {target}", dtype, lanes)

    def opaque(self) -> Value:
        """The same value, of which LLVM's analysis of loops knows nothing."""
        return self.fn.value(f"freeze {self}", self.dtype, self.lanes)

    def signed_bits(self) -> Value:
        return self.bitcast(SIGNED[self.dtype.bits])

    def unsigned_bits(self) -> Value:
        return self.bitcast(UNSIGNED[self.dtype.bits])

    def lane(self, index: int | Value) -> Value:
        if self.lanes == 1:
            return self
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.fn.value(f"extractelement {self}, {position}", self.dtype)

    def with_lane(self, index: int | Value, element: Value) -> Value:
        if self.lanes == 1:
            return element
        position = index if isinstance(index, Value) else f"i32 {index}"
        return self.fn.value(f"insertelement {self}, {element}, {position}", self.dtype, self.lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes `picks` of this value followed by `other`."""
        if len(picks) == 1 and other is None:
            return self.lane(picks[0])
        if self.lanes == 1:  # A scalar is no vector to LLVM.
            return self.fn.pack([other if pick and other is not None else self for pick in picks])
        second = other if other is not None else f"{self.type} poison"
        text = f"shufflevector {self}, {second}, {self.fn.vector(picks, int32)}"
        return self.fn.value(text, self.dtype, len(picks))

    def any(self) -> Value:
        if self.lanes == 1:
            return self
        return self.fn.call(f"llvm.vector.reduce.or.{type_suffix(bool_, self.lanes)}", [self], bool_)

    def as_pointer(self, dtype: DType, space: int = 0) -> Pointer:
        return Pointer(self.fn, self.fn.assign(f"inttoptr {self} to {pointer_type(space)}"), dtype, space)


Operand = Value | float


class Pointer:
    """The address of elements of `dtype`. Adding to it counts elements."""

    __slots__ = ("dtype", "fn", "ref", "space", "type")

    def __init__(self, fn: Function, ref: str, dtype: DType, space: int = 0):
        self.fn, self.ref, self.dtype, self.space, self.type = fn, ref, dtype, space, pointer_type(space)

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    def __add__(self, offset: Value | int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        index = offset if isinstance(offset, Value) else f"i64 {offset}"
        ref = self.fn.assign(f"getelementptr {type_name(self.dtype)}, {self}, {index}")
        return Pointer(self.fn, ref, self.dtype, self.space)

    @staticmethod
    def select(condition: Value, if_true: Pointer, if_false: Pointer) -> Pointer:
        ref = condition.fn.assign(f"select {condition}, {if_true}, {if_false}")
        return Pointer(condition.fn, ref, if_true.dtype, if_true.space)

    def to(self, dtype: DType) -> Pointer:
        return Pointer(self.fn, self.ref, dtype, self.space)

    def address(self) -> Value:
        return self.fn.value(f"ptrtoint {self} to i64", SIGNED[64])

    def load(self, lanes: int = 1, *, align: int = 0, invariant: bool = False) -> Value:
        """`invariant` promises that nothing writes there while the function runs."""
        text = f"load {type_name(self.dtype, lanes)}, {self}, align {align or self.dtype.itemsize}"
        return self.fn.value(text + (", !invariant.load !{}" if invariant else ""), self.dtype, lanes)

    def store(self, value: Operand, *, align: int = 0) -> None:
        value = value if isinstance(value, Value) else self.fn.constant(value, self.dtype)
        self.fn.emit(f"store {value}, {self}, align {align or self.dtype.itemsize}")

    def store_past_caches(self, value: Value, *, align: int) -> None:
        """Other threads may not see it until a fence."""
        self.fn.emit(f"store {value}, {self}, align {align}, !nontemporal !{{i32 1}}")

    def prefetch(self, level: int = 2) -> None:
        """Asks for the cache line, as far as that level of cache. The address need not be valid."""
        read, locality, data = (self.fn.constant(number, int32) for number in (0, 4 - level, 1))
        self.fn.call_void("llvm.prefetch.p0", [self, read, locality, data])

    def masked_load(self, mask: Value) -> Value:
        """Consecutive elements. Lanes outside `mask` touch no memory and are zero."""
        return self._masked_read("load", str(self), self.type, f"p{self.space}", mask)

    def gather(self, offsets: Value, mask: Value) -> Value:
        return self._masked_read("gather", *self._addresses(offsets), mask)

    def masked_store(self, value: Value, mask: Value) -> None:
        self._masked_write("store", value, str(self), self.type, f"p{self.space}", mask)

    def scatter(self, value: Value, offsets: Value, mask: Value) -> None:
        self._masked_write("scatter", value, *self._addresses(offsets), mask)

    def _addresses(self, offsets: Value) -> tuple[str, str, str]:
        vector = f"<{offsets.lanes} x {self.type}>"
        return f"{vector} {(self + offsets).ref}", vector, f"v{offsets.lanes}p{self.space}"

    def _masked_read(self, verb: str, address: str, address_type: str, suffix: str, mask: Value) -> Value:
        zero = self.fn.constant(0, self.dtype, mask.lanes)
        name = f"llvm.masked.{verb}.{type_suffix(self.dtype, mask.lanes)}.{suffix}"
        self.fn.module.declare(name, zero.type, [address_type, mask.type, zero.type])
        return self.fn.value(f"call {zero.type} @{name}({address}, {mask}, {zero})", self.dtype, mask.lanes)

    def _masked_write(
        self, verb: str, value: Value, address: str, address_type: str, suffix: str, mask: Value
    ) -> None:
        name = f"llvm.masked.{verb}.{type_suffix(self.dtype, mask.lanes)}.{suffix}"
        self.fn.module.declare(name, "void", [value.type, address_type, mask.type])
        self.fn.emit(f"call void @{name}({value}, {address}, {mask})")


Arm = Callable[[], Sequence[Value] | None]


class Module:
    """`features` names the target's optional instructions; `table_space` is where constants live."""

    def __init__(self, features: frozenset[str] = frozenset(), table_space: int = 0) -> None:
        self.features, self.table_space = features, table_space
        self.globals: dict[str, str] = {}
        self.functions: dict[str, Function] = {}

    def function(self, name: str, *, prefix: str = "", attributes: str = "") -> Function:
        self.functions[name] = Function(self, name, prefix, attributes)
        return self.functions[name]

    def declare(self, name: str, result: str, parameters: Sequence[str]) -> None:
        if name not in self.functions and name not in self.globals:
            self.globals[name] = f"declare {result} @{name}({', '.join(parameters)})"

    def __str__(self) -> str:
        return "\n".join([*self.globals.values(), *map(str, self.functions.values())])


class Variable:
    """A value that branches and loops may replace. A loop must be told which ones it carries."""

    __slots__ = ("value",)

    def __init__(self, value: Value) -> None:
        self.value = value


class Function:
    def __init__(self, module: Module, name: str, prefix: str, attributes: str) -> None:
        self.module, self.name, self._prefix, self._attributes = module, name, prefix, attributes
        self.block = "entry"
        self._result = "void"
        self._parameters: list[str] = []
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._variables: list[Variable] = []
        self._count = 0

    def __str__(self) -> str:
        signature = f"{self._prefix} {self._result} @{self.name}({', '.join(self._parameters)})".strip()
        body = "\n".join(self._allocations + self._lines)
        return f"\ndefine {signature} nounwind {self._attributes} {{\nentry:\n{body}\n}}"

    # Values

    def _fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def emit(self, instruction: str) -> None:
        self._lines.append("  " + instruction)

    def assign(self, instruction: str) -> str:
        self._count += 1
        ref = f"%v{self._count}"
        self._lines.append(f"  {ref} = {instruction}")
        return ref

    def value(self, instruction: str, dtype: DType, lanes: int = 1) -> Value:
        return Value(self, self.assign(instruction), dtype, lanes)

    def parameter(self, dtype: DType, lanes: int = 1) -> Value:
        value = Value(self, self._fresh("%a"), dtype, lanes)
        self._parameters.append(str(value))
        return value

    def pointer_parameter(self, dtype: DType, attributes: str = "") -> Pointer:
        pointer = Pointer(self, self._fresh("%a"), dtype)
        self._parameters.append(f"ptr {attributes} {pointer.ref}")
        return pointer

    def constant(self, number: float, dtype: DType = int64, lanes: int = 1) -> Value:
        text = literal(number, dtype)
        ref = text if lanes == 1 else f"splat ({type_name(dtype)} {text})"
        return Value(self, ref, dtype, lanes, number)

    def vector(self, numbers: Sequence[float], dtype: DType) -> Value:
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        return Value(self, f"<{literals(numbers, dtype)}>", dtype, len(numbers))

    def pack(self, elements: Sequence[Value]) -> Value:
        vector = Value(self, "poison", elements[0].dtype, len(elements))
        for index, element in enumerate(elements):
            vector = vector.with_lane(index, element)
        return vector

    def table(self, name: str, numbers: Sequence[float], dtype: DType) -> Pointer:
        """A constant array, defined once in the module."""
        space, array = self.module.table_space, f"[{len(numbers)} x {type_name(dtype)}]"
        definition = f"@{name} = internal addrspace({space}) constant {array} [{literals(numbers, dtype)}]"
        self.module.globals[name] = definition
        return Pointer(self, f"@{name}", dtype, space)

    def stack_array(self, dtype: DType, count: int | Value) -> Pointer:
        ref = self._fresh("%s")
        if isinstance(count, int):
            self._allocations.append(f"  {ref} = alloca {type_name(dtype)}, i32 {count}, align 64")
        else:
            self.emit(f"{ref} = alloca {type_name(dtype)}, {count}, align 64")
        return Pointer(self, ref, dtype)

    # Calls

    def _callee(self, callee: str | Pointer, args: Sequence[Value | Pointer], result: str) -> str:
        if isinstance(callee, str):
            self.module.declare(callee, result, [arg.type for arg in args])
        target = f"@{callee}" if isinstance(callee, str) else callee.ref
        return f"call {result} {target}({', '.join(map(str, args))})"

    def call(
        self, callee: str | Pointer, args: Sequence[Value | Pointer], dtype: DType, lanes: int = 1
    ) -> Value:
        return self.value(self._callee(callee, args, type_name(dtype, lanes)), dtype, lanes)

    def call_void(self, callee: str | Pointer, args: Sequence[Value | Pointer]) -> None:
        self.emit(self._callee(callee, args, "void"))

    def call_outlined(self, name: str, body: Callable[..., Value], *args: Value) -> Value:
        """`body(*args)` as a function of its own, so that a rare path is compiled once, out of the way."""
        name = "_".join([name, *(f"{arg.dtype}x{arg.lanes}" for arg in args)])
        if name not in self.module.functions:
            outlined = self.module.function(name, prefix="internal", attributes="noinline")
            outlined.finish(body(*(outlined.parameter(arg.dtype, arg.lanes) for arg in args)))
        result = self.module.functions[name].returned
        return self.call(name, args, result.dtype, result.lanes)

    def finish(self, result: Value | None = None) -> None:
        if result is None:
            self.emit("ret void")
        else:
            self.returned, self._result = result, result.type
            self.emit(f"ret {result}")

    # Control flow

    def label(self, stem: str = "block") -> str:
        return self._fresh(stem)

    def begin(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.emit(f"br label %{label}")

    def branch(self, condition: Value, if_true: str, if_false: str, *, rarely: bool = False) -> None:
        weights = ', !prof !{!"branch_weights", i32 1, i32 2000}' if rarely else ""
        self.emit(f"br {condition}, label %{if_true}, label %{if_false}{weights}")

    def variable(self, initial: Value) -> Variable:
        self._variables.append(Variable(initial))
        return self._variables[-1]

    @contextmanager
    def when(self, condition: Value, *, rarely: bool = False) -> Iterator[None]:
        """Runs the block if `condition`, a single bool, holds."""
        then, after, skipped_from = self.label("then"), self.label("after"), self.block
        before = [(variable, variable.value) for variable in self._variables]
        self.branch(condition, then, after, rarely=rarely)
        self.begin(then)
        yield
        del self._variables[len(before) :]
        ran_from = self.block
        self.jump(after)
        self.begin(after)
        for variable, old in before:
            new = variable.value
            if new is not old:
                assert new.type == old.type, f"a variable of {old.type} was given {new.type}"
                phi = f"phi {old.type} [{old.ref}, %{skipped_from}], [{new.ref}, %{ran_from}]"
                variable.value = self.value(phi, old.dtype, old.lanes)

    def either(self, condition: Value, if_true: Arm, if_false: Arm, *, rarely: bool = False) -> list[Value]:
        """Runs one of two arms, which give as many values as each other, and change no variable."""
        labels, after = (self.label("then"), self.label("else")), self.label("after")
        self.branch(condition, *labels, rarely=rarely)
        arms = []
        for label, arm in zip(labels, (if_true, if_false), strict=True):
            self.begin(label)
            arms.append([(value, self.block) for value in arm() or ()])
            self.jump(after)
        self.begin(after)
        return [
            self.value(f"phi {a.type} [{a.ref}, %{a_block}], [{b.ref}, %{b_block}]", a.dtype, a.lanes)
            for (a, a_block), (b, b_block) in zip(*arms, strict=True)
        ]

    @contextmanager
    def repeat(self, condition: Callable[[], Value], *carried: Variable) -> Iterator[None]:
        """Runs the block, and again for as long as `condition()` holds after it."""
        body, after, entered_from = self.label("loop"), self.label("after"), self.block
        self.jump(body)
        self.begin(body)
        first_phi = len(self._lines)
        initial = [variable.value for variable in carried]
        for variable, value in zip(carried, initial, strict=True):
            variable.value = self.value(f"phi {value.type}", value.dtype, value.lanes)
        before = [(variable, variable.value) for variable in self._variables]
        yield
        del self._variables[len(before) :]
        assert all(v.value is old or v in carried for v, old in before), "a changed variable is not carried"
        again = condition()
        for line, (variable, value) in enumerate(zip(carried, initial, strict=True), first_phi):
            self._lines[line] += f" [{value.ref}, %{entered_from}], [{variable.value.ref}, %{self.block}]"
        self.branch(again, body, after)
        self.begin(after)

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, *, carry: Sequence[Variable] = ()
    ) -> Iterator[Value]:
        """Counts up from `start`, which must be below `stop`: the body runs at least once."""
        dtype = next((bound.dtype for bound in (start, stop) if isinstance(bound, Value)), int64)
        counter = Variable(start if isinstance(start, Value) else self.constant(start, dtype))
        with self.repeat(lambda: counter.value < stop, counter, *carry):
            index = counter.value
            yield index
            counter.value = index + step


@contextmanager
def each(
    start: Value | int, stop: Value, step: Value | int = 1, carry: Sequence[Variable] = ()
) -> Iterator[Value]:
    """A loop that may run no times."""
    with stop.fn.when(stop > start), stop.fn.loop(start, stop, step, carry=carry) as index:
        yield index
