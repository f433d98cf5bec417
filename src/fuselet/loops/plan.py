"""Plans: the memory to allocate and the kernels to launch, in terms of symbols."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from fuselet.ir import sizes
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Number
from fuselet.ir.rewrite import map_sizes
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size, Symbol
from fuselet.records import NamedTuple


class Kernel(NamedTuple):
    """`key` is everything that the code depends on, with a `repr` that is the same in every process.

    `emit()` builds the LLVM module, whose entry point is `name`. It runs only when no cache has the key.
    """

    name: str
    key: object
    emit: Callable[[], Any]
    description: str = ""


class Launch(NamedTuple):
    """One run of a kernel. Each parameter is 64 bits: an integer, an address or a float64.

    On the CPU the entry point is `void(i64* params)`, with the thread count in `params[0]` and the parameters
    after it; `blocks` is the most threads that the work pays for. On CUDA the entry point takes the
    parameters one by one, on a grid of `blocks` blocks of `threads` threads. No blocks means no launch.
    """

    kernel: Kernel
    params: list[Number]
    blocks: Size
    threads: Size = 1


class Plan:
    """Valid for any values of the graph's symbols that meet `shapes.guards`.

    A symbol of the plan's own has a `definition`, or is the address of one of the `allocations`, which are
    64-byte aligned. Those that are not among the graph's outputs are freed after their last launch.
    """

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.allocations: dict[Buffer, Symbol] = {}
        self.launches: list[Launch] = []

    def placed(self, buffer: Buffer, *, resolves: bool = True) -> Buffer:
        """`buffer` with an address, which is that of a new allocation if it had none."""
        if buffer.address is None:
            address = self.allocations[buffer] = self.shapes.symbol("memory", 0)
            buffer = Buffer(buffer.dtype, buffer.shape, buffer.strides, address.size)
        return map_sizes(self.shapes.resolve, buffer) if resolves else buffer

    def is_aligned(self, address: Size, nbytes: int) -> bool:
        fresh: dict[Symbol, Size] = dict.fromkeys(self.allocations.values(), 0)
        return self.shapes.divisible(sizes.substitute(address, fresh), nbytes)
