"""LLVM modules and functions, with `with` blocks for branches and loops.

The builder writes SSA text directly, phi nodes included, so its output needs no IR pass before code
generation. It is about ten times faster than `llvmlite.ir`, which matters at these compile times.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fuselet.codegen.values import Pointer, Value, literal, type_name
from fuselet.ir.dtypes import DType, int64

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
        ref = self._fresh("%v")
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
        return Value(self, f"<{_elements(numbers, dtype)}>", dtype, len(numbers))

    def pack(self, elements: Sequence[Value]) -> Value:
        vector = Value(self, "poison", elements[0].dtype, len(elements))
        for index, element in enumerate(elements):
            vector = vector.with_lane(index, element)
        return vector

    def table(self, name: str, numbers: Sequence[float], dtype: DType) -> Pointer:
        """A constant array, defined once in the module."""
        space, array = self.module.table_space, f"[{len(numbers)} x {type_name(dtype)}]"
        definition = f"@{name} = internal addrspace({space}) constant {array} [{_elements(numbers, dtype)}]"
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


def _elements(numbers: Sequence[float], dtype: DType) -> str:
    element = type_name(dtype)
    return ", ".join(f"{element} {literal(number, dtype)}" for number in numbers)
