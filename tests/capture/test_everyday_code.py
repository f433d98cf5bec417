"""Odd but legitimate Python, as model code has it, gives eager's results on every call."""

import collections
import dataclasses
import decimal
import inspect
import json
import math
import threading
import time
import warnings

import pytest
import torch
from torch import nn

import fuselet
from checks import assert_call_matches, assert_matches_eager, traces

np = pytest.importorskip("numpy")


def script(value):
    with warnings.catch_warnings(record=True):  # Newer torch deprecates it.
        return torch.jit.script(value)


def affine(x, k: float, n: int):
    return x * k + n


def in_a_profiled_range(x, k):
    with torch.profiler.record_function("range"):
        y = x * k
    return y + 1


REPLAYED = {
    "ufunc of a constant": lambda x, k: x * np.sqrt(2 / np.pi),
    "ufunc of a size": lambda x, k: x / np.sqrt(x.shape[-1]),
    "numpy's promotion": lambda x, k: x.double() * (np.float32(0.1) * k),
    "product of a shape": lambda x, k: x.reshape(int(np.prod(x.shape))) * 2,
    "json": lambda x, k: x * len(json.dumps({"rows": x.shape[0], "k": k})),
    "decimal": lambda x, k: x * float(decimal.Decimal(k)),
    "ldexp": lambda x, k: x * math.ldexp(k, x.shape[0]),
    "class": lambda x, k: x * ((x + 1).__class__ is torch.Tensor),
    "subclass of str": lambda x, k: x * torch.__version__.startswith("2"),
    "signature": lambda x, k: x * len(inspect.signature(affine).parameters),
    "module made inside": lambda x, k: nn.Softmax(-1)(x * k),
    "profiled range": in_a_profiled_range,
    "symbolic maximum": lambda x, k: x * torch.sym_max(x.shape[0], 4),
    "operator": lambda x, k: torch.ops.aten.add(x * 2, x, alpha=k),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_code_that_is_replayed(name, device):
    fn = REPLAYED[name]
    fused = fuselet.fuse(fn)
    for rows, k in [(3, 0.5), (5, 1.5)]:
        args = torch.randn(rows, 2 * rows, requires_grad=True), k
        for _ in range(2):
            assert_call_matches(fused, fn, args, device=device)
        with traces() as count:
            assert_call_matches(fused, fn, args, device=device)
        assert count() == 0


def tagged(x, k):
    y = x * k
    y.tag = "scaled"
    return y


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
@pytest.mark.parametrize(
    "fn",
    [
        lambda x, k: x + torch.from_numpy(np.arange(x.shape[1])),
        lambda x, k: x + torch.Tensor(x.shape[0], 1).fill_(k),
        lambda x, k: x + torch.rand(1, generator=torch.Generator()),
        lambda x, k: time.sleep(k / 1000) or x,
        tagged,
    ],
)
def test_code_that_runs_again(fn):
    fused, x = fuselet.fuse(fn), torch.randn(3, 4)
    for _ in range(3):
        actual, expected = fused(x, 0.5), fn(x, 0.5)
        assert torch.equal(actual, expected)
        assert vars(actual) == vars(expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_callees_keep_their_gradients(device):
    function, module = script(affine), script(nn.Linear(4, 4).to(device))

    def fn(x, k):
        return module(function(x * 2, k, x.shape[0])).tanh()

    fused = fuselet.fuse(fn)
    with traces() as count:
        for k in (1.0, 2.0, 3.0):
            assert_call_matches(fused, fn, (torch.randn(3, 4, device=device, requires_grad=True), k))
    assert count() == 1


def test_a_numpy_zero_keeps_its_sign():
    fused = fuselet.fuse(lambda x, k: 1 / (x * k), strict=True)
    for k in (0.0, 0.0, -0.0):
        assert fused(torch.ones(1), np.float32(k)).item() == math.copysign(math.inf, k)


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_no_symbolic_number_is_left_behind():
    kept = {}

    def fn(x, k):
        n = x.shape[0]
        kept.update(shape=x.shape, keys={n: 1}, set={n}, queue=collections.deque([n]), slot=Slotted(n))
        raise ValueError(k)

    with pytest.raises(ValueError, match=r"0\.5") as caught:
        fuselet.fuse(fn)(torch.ones(3, 4), 0.5)
    numbers = [kept.pop("slot").value, *(n for holder in kept.values() for n in holder)]
    assert list(map(type, numbers)) == [int] * 6
    assert type(caught.value.args[0]) is float


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
@pytest.mark.parametrize("k", [3, 0.5])
def test_a_number_that_is_used_where_no_tracer_sees(k):
    def generator(x, k):
        yield x * k

    def threaded(x, k):
        thread = threading.Thread(target=lambda: results.append(x * k))
        thread.start()
        thread.join()

    x = torch.ones(2)
    results = list(fuselet.fuse(generator)(x, k))
    fuselet.fuse(threaded)(x, k)
    assert [y.tolist() for y in results] == [[k, k]] * 2


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_results_of_any_depth():
    def nest(value, depth):
        for _ in range(depth):
            value = [value]
        return value

    def loop(x):
        items = [x + 1]
        items.append(items)
        return items

    x, deep = torch.ones(2), nest(1.0, 3000)
    assert fuselet.fuse(lambda x, deep: (x + 1, deep))(x, deep)[1] is deep
    result = fuselet.fuse(lambda x: nest(x + 1, 3000))(x)
    for _ in range(3000):
        (result,) = result
    items = fuselet.fuse(loop)(x)
    assert items[1] is items
    assert result.tolist() == items[0].tolist() == [2, 2]


@pytest.mark.parametrize(
    "make", [lambda: nn.LSTM(4, 4), lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))]
)
def test_modules_with_bookkeeping_are_replayed(make):
    module = make().eval()
    assert fuselet.explain(module)(torch.randn(3, 4)).fallback is None


def test_a_buffer_that_is_updated_by_assignment(device):
    module = nn.Module()
    module.register_buffer("count", torch.zeros((), device=device))

    def fn(x):
        module.count += 1
        return x * module.count

    fused, x = fuselet.fuse(fn, strict=True), torch.ones(2, device=device)
    with traces() as count:
        assert [fused(x)[0].item() for _ in range(4)] == [1, 2, 3, 4]
    assert count() == 1


def test_a_cpu_scalar_beside_any_device(device):
    def fn(x, scale):
        return x * scale + torch.tensor(2.0).sqrt() + (scale + 1)

    x, scale = torch.randn(3, device=device, requires_grad=True), torch.tensor(3.0, requires_grad=True)
    assert_matches_eager(fn, x, scale, strict=False)
