"""The native launcher's object code, which takes as long to compile as fuselet takes to import and to trace.

So LLVM compiles it meanwhile, on a thread that runs next to no Python. The first call waits for that thread,
and so do a fork and the interpreter's exit: no later call shares the GIL or a core with it.

The instructions that gain nothing from optimisation are a module of their own, which compiles ten times as
fast without it.
"""

from __future__ import annotations

import contextlib
import threading

from fuselet.loops.plan import Kernel
from fuselet.runtime import cache, kernels
from fuselet.runtime.private import abi
from fuselet.targets.cpu.loading import CpuLoader

_ENTRY_POINT, _OUTLINED = "fuselet_launch", "fuselet_outlined"


class LauncherCode:
    """Starts to compile at once, unless the disk cache has the code."""

    def __init__(self) -> None:
        self._layout = abi.probe()
        self._thread: threading.Thread | None = None
        self._compiled: dict[str, bytes] = {}
        sources = {
            name: str(self._emit(name))
            for name in (_ENTRY_POINT, _OUTLINED)
            if not cache.has(kernels.cache_key(self._kernel(name), _loader(name)))
        }
        if sources:
            thread = threading.Thread(target=self._compile, args=(sources,), daemon=False)
            with contextlib.suppress(RuntimeError):  # If no more threads are allowed, `link` compiles.
                thread.start()
                self._thread = thread

    def _kernel(self, name: str) -> Kernel:
        return Kernel(name, self._layout, lambda: self._emit(name))

    def _emit(self, name: str) -> object:
        from fuselet.runtime.native import loop

        return (loop.emit_outlined if name == _OUTLINED else loop.emit)(name, self._layout)

    def _compile(self, sources: dict[str, str]) -> None:
        for name, source in sources.items():
            self._compiled[name] = _loader(name).compile(source)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def link(self, symbols: dict[str, int]) -> int:
        """The address of the function that `loop.emit` describes."""
        self.wait()
        outlined = abi.immortal(self._link(_OUTLINED, symbols))
        return self._link(_ENTRY_POINT, {**symbols, "outlined": outlined})

    def _link(self, name: str, symbols: dict[str, int]) -> int:
        return kernels.build(self._kernel(name), _loader(name, symbols), self._compiled.get(name))[0]


def _loader(name: str, symbols: dict[str, int] | None = None) -> CpuLoader:
    return CpuLoader(symbols=symbols, optimizes=name != _OUTLINED)
