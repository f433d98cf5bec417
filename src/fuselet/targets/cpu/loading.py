"""Object code for a CPU, linked into this process by LLVM's ORC."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from fuselet.targets.llvm_backend import Backend

_X86, _ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"

# Each level's triple, its least processor, the features that a planner sees, and the flags that it takes.
_AVX2_FLAGS = ("avx2", "fma", "f16c", "bmi2")
_LEVELS: dict[str, tuple[str, str, tuple[str, ...], tuple[str, ...]]] = {
    "avx512": (_X86, "x86-64-v4", ("avx512", "avx2"), (*_AVX2_FLAGS, "avx512vl", "avx512bw", "avx512dq")),
    "avx2": (_X86, "x86-64-v3", ("avx2",), _AVX2_FLAGS),
    "sse2": (_X86, "x86-64", (), ()),
    "neon": (_ARM, "generic", ("neon",), ()),
}
LEVELS = tuple(_LEVELS)

# A linker slows down with each library that it has ever held.
_LIBRARIES_PER_LINKER = 512
_serials = itertools.count()


class _Address(int):
    library: Any


class CpuLoader:
    """This process's CPU, or the least one of a `level` in `LEVELS`. `symbols` are what kernels may call."""

    unloads = True

    def __init__(
        self, level: str | None = None, symbols: Mapping[str, int] | None = None, *, optimizes: bool = True
    ) -> None:
        self._symbols, self._optimizes = symbols or {}, optimizes
        host, flags = _host()
        self._runnable = [
            name
            for name, (family, _, _, needs) in _LEVELS.items()
            if family.split("-")[0] == host[0].split("-")[0] and all(map(flags.get, needs))
        ]
        if level is None:
            self.level, self._target = self._runnable[0], host
        else:
            self.level, self._target = level, (*_LEVELS[level][:2], "")
        self.features = frozenset(_LEVELS[self.level][2])
        self.name = f"{self._target[1]} ({self.level})"
        self.identity = " ".join(["cpu", llvmlite.__version__, *self._target])

    @property
    def runs_here(self) -> bool:
        return self.level in self._runnable

    @functools.cached_property
    def _backend(self) -> Backend:
        return Backend(*self._target, reloc="pic", codemodel="small", opt=2 if self._optimizes else 0)

    def compile(self, module: object) -> bytes:
        return self._backend.object_code(module)

    def assembly(self, module: object) -> str:
        return self._backend.assembly(module)

    def load(self, code: bytes, name: str) -> int:
        """The address of the function `name`, valid for as long as the object that this returns is alive."""
        assert self.runs_here, f"this CPU cannot run {self.level} code"
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol(name)
        for symbol, address in self._symbols.items():
            library.import_symbol(symbol, address)
        serial = next(_serials)
        linked = library.link(_linker(serial // _LIBRARIES_PER_LINKER), f"fuselet{serial}")
        address = _Address(linked[name])
        address.library = linked
        return address


@functools.cache
def _host() -> tuple[tuple[str, str, str], Mapping[str, bool]]:
    """This machine's triple, processor and features as LLVM takes them; and whether it has each feature."""
    flags = llvm.get_host_cpu_features()
    return (llvm.get_process_triple(), llvm.get_host_cpu_name(), flags.flatten()), flags


@functools.cache
def _linker(generation: int) -> Any:
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
