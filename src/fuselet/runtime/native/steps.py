"""The instructions that read Python's state, check it, compute, and make objects. `Op` gives the operands."""

from __future__ import annotations

import math
import operator

from fuselet.codegen.builder import Pointer, Value
from fuselet.ir.dtypes import DType, float64, int8, int32, int64
from fuselet.runtime.instructions import COMPARISONS, INT_MIN, REAL_OPERATORS, Holder
from fuselet.runtime.native.writer import InstructionWriter
from fuselet.runtime.private import abi

_int128 = DType("int128", "signed", 128)

# Reading Python's state


def item(s: InstructionWriter) -> None:
    sequence, index = s[1], s.literal(2)
    flags = s.flags_of(sequence)
    s.fail_if((flags & (abi.TUPLE_FLAG | abi.LIST_FLAG)).eq(0))
    s.fail_if((index < 0) | (index >= s.length(sequence)))
    items = s.fn.variable(s.tuple_items(sequence).address())
    with s.fn.when((flags & abi.LIST_FLAG).ne(0)):
        items.value = s.list_items(sequence).address()
    s[0] = s.retain((items.value.as_pointer(int64) + index).load())


def _or_missing(s: InstructionWriter, borrowed: Value) -> Value:
    return borrowed.eq(0).select(s.object("MISSING"), borrowed)


def _entry(s: InstructionWriter, mapping: Value, key: Value) -> Value:
    s.fail_if((s.flags_of(mapping) & abi.DICT_FLAG).eq(0))
    found = s.call("PyDict_GetItemWithError", mapping, key)
    with s.fn.when(found.eq(0)):
        s.raise_if(s.call("PyErr_Occurred").ne(0))
    return _or_missing(s, found)


def _member(s: InstructionWriter, kind: Value, name: Value) -> Value:
    s.fail_if((s.flags_of(kind) & abi.TYPE_FLAG).eq(0))
    return _or_missing(s, s.call("_PyType_Lookup", kind, name))


def lookup(s: InstructionWriter) -> None:
    s[0] = s.retain(_entry(s, s[1], s[2]))


def attribute(s: InstructionWriter, getter: str = "PyObject_GetAttr") -> None:
    s[0] = found = s.call(getter, s[1], s[2])
    with s.fn.when(found.eq(0), rarely=True):
        s.catch("absent")
        s[0] = s.retain(s.object("MISSING"))


def own_attribute(s: InstructionWriter) -> None:
    attribute(s, "PyObject_GenericGetAttr")


def class_attribute(s: InstructionWriter) -> None:
    s[0] = s.retain(_member(s, s[1], s[2]))


def unbox_int(s: InstructionWriter) -> None:
    s.fail_if(s.type_of(s[1]).ne(s.object("int")))
    overflow = s.local(int32)
    s[0] = s.call("PyLong_AsLongLongAndOverflow", s[1], overflow)
    s.fail_if(overflow.load().ne(0))


def unbox_float(s: InstructionWriter) -> None:
    s.fail_if(s.type_of(s[1]).ne(s.object("float")))
    s[0] = s.call("PyFloat_AsDouble", s[1]).bitcast(int64)


def tensor_field(s: InstructionWriter, owner: Value, name: str, dtype: DType = int64) -> Value:
    answer = s.local(dtype)
    s.fail_if(s.call(f"aoti_torch_get_{name}", s.field(owner, s.layout.tensor_impl), answer).ne(0))
    return answer.load().cast(int64)


def _scalar_type(s: InstructionWriter, dtype: Value) -> Value:
    return s.field(dtype, s.layout.scalar_type).to(int8).load().cast(int64)


def tensor(s: InstructionWriter) -> None:
    owner = s[1]
    s.fail_if(s.type_of(owner).ne(s[2]))
    impl = s.field(owner, s.layout.tensor_impl).load()
    s.fail_if(s.field(impl, s.layout.impl_keys).load().ne(s.literal(4)))
    s.fail_if(tensor_field(s, owner, "dtype", int32).ne(_scalar_type(s, s[3])))
    s.fail_if(tensor_field(s, owner, "device_index", int32).ne(s.literal(5)))
    ndim, reads = s.literal(6), s.literal(9)
    s.fail_if(tensor_field(s, owner, "dim").ne(ndim))
    s.fail_if((s.call("requires_grad", impl) & 1).cast(int64).ne(s.literal(7)))
    sizes = s.register(0)
    strides = sizes + ndim
    for group, (name, registers) in enumerate([("sizes", sizes), ("strides", strides)]):
        with s.fn.when(reads > group):
            found = tensor_field(s, owner, name).as_pointer(int64)
            with s.each(ndim) as dim:
                (registers + dim).store((found + dim).load())
    with s.fn.when(reads > 2):
        (strides + ndim).store(_safe_address(s, owner, sizes, strides, ndim, s.literal(8)))


def _safe_address(
    s: InstructionWriter, owner: Value, sizes: Pointer, strides: Pointer, ndim: Value, itemsize: Value
) -> Value:
    last, least = s.fn.variable(tensor_field(s, owner, "storage_offset")), s.fn.variable(s.word(1))
    with s.fn.when(ndim > 0), s.fn.loop(0, ndim, carry=[last, least]) as dim:
        size = (sizes + dim).load()
        last.value += (size - 1) * (strides + dim).load()
        least.value = least.value.min(size)
    has_elements = least.value > 0
    s.fail_if(has_elements & ((last.value + 1) * itemsize > tensor_field(s, owner, "storage_size")))
    address = tensor_field(s, owner, "data_ptr")
    s.fail_if((address & (itemsize - 1)).ne(0) | (has_elements & address.eq(0)))
    return address


# Checks


def check_type(s: InstructionWriter) -> None:
    s.fail_if(s.type_of(s[0]).ne(s[1]))


def check_is(s: InstructionWriter) -> None:
    s.fail_if(s[0].eq(s[1]) ^ s.literal(2).ne(0))


def check_holds(s: InstructionWriter) -> None:
    with s.each(s.count >> 2) as index:
        holder, (owner, key, expected) = s.literal(4 * index), (s[4 * index + part] for part in (1, 2, 3))
        with s.fn.when(holder.eq(Holder.DICT)):
            s.fail_if(_entry(s, owner, key).ne(expected))
        with s.fn.when(holder.eq(Holder.CLASS)):
            s.fail_if(_member(s, owner, key).ne(expected))
        with s.fn.when(holder.eq(Holder.FUNCTION)):
            s.fail_if(s.type_of(owner).ne(s.object("function")))
            s.fail_if(s.call("PyFunction_GetCode", owner).ne(expected))


def _fail_on_error(s: InstructionWriter, status: Value) -> Value:
    with s.fn.when(status < 0, rarely=True):
        s.catch("Exception")
        s.leave("failed")
    return status


def check_equals(s: InstructionWriter) -> None:
    a, b = s[0], s[1]
    with s.fn.when(a.ne(b)):
        s.fail_if(s.type_of(a).ne(s.type_of(b)))
        s.fail_if(_fail_on_error(s, s.call("PyObject_RichCompareBool", a, b, abi.PY_EQ)).eq(0))


def check_length(s: InstructionWriter) -> None:
    s.fail_if(_fail_on_error(s, s.call("PyObject_Size", s[0])).ne(s.literal(1)))


def check_range(s: InstructionWriter) -> None:
    value = s[0]
    s.fail_if(((value >= s.literal(1)) & (value <= s.literal(2))) ^ s.literal(3).ne(0))


def check_same(s: InstructionWriter) -> None:
    s.fail_if(s[0].ne(s[1]))


def check_apart(s: InstructionWriter) -> None:
    count = s.count // 3
    with s.each(count) as index:
        for part, value in enumerate([s[3 * index], s[3 * index + 1], s.literal(3 * index + 2)]):
            (s.scratch + (3 * index + part)).store(value)
    compare = s.fn.module.function("compare_starts", prefix="internal")
    a, b = (compare.pointer_parameter(int64).load() for _ in range(2))
    compare.finish((a > b).cast(int32) - (a < b).cast(int32))
    s.call("qsort", s.scratch, count, 3 * 8, Pointer(s.fn, f"@{compare.name}", int64))
    any_end, written_end = s.fn.variable(s.word(INT_MIN)), s.fn.variable(s.word(INT_MIN))
    with s.fn.when(count > 0), s.fn.loop(0, count, carry=[any_end, written_end]) as index:
        start, stop, written = ((s.scratch + (3 * index + part)).load() for part in range(3))
        with s.fn.when(start < stop):
            s.fail_if(start < written.ne(0).select(any_end.value, written_end.value))
            any_end.value = any_end.value.max(stop)
            written_end.value = written_end.value.max(written.ne(0).select(stop, INT_MIN))


def check_modes(s: InstructionWriter) -> None:
    # Only dlsym, which is slow, finds a thread-local variable. Python never reuses a thread's id.
    library, symbol, thread, address = (s.variable("thread_keys") + index for index in range(4))
    current = s.call("PyThreadState_GetID", s.call("PyThreadState_Get"))
    with s.fn.when(thread.load().ne(current), rarely=True):
        address.store(s.call("dlsym", library.load(), symbol.load()))
        thread.store(current)
    for index, default in enumerate([s.layout.included_default, s.layout.excluded_default]):
        keys = (s.field(address.load(), index).load() ^ default) & ~s.layout.ignored_keys
        s.fail_if(keys.ne(s.literal(index)))
    s.fail_if((s.call("is_grad_enabled") & 1).cast(int64).ne(s.literal(2)))
    s.fail_if(s.call("function_mode_count").ne(s.literal(3)))
    s.fail_if(s.call("default_dtype").cast(int64).ne(_scalar_type(s, s[4])))


# Arithmetic


def multiply_add(s: InstructionWriter) -> None:
    exact = s[1].cast(_int128) * s[2].cast(_int128) + s[3].cast(_int128)
    s[0] = result = exact.cast(int64)
    s.fail_if(result.cast(_int128).ne(exact))


def floor_divide(s: InstructionWriter) -> None:
    a, b = s[1], s[2]
    s.fail_if(b.eq(0) | (a.eq(INT_MIN) & b.eq(-1)))
    rest = a % b
    s[0] = a // b - (rest.ne(0) & ((rest ^ b) < 0)).cast(int64)


def to_float(s: InstructionWriter) -> None:
    s[0] = s[1].cast(float64).bitcast(int64)


def real(s: InstructionWriter) -> None:
    which, a, b = s.literal(1), s[2].bitcast(float64), s[3].bitcast(float64)
    for index, name in enumerate(REAL_OPERATORS):
        with s.fn.when(which.eq(index)):
            if name == "div":
                s.fail_if(b.eq(0))
                result = a / b
            elif name == "pow":
                # Overflow, a negative power of zero and a complex result: Python gives no float for these.
                result = s.call("pow", a, b)
                s.fail_if((abs(a) < math.inf) & (abs(b) < math.inf) & ~(abs(result) < math.inf))
            else:
                result = a.eq(b) if name == "eq" else getattr(operator, name)(a, b)
            s[0] = result.cast(int64) if name in COMPARISONS else result.bitcast(int64)


# Making objects


def box_int(s: InstructionWriter) -> None:
    s[0] = s.checked(s.call("PyLong_FromLongLong", s[1]))


def box_float(s: InstructionWriter) -> None:
    s[0] = s.checked(s.call("PyFloat_FromDouble", s[1].bitcast(float64)))


def _fill(s: InstructionWriter, items: Pointer) -> None:
    with s.each(s.count - 1) as index:
        (items + index).store(s.retain(s[index + 1]))


def tuple(s: InstructionWriter) -> None:
    s[0] = made = s.checked(s.call("PyTuple_New", s.count - 1))
    _fill(s, s.tuple_items(made))


def list(s: InstructionWriter) -> None:
    s[0] = made = s.checked(s.call("PyList_New", s.count - 1))
    _fill(s, s.list_items(made))


def dict(s: InstructionWriter) -> None:
    s[0] = made = s.checked(s.call("PyDict_New"))
    with s.each(s.count >> 1) as pair:
        s.raise_if(s.call("PyDict_SetItem", made, s[2 * pair + 1], s[2 * pair + 2]) < 0)


def call(s: InstructionWriter) -> None:
    arguments = s.gather(3, s.count - 3, s.scratch)
    keywords = s[2].eq(s.object("None")).select(0, s[2])
    s[0] = s.checked(s.call("PyObject_VectorcallDict", s[1], arguments, s.count - 3, keywords))


def release(s: InstructionWriter) -> None:
    with s.each(s.count) as index:
        held = s[index]
        s[index] = 0
        s.release(held)
