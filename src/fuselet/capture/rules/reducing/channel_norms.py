"""Group, instance and batch norm, with their running statistics."""

from __future__ import annotations

from typing import Any

import torch

from fuselet.capture.rules.arguments import integer, same_shape
from fuselet.capture.rules.call import Call, layout, store
from fuselet.capture.rules.pointwise.functions import rsqrt
from fuselet.capture.rules.reducing.normalization import Moments, affine, moments, standardise
from fuselet.capture.rules.registry import rule
from fuselet.capture.rules.shaping.reshapes import exact_quotient
from fuselet.capture.values import strides
from fuselet.capture.values.traced import Traced
from fuselet.errors import require
from fuselet.ir.graph import Node, resized
from fuselet.ir.sizes import Shape, product


def _per_channel(call: Call, x: Traced, *tensors: Traced | None) -> Shape:
    require(x.ndim >= 2, "no channels to normalise")
    shapes = (tensor.shape for tensor in tensors if tensor is not None)
    require(all(same_shape(call.shapes, shape, x.shape[1:2]) for shape in shapes), "sizes that do not match")
    return resized((1,) * x.ndim, 1, x.shape[1])


@rule("group_norm", probed=False)
def group_norm(
    call: Call,
    x: Traced,
    num_groups: Any,
    weight: Traced | None = None,
    bias: Traced | None = None,
    eps: Any = 1e-5,
    cudnn_enabled: bool = True,
) -> Traced:
    channels = _per_channel(call, x, weight, bias)
    require(call.shapes.at_least(integer(num_groups), 1), "no groups")
    groups = call.shapes.dimension(num_groups)
    shape = (x.shape[0], groups, exact_quotient(call, x.shape[1], groups), *x.shape[2:])
    call.probe(call.func, x, 1, weight, bias)
    require(product(shape[2:]) != 1 or x.shape[0] != 1, "one value in a group")
    source, dims = call.load(x).reshape(shape), list(range(2, len(shape)))
    value = standardise(source, dims, call.load(eps, source.dtype), moments(source, dims, x.dtype))
    on_cpu = x.device.type == "cpu"
    memory_format = strides.suggested_format(call.shapes, layout(x)) if on_cpu else torch.contiguous_format
    require(
        on_cpu or strides.has_format(call.shapes, layout(x), memory_format), "its layout varies by version"
    )
    return call.like(affine(call, value.reshape(x.shape), weight, bias, channels), x, memory_format)


def _running(*statistics: Traced | None) -> list[Traced]:
    running = [tensor for tensor in statistics if tensor is not None]
    require(len(running) != 1, "a running mean without a variance")
    require(not any(tensor.requires_grad for tensor in running), "running statistics with gradients")
    return running


def _by_running(call: Call, x: Node, running: list[Traced], eps: Node) -> Node:
    shape = resized((1,) * x.ndim, 1, running[0].shape[0])
    mean, variance = (call.respell(call.load(tensor, x.dtype).reshape(shape), x.shape) for tensor in running)
    return (x - mean) * rsqrt(variance + eps)


def _update(
    call: Call, running: list[Traced], x: Node, dims: list[int], known: Moments, momentum: Any
) -> None:
    """The last thing that a rule does."""
    if not running or 0 in x.shape:
        return
    assert known.mean is not None
    share, count = call.load(momentum, x.dtype), x.count(dims)
    mean, variance = known.mean.detach(), known.variance.detach() * (count / (count - 1))
    # A write may be refused, and then torch makes both: so first try writes that change nothing.
    olds = [store(call, tensor, tensor.node).node.cast(x.dtype) for tensor in running]
    for tensor, old, moment in zip(running, olds, (mean, variance), strict=True):
        store(call, tensor, moment.mean([0]).reshape(old.shape) * share + old * (1 - share))


@rule("F.instance_norm", probed=False)
def instance_norm(
    call: Call,
    x: Traced,
    running_mean: Traced | None = None,
    running_var: Traced | None = None,
    weight: Traced | None = None,
    bias: Traced | None = None,
    use_input_stats: bool = True,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Traced:
    require(0 not in x.shape, "an empty input")
    running = _running(running_mean, running_var)
    channels = _per_channel(call, x, weight, bias, *running)
    call.probe(call.func, x, running_mean, running_var, weight, bias, use_input_stats)
    source, dims = call.load(x), list(range(2, x.ndim))
    floor, known = call.load(eps, source.dtype), moments(source, dims, x.dtype)
    value = (
        standardise(source, dims, floor, known)
        if use_input_stats
        else _by_running(call, source, running, floor)
    )
    result = call.fresh(affine(call, value, weight, bias, channels))
    _update(call, running if use_input_stats else [], source, dims, known, momentum)
    return result


@rule("F.batch_norm", probed=False)
def batch_norm(
    call: Call,
    x: Traced,
    running_mean: Traced | None,
    running_var: Traced | None,
    weight: Traced | None = None,
    bias: Traced | None = None,
    training: bool = False,
    momentum: Any = 0.1,
    eps: Any = 1e-5,
) -> Traced:
    require(call.compare("lt", 0, eps), "an eps that is not positive")
    running = _running(running_mean, running_var)
    channels = _per_channel(call, x, weight, bias, *running)
    call.probe(call.func, x, running_mean, running_var, weight, bias, training)
    source, dims = call.load(x), [0, *range(2, x.ndim)]
    floor = call.load(eps, source.dtype)
    # A CPU often has the batch in cache.
    known = moments(source, dims, x.dtype, in_one_pass=x.device.type == "cuda")
    value = standardise(source, dims, floor, known) if training else _by_running(call, source, running, floor)
    own, memory_format = layout(x), torch.contiguous_format
    if not strides.has_format(call.shapes, own, memory_format):
        memory_format = strides.suggested_format(call.shapes, own)
    is_known = x.device.type == "cpu" or strides.has_format(call.shapes, own, memory_format)
    require(is_known, "its layout varies by version")
    result = call.like(affine(call, value, weight, bias, channels), x, memory_format)
    _update(call, running if training else [], source, dims, known, momentum)
    return result
