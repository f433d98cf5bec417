"""From a library op's arguments to a guarded program around kernels with a hand-made schedule.

    def scaled(x, factor, *, out=None):
        if is_dynamo_compiling():
            return _formula(x, factor, out)
        return _SCALED.launcher.call((x, factor, out), NO_KEYWORDS)

    def _record(call):
        x, factor, out = call.values
        if call.needs_gradient:
            return call.delegate(_Scaled.apply)
        y = dense(x.dtype, x.shape)
        return call.launch(partial(_plan, x, factor, y), [x, factor], [y])[0]

    _SCALED = Operator(scaled, _check, _formula, _record)

A call that matches a program runs no Python of the op's, so whatever `_check` demands of sizes and numbers,
`_record` must assume again through `call.shapes`. Types, dtypes, devices and ranks are always guarded.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuselet import compiler, config, counters
from fuselet.ir import reals, sizes
from fuselet.ir.dtypes import TENSOR_DTYPES, DType
from fuselet.ir.graph import Buffer
from fuselet.ir.reals import Number
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size, Symbol
from fuselet.ops import overlap
from fuselet.runtime import interpreter, launching
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.private.tensors import is_plain
from fuselet.runtime.program import MISSING, Handle, Program, ProgramBuilder, ThreadModes

DTYPES = {getattr(torch, dtype.name): dtype for dtype in TENSOR_DTYPES}

Planner = tuple[compiler.PlanFor, dict[Symbol, int], torch.device]


class Operator:
    """`check` and `formula` take the arguments of `public`, all by position, as `launcher.call` does.

    `check` raises on bad ones. `formula` is the op in plain torch, for calls that kernels cannot serve.
    """

    def __init__(
        self,
        public: Callable[..., Any],
        check: Callable[..., object],
        formula: Callable[..., Any],
        record: Callable[[Recording], Handle],
    ) -> None:
        self._public, self._check, self._formula, self._record = public, check, formula, record
        self.name = public.__name__
        self.launcher = Launcher(self._miss)
        self.describe_for(public)

    def describe_for(self, function: Callable[..., Any]) -> None:
        """Lets `explain` list the kernels of `function`, which passes its arguments on to this op."""

        def planners(*args: Any, **kwargs: Any) -> list[Planner]:
            bound = inspect.signature(function).bind(*args, **kwargs)
            bound.apply_defaults()
            given = [*bound.arguments.values()]
            return self._planners((*given, *(p.default for p in self._parameters()[len(given) :])))

        vars(function)["planners"] = planners

    def _planners(self, args: tuple[Any, ...]) -> list[Planner]:
        if not all(_kernels_can_use(arg) for arg in args if isinstance(arg, Tensor)):
            return []
        call = Recording(
            self.name, self._parameters(), args, ThreadModes.current()._replace(grad_enabled=False)
        )
        self._record(call)
        return call.planners

    def _miss(self, args: tuple[Any, ...], _: dict[str, Any]) -> Any:
        state = ThreadModes.current()
        tensors = [arg for arg in args if isinstance(arg, Tensor)]
        watched = not all(isinstance(mode, torch.device) for mode in state.function_modes)
        if watched and torch.overrides.has_torch_function(tensors):
            return self._show_to_mode(args, tensors)
        self._check(*args)
        self._check_storages(args)
        if state.intercepted or not all(map(_kernels_can_use, tensors)):
            counters.count("fallbacks")
            return self._formula(*args)
        call = Recording(self.name, self._parameters(), args, state)
        program = call.finish(self._record(call))
        result = interpreter.call(program, args)
        assert result is not MISSING, f"{self.name}: a program refused the call that it was made from"
        self.launcher.add(program)
        return result

    def _check_storages(self, args: tuple[Any, ...]) -> None:
        """Torch's own products do not check this, so it comes before the formula too."""
        for position, x in enumerate(args):
            has_memory = type(x) in (Tensor, torch.nn.Parameter) and (x.is_cpu or x.is_cuda) and is_plain(x)
            if has_memory and not launching.covers(x, x.shape, x.stride()):
                raise RuntimeError(
                    f"{self.name}: the storage of {self._parameters()[position].name} has "
                    f"{x.untyped_storage().nbytes()} bytes, too few for its shape {tuple(x.shape)}"
                )

    def _parameters(self) -> list[inspect.Parameter]:
        return [*inspect.signature(self._public).parameters.values()]

    def _show_to_mode(self, args: tuple[Any, ...], tensors: list[Tensor]) -> Any:
        """A tracer sees the op as one call, and can replay it whole."""
        keywords = {p.name: arg for p, arg in zip(self._parameters(), args) if p.kind is p.KEYWORD_ONLY}
        positional = args[: len(args) - len(keywords)]
        return torch.overrides.handle_torch_function(self._public, tensors, *positional, **keywords)


def _kernels_can_use(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and x.dtype in DTYPES
        and compiler.unsupported(x.device) is None
        and x.device.type not in config.disabled_devices()
        and is_plain(x)
        and x.data_ptr() % x.itemsize == 0
    )


class Recording:
    """One call, on its way to a program that serves all like it.

    `values` has a `Buffer` for each tensor among `args`, a `Size` for each int and a `Real` for each float.
    None and bools stand for themselves. Of anything else only the type is guarded. A stride that is symbolic
    here may be 1 in a later call.
    """

    def __init__(
        self, op: str, parameters: Sequence[inspect.Parameter], args: tuple[Any, ...], state: ThreadModes
    ) -> None:
        self.args, self.state, self.shapes = args, state, Shapes()
        self.builder = ProgramBuilder()
        self.handles = [self.builder.item(self.builder.args, position) for position in range(len(args))]
        self._op, self._names = op, [parameter.name for parameter in parameters]
        self.values: list[Any] = [self._describe(position) for position in range(len(args))]
        self.builder.check_state(state)
        self._written: list[Handle] = []
        self.planners: list[Planner] = []

    @property
    def tensors(self) -> dict[int, Tensor]:
        """The tensor arguments, by position."""
        return {position: arg for position, arg in enumerate(self.args) if isinstance(arg, Tensor)}

    @property
    def needs_gradient(self) -> bool:
        return self.state.grad_enabled and any(x.requires_grad for x in self.tensors.values())

    def delegate(self, function: Callable[..., Any], positions: Iterable[int] | None = None) -> Handle:
        """Has the program call `function` on the arguments at `positions`, or else on all."""
        self._end_guards()
        handles = self.handles if positions is None else [self.handles[position] for position in positions]
        return self.builder.call(self.builder.constant(function), handles)

    def writes(self, position: int) -> Handle:
        """Declares that kernels write this argument, which must overlap neither itself nor another."""
        others = {self._names[at]: at for at in self.tensors if at != position}
        written, name = self.values[position], self._names[position]

        def refuse_overlap(*args: Tensor) -> None:
            inputs = {other: args[at] for other, at in others.items()}
            overlap.refuse(self._op, name, args[position], inputs)

        spans = [_span(self.values[at]) for at in others.values()]
        start, stop = self.shapes.hint_all(_span(written))
        clear = all(end <= start or stop <= begin for begin, end in map(self.shapes.hint_all, spans))
        if clear and self._is_nested(written):
            self.builder.check_apart([_span(written)], spans)
        else:
            self.delegate(refuse_overlap)
        self._written.append(self.handles[position])
        return self.handles[position]

    def launch(
        self, plan_for: compiler.PlanFor, uses: Iterable[Buffer | Number | None], allocated: list[Buffer]
    ) -> list[Handle]:
        """Runs the plans of `plan_for`, whose symbols are all in `uses`. Gives the `allocated` tensors."""
        numbers: list[Number] = []
        for used in (*uses, *allocated):
            if isinstance(used, Buffer):
                numbers += (*used.shape, *used.strides, 0 if used.address is None else used.address)
            elif used is not None:
                numbers.append(used)
        device = next(iter(self.tensors.values())).device
        self._end_guards()
        self.planners.append((plan_for, self.shapes.hints, device))
        results = self.builder.region(compiler.compile_plans(plan_for, numbers, allocated, device))
        for handle in self._written:
            self.builder.call(self.builder.constant(torch.autograd.graph.increment_version), [handle])
        return results

    def finish(self, result: Handle) -> Program:
        return self.builder.finish(result)

    def _end_guards(self) -> None:
        for guard in self.shapes.guards:
            self.builder.check(guard)

    def _is_nested(self, buffer: Buffer) -> bool:
        """Whether each dim steps over all the finer ones, so that no two elements share an address."""
        reach: Size = 1
        for size, stride in sorted(zip(buffer.shape, buffer.strides), key=lambda d: self.shapes.hint(d[1])):
            if size != 1 and not self.shapes.at_least(stride, reach):
                return False
            reach += (size - 1) * stride
        return True

    def _describe(self, position: int) -> Any:
        arg, handle = self.args[position], self.handles[position]
        if isinstance(arg, Tensor):
            return self._buffer(position)
        if type(arg) is int and abs(arg) < 2**63:
            number = self.shapes.symbol("n", arg)
            self.builder.bind_int(handle, number)
            return number.size
        if type(arg) is float:
            bits = self.shapes.symbol("bits", reals.to_bits(arg))
            self.builder.bind_float(handle, bits)
            return reals.real("bits", bits.size)
        if arg is None or type(arg) in (bool, int):
            self.builder.check_equals(handle, arg)
        else:
            self.builder.check_type(handle, type(arg))
        return arg

    def _buffer(self, position: int) -> Buffer:
        """Sizes of 0 and 1 are literal, as is a stride of 1. A dim of one element gets the stride 0."""
        x, symbol = self.args[position], self.shapes.symbol
        shape = tuple(size if size < 2 else symbol("size", size, 2).size for size in x.shape)
        strides = [
            None if size < 2 else 1 if stride == 1 else symbol("stride", stride).size
            for size, stride in zip(x.shape, x.stride())
        ]
        address = symbol("address", x.data_ptr())
        self.builder.tensor(self.handles[position], x, shape, strides, address)
        return Buffer(DTYPES[x.dtype], shape, tuple(0 if s is None else s for s in strides), address.size)


def dense(dtype: DType, shape: Shape) -> Buffer:
    """A contiguous tensor for a region to allocate."""
    lengths = [1 if size == 0 else size for size in shape]
    return Buffer(dtype, shape, tuple(sizes.product(lengths[dim + 1 :]) for dim in range(len(shape))))


def _span(buffer: Buffer) -> tuple[Size, Size]:
    assert buffer.address is not None
    if 0 in buffer.shape:
        return 0, 0
    last = sizes.total((size - 1) * stride for size, stride in zip(buffer.shape, buffer.strides))
    return buffer.address, buffer.address + (last + 1) * buffer.dtype.itemsize
