"""Runs a piece of elementwise code over NumPy arrays on this CPU, with no scheduler or runtime in between."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from fuselet.codegen.builder import Module, Value
from fuselet.ir import dtypes
from fuselet.ir.dtypes import DType, bool_, int64, uint8

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()

_HOST = llvm.get_host_cpu_features()
_FLAGS = {"avx512": "avx512dq", "avx2": "avx2", "neon": "neon"}
HOST_FEATURES = frozenset(name for name, flag in _FLAGS.items() if _HOST.get(flag))

Body = Callable[..., Value]


def map_module(
    body: Body, types: Sequence[DType], lanes: int, features: frozenset[str]
) -> tuple[Module, DType]:
    """`map(count, result, *operands)`, and the type of its result."""
    cuda = "cuda" in features
    module = Module(features, table_space=int(cuda))
    fn = module.function("map", prefix="ptx_kernel" if cuda else "")
    count, result = fn.parameter(int64), fn.pointer_parameter(uint8)
    pointers = [fn.pointer_parameter(uint8 if dtype is bool_ else dtype) for dtype in types]
    with fn.loop(0, count, lanes) as i:
        value = body(*((p + i).load(lanes).cast(dtype) for p, dtype in zip(pointers, types, strict=True)))
        stored = value.splat(lanes).cast(uint8 if value.dtype is bool_ else value.dtype)
        (result.to(stored.dtype) + i).store(stored)
    fn.finish()
    return module, value.dtype


def load(module: Module) -> Any:
    """An execution engine that holds the module's code."""
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(llvm.get_host_cpu_name(), _HOST.flatten(), opt=2, jit=True)
    engine = llvm.create_mcjit_compiler(parsed, machine)
    engine.finalize_object()
    return engine


class Map:
    """`body`, compiled for operands of the given NumPy types."""

    def __init__(
        self, body: Body, types: Sequence[Any], lanes: int = 16, features: frozenset[str] = HOST_FEATURES
    ) -> None:
        own_types = [getattr(dtypes, np.dtype(t).name.replace("bool", "bool_")) for t in types]
        module, self._result = map_module(body, own_types, lanes, features)
        self._lanes, self._engine = lanes, load(module)
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * (len(types) + 1))
        self._entry = signature(self._engine.get_function_address("map"))

    def __call__(self, *arrays: Any) -> Any:
        count = len(arrays[0])
        spare = -count % self._lanes if count else self._lanes
        padded = [np.pad(array, (0, spare)) if spare else np.ascontiguousarray(array) for array in arrays]
        result = np.empty(count + spare, self._result.name)
        self._entry(len(result), result.ctypes.data, *(array.ctypes.data for array in padded))
        return result[:count]


def run(body: Body, *arrays: Any, lanes: int = 16, features: frozenset[str] = HOST_FEATURES) -> Any:
    return Map(body, [array.dtype for array in arrays], lanes, features)(*arrays)
