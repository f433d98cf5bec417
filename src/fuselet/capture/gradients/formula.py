"""A graph as a function of tensors, which finds kernels for whatever strides they come with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from fuselet import compiler
from fuselet.capture.gradients import large_products
from fuselet.capture.tape import Launches
from fuselet.capture.values.real import is_readable, match_strides, why_foreign
from fuselet.capture.values.strides import contiguous
from fuselet.capture.values.traced import to_torch
from fuselet.ir import graph, rewrite, sizes
from fuselet.ir.graph import Buffer, Graph, Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Size, Symbol
from fuselet.runtime import interpreter, private
from fuselet.runtime.instructions import NO_KEYWORDS
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.program import MISSING, Program, ProgramBuilder

Output = tuple[Node, Shape]
"""A value, and the strides of the tensor to put it in."""


class Formula:
    """Takes `(numbers, *tensors)`, where `numbers` are the values of `symbols`, and gives a tuple of outputs.

    An input that is None takes None, and such an output gives None. An output in `overwrites` is written over
    that input's tensor.
    """

    def __init__(
        self,
        inputs: Sequence[Node | None],
        outputs: Sequence[Output | None],
        symbols: Sequence[Symbol],
        device: torch.device,
        name: str,
        overwrites: Mapping[Node, Node] | None = None,
    ) -> None:
        self._overwrites = overwrites or {}
        self._launcher: Launcher | None = None
        self.outputs, self.symbols, self.device, self.name = outputs, symbols, device, name
        used = set(graph.in_order((output[0] for output in outputs if output), set(inputs).__contains__))
        used.update(self._overwrites.values())
        self.inputs = {
            position: node for position, node in enumerate(inputs, 1) if node is not None and node in used
        }

    def accepts(self, tensor: torch.Tensor, node: Node) -> bool:
        """Whether kernels can read `tensor` as the input `node`."""
        with private.without_function_modes():
            is_expected = tensor.device == self.device and tensor.dtype is to_torch(node.dtype)
            return is_expected and why_foreign(tensor) is None and is_readable(tensor) and not is_dual(tensor)

    def accepts_all(self, args: tuple[Any, ...]) -> bool:
        return all(self.accepts(args[position], node) for position, node in self.inputs.items())

    def call(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """`run`, with a launcher of its own."""
        self._launcher = self._launcher or Launcher(lambda args, _: self.run(args, self._launcher))
        return self._launcher.call(args, NO_KEYWORDS)  # type: ignore[no-any-return]

    def listing(
        self, numbers: Sequence[int], lines: Sequence[str], layouts: Mapping[Node, Shape] | None = None
    ) -> Launches:
        """For `explain`. Inputs are contiguous, unless they have `layouts`."""
        products, outputs = large_products.kernels_only(list(self.inputs.values()), self._computed())
        if products:
            rest = Formula(
                [*self.inputs.values(), *products], [*outputs.items()], self.symbols, self.device, self.name
            )
            return rest.listing(numbers, lines, layouts)
        shapes = Shapes(dict(zip(self.symbols, numbers, strict=True)))
        buffers = {
            position: Buffer(
                x.dtype,
                x.shape,
                (layouts or {}).get(x, contiguous(x.shape)),
                shapes.symbol("p", position << 44).size,
            )
            for position, x in self.inputs.items()
        }
        return Launches(self._reading(buffers), shapes.hints, self.device, lines)

    def run(self, args: tuple[Any, ...], launcher: Launcher | None = None) -> tuple[Any, ...]:
        """Runs kernels on arguments that it accepts, and leaves `launcher` a program for their like."""
        program = self._program(args)
        if (result := interpreter.call(program, args)) is MISSING:
            raise OverflowError("fuse: a size or a number is out of range")
        namespace, name = private.FORWARD_AD_LEVEL
        if launcher and namespace[name] < 0:  # A program cannot tell a dual tensor from a plain one.
            launcher.add(program)
        return result  # type: ignore[no-any-return]

    def _program(self, args: tuple[Any, ...]) -> Program:
        with private.without_function_modes():
            whole, buffers = self._graph(args)
        b, (namespace, name) = ProgramBuilder(), private.FORWARD_AD_LEVEL
        b.check_equals(b.lookup(b.constant(namespace), name), namespace[name])
        numbers = b.item(b.args, 0)
        for position, symbol in enumerate(self.symbols):
            b.bind_int(b.item(numbers, position), symbol)
        handles = {}
        for position, arg in enumerate(args[1:], 1):
            handle = b.item(b.args, position)
            if buffer := buffers.get(position):
                strides = [None if n == 1 else stride for n, stride in zip(buffer.shape, buffer.strides)]
                b.tensor(handle, arg, buffer.shape, strides, buffer.address)
                handles[self.inputs[position]] = handle
            else:
                (b.check_is if arg is None else b.check_is_not)(handle, b.constant(None))
        b.end_guards()
        if large_products.first_products(list(handles), list(self._computed())):
            function = large_products.around_products(
                list(handles), list(self._computed().items()), self._compiled
            )
            results = b.call(b.constant(function), [b.tuple([numbers, *handles.values()])])
            handles.update((node, b.item(results, k)) for k, node in enumerate(self._computed()))
        elif whole.outputs:
            made = b.region(compiler.compile_graph(whole, self.device, self.name), list(handles.values()))
            handles.update(zip((x for x in self._computed() if x not in self._overwrites), made, strict=True))
            handles.update({x: handles[old] for x, old in self._overwrites.items()})
        items = [handles[output[0]] if output else b.constant(None) for output in self.outputs]
        return b.finish(b.tuple(items))

    def _compiled(self, inputs: Sequence[Node], outputs: Sequence[Output]) -> large_products.Function:
        return Formula(inputs, outputs, self.symbols, self.device, self.name).call

    def _graph(self, args: tuple[Any, ...]) -> tuple[Graph, dict[int, Buffer]]:
        """The graph for these arguments' strides, and the buffer of each argument."""
        shapes = Shapes(dict(zip(self.symbols, args[0], strict=True)))
        buffers = {}
        for position, node in self.inputs.items():
            tensor = args[position]
            if list(tensor.shape) != shapes.hint_all(node.shape):
                raise RuntimeError(
                    f"fuse: a tensor saved for backward has shape {list(tensor.shape)}, "
                    f"but had {shapes.hint_all(node.shape)}"
                )
            strides = match_strides(shapes, node.shape, tensor.shape, tensor.stride())
            address = shapes.symbol("p", tensor.data_ptr()).size
            buffers[position] = Buffer(node.dtype, node.shape, strides, address)
        return self._reading(buffers), buffers

    def _reading(self, buffers: Mapping[int, Buffer]) -> Graph:
        reads = {node: graph.read(buffers[position]) for position, node in self.inputs.items()}
        computed = self._computed()
        copies = rewrite.rebuild(computed, reads)
        places = {x: reads[old].attr for x, old in self._overwrites.items()}
        return Graph(
            [(copies[x], places.get(x) or Buffer(x.dtype, x.shape, steps)) for x, steps in computed.items()]
        )

    def _computed(self) -> dict[Node, Shape]:
        """Outputs that are the same node share a tensor, and one that is an input is that tensor."""
        given = set(self.inputs.values())
        return {output[0]: output[1] for output in self.outputs if output and output[0] not in given}


class Renaming:
    """Gives a trace's sizes new symbols. A formula is told their values, so to it none has a definition."""

    def __init__(self, shapes: Shapes, kept: Sequence[Symbol] = ()) -> None:
        self._shapes, self._kept = shapes, set(kept)
        self._new: dict[Symbol, Size] = {}
        self._done: dict[Size, Size] = {}
        self.symbols: list[Symbol] = []

    def __call__(self, size: Size) -> Size:
        if size not in self._done:
            resolved = self._shapes.resolve(size)
            for old in sorted(sizes.symbols(resolved) - self._new.keys() - self._kept, key=lambda s: s.order):
                self.symbols.append(Symbol(old.name, old.lowest))
                self._new[old] = self.symbols[-1].size
            self._done[size] = sizes.substitute(resolved, self._new)
        return self._done[size]

    @property
    def sizes(self) -> Shape:
        """What `symbols` stand for."""
        return tuple(symbol.size for symbol in self._new)


def is_dual(tensor: torch.Tensor) -> bool:
    return forward_ad.unpack_dual(tensor).tangent is not None
