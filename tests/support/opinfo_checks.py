"""Compares one call of a fused function with eager, and says what differs instead of asserting.

Single IEEE operations must give eager's bits on the CPU. Any other float passes if it is close to eager's, or
at least as near as eager's to what eager gives in float64: eager rounds between the steps of some ops.
A gradient is a sum of terms that may cancel, so it may also be off by the tolerance of its typical element.
"""

import functools
import itertools
from collections import Counter
from dataclasses import dataclass, field

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import fuselet
from checks import copy_arguments

# Those of `torch.testing.assert_close`.
TOLERANCES = {
    torch.float16: {"rtol": 1e-3, "atol": 1e-5},
    torch.bfloat16: {"rtol": 1.6e-2, "atol": 1e-5},
    torch.float32: {"rtol": 1.3e-6, "atol": 1e-5},
    torch.float64: {"rtol": 1e-7, "atol": 1e-7},
}


@dataclass
class Tally:
    fused: int = 0
    refused: int = 0
    left: Counter = field(default_factory=Counter)
    wrong: list = field(default_factory=list)

    @property
    def calls(self):
        return self.fused + self.left.total()


def tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def differences(fused, fn, arguments, *, values="close", order=1):
    """`order` is that of the highest gradients to compare.

    `values` is "exact", "close" or None; or "poles", which takes an infinity where eager's value is huge.
    """
    expected_form, expected = observe(fn, copy_arguments(arguments), order)
    form, actual = observe(fused, copy_arguments(arguments), order)
    if form != expected_form:
        yield f"layout and aliasing {form}, not {expected_form}"

    @functools.cache
    def precise():
        try:
            return observe(fn, _in_float64(arguments), order)[1]
        except RuntimeError:
            return {}

    for name in expected if values else ():
        got, wanted = actual.get(name), expected[name]
        if name.startswith("second"):
            got, wanted = _zeros_if_none(got, wanted), _zeros_if_none(wanted, got)
        standard = "gradient" if "gradient" in name and values != "poles" else values
        if problem := _mismatch(got, wanted, standard, lambda name=name: precise().get(name)):
            yield f"{name}: {problem}"


def error_difference(fused, arguments, error, order):
    """None if `fused` raises the same type of error as eager did."""
    try:
        observe(fused, copy_arguments(arguments), order)
    except Exception as own:
        return None if type(own) is type(error) else f"raised {own!r}, not {error!r}"
    return f"did not raise {error!r}"


def observe(fn, arguments, order):
    """The form of the results; and by name the results, the arguments afterwards and the gradients."""
    args, kwargs = arguments
    outputs, given = tree_leaves(fn(*args, **kwargs)), tensors(arguments)
    leaves = [x for x in given if x.requires_grad]
    incoming, first = _pull_back(outputs, leaves, create_graph=order > 1)
    second = _pull_back(first, leaves + incoming)[1] if order > 1 else []
    everything = given + tensors(outputs)
    storages = [x.untyped_storage()._cdata if x.layout == torch.strided else id(x) for x in everything]
    objects = [id(x) for x in everything]
    form = [*map(_layout, tensors(outputs)), [*map(storages.index, storages)], [*map(objects.index, objects)]]
    groups = {"output": outputs, "argument": given, "gradient": first, "second gradient": second}
    return form, {f"{kind} {k}": x for kind, group in groups.items() for k, x in enumerate(group)}


def _pull_back(outputs, leaves, create_graph=False):
    ends = {k: y for k, y in enumerate(outputs) if isinstance(y, torch.Tensor) and y.requires_grad}
    if not ends or not leaves:
        return [], [None] * len(leaves)
    incoming = [_cotangent(y, k).requires_grad_(create_graph) for k, y in ends.items()]
    found = torch.autograd.grad(
        [*ends.values()], leaves, incoming, allow_unused=True, create_graph=create_graph
    )
    return incoming, found


def _cotangent(y, seed):
    """Exact in every float type, so that the float64 run gets the same one."""
    return (torch.randint(-64, 64, y.shape, generator=torch.Generator().manual_seed(seed)) / 32).to(
        y.detach()
    )


def _layout(y):
    strides = [stride for size, stride in zip(y.shape, y.stride()) if size > 1 and y.numel()]
    return type(y), y.dtype, y.shape, y.device, y.requires_grad, strides


def _in_float64(arguments):
    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    arguments = tree_map_only(torch.Tensor, widen, copy_arguments(arguments))
    return tree_map_only(torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, arguments)


def _zeros_if_none(x, other):
    return torch.zeros_like(other) if x is None and other is not None else x


def _close(actual, expected):
    return torch.isclose(actual.double(), expected.double(), equal_nan=True, **TOLERANCES[actual.dtype])


def _mismatch(actual, expected, standard, precise):
    if not isinstance(expected, torch.Tensor) or not isinstance(actual, torch.Tensor):
        return None if type(actual) is type(expected) and actual == expected else f"{actual}, not {expected}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    if not actual.is_floating_point():
        good = actual == expected
    elif standard == "exact":
        good = (actual == expected) & (actual.signbit() == expected.signbit())
        good |= actual.isnan() & expected.isnan()
    else:
        good = _close(actual, expected)
        if standard == "poles":
            good |= ~actual.isfinite() & ~(expected.abs() < 1e11)
        if not good.all() and (reference := precise()) is not None:
            reference = reference.detach().cpu()
            good |= _close(actual, reference.to(actual.dtype))
            error = (actual - reference).abs()
            good |= (error <= (expected - reference).abs()) & expected.isfinite()
            if standard == "gradient":
                sizes = reference.abs().nan_to_num(0, 0)
                good |= error <= 2 * TOLERANCES[actual.dtype]["rtol"] * (sizes + sizes.mean())
    if good.all():
        return None
    got, wanted = (x[~good][:3].tolist() for x in (actual, expected))
    return f"{int((~good).sum())} of {good.numel()}: {got}, not {wanted}"


class Checker:
    """Checks calls of one op. Neighbouring calls share a fused function, which tries its guards too."""

    CALLS_A_FUNCTION = 4

    def __init__(self, values, order):
        self.values, self.order, self.tally = values, order, Tally()
        self._fused = {}

    def check(self, fn, arguments):
        problems = dict.fromkeys(self._problems(fn, arguments))
        if problems:
            shown = tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}{x.stride()}", arguments)
            self.tally.wrong += [f"{getattr(fn, '__name__', '')}{shown}: {problem}" for problem in problems]

    def _problems(self, fn, arguments):
        order, error = self._eager_outcome(fn, arguments)
        if error:
            self.tally.refused += 1
            yield from filter(None, [error_difference(_fuse(fn, strict=False), arguments, error, order)])
            return
        fused = next(self._fused.setdefault(fn, self._shared_functions(fn)))
        try:
            # The first call traces, and the second replays.
            for highest in (1, order):
                yield from differences(fused, fn, arguments, values=self.values, order=highest)
        except fuselet.NotFusable as reason:
            self.tally.left[str(reason)] += 1
        except Exception as crash:
            yield f"raised {crash!r}"
        else:
            self.tally.fused += 1

    def _eager_outcome(self, fn, arguments):
        """The highest order of gradients that eager gives here, or else its error."""
        is_precise = all(x.itemsize >= 4 for x in tensors(arguments) if x.requires_grad)
        for order in range(self.order if is_precise else 1, 0, -1):
            try:
                observe(fn, copy_arguments(arguments), order)
            except Exception as error:
                failure = error
            else:
                return order, None
        return 1, failure

    def _shared_functions(self, fn):
        while True:
            yield from itertools.repeat(_fuse(fn, strict=True), self.CALLS_A_FUNCTION)


def _fuse(fn, strict):
    return fuselet.fuse(lambda *args, **kwargs: fn(*args, **kwargs), strict=strict)
