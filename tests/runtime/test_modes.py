"""Guards on tensors, and on torch's modes."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fuselet.ir.sizes import Symbol
from fuselet.runtime.program import MISSING, ThreadModes


class Functions(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"a guard called {func}")


class Dispatches(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        raise AssertionError(f"a guard called {func}")


@contextlib.contextmanager
def default_float64():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


HARMLESS = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.inference_mode,
    default_float64,
    lambda: torch.autocast("cpu", torch.bfloat16),
    lambda: torch.autocast("cpu", torch.float16),
    lambda: torch.device("cpu"),
    lambda: torch.device("meta"),
]
INTERCEPTING = [Functions, Dispatches, forward_ad.dual_level]


def test_each_mode_is_a_state_of_its_own(build):
    modes, x, checks = HARMLESS + INTERCEPTING, torch.ones(2), []

    def body(b, value):
        b.check_state(ThreadModes.current())
        b.tensor(value, x, [2], [1], Symbol("address"))

    for mode in modes:
        with mode():
            assert ThreadModes.current().intercepted == (mode in INTERCEPTING)
            checks.append(build(body))
    for index, mode in enumerate(modes):
        with mode():
            assert [check(x) is True for check in checks] == [i == index for i in range(len(modes))]


def jit_traced(fn):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no jit.trace")
    return lambda x: torch.jit.trace(fn, x, check_trace=False)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("transform", [torch.vmap, torch.func.jacrev, jit_traced])
def test_transforms_intercept(build, transform):
    plain, seen = build(lambda b: b.check_state(ThreadModes.current())), []
    transform(lambda x: (seen.append((plain(), ThreadModes.current().intercepted)), x + 1)[1])(torch.ones(2))
    assert seen == [(MISSING, True)]


def test_a_recomputation_in_backward_is_in_the_callers_state(build, device):
    x, seen = torch.ones(2, device=device, requires_grad=True), []
    with torch.no_grad():
        check = build(lambda b: b.check_state(ThreadModes.current()))
    with torch.autograd.graph.saved_tensors_hooks(torch.detach, lambda x: (seen.append(check()), x)[1]):
        y = x.exp()
    y.sum().backward()
    assert seen == [True]


def test_modes_belong_to_their_thread(build):
    plain = build(lambda b: b.check_state(ThreadModes.current()))
    with torch.autocast("cpu"):
        for _ in range(5):
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(plain).result() is True
            assert plain() is MISSING


def matrix_guard(build, example):
    rows, columns, address = Symbol("rows", 2), Symbol("columns", 2), Symbol("address")

    def body(b, x):
        b.tensor(x, example, [rows.size, columns.size], [columns.size, 1], address)
        return b.tuple([b.box(symbol.size) for symbol in (rows, columns, address)])

    return build(body)


def test_a_tensor_binds_its_sizes_and_address(build, device):
    read = matrix_guard(build, torch.ones(3, 4, device=device))
    x = torch.ones(9, 5, device=device)[2:]
    assert read(x) == (7, 5, x.data_ptr())


def freed(x, nbytes):
    x.untyped_storage().resize_(nbytes)
    return x


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


DIFFERENCES = {
    "dtype": lambda x: x.int(),
    "ndim": lambda x: x[None],
    "size 1": lambda x: x[:1],
    "strides": lambda x: x.t(),
    "requires_grad": lambda x: x.requires_grad_(),
    "subclass": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "negative bit": lambda x: x._neg_view(),
    "sparse": lambda x: x.to_sparse(),
    "meta": lambda x: x.to("meta"),
    "inference": in_inference_mode,
    "freed": lambda x: freed(x, 0),
    "shrunk": lambda x: freed(x, 47),
    "shrunk under an offset": lambda x: freed(x[1:], 32),
    "misaligned": lambda x: torch.frombuffer(bytearray(49), dtype=x.dtype, offset=1).view(3, 4),
    "no tensor": lambda x: x.shape,
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_different_tensor_misses(build, device, difference, capfd):
    x = torch.ones(3, 4, device=device)
    missed = matrix_guard(build, x)(DIFFERENCES[difference](x)) is MISSING
    assert missed
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_scalars_and_empty_tensors_match(build, device, shape):
    x = torch.ones(shape, device=device)
    assert build(lambda b, value: b.tensor(value, x, shape, None, Symbol("address")))(x) is True


def test_a_tensor_without_strides_can_be_checked(build):
    x = torch.ones(3, 4).to_sparse()
    check = build(lambda b, value: b.tensor(value, x, [3, None], None))
    assert check(torch.ones(3, 9).to_sparse()) is True
    assert check(torch.ones(4, 4).to_sparse()) is MISSING


def test_the_example_is_not_kept(build):
    examples = [torch.ones(3)]
    reference = weakref.ref(examples[0])
    check = build(lambda b, x: b.tensor(x, examples.pop(), [3], [1]))
    assert reference() is None
    assert check(torch.zeros(3)) is True
