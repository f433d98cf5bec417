"""What the native launcher's code is written with: calls into C, Python's objects, and early exits.

Objects and addresses are all 64-bit integers here.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum

from fuselet.codegen.builder import Function, Pointer, Value
from fuselet.ir.dtypes import DType, int64
from fuselet.runtime.private import abi

Word = Value | Pointer | int


class ExitCode(IntEnum):
    DONE = 0
    MISSED = 1
    RAISED = 2


class Writer:
    def __init__(self, fn: Function, layout: abi.Offsets) -> None:
        self.fn, self.layout = fn, layout

    def word(self, value: Word) -> Value:
        if isinstance(value, int):
            return self.fn.constant(value)
        return value.address() if isinstance(value, Pointer) else value

    def call(self, name: str, *args: Word) -> Value:
        """A function that `abi` lists, or one of the launcher's own. One with no result gives 0."""
        values = [self.word(arg) for arg in args]
        result = abi.PYTHON_FUNCTIONS.get(name, abi.TORCH_FUNCTIONS.get(name, int64))
        if result is not None:
            return self.fn.call(name, values, result)
        self.fn.call_void(name, values)
        return self.word(0)

    def variable(self, name: str) -> Pointer:
        """Memory outside the module."""
        self.fn.module.globals[name] = f"@{name} = external global i8"
        return Pointer(self.fn, f"@{name}", int64)

    def local(self, dtype: DType = int64, count: int = 1) -> Pointer:
        return self.fn.stack_array(dtype, count)

    # Control flow

    def leave_if(self, condition: Value, label: str) -> None:
        onward = self.fn.label()
        self.fn.branch(condition, label, onward, rarely=True)
        self.fn.begin(onward)

    def leave(self, label: str) -> None:
        self.fn.jump(label)
        self.fn.begin(self.fn.label("unreached"))

    def give(self, result: Word) -> None:
        self.fn.finish(self.word(result))
        self.fn.begin(self.fn.label("unreached"))

    @contextmanager
    def each(self, count: Value) -> Iterator[Value]:
        with self.fn.when(count > 0), self.fn.loop(0, count) as index:
            yield index

    # Python's objects

    def object(self, name: str) -> Value:
        """One of `native.OBJECTS`."""
        return self.variable(f"object.{name}").address()

    def field(self, owner: Value, index: int) -> Pointer:
        return owner.as_pointer(int64) + index

    def type_of(self, owner: Value) -> Value:
        return self.field(owner, self.layout.type).load()

    def flags_of(self, owner: Value) -> Value:
        return self.field(self.type_of(owner), self.layout.type_flags).load()

    def length(self, sequence: Value) -> Value:
        return self.field(sequence, self.layout.length).load()

    def tuple_items(self, sequence: Value) -> Pointer:
        return self.field(sequence, self.layout.tuple_items)

    def list_items(self, sequence: Value) -> Pointer:
        return self.field(sequence, self.layout.list_items).load().as_pointer(int64)

    def retain(self, value: Value) -> Value:
        self._count_reference(value, 1, "Py_IncRef")
        return value

    def release(self, value: Value) -> None:
        """Null is allowed."""
        with self.fn.when(value.ne(0)):
            self._count_reference(value, -1, "Py_DecRef")

    def release_by_call(self, value: Value) -> None:
        """The same in less code, for a rare path or an object that is about to die."""
        self.call("Py_DecRef", value)

    def _count_reference(self, value: Value, change: int, otherwise: str) -> None:
        """CPython itself sees to an object that dies, or that is immortal."""
        place = self.field(value, self.layout.reference_count)
        count = place.load() + change
        ordinary, special, done = (self.fn.label() for _ in range(3))
        self.fn.branch((count <= 0) | (count >= abi.MORTAL_COUNTS), special, ordinary, rarely=True)
        self.fn.begin(ordinary)
        place.store(count)
        self.fn.jump(done)
        self.fn.begin(special)
        self.call(otherwise, value)
        self.fn.jump(done)
        self.fn.begin(done)

    def call_python(self, callee: Value, *args: Value) -> Value:
        """A new reference, or null if it raised."""
        array = self.local(count=len(args))
        for index, arg in enumerate(args):
            (array + index).store(arg)
        return self.call("PyObject_VectorcallDict", callee, array, len(args), 0)


class InstructionWriter(Writer):
    """One instruction's view of the running program. `step[i]` is the register that operand `i` names."""

    def __init__(self, writer: Writer, frame: Pointer, scratch: Pointer, operands: Pointer, count: Value):
        super().__init__(writer.fn, writer.layout)
        self.frame, self.scratch, self.operands, self.count = frame, scratch, operands, count

    def literal(self, position: Value | int) -> Value:
        return (self.operands + position).load()

    def register(self, position: Value | int) -> Pointer:
        return self.frame + self.literal(position)

    def __getitem__(self, position: Value | int) -> Value:
        return self.register(position).load()

    def __setitem__(self, position: Value | int, value: Value | int) -> None:
        self.register(position).store(value)

    def gather(self, first: Value | int, count: Value, into: Pointer) -> Pointer:
        """Copies the registers of `count` operands."""
        with self.each(count) as index:
            (into + index).store(self[index + first])
        return into

    def fail_if(self, condition: Value) -> None:
        self.leave_if(condition, "failed")

    def raise_if(self, condition: Value) -> None:
        """For when Python's error is set."""
        self.leave_if(condition, "raised")

    def checked(self, value: Value) -> Value:
        self.raise_if(value.eq(0))
        return value

    def catch(self, exception: str) -> None:
        """Clears Python's error if it is an instance of this object, and raises it if not."""
        self.raise_if(self.call("PyErr_ExceptionMatches", self.object(exception)).eq(0))
        self.call("PyErr_Clear")
