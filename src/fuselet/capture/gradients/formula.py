"""A graph as a function of tensors, which finds kernels for whatever strides they come with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from fuselet import compiler
from fuselet.capture.tensors.known import is_readable, match_strides, why_foreign
from fuselet.ir import graph, rewrite
from fuselet.ir.graph import Buffer, Graph, Node
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Shape, Symbol
from fuselet.runtime import private
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.program import MISSING, ProgramBuilder

Output = tuple[Node, Shape]
"""A value, and the strides of the tensor to put it in."""

NO_KEYWORDS: dict[str, Any] = {}


class Formula:
    """`launcher.call((numbers, *tensors), NO_KEYWORDS)` gives a tuple with an item for each output.

    `numbers` are the values of `symbols`. An input that is None is ignored, and such an output gives None.
    `otherwise` takes the same tuple of arguments, when kernels cannot read one of the tensors.
    """

    def __init__(
        self,
        inputs: Sequence[Node | None],
        outputs: Sequence[Output | None],
        symbols: Sequence[Symbol],
        device: torch.device,
        otherwise: Callable[[Formula, tuple[Any, ...]], tuple[Any, ...]],
        name: str,
    ) -> None:
        self.name = name
        self.outputs, self.symbols, self.device, self._otherwise = outputs, symbols, device, otherwise
        used = set(graph.in_order((output[0] for output in outputs if output), set(inputs).__contains__))
        self.inputs = {
            position: node for position, node in enumerate(inputs, 1) if node is not None and node in used
        }
        self.launcher = Launcher(self._miss)

    def graph(self, args: tuple[Any, ...]) -> tuple[Graph, Shapes, dict[int, Buffer]]:
        """The graph for these arguments, the values of its symbols, and the buffer of each argument."""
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
        reads = {node: graph.read(buffers[position]) for position, node in self.inputs.items()}
        computed = self._computed()
        copies = rewrite.rebuild(computed, reads)
        written = [
            (copies[node], Buffer(node.dtype, node.shape, strides)) for node, strides in computed.items()
        ]
        return Graph(written), shapes, buffers

    def accepts(self, tensor: torch.Tensor, node: Node) -> bool:
        is_expected = tensor.device == self.device and tensor.dtype is getattr(torch, node.dtype.name)
        return is_expected and why_foreign(tensor) is None and is_readable(tensor)

    def _computed(self) -> dict[Node, Shape]:
        """Outputs that are the same node share a tensor, and one that is an input is that tensor."""
        given = set(self.inputs.values())
        return {output[0]: output[1] for output in self.outputs if output and output[0] not in given}

    def _miss(self, args: tuple[Any, ...], _: dict[str, Any]) -> Any:
        namespace, name = private.FORWARD_AD_LEVEL
        with private.without_function_modes():
            is_accepted = all(self.accepts(args[position], node) for position, node in self.inputs.items())
        if not is_accepted or (namespace[name] >= 0 and any(map(is_dual, args))):
            return self._otherwise(self, args)

        with private.without_function_modes():
            whole, _shapes, buffers = self.graph(args)
        b = ProgramBuilder()
        b.check_equals(b.lookup(b.constant(namespace), name), namespace[name])
        numbers = b.item(b.args, 0)
        for position, symbol in enumerate(self.symbols):
            b.bind_int(b.item(numbers, position), symbol)
        handles = {}
        for position, buffer in buffers.items():
            handle = handles[self.inputs[position]] = b.item(b.args, position)
            strides = [None if size == 1 else stride for size, stride in zip(buffer.shape, buffer.strides)]
            b.tensor(handle, args[position], buffer.shape, strides, buffer.address)
        b.end_guards()
        if whole.outputs:
            results = b.region(compiler.compile_graph(whole, self.device, self.name), list(handles.values()))
            handles.update(zip(self._computed(), results, strict=True))
        items = [handles[output[0]] if output else b.constant(None) for output in self.outputs]
        program = b.finish(b.tuple(items))
        if (result := program.run(args, NO_KEYWORDS)) is MISSING:
            raise OverflowError("fuse: a size or a number is out of range")
        if namespace[name] < 0:
            self.launcher.add(program)
        return result


def is_dual(value: object) -> bool:
    return isinstance(value, torch.Tensor) and forward_ad.unpack_dual(value).tangent is not None
