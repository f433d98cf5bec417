"""The layouts of torch calls' results, in terms of their operands'.

Up to a function's first effect, a replay reads each result's layout, and misses if a guard fails on it. After
that it cannot start over, so every guard must be settled beforehand, on layouts that are predicted here.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from fuselet.capture import trees
from fuselet.capture.symbolic import Numbers
from fuselet.capture.tape import CallStep, Construct, Tape
from fuselet.capture.values.real import RealTensor, dense_like
from fuselet.ir import graph
from fuselet.ir.reals import Real
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Polynomial, Shape

_DATA_DEPENDENT = re.compile(
    r"nonzero|argwhere|^where$|masked_select|unique|repeat_interleave|bincount|one_hot|ctc|"
    r"range$|tensor_split|_pack(ed|_padded)"
)


def _linear(shapes: Shapes, x: Shape, weight: Any, *_: Any, **__: Any) -> Shape:
    """A packed weight is a named tuple that starts with its number of outputs."""
    return (*x[:-1], *(weight.args[0][:1] if isinstance(weight, Construct) else weight[:-1]))


def _matmul(shapes: Shapes, a: Shape, b: Shape) -> Shape:
    return (*graph.broadcast_shape([a[:-2], b[:-2]]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _attention(shapes: Shapes, query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> Shape:
    return (*graph.broadcast_shape([query[:-2], key[:-2], value[:-2]]), query[-2], value[-1])


def _windows(shapes: Shapes, lengths: Shape, *settings: Any) -> Shape:
    """`settings` are the kernel's size, the stride, the padding and the dilation, for each dim or for all."""
    kernel, *rest = (list(each) if isinstance(each, Sequence) else [each] for each in settings)
    columns = [
        each * (len(lengths) // len(each)) for each in (kernel, *([*map(shapes.pin, each)] for each in rest))
    ]
    return tuple(
        shapes.dimension((n + 2 * p - d * (k - 1) - 1) // s + 1) for n, k, s, p, d in zip(lengths, *columns)
    )


def _convolution(
    shapes: Shapes,
    x: Shape,
    weight: Shape,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Shape:
    lengths = x[2 - len(weight) :]
    if padding != "same":
        lengths = _windows(
            shapes, lengths, weight[2:], stride, 0 if padding == "valid" else padding, dilation
        )
    return (*x[: 1 - len(weight)], weight[0], *lengths)


def _max_pool(
    count: int,
    shapes: Shapes,
    x: Shape,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Shape | None:
    lengths = _windows(shapes, x[-count:], kernel_size, stride or kernel_size, padding, dilation)
    return None if ceil_mode else (*x[:-count], *lengths)


def _average_pool(
    count: int,
    shapes: Shapes,
    x: Shape,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    *_: Any,
) -> Shape | None:
    return _max_pool(count, shapes, x, kernel_size, stride, padding, 1, ceil_mode)


def _adaptive_pool(count: int, shapes: Shapes, x: Shape, size: Any) -> Shape:
    wanted = size if isinstance(size, Sequence) else [size] * count
    return (*x[:-count], *(n if m is None else shapes.dimension(m) for n, m in zip(x[-count:], wanted)))


def _multi_head(shapes: Shapes, query: Shape, *_: Any, need_weights: bool = True, **__: Any) -> Shape | None:
    return None if need_weights else query


_RULES: dict[str, Callable[..., Shape | None]] = {
    **{f"max_pool{n}d": functools.partial(_max_pool, n) for n in (1, 2, 3)},
    **{f"avg_pool{n}d": functools.partial(_average_pool, n) for n in (1, 2, 3)},
    **{f"adaptive_avg_pool{n}d": functools.partial(_adaptive_pool, n) for n in (1, 2, 3)},
    "multi_head_attention_forward": _multi_head,
    **dict.fromkeys(["linear", "adapted_linear"], _linear),
    **dict.fromkeys(["matmul", "__matmul__", "mm", "bmm", "mv"], _matmul),
    **dict.fromkeys(["addmm", "baddbmm"], lambda shapes, _, a, b, **__: _matmul(shapes, a, b)),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution),
    "scaled_dot_product_attention": _attention,
    "embedding": lambda shapes, a, b, *_, **__: (*a, b[-1]),
    "cross_entropy": lambda shapes, x, *_, reduction="mean", **__: (
        x[:1] + x[2:] if reduction == "none" else ()
    ),
    **dict.fromkeys(
        ["cumsum", "tril", "triu", "batch_norm", "sort", "argsort"], lambda shapes, x, *_, **__: x
    ),
}
_ALWAYS_CONTIGUOUS = ("linear", "adapted_linear", "embedding")


def _may_be_a_size(known: RealTensor) -> bool:
    dtype = known.kind.dtype
    return known.kind.ndim == 0 and not (dtype.is_floating_point or dtype.is_complex)


class ShapeInference:
    """For the results of one call. With `guesses`, one that has an operand's shape is taken to follow it."""

    def __init__(self, tape: Tape, numbers: Numbers, step: CallStep, name: str, guesses: bool) -> None:
        self._tape, self._numbers, self._name, self._guesses = tape, numbers, name, guesses
        self._arguments = tuple(step.args), dict(step.kwargs)
        self.operands = [leaf for leaf in trees.leaves(self._arguments) if isinstance(leaf, RealTensor)]

    def __call__(self, known: RealTensor) -> None:
        lengths, steps = known.example
        shape = self._by_rule(lengths) if self._name in _RULES else self._by_guess(lengths)
        if shape is not None:
            strides = dense_like(shape, steps)
            expected = self._tape.shapes.hint_all(strides)
            if all(n < 2 or a == b for n, a, b in zip(lengths, steps, expected, strict=True)):
                known.shape, known.strides = shape, strides
                known.needs_conforming = self._name in _RULES and self._name not in _ALWAYS_CONTIGUOUS
                return
        self.pin()
        known.shape, known.strides = known.example

    def pin(self) -> None:
        """Fixes all that the call's results can depend on, but for the data."""
        if self._depends_on_data():
            self._tape.forbid_replay(f"after an effect, {self._name} gives a shape that depends on data")
        for leaf in trees.leaves(self._arguments):
            if isinstance(leaf, RealTensor):
                leaf.pin(self._tape.shapes)
            elif isinstance(leaf, Polynomial | Real):
                self._numbers.pin(leaf)

    def _depends_on_data(self) -> bool:
        if self._name == "__getitem__":
            index = self._arguments[0][1]
            bounds = [part for part in (index if type(index) is tuple else [index]) if type(part) is slice]
            has_mask = any(x.kind.dtype.itemsize == 1 for x in self.operands[1:])
            return has_mask or any(isinstance(bound, RealTensor) for bound in trees.leaves(bounds))
        # Torch takes a 0-dim integer tensor wherever it takes a size.
        has_size = any(_may_be_a_size(x) for x in self.operands)
        return has_size or bool(self.operands and _DATA_DEPENDENT.search(self._name))

    def _by_rule(self, lengths: Sequence[int]) -> Shape | None:
        shapes = self._tape.shapes
        args, kwargs = trees.map_leaves(
            lambda x: x.shape if isinstance(x, RealTensor) else x, self._arguments
        )
        try:
            shape = _RULES[self._name](shapes, *args, **kwargs)
        except (TypeError, IndexError, AttributeError):
            return None  # A spelling that the rule does not know.
        return shape if shape is not None and shapes.hint_all(shape) == list(lengths) else None

    def _by_guess(self, lengths: Sequence[int]) -> Shape | None:
        alike = (x.shape for x in self.operands if x.example[0] == lengths)
        return next(alike, None) if self._guesses else None
