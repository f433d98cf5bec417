"""PTX for a GPU, made into a cubin and loaded by its driver."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

import llvmlite

from fuselet.targets.cuda import driver, occupancy
from fuselet.targets.cuda.emit.clusters import CLUSTER

if TYPE_CHECKING:
    from fuselet.targets.llvm_backend import Backend

OLDEST = 70

# The architectures to generate code for, each with the first PTX that has it. A driver compiles the PTX of
# an older architecture for any newer card.
_ARCHITECTURES = {70: 60, 75: 63, 80: 70, 86: 71, 89: 78, 90: 78, 100: 86, 120: 87}

# The newest PTX that each driver takes, of those worth asking for.
_DRIVERS = {11000: 70, 11010: 71, 11040: 74, 11080: 78, 12010: 81, 12080: 87}
_LOAD_HINTS, _LARGE_PARAMETERS = 74, 81

# Older drivers cannot put a kernel that starts early into a CUDA graph.
_EARLY_START_DRIVER = 12030


class CudaLoader:
    """A card of this compute capability (90 for sm_90). Only one with a device's `index` can load code.

    `version` is the driver's, as in 12040 for CUDA 12.4.
    """

    # A kernel may still be queued, or be part of someone's CUDA graph.
    unloads = False

    def __init__(self, capability: int, index: int | None = None, version: int | None = None) -> None:
        if capability < OLDEST:
            raise ValueError(f"the target is sm_{capability} but must be sm_{OLDEST} or newer")
        self._index = index
        version = version or (max(_DRIVERS) if index is None else driver.version())
        newest = max(ptx for least, ptx in _DRIVERS.items() if least <= version)
        levels = [level for level, ptx in _ARCHITECTURES.items() if level <= capability and ptx <= newest]
        self._architecture = f"sm_{levels[-1]}"
        self._ptx = min(newest, max(_ARCHITECTURES[levels[-1]], _LARGE_PARAMETERS))
        optional = ["large_parameters"] if self._ptx >= _LARGE_PARAMETERS else []
        optional += ["load_hints"] if self._ptx >= _LOAD_HINTS else []
        # The relaxed barrier and `st.async` came with the same PTX as large parameters.
        has_clusters = 90 in levels and self._ptx >= _LARGE_PARAMETERS
        optional += (
            ["clusters"] if has_clusters and (index is None or occupancy.fits_cluster(index, CLUSTER)) else []
        )
        optional += ["early_start"] if 90 in levels and version >= _EARLY_START_DRIVER else []
        self.features = frozenset(["cuda", *(f"sm_{level}" for level in levels), *optional])
        self.name = f"sm_{capability} (PTX {self._ptx / 10}, CUDA {version // 1000}.{version % 1000 // 10})"
        self.identity = f"cuda {llvmlite.__version__} {self.name} {' '.join(optional)}"

    @functools.cached_property
    def _backend(self) -> Backend:
        # A cubin from the disk cache needs no LLVM.
        from fuselet.targets.llvm_backend import Backend

        return Backend("nvptx64-nvidia-cuda", self._architecture, f"+ptx{self._ptx}")

    def compile(self, module: object) -> bytes:
        assert self._index is not None
        return driver.assemble(self._index, self.assembly(module))

    def assembly(self, module: object) -> str:
        return self._backend.assembly(module)

    def load(self, code: bytes, name: str) -> int:
        """The driver's handle for the kernel `name`, which stays valid for the life of the process."""
        assert self._index is not None
        return driver.load(self._index, code, name)
