"""What goes in and comes out of a fused function, and what happens where it cannot be fused."""

import collections
import copy
import dataclasses
import gc
import inspect
import io
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
import torch.utils._pytree as pytree
from torch import nn

import fuselet
from checks import assert_call_matches, assert_matches_eager, traces
from fuselet.api import fuse as fusing

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    rows: int


@fuselet.fuse
def doubled(x):
    """Twice x."""
    return x * 2


@pytest.fixture
def x(device):
    return torch.randn(4, 6, device=device)


def test_containers_and_keywords(x):
    def fn(items, *rest, scale=1.0, **more):
        total = items["a"][0] + items["b"].high * scale + rest[0] - more["z"]
        return {"sum": total, "parts": [total.max(1), Pair(None, "text")], "same": items}

    fused = fuselet.fuse(fn, strict=True)
    with traces() as count:
        for scale in (2.0, 3.0, 4.0, 5.0):
            items = {"a": [x * scale], "b": Pair(1, x + 1)}
            got, wanted = (f(items, x - 1, scale=scale, z=x / 2) for f in (fused, fn))
            assert got.pop("same") is wanted.pop("same")
            assert got["parts"].pop() == wanted["parts"].pop()
            assert type(got["parts"][0]) is type(wanted["parts"][0])
            torch.testing.assert_close(got, wanted)
    assert count() == 1


def test_each_call_gets_new_objects(x):
    fused = fuselet.fuse(lambda x: (Result(x + 1, x.shape[0]), []), strict=True)
    with traces() as count:
        results = [fused(x[:n]) for n in (2, 3, 4, 4)]
    assert count() == 1
    assert len({id(part) for result in results for part in result}) == 8
    for (result, _), n in zip(results, (2, 3, 4, 4)):
        assert (type(result), type(result.rows), result.rows) == (Result, int, n)
        assert torch.equal(result.value, x[:n] + 1)


def test_it_looks_like_the_function():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert list(inspect.signature(doubled).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(doubled)) is copy.deepcopy(doubled) is doubled


@pytest.mark.parametrize("fn", [torch.tanh, F.gelu, torch.Tensor.exp, nn.SiLU().forward])
def test_any_callable(fn, device):
    assert_matches_eager(fn, torch.randn(5), device=device, kernels=1)


def test_static_and_class_methods(x):
    class Holder:
        k = 3

        @fuselet.fuse
        @staticmethod
        def static(x):
            return x + 1

        @fuselet.fuse
        @classmethod
        def of_class(cls, x):
            return x * cls.k

    assert torch.equal(Holder().static(x), x + 1)
    assert torch.equal(Holder().of_class(x), x * 3)


def test_a_method_may_be_fused_again_or_come_from_elsewhere(x):
    class Holder:
        k = 3
        borrowed = fuselet.fuse(_times_k)

        @fuselet.fuse(strict=True)
        @fuselet.fuse
        def scaled(self, x):
            return x * self.k

    assert Holder.scaled.__wrapped__.__code__.co_name == "scaled"
    for Holder.k in (3, 4, 5, 5, 5):
        assert torch.equal(Holder().borrowed(x), x * Holder.k)
        assert torch.equal(Holder().scaled(x), x * Holder.k)


def _times_k(self, x):
    return x * self.k


def test_something_that_cannot_be_called_is_refused():
    with pytest.raises(TypeError, match="fuse: fn is a int"):
        fuselet.fuse(3)


def test_a_module_is_changed_in_place(x, device):
    model = nn.Sequential(nn.Linear(6, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 2)).to(device)
    plain, seen = copy.deepcopy(model), []
    model.register_forward_hook(lambda *args: seen.append(args[-1]))
    assert fuselet.fuse(model) is model
    assert list(model.state_dict()) == list(plain.state_dict())
    with traces() as count:
        for _ in range(4):
            torch.testing.assert_close(model(x), plain(x))
    assert (count(), len(seen)) == (1, 4)


def test_copies_of_a_fused_module_use_their_own_parameters(x, device):
    model = fuselet.fuse(nn.Sequential(nn.LayerNorm(6), nn.Tanh()).to(device))
    expected, file = model(x), io.BytesIO()
    torch.save(model, file)
    for other in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(x), expected)
        with torch.no_grad():
            other[0].weight.zero_()
        assert not other(x).any()
        assert torch.equal(model(x), expected)


class Loud(torch.Tensor):
    pass


FALLBACKS = {
    "item": (lambda x: x * (x * 2).sum().item() + 1, "item"),
    "branch": (lambda x: x + 1 if (x * x).sum() > 0 else x, "__bool__"),
    "tolist": (lambda x: x * max((x + 1).flatten().tolist()), "tolist"),
    "numpy": (lambda x: x + float((x + 1).numpy(force=True).sum()), "numpy"),
    "dlpack": (lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x + 1)) * 2, "dlpack"),
    "pointer": (lambda x: x + ((x + 1).data_ptr() != 0), "data_ptr"),
    "subclass": (lambda x: ((x + 1).as_subclass(Loud) * 2).as_subclass(torch.Tensor), "subclass"),
    "sparse": (lambda x: (x + 1).to_sparse().to_dense() * 2, "sparse"),
    "meta": (lambda x: x + (x + 1).to("meta").dim(), "meta"),
    "printing": (lambda x: x + len(repr(x + 1)), "__repr__"),
}


@pytest.mark.parametrize("name", FALLBACKS)
def test_what_cannot_be_fused_gives_torchs_answer_and_warns_once(name, x):
    fn, reason = FALLBACKS[name]
    fused, before = fuselet.fuse(fn), fuselet.stats().fallbacks
    with pytest.warns(fuselet.FallbackWarning, match=reason) as caught:
        for k in range(4):
            torch.testing.assert_close(fused(x * k + 1), fn(x * k + 1))
    assert len(caught) == 1
    assert f"test_fuse.py:{fn.__code__.co_firstlineno}" in str(caught[0].message)
    assert fuselet.stats().fallbacks == before + 4
    assert reason in fuselet.explain(fn)(x).fallback
    with pytest.raises(fuselet.NotFusable, match=reason):
        fuselet.fuse(fn, strict=True)(x)


def test_a_function_that_falls_back_is_traced_ever_less(x):
    fused = fuselet.fuse(lambda x: x * x.sum().item())
    with pytest.warns(fuselet.FallbackWarning), traces() as count:
        for _ in range(100):
            fused(x)
    assert count() <= 5


def test_falling_back_does_not_repeat_a_write(x):
    def fn(x):
        x.add_(1)
        return x * x.sum().item()

    with pytest.warns(fuselet.FallbackWarning):
        assert_matches_eager(fn, x, strict=False)


def test_a_subclass_sees_every_op(x):
    with pytest.warns(fuselet.FallbackWarning, match="Loud is a tensor subclass"):
        assert type(fuselet.fuse(lambda x: x + 1)(x.as_subclass(Loud))) is Loud


def test_strict_refuses_a_torch_call_and_writes_nothing(x):
    before, index = x.clone(), torch.zeros(4, dtype=torch.long, device=x.device)
    with pytest.raises(fuselet.NotFusable, match=r"test_fuse.py:\d+: sort would run in torch"):
        fuselet.fuse(lambda x: x.sort(0)[0] + 1, strict=True)(x)
    with pytest.raises(fuselet.NotFusable, match="put_"):
        fuselet.fuse(lambda x: x.put_(index, x[0, :1].repeat(4) + 1), strict=True)(x)
    assert torch.equal(x, before)


def test_strict_cannot_be_caught_inside(x):
    def fn(x):
        try:
            return x.sort(0)[0]
        except RuntimeError:
            return x

    with pytest.raises(fuselet.NotFusable):
        fuselet.fuse(fn, strict=True)(x)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: (x + 1).sum(5),
        lambda x: (x + 1).view(5, -1),
        lambda x: (x + 1)[9],
        lambda x: (x + 1).size(3),
        lambda x: x.long().add_(x),
        lambda x: x + "text",
        lambda x: x.expand(2, 4, 6).mul_(2),
        lambda x: x.requires_grad_().mul_(2),
        lambda x: torch.softmax(x, bogus=1),
    ],
)
def test_what_eager_refuses_is_refused_alike(fn, strict, x):
    with pytest.raises(Exception) as eager:
        fn(x.clone())
    with pytest.raises(eager.type) as fused:
        fuselet.fuse(fn, strict=strict)(x.clone())
    assert fused.type is eager.type


def test_an_error_that_the_function_catches(x):
    def fn(a):
        try:
            return torch.linalg.cholesky(a) * 2
        except RuntimeError:
            return a + 1

    fused, good = fuselet.fuse(fn), torch.eye(3, device=x.device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fuselet.FallbackWarning)
        for a in (good, good, -good, good):
            assert torch.equal(fused(a), fn(a))


def test_an_error_leaves_earlier_writes_and_real_tensors(x):
    kept = []

    def fn(x):
        x.mul_(0)
        kept.append(x + 2)
        raise KeyError

    with pytest.raises(KeyError):
        fuselet.fuse(fn)(x)
    assert not x.any()
    assert type(kept[0]) is torch.Tensor and (kept[0] == 2).all()


@pytest.mark.parametrize("setting", ["1", "own"])
def test_disabling(setting, x, monkeypatch):
    monkeypatch.setenv("FUSELET_DISABLE", x.device.type if setting == "own" else setting)
    before = fuselet.stats()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(fuselet.fuse(lambda x: x.sinh() + 1, strict=True)(x), x.sinh() + 1)
    after = fuselet.stats()
    assert (after.compiled, after.loaded, after.fallbacks) == (
        before.compiled,
        before.loaded,
        before.fallbacks + 1,
    )


def test_too_many_variants(x, monkeypatch):
    monkeypatch.setattr(fusing, "MOST_VARIANTS", 4)
    fused, strict = (fuselet.fuse(lambda x, name: x + len(name), strict=strict) for strict in (False, True))
    with pytest.warns(fuselet.FallbackWarning, match="more than 4 variants"), traces() as count:
        for n in range(100):
            assert torch.equal(fused(x, "a" * n), x + n)
    assert count() < 10
    with pytest.raises(fuselet.NotFusable, match="variants"):
        for n in range(5):
            strict(x, "a" * n)


def test_no_tensor_or_module_is_kept_alive(device):
    fused = fuselet.fuse(lambda module, x: module(x * 2).relu_() + x.sum())
    gc.disable()
    try:
        for _ in range(3):
            module, x = nn.Linear(3, 3, device=device), torch.randn(20, 3, device=device, requires_grad=True)
            y = fused(module, x)
            references = list(map(weakref.ref, (module, module.weight, x, y)))
            del module, x, y
            assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("pack", [tuple, list, lambda results: {"results": results}])
def test_a_traces_results_are_freed_without_the_cycle_collector(pack, device):
    fused = fuselet.fuse(lambda x, k: pack([x * k, torch.cat([x, x]).sort().values]))
    gc.disable()
    try:
        x = torch.randn(20, 3, device=device, requires_grad=True)
        references = list(map(weakref.ref, pytree.tree_leaves((x, fused(x, 0.5)))))
        del x
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_thousands_of_ops_and_views(device):
    def fn(x):
        for _ in range(1500):
            x = x.t()
        for k in range(1500):
            x = x * 0.5 + k % 3
        return x

    assert_call_matches(fuselet.fuse(fn, strict=True), fn, (torch.randn(3, 4),), device=device, exact=True)


def test_explain(x):
    def block(x, w):
        return F.gelu(x * 2).sort(1)[0].sigmoid() * w

    report = fuselet.explain(fuselet.fuse(block, strict=True))(x, w=2.0)
    assert (len(report.kernels), report.torch_calls, report.fallback) == (2, ["sort"], None)
    assert all("define" in kernel.source and kernel.name in kernel.assembly for kernel in report.kernels)
    assert "block: 2 kernels, 1 torch call\n" in str(report)


def test_explain_for_a_gpu_that_is_not_there():
    (kernel,) = fuselet.explain(lambda x: x.softmax(-1), target="sm_90")(torch.randn(4, 64)).kernels
    assert ".target sm_90" in kernel.assembly
    with pytest.raises(ValueError, match="the target is 'z80'"):
        fuselet.explain(torch.exp, target="z80")


@pytest.mark.parametrize(
    "fn",
    [
        torch.ge,
        torch.mul,
        lambda x, mask: torch.where(mask, x, 0),
        lambda x, mask: torch.where(x > 0, x, mask),
    ],
    ids=["ge", "mul", "condition", "choice"],
)
def test_a_broadcast_mask_that_is_converted_orders_the_result_as_in_eager(fn, device):
    mask = (torch.randn(4, 1, 7, 8, device=device) > 0).movedim(-1, 1).expand(4, 8, 15, 7)
    assert_matches_eager(fn, torch.randn(4, 8, 1, 7, device=device).expand_as(mask), mask, exact=True)


def test_the_first_operand_of_a_comparison_decides_the_strides(device):
    def fn(a, b):
        c = b + 1
        return a == c, c == a, a < c, c < a, a != b * 2, a >= b * 2

    assert_matches_eager(fn, torch.randn(4, 3).t(), torch.randn(3, 4), device=device, exact=True)
