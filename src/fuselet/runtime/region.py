"""A graph that is ready to run, and the programs that its plans become."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import torch

from fuselet.ir import reals, sizes
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Number, Real
from fuselet.ir.sizes import Symbol
from fuselet.loops.plan import Launch, Plan
from fuselet.runtime import interpreter, kernels, launching, private
from fuselet.runtime.instructions import Op, Program
from fuselet.runtime.program import Handle, ObjectBuilder
from fuselet.runtime.program_cache import ProgramCache

Planner = Callable[[dict[Symbol, int]], tuple[Plan, Sequence[int]]]
"""Gives a plan for these values of the symbols, and the loaded entry point of each of its launches."""

MOST_PLANS = 32


class Region:
    """Values of `symbols` in; the `allocated` tensors out. It plans and compiles when it first needs to.

    `numbers` are all the sizes, addresses and scalars that the kernels depend on.
    """

    def __init__(
        self,
        numbers: Iterable[Number],
        allocated: Sequence[Buffer],
        device: torch.device,
        planner: Planner,
        name: str,
    ) -> None:
        distinct = dict.fromkeys(numbers)
        free = frozenset().union(*map(reals.symbols, distinct))
        self.symbols: list[Symbol] = sorted(free, key=lambda symbol: symbol.order)
        self.fallible = [number for number in distinct if isinstance(number, Real)]
        self.allocated, self.device = allocated, device
        self.table = ProgramCache(self._plan_and_run, MOST_PLANS)
        self.table.plan, self._planner, self._name = self._plan, planner, name

    def run(self, values: Mapping[Symbol, int]) -> list[torch.Tensor]:
        """The caller answers for the memory at each address."""
        inputs = tuple(_value(symbol, values) for symbol in self.symbols)
        results = interpreter.dispatch(self.table, inputs)
        return self._plan_and_run(inputs) if results is None else results

    def _plan(self, inputs: tuple[int, ...]) -> Program:
        plan, entries = self._planner(dict(zip(self.symbols, inputs)))
        program = _PlanBuilder(self.symbols, self.device, self._name).build(plan, entries, self.allocated)
        self.table.add(program)
        return program

    def _plan_and_run(self, inputs: tuple[int, ...]) -> list[Any]:
        if (results := interpreter.execute(self._plan(inputs), inputs)) is None:
            _refuse()
        return results


def _value(symbol: Symbol, values: Mapping[Symbol, int]) -> int:
    if symbol in values or symbol.definition is None:
        return values[symbol]
    return sizes.evaluate(symbol.definition, {s: _value(s, values) for s in sizes.symbols(symbol.definition)})


def _refuse() -> NoReturn:
    raise OverflowError("fuselet: a kernel's size or parameter is out of range")


def _dependencies(numbers: Iterable[Number]) -> set[Symbol]:
    found: set[Symbol] = set().union(*map(reals.symbols, numbers))
    defined = [symbol.definition for symbol in found if symbol.definition is not None]
    return found | _dependencies(defined) if defined else found


class _PlanBuilder(ObjectBuilder):
    def __init__(self, symbols: Sequence[Symbol], device: torch.device, name: str) -> None:
        super().__init__()
        self._device, self._name = device, name
        self._tensors: dict[Buffer, Handle] = {}
        for symbol in symbols:
            self._known[symbol] = self._register()

    def build(self, plan: Plan, entries: Sequence[int], outputs: Sequence[Buffer]) -> Program:
        for guard in plan.shapes.guards:
            self.check(guard)
        self._commit(_refuse, ())
        allocator = self._allocator()
        namespace, name = private.PROFILING
        profiling = self.lookup(self.constant(namespace), name)
        queue = self._cuda_queue() if self._device.type == "cuda" else None
        buffers = {symbol: buffer for buffer, symbol in plan.allocations.items()}
        # Outputs come first, so that running out of memory for them leaves nothing half written.
        results = [self._allocate(buffer, plan.allocations.get(buffer), allocator) for buffer in outputs]
        for launch, entry in zip(plan.launches, entries, strict=True):
            needed = sorted(_dependencies(launch.params) & buffers.keys(), key=lambda symbol: symbol.order)
            used = [self._allocate(buffers[symbol], symbol, allocator) for symbol in needed]
            self._launch(launch, entry, profiling, queue, used)
        return self._finish(results)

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
