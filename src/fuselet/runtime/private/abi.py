"""The C symbols and struct offsets of CPython and torch that the native launcher depends on."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from fuselet.ir.dtypes import DType, float64, int32, int64, uint8
from fuselet.records import NamedTuple
from fuselet.runtime import private
from fuselet.runtime.private import threads

# The result of each function, if it has one. Every argument is passed as 64 bits.
PYTHON_FUNCTIONS: dict[str, DType | None] = {
    **dict.fromkeys(["Py_IncRef", "Py_DecRef", "PyErr_Clear", "PyEval_RestoreThread", "PyMem_Free"]),
    **dict.fromkeys(["PyErr_ExceptionMatches", "PyErr_BadArgument", "PyObject_RichCompareBool"], int32),
    **dict.fromkeys(["PyDict_SetItem"], int32),
    **dict.fromkeys(["PyErr_Occurred", "PyErr_NoMemory", "PyMem_Malloc", "PyEval_SaveThread"], int64),
    **dict.fromkeys(
        ["PyThreadState_Get", "PyThreadState_GetID", "_PyType_Lookup", "PyFunction_GetCode"], int64
    ),
    **dict.fromkeys(["PyObject_GetAttr", "PyObject_GenericGetAttr", "PyObject_Size"], int64),
    **dict.fromkeys(["PyObject_VectorcallDict", "PyDict_GetItemWithError", "PyDict_New"], int64),
    **dict.fromkeys(["PyTuple_New", "PyList_New", "PyFloat_FromDouble"], int64),
    **dict.fromkeys(["PyLong_FromLongLong", "PyLong_AsLongLongAndOverflow"], int64),
    **dict.fromkeys(["PyInterpreterState_Get", "_PyInterpreterState_GetEvalFrameFunc"], int64),
    "_PyEval_EvalFrameDefault": int64,
    "PyFloat_AsDouble": float64,
}
_TENSOR_FIELDS = (
    "dim",
    "sizes",
    "strides",
    "dtype",
    "device_index",
    "data_ptr",
    "storage_size",
    "storage_offset",
)
TORCH_FUNCTIONS: dict[str, DType | None] = {
    **{f"aoti_torch_get_{field}": int32 for field in _TENSOR_FIELDS},
    **dict.fromkeys(["requires_grad", "is_grad_enabled", "default_dtype"], uint8),
    "function_mode_count": int64,
    "get_num_threads": int32,
    # From the C libraries that torch links
    **dict.fromkeys(["memcpy", "dlsym"], int64),
    "qsort": None,
    "madvise": int32,
    "pow": float64,
}
_MANGLED = {
    "requires_grad": "_ZNK3c1010TensorImpl13requires_gradEv",
    "is_grad_enabled": "_ZN3c108GradMode10is_enabledEv",
    "default_dtype": "_ZN3c1031get_default_dtype_as_scalartypeEv",
    "function_mode_count": "_ZN2at4impl22PythonTorchFunctionTLS9stack_lenEv",
    "get_num_threads": "_ZN2at15get_num_threadsEv",
}
_THREAD_KEYS = b"_ZN3c104impl26raw_local_dispatch_key_setE"

LIST_FLAG, TUPLE_FLAG, DICT_FLAG, TYPE_FLAG = 1 << 25, 1 << 26, 1 << 29, 1 << 31
PY_EQ = 2
MORTAL_COUNTS = 1 << 29
"""Every version of CPython gives an immortal object a larger reference count than this."""
_METH_FASTCALL, _PY_TP_CALL = 0x80, 50
_WORD = 8


class Offsets(NamedTuple):
    """Where fields lie in their structs, in words."""

    reference_count: int
    type: int
    type_flags: int
    length: int
    tuple_items: int
    list_items: int
    bytes_data: int
    tensor_impl: int
    """In a Python tensor. This field is also the `at::Tensor` that the `aoti_torch` functions take."""
    impl_keys: int
    scalar_type: int
    """In a `torch.dtype`, as a byte."""
    included_default: int
    excluded_default: int
    """A thread's dispatch keys are stored as their difference from these."""
    ignored_keys: int


def _word(address: int, index: int = 0) -> int:
    return ctypes.c_int64.from_address(address + _WORD * index).value


def _find(what: str, address: int, nbytes: int, value: int) -> int:
    for index in range(nbytes // _WORD):
        if _word(address, index) == value:
            return index
    raise LookupError(f"{what} is not where it is expected")


def _find_reference_count() -> int:
    counted, words = object(), range(object.__basicsize__ // _WORD)
    address = id(counted)
    before = [_word(address, index) for index in words]
    holders = [counted] * 77
    (found,) = (index for index in words if _word(address, index) == before[index] + len(holders))
    return found


def _c10() -> ctypes.CDLL:
    return ctypes.CDLL("libc10.so", os.RTLD_NOLOAD)


def probe() -> Offsets:
    """Finds each field by looking for a known value. Raises if one is not there."""
    if sys.implementation.name != "cpython" or "t" in sys.abiflags:
        raise LookupError("it needs CPython with its global lock")
    marker, header = object(), object.__basicsize__
    items, data = [marker] * 77, b"fuselet!"
    held = (marker,)
    tensor: Any = private.allocator(torch.device("cpu"))((1,), (1,), torch.float32)
    first_item = header // _WORD + 1
    if _word(_word(id(items), first_item)) != id(marker):
        raise LookupError("a list's items are not where they are expected")
    thread_keys = ctypes.cast(_c10()[_THREAD_KEYS.decode()], ctypes.c_void_p).value or 0
    included, excluded = private.thread_dispatch_keys()
    return Offsets(
        reference_count=_find_reference_count(),
        type=_find("an object's type", id(marker), header, id(object)),
        type_flags=_find("a type's flags", id(list), type.__basicsize__, list.__flags__),
        length=_find("a list's length", id(items), list.__basicsize__, len(items)),
        tuple_items=_find("a tuple's item", id(held), held.__sizeof__(), id(marker)),
        list_items=first_item,
        bytes_data=_find("a byte string", id(data), data.__sizeof__(), int.from_bytes(data, sys.byteorder)),
        tensor_impl=_find("a tensor's TensorImpl", id(tensor), torch.Tensor.__basicsize__, tensor._cdata),
        impl_keys=_find("a tensor's key set", tensor._cdata, 256, private.dispatch_keys(tensor)),
        scalar_type=header // _WORD,
        included_default=(_word(thread_keys, 0) ^ included) & ~private.IGNORED_KEYS,
        excluded_default=(_word(thread_keys, 1) ^ excluded) & ~private.IGNORED_KEYS,
        ignored_keys=private.IGNORED_KEYS,
    )


def scalar_type(dtype: torch.dtype) -> int:
    """The number that torch's C++ has for `dtype`."""
    return ctypes.c_uint8.from_address(id(dtype) + object.__basicsize__).value


class VersionLayout(NamedTuple):
    """The word of a TensorImpl that points to its version counter, or is null, and the byte of the count."""

    counter_word: int
    count_byte: int


def probe_versions() -> VersionLayout:
    """A view has its base's counter, and `.data` has its own. Raises unless one field behaves so."""
    with torch.inference_mode(False), torch.no_grad():
        base: Any = private.allocator(torch.device("cpu"))((1,), (1,), torch.float32)
        view, data = base.detach(), base.data
        words = [[_word(x._cdata, index) for x in (base, view, data)] for index in range(2, 12)]
        (counter,) = (n for n, (a, b, c) in enumerate(words, 2) if a == b != c and a and c)
        fields = (ctypes.c_uint32 * 6).from_address(_word(base._cdata, counter))
        before = list(fields)
        base.zero_()
        (count,) = (n for n in range(6) if (before[n], fields[n]) == (base._version - 1, base._version))
    return VersionLayout(counter, 4 * count)


class _ThreadKeys(ctypes.Structure):
    """How to find a thread's dispatch keys, and where they are for the thread that asked last."""

    _fields_ = (
        ("library", ctypes.c_void_p),
        ("symbol", ctypes.c_char_p),
        ("thread", ctypes.c_int64),
        ("address", ctypes.c_void_p),
    )


def symbols() -> dict[str, int]:
    """The address of each function above, and of the variables `thread_keys` and `parallel`.

    `python_call` is the C function through which CPython runs a class's `__call__`.
    """
    found = {
        name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in PYTHON_FUNCTIONS
    }
    found["python_call"] = _call_slot(_Callable)
    found |= {name: threads.address_of(_MANGLED.get(name, name)) for name in TORCH_FUNCTIONS}
    thread_keys = immortal(_ThreadKeys(_c10()._handle, _THREAD_KEYS, -1))
    return found | {
        "thread_keys": ctypes.addressof(thread_keys),
        "parallel": ctypes.addressof(threads.parallel),
    }


def immortal(value: Any) -> Any:
    """Native code may still point to `value` while Python takes its modules apart."""
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(value)
    return value


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def builtin_maker(name: str, address: int) -> Callable[[object], Any]:
    """Gives a function from an object to the builtin `address(object, arguments, count)`, bound to it."""
    definition = ctypes.addressof(immortal(_MethodDefinition(name.encode(), address, _METH_FASTCALL)))
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
    new = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    return lambda owner: new(definition, owner, None)


class _Callable:
    def __call__(self) -> None: ...


def _call_slot(kind: type) -> int:
    signature = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_int)
    return int(signature(("PyType_GetSlot", ctypes.pythonapi))(kind, _PY_TP_CALL))


def redirect_calls(kind: type, address: int) -> None:
    """Calling an instance of `kind` now runs `address(instance, args, kwargs)`, whatever `__call__` says."""
    index = _find("a type's tp_call", id(_Callable), type.__basicsize__, _call_slot(_Callable))
    ctypes.c_int64.from_address(id(kind) + _WORD * index).value = address
