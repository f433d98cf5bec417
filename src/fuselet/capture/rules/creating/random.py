"""Random ops. An element's number is a function of the call's key and its own flat index.

So the threads' shares do not matter, and a backward kernel makes a dropout mask again instead of reading it.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fuselet.capture.rules.call import Call
from fuselet.capture.rules.creating.conversions import fill_with
from fuselet.capture.rules.creating.creation import like, of_size
from fuselet.capture.rules.registry import bare_rule, rule
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir import graph
from fuselet.ir.dtypes import DType, float16, float32, float64
from fuselet.ir.graph import Node, where
from fuselet.ir.sizes import Shape, product
from fuselet.passes.autodiff import with_zero_gradient


def _draw(op: str, call: Call, shape: Shape, device: torch.device) -> Node:
    return call.scope.seed(device).apply(op, graph.iota((product(shape),), 0).reshape(shape))


def _fraction(bits: Node, shift: int, width: int, dtype: DType) -> Node:
    """A field of `bits` as a number in [0, 1)."""
    return (bits.apply("shr", shift) & ((1 << width) - 1)).cast(dtype) * 2.0**-width


def uniform(call: Call, shape: Shape, dtype: DType, device: torch.device) -> Node:
    require(dtype.is_float, "random numbers that are not floats")
    if dtype is float64:
        return _fraction(_draw("random_bits", call, shape, device), 0, 53, dtype)
    value = _draw("random_uniform", call, shape, device)
    if dtype is float32:
        return value
    # Cut to the bits that the type holds: rounding could reach 1.
    steps = 2.0 ** (dtype.mantissa_bits + 1)
    return ((value * steps).apply("floor") * (1 / steps)).cast(dtype)


def normal(call: Call, shape: Shape, dtype: DType, device: torch.device) -> Node:
    """The Box-Muller transform."""
    require(dtype.is_float, "random numbers that are not floats")
    if dtype is float64:
        far, turn = 1 - uniform(call, shape, dtype, device), uniform(call, shape, dtype, device)
    else:
        bits = _draw("random_bits", call, shape, device)
        far, turn = _fraction(bits, 24, 31, float32) + 2.0**-32, _fraction(bits, 0, 24, float32)
    return ((far.apply("log") * -2).apply("sqrt") * ((turn - 0.5) * (2 * math.pi)).apply("cos")).cast(dtype)


for _name, _make in {"rand": uniform, "randn": normal}.items():
    bare_rule(_name)(partial(of_size, _make))
    bare_rule(f"{_name}_like")(partial(like, _make))


def _chance(call: Call, p: Any, shape: Shape) -> Node:
    """True with probability `p`."""
    if isinstance(p, Traced):
        require(p.dtype.is_float, "probabilities that are not floats")
        chance = call.expand(p.node.detach().widen(), shape)
        error = RuntimeError("Expected p_in >= 0 && p_in <= 1 to be true, but got false.")
        call.scope.raise_if(~((chance >= 0) & (chance <= 1)), error)
    else:
        require(call.compare("le", 0, p) and call.compare("le", p, 1), "a probability outside [0, 1]")
        chance = call.value(p, float32)
    return uniform(call, shape, chance.dtype, call.device) < chance


@bare_rule("bernoulli")
def bernoulli(call: Call, x: Traced, p: Any = None, *, generator: Any = None) -> Traced:
    require(generator is None, "a generator of its own")
    return call.fresh(with_zero_gradient(_chance(call, x if p is None else p, x.shape).cast(x.dtype), x.node))


@bare_rule("bernoulli_")
def bernoulli_(call: Call, x: Traced, p: Any = 0.5, *, generator: Any = None) -> Traced:
    require(
        generator is None and not (isinstance(p, Traced) and p.requires_grad), "a generator or a gradient"
    )
    return fill_with(call, x, _chance(call, p, x.shape))


@bare_rule("Tensor.normal_")
def normal_(call: Call, x: Traced, mean: Any = 0.0, std: Any = 1.0, *, generator: Any = None) -> Traced:
    require(generator is None and call.compare("le", 0, std), "a generator, or a negative deviation")
    dtype = x.dtype.compute
    return fill_with(
        call, x, normal(call, x.shape, dtype, x.device) * call.value(std, dtype) + call.value(mean, dtype)
    )


@bare_rule("torch.normal")
def _normal(call: Call, mean: Any, std: Any = 1.0, *, generator: Any = None) -> Traced:
    tensors = call.tensors
    require(generator is None and len({x.dtype for x in tensors}) == 1, "a generator, or mixed dtypes")
    require(not any(x.requires_grad for x in tensors), "a gradient, which is zero")
    dtype = tensors[0].dtype
    centre, spread = call.load_all(mean, std, dtype=dtype)
    if isinstance(std, Traced):
        call.scope.raise_if(~(spread >= 0), RuntimeError("normal expects all elements of std >= 0.0"))
    else:
        require(call.compare("le", 0, std), "a negative deviation")
    shape = graph.broadcast_shape([centre.shape, spread.shape])
    value = (normal(call, shape, dtype.compute, call.device) * spread + centre).cast(dtype)
    return call.fresh(value)


@bare_rule("Tensor.uniform_")
def uniform_(call: Call, x: Traced, low: Any = 0.0, to: Any = 1.0, *, generator: Any = None) -> Traced:
    require(generator is None and call.compare("le", low, to), "a generator, or bounds out of order")
    first, last = (call.parameter(bound, x.dtype) for bound in (low, to))
    value = (
        uniform(call, x.shape, x.dtype, x.device).widen() * (last.widen() - first.widen()) + first.widen()
    ).cast(x.dtype)
    # Rounding may reach the upper bound, which is not in the range.
    return fill_with(call, x, where(value.widen() < last.widen(), value, first))


def exponential(call: Call, shape: Shape, dtype: DType, device: torch.device) -> Node:
    """Never 0, and finely spaced near it: sampling divides by it, and picks by its smallest values."""
    require(dtype.is_float, "random numbers that are not floats")
    wide = dtype.compute
    width = 53 if wide is float64 else 31
    fraction = _fraction(_draw("random_bits", call, shape, device), 0, width, wide) + 2.0 ** -(width + 1)
    return -(-fraction.apply("minimum", 1 - 2.0 ** -(wide.mantissa_bits + 1))).apply("log1p")


@bare_rule("Tensor.exponential_")
def exponential_(call: Call, x: Traced, lambd: Any = 1.0, *, generator: Any = None) -> Traced:
    require(generator is None and call.compare("lt", 0, lambd), "a generator, or a rate that is not positive")
    value = exponential(call, x.shape, x.dtype, x.device) / call.value(lambd, x.dtype.compute)
    return fill_with(call, x, value.apply("maximum", 2.0**-24) if x.dtype is float16 else value)


@bare_rule("multinomial")
def multinomial(
    call: Call, x: Traced, num_samples: Any, replacement: bool = False, *, generator: Any = None
) -> Traced:
    """As in torch, one sample is the argmax of the probabilities over exponential noise."""
    require(generator is None and call.compare("eq", num_samples, 1), "a generator, or several samples")
    require(x.ndim in (1, 2) and x.shape[-1] != 0 and x.dtype.is_float, "probabilities that torch refuses")
    weights, last = x.node.detach().widen(), x.ndim - 1
    largest = where(weights >= 0, weights, math.inf).reduce("maximum", [last])
    error = RuntimeError("probability tensor contains either `inf`, `nan` or element < 0, or sums to 0")
    call.scope.raise_if(largest.eq(0) | largest.eq(math.inf), error)
    scores = weights / largest / exponential(call, x.shape, x.dtype, x.device)
    return call.run(torch.argmax, call.fresh(scores), last, True)  # type: ignore[no-any-return]


@bare_rule("F.gumbel_softmax")
def gumbel_softmax(
    call: Call, x: Traced, tau: Any = 1, hard: bool = False, eps: Any = 1e-10, dim: Any = -1
) -> Any:
    require(x.ndim > 0 and call.compare("eq", eps, 1e-10), "no dims, or an argument that eager warns of")
    noise = call.fresh(exponential(call, x.shape, x.dtype, x.device).apply("log").cast(x.dtype))
    soft = call.run(torch.softmax, call.run(torch.div, call.run(torch.sub, x, noise), tau), dim)
    if not hard:
        return soft
    is_best = graph.iota(x.shape, call.dim(dim, x.ndim)).eq(call.run(torch.argmax, soft, dim, True).node)
    value = soft.node.widen()
    return call.fresh((is_best.cast(value.dtype) + (value - value.detach())).cast(soft.dtype))


@rule("rrelu", probed=False)
def rrelu(call: Call, x: Traced, lower: Any = 1 / 8, upper: Any = 1 / 3, training: bool = False) -> Traced:
    require(call.compare("le", lower, upper), "bounds out of order")
    call.probe(torch.rrelu, x, lower, upper)
    source, low, high = call.load(x), call.parameter(lower), call.parameter(upper)
    if training:
        slope = uniform(call, x.shape, source.dtype, x.device) * (high - low) + low
    else:
        slope = (low + high) * 0.5
    return call.fresh(where(source > 0, source, source * slope).cast(call.dtype))


def _drop(call: Call, x: Traced, p: Any, training: bool, mask_shape: Shape) -> Traced:
    require(call.compare("le", 0, p) and call.compare("le", p, 1), "a probability outside [0, 1]")
    if not training or 0 in x.shape or call.compare("eq", p, 0):
        return x
    require(x.dtype.is_float, "dropout of integers")
    call.dtypes = (x.dtype,)
    source = call.load(x)
    if call.compare("eq", p, 1):
        return call.pointwise(source * 0, x, 0)
    keep = 1 - call.value(p, float64)
    kept = _draw("random_uniform", call, mask_shape, x.device) < keep.cast(float32)
    return call.like((source * where(kept, (1 / keep).cast(source.dtype), 0)).cast(x.dtype), x)


@rule("dropout", probed=False)
def dropout(call: Call, x: Traced, p: Any = 0.5, train: bool = True, *, training: bool = True) -> Traced:
    return _drop(call, x, p, train and training, x.shape)


def _drop_channels(rank: int, call: Call, x: Traced, p: Any = 0.5, training: bool = True) -> Traced:
    require(x.ndim == rank + 2 or (x.ndim == rank + 1 and rank != 2), "an input of another rank")
    result = _drop(call, x, p, training, x.shape[:-rank] + (1,) * rank)
    # Eager adds a batch dim and takes it off again, so even an unchanged input comes back as a view.
    return x.alias() if result is x and x.ndim == rank + 1 else result


for _rank in (1, 2, 3):
    rule(f"dropout{_rank}d", probed=False)(partial(_drop_channels, _rank))
