"""The native launcher's object code, which takes as long to compile as fuselet takes to import and to trace.

So LLVM compiles it meanwhile, on a thread that runs next to no Python. The first call waits for that thread,
and so do a fork and the interpreter's exit: no later call shares the GIL or a core with it.
"""

from __future__ import annotations

import contextlib
import threading

from fuselet.loops.plan import Kernel
from fuselet.runtime import cache, kernels
from fuselet.runtime.private import abi
from fuselet.targets.cpu.loading import CpuLoader

ENTRY_POINT = "fuselet_launch"


class LauncherCode:
    """Starts to compile at once, unless the disk cache has the code."""

    def __init__(self) -> None:
        self._layout = abi.probe()
        self._kernel = Kernel(ENTRY_POINT, self._layout, self._emit)
        self._thread: threading.Thread | None = None
        self._compiled: bytes | None = None
        loader = CpuLoader()
        if not cache.has(kernels.cache_key(self._kernel, loader)):
            thread = threading.Thread(target=self._compile, args=(loader, str(self._emit())), daemon=False)
            with contextlib.suppress(RuntimeError):  # If no more threads are allowed, `link` compiles.
                thread.start()
                self._thread = thread

    def _emit(self) -> object:
        from fuselet.runtime.native import loop

        return loop.emit(ENTRY_POINT, self._layout)

    def _compile(self, loader: CpuLoader, source: str) -> None:
        self._compiled = loader.compile(source)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()

    def link(self, symbols: dict[str, int]) -> int:
        """The address of `ENTRY_POINT`."""
        self.wait()
        return kernels.build(self._kernel, CpuLoader(symbols=symbols), self._compiled)[0]
