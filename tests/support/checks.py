"""Compares a fused function with eager in everything that a caller can observe."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import fuselet
from fuselet import collector


def assert_matches_eager(fn, *args, device=None, exact=False, strict=True, kernels=None, **tolerance):
    """Checks the first and second call of `fuse(fn)`, each on its own copy of `args`.

    With `device`, the fused calls run there and the reference is eager on the CPU; without it, both run
    where `args` are. `exact` demands equal values; otherwise `rtol` and `atol` go to `assert_close`.
    `kernels` is the number of forward kernels to expect; under `strict` the default is at least one.
    """
    fused = fuselet.fuse(fn, strict=strict)
    for _ in range(2):
        assert_call_matches(fused, fn, args, device=device, exact=exact, strict=strict, **tolerance)
    if strict or kernels is not None:
        found = len(fuselet.explain(fn)(*copy_arguments(args, device)).kernels)
        assert found > 0 if kernels is None else found == kernels, f"the function became {found} kernels"


def assert_call_matches(
    fused, fn, args, *, device=None, exact=False, strict=True, signed_zeros=True, **tolerance
):
    """Checks one call of an already fused function, for tests about a sequence of calls."""
    expected = observe(fn, copy_arguments(args, device and "cpu"))
    fallbacks = fuselet.stats().fallbacks
    actual = observe(fused, copy_arguments(args, device))
    if strict:
        assert fuselet.stats().fallbacks == fallbacks, "the call ran as plain torch"

    assert actual.structure == expected.structure
    for kind in ("outputs", "arguments"):
        for k, (got, wanted) in enumerate(zip(getattr(actual, kind), getattr(expected, kind), strict=True)):
            assert_same_tensor(
                got, wanted, exact=exact, label=f"{kind}[{k}]", signed_zeros=signed_zeros, **tolerance
            )
            if device and isinstance(got, torch.Tensor):
                assert got.device.type == torch.device(device).type
    assert actual.aliasing == expected.aliasing
    assert actual.written == expected.written
    for k, (got, wanted) in enumerate(zip(actual.gradients, expected.gradients, strict=True)):
        assert (got is None) == (wanted is None), f"gradients[{k}] is {got}, not {wanted}"
        if wanted is not None:
            _assert_close(got.cpu(), wanted.cpu(), f"gradients[{k}]", tolerance)


@contextmanager
def traces():
    """Gives a function that counts the traces since the block began."""
    before = fuselet.stats().traces
    yield lambda: fuselet.stats().traces - before


def with_python_calls(fn):
    """What `fn` returns, and the Python functions that it enters. A collection would add its callbacks."""
    names = []
    with collector.paused():
        sys.setprofile(lambda frame, event, _: event == "call" and names.append(frame.f_code.co_name))
        try:
            result = fn()
        finally:
            sys.setprofile(None)
    return result, names[1:]


def assert_same_tensor(actual, expected, *, exact=False, label="tensor", signed_zeros=True, **tolerance):
    """Dtype, shape, strides, NaN positions, the sign of zero, and values."""
    if not isinstance(expected, torch.Tensor):
        assert type(actual) is type(expected), label
        assert actual == expected or (actual != actual and expected != expected), label
        return
    assert type(actual) is type(expected), label
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), label
    assert strides_in_use(actual) == strides_in_use(expected), label
    assert actual.requires_grad == expected.requires_grad, label
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    _assert_close(actual, expected, label, {"rtol": 0, "atol": 0} if exact else tolerance)
    if expected.is_floating_point() and signed_zeros:
        zeros = (actual == 0) & (expected == 0)
        assert torch.equal(actual.signbit()[zeros], expected.signbit()[zeros]), f"{label}: sign of zero"


def copy_arguments(args, device=None):
    """A deep copy that keeps strides, offsets, shared storage, lazy flags and `requires_grad`."""
    storages, tensors = {}, {}

    def copy(x):
        if id(x) in tensors:
            return tensors[id(x)]
        source, target = x.untyped_storage(), device or x.device
        if source._cdata not in storages:
            storages[source._cdata] = torch.UntypedStorage(source.nbytes(), device=target).copy_(source)
        y = torch.empty(0, dtype=x.dtype, device=target)
        y.set_(storages[source._cdata], x.storage_offset(), x.shape, x.stride())
        y = torch._neg_view(y) if x.is_neg() else y
        y = y.conj() if x.is_conj() else y
        tensors[id(x)] = y.detach().requires_grad_(x.requires_grad)
        return tensors[id(x)]

    return tree_map_only(torch.Tensor, copy, args)


@dataclass
class _Observation:
    structure: object
    outputs: list
    arguments: list
    aliasing: list
    written: list
    gradients: list


def observe(fn, args):
    arguments = _tensors(args)
    versions = _versions(arguments)
    outputs, structure = tree_flatten(fn(*args))
    written = [after != before for after, before in zip(_versions(arguments), versions, strict=True)]
    aliasing = _aliasing(arguments + _tensors(outputs))
    return _Observation(structure, outputs, arguments, aliasing, written, _gradients(outputs, arguments))


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _versions(tensors):
    return [x._version for x in tensors if not x.is_inference()]


def _aliasing(tensors):
    """For each tensor: the first that is the same object, the first with its storage, and its offset."""
    objects = [id(x) for x in tensors]
    storages = [x.untyped_storage()._cdata for x in tensors]
    return [
        (objects.index(id(x)), storages.index(storage), x.storage_offset() if x.numel() else 0)
        for x, storage in zip(tensors, storages, strict=True)
    ]


def _gradients(outputs, arguments):
    outputs = [y for y in _tensors(outputs) if y.requires_grad]
    leaves = [x for x in arguments if x.requires_grad]
    if not outputs or not leaves:
        return []
    generator = torch.Generator().manual_seed(0)
    incoming = [torch.randn(y.shape, generator=generator).to(y.device, y.dtype) for y in outputs]
    return torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)


def strides_in_use(x):
    """The stride of a dim of size 1, or of an empty tensor, addresses nothing."""
    return [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1 and x.numel()]


def _assert_close(actual, expected, label, tolerance):
    torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda m: f"{label}: {m}", **tolerance)
