"""Builds the program that allocates the memory of a plan, and launches its kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import NoReturn

import torch

from fuselet.ir import reals, sizes
from fuselet.ir.dtypes import uint8
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Number
from fuselet.ir.shapes import span
from fuselet.ir.sizes import Size, Symbol
from fuselet.loops.plan import Launch, Plan
from fuselet.runtime import kernels, launching, private
from fuselet.runtime.arena import ALIGNMENT
from fuselet.runtime.instructions import Op, Program
from fuselet.runtime.program import Handle, ObjectBuilder

# Past this, a kernel takes far longer than an allocation, and each temporary is freed as soon as it can be.
_LARGEST_ARENA = 8 << 20


def refuse() -> NoReturn:
    raise OverflowError("fuselet: a kernel's size or parameter is out of range")


def _dependencies(numbers: Iterable[Number]) -> set[Symbol]:
    found: set[Symbol] = set().union(*map(reals.symbols, numbers))
    defined = [symbol.definition for symbol in found if symbol.definition is not None]
    return found | _dependencies(defined) if defined else found


def _room(buffer: Buffer) -> Size:
    return sizes.ceil_div(span(buffer.shape, buffer.strides) * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT


class PlanBuilder(ObjectBuilder):
    def __init__(self, symbols: Sequence[Symbol], device: torch.device, name: str) -> None:
        super().__init__()
        self._device, self._name = device, name
        self._tensors: dict[Buffer, Handle] = {}
        for symbol in symbols:
            self._known[symbol] = self._register()

    def build(
        self, plan: Plan, entries: Sequence[int], outputs: Sequence[Buffer], is_joined: bool | None
    ) -> Program:
        """If it `is_joined`, its temporaries share an arena, and on the CPU its kernels a parallel region.

        That program is for small temporaries and no profiler, and the one for False is for the other calls.
        """
        for guard in plan.shapes.guards:
            self.check(guard)
        namespace, name = private.PROFILING
        profiling = self.lookup(self.constant(namespace), name)
        buffers = {symbol: buffer for buffer, symbol in plan.allocations.items()}
        needs = [_dependencies(launch.params) & buffers.keys() for launch in plan.launches]
        if is_joined is not None:
            temporaries = [
                x for x in buffers if buffers[x] not in outputs and any(x in each for each in needs)
            ]
            *offsets, total = itertools.accumulate((_room(buffers[x]) for x in temporaries), initial=0)
            self.bind_int(self.call(self.constant(int), [profiling]), watched := Symbol("watched"))
            measure = self.evaluate(total + watched.size * (_LARGEST_ARENA + 1))
            self._check_range(measure, 0, _LARGEST_ARENA, is_joined)
        self._commit(refuse, ())
        allocator = self._allocator()
        queue = self._cuda_queue() if self._device.type == "cuda" else None
        # Outputs come first, so that running out of memory for them leaves nothing half written.
        results = [self._allocate(buffer, plan.allocations.get(buffer), allocator) for buffer in outputs]
        if is_joined:
            arena = self._allocate(Buffer(uint8, (total,), (1,)), start := Symbol("arena"), allocator)
            for symbol, offset in zip(temporaries, offsets, strict=True):
                self._known[symbol], self._tensors[buffers[symbol]] = (
                    self.evaluate(start.size + offset),
                    arena,
                )
            if queue is None:
                self._launch_in_turn(plan.launches, entries, profiling, [arena])
                return self._finish(results)
        for launch, entry, needed in zip(plan.launches, entries, needs, strict=True):
            used = [self._allocate(buffers[x], x, allocator) for x in sorted(needed, key=lambda x: x.order)]
            self._launch(launch, entry, profiling, queue, used)
        return self._finish(results)

    def _launch_in_turn(
        self, launches: Sequence[Launch], entries: Sequence[int], profiling: Handle, used: list[Handle]
    ) -> None:
        from fuselet.targets.cpu.kernels import sequence

        words = [
            word
            for launch, entry in zip(launches, entries, strict=True)
            for word in sequence.launch_words(launch.blocks, entry, launch.params)
        ]
        self.constant(entries)  # keeps the kernels loaded
        blocks = 1 + sizes.total(launch.blocks // 2 for launch in launches)
        entry = kernels.entry_point(sequence.SEQUENCE, kernels.target_for(self._device))
        self._launch(Launch(sequence.SEQUENCE, [*words, sequence.END], blocks), entry, profiling, None, used)

    def _allocator(self) -> Handle:
        direct = self.constant(private.allocator(self._device))
        if self._device.type != "cuda" or (count := torch.cuda.device_count()) == 1:
            return direct
        # The direct allocator serves only the current device.
        choices = [private.public_allocator(self._device)] * count
        choices[self._device.index] = private.allocator(self._device)
        return self.call(
            self.constant(choices.__getitem__), [self.call(self.constant(private.current_device))]
        )

    def _cuda_queue(self) -> tuple[int, ...]:
        """Registers with whether kernels start early, the device's context, and torch's stream on it."""
        index, stream = self._device.index, Symbol("stream")
        self.bind_int(self.call(self.constant(private.current_stream), [self.constant(index)]), stream)
        early = "early_start" in kernels.target_for(self._device).features
        return self._integer(int(early)), self._integer(launching.prepare_cuda(index)), self._atom(stream)

    def _allocate(self, buffer: Buffer, symbol: Symbol | None, allocator: Handle) -> Handle:
        if buffer not in self._tensors:
            dims = [self.evaluate(size) for size in (*buffer.shape, *buffer.strides)]
            dtype, address = self.constant(getattr(torch, buffer.dtype.name)), self._register()
            huge = int(self._device.type == "cpu" and launching.MADV_HUGEPAGE != 0)
            self._tensors[buffer] = self._produce(
                Op.ALLOCATE, [allocator], address, allocator, dtype, huge, *dims
            )
            if symbol is not None:
                self._known[symbol] = address
        return self._tensors[buffer]

    def _launch(
        self, launch: Launch, entry: int, profiling: Handle, queue: tuple[int, ...] | None, used: list[Handle]
    ) -> None:
        blocks, params = self.evaluate(launch.blocks), [self.evaluate(param) for param in launch.params]
        self.constant(entry)  # keeps the kernel loaded
        label = f"{launch.kernel.name}[{self._name}]" if self._name else launch.kernel.name
        common = profiling, self.constant(label), blocks, self._integer(entry)
        if queue is None:
            self._use(Op.LAUNCH_CPU, [profiling, *used], *common, *params)
        else:
            self._check_range(blocks, 0, 2**31 - 1)
            threads = self.evaluate(launch.threads)
            self._use(Op.LAUNCH_CUDA, [profiling, *used], *common, threads, *queue, *params)
