"""Whatever a fused function's Python reads, a change to it is seen on the next call."""

import builtins
import contextlib
import contextvars
import dataclasses
import enum
import functools
import logging
import operator
import random
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import fuselet
from checks import traces
from fuselet.capture.rules.creating import conversions
from fuselet.runtime import private

SCALE = 2.0
SETTINGS = types.SimpleNamespace(inner=types.SimpleNamespace(shift=1.0), table={"k": [1.0]})


def helper(x):
    return x * SCALE


def follows(fn, x, *changes):
    """Calls often enough to replay natively, before and after each change."""
    fused = fuselet.fuse(fn, strict=True)
    for change in (lambda: None, *changes):
        change()
        with traces() as count:
            for _ in range(4):
                torch.testing.assert_close(fused(x), fn(x))
        assert count() <= 1


@pytest.fixture
def x(device):
    return torch.randn(3, 5, device=device)


def test_a_global_read_by_a_callee(x, monkeypatch):
    changes = [functools.partial(monkeypatch.setitem, globals(), "SCALE", s) for s in (3.0, 4, True, x)]
    follows(lambda x: helper(x) + 1, x, *changes)


def test_a_rebound_callee(x, monkeypatch):
    follows(lambda x: helper(x) + 1, x, lambda: monkeypatch.setitem(globals(), "helper", torch.neg))


def test_a_patched_torch_function(x, monkeypatch):
    follows(lambda x: torch.relu(x), x, lambda: monkeypatch.setattr(torch, "relu", torch.sigmoid))


def test_a_chain_of_attributes_and_items(x, monkeypatch):
    follows(
        lambda x: x + SETTINGS.inner.shift * SETTINGS.table["k"][-1],
        x,
        lambda: monkeypatch.setattr(SETTINGS.inner, "shift", 5.0),
        lambda: monkeypatch.setattr(SETTINGS, "inner", types.SimpleNamespace(shift=7.0)),
        lambda: monkeypatch.setitem(SETTINGS.table, "k", [1.0]),
        lambda: SETTINGS.table["k"].append(3.0),
    )


def test_a_closure_cell(x):
    factor = 2.0

    def change():
        nonlocal factor
        factor += 1

    follows(lambda x: x * factor, x, change, change, change)


def test_default_arguments_and_code(x):
    def fn(x, k=2.0, *, m=1.0):
        return x * k + m

    follows(
        fn,
        x,
        lambda: setattr(fn, "__defaults__", (3.0,)),
        lambda: fn.__kwdefaults__.update(m=4.0),
        lambda: setattr(fn, "__code__", (lambda x, k=0, *, m=0: x - k * m).__code__),
    )


class Norm(nn.Module):
    offset = 0.0

    def __init__(self, device):
        super().__init__()
        self.weight, self.eps, self.act = nn.Parameter(torch.randn(5, device=device)), 1e-5, nn.Tanh()

    @property
    def gain(self):
        return self.weight + self.offset

    def forward(self, x):
        y = x * (x.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.gain
        return self.act(y) if self.training else y * getattr(self, "extra", 1.0)


def test_a_module(x, device, monkeypatch):
    norm = Norm(device)
    follows(
        norm.forward,
        x,
        lambda: setattr(norm, "eps", 0.5),
        lambda: setattr(norm, "weight", nn.Parameter(torch.ones(5, device=device))),
        lambda: norm.weight.data.mul_(3),
        lambda: setattr(norm.weight, "data", torch.randn(5, device=device)),
        lambda: setattr(norm, "act", nn.ReLU()),
        lambda: norm.act.register_forward_hook(lambda module, args, y: y + 1),
        lambda: monkeypatch.setattr(Norm, "offset", 2.0),
        lambda: setattr(norm, "offset", 3.0),
        norm.eval,
        lambda: setattr(norm, "extra", 4.0),
        lambda: norm.weight.requires_grad_(False),
    )


def test_a_computed_attribute_name(x):
    holder = types.SimpleNamespace(a1=1.0, a2=2.0, which=1)
    follows(
        lambda x: x * getattr(holder, f"a{holder.which}"),
        x,
        lambda: setattr(holder, "a1", 5.0),
        lambda: setattr(holder, "which", 2),
    )


def test_slots_partials_and_dataclasses(x):
    @dataclasses.dataclass(slots=True)
    class Options:
        gain: float

    options = Options(2.0)
    fn = functools.partial(lambda x, options, shift: x * options.gain + shift, options=options, shift=1.0)
    follows(fn, x, lambda: setattr(options, "gain", 3.0), lambda: fn.keywords.update(shift=2.0))


def test_a_fused_function_inside_another(x):
    factor = [2.0]
    inner = fuselet.fuse(lambda x: x * factor[0])
    outer = fuselet.fuse(lambda x: inner(x) + 1, strict=True)
    for factor[0] in (2.0, 2.0, 3.0, 4.0, 4.0):
        torch.testing.assert_close(outer(x), x * factor[0] + 1)
    assert len(fuselet.explain(outer)(x).kernels) == 1


def test_one_method_serves_many_instances(x, device):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(5, device=device))

        @fuselet.fuse(strict=True)
        def forward(self, x):
            return x * self.weight

    with traces() as count:
        for module in [Scaled() for _ in range(20)]:
            torch.testing.assert_close(module(x), x * module.weight)
    assert count() == 1


def test_gradients_of_outside_tensors_are_fetched_anew(x):
    p = nn.Parameter(torch.zeros_like(x))

    @fuselet.fuse(strict=True)
    @torch.no_grad()
    def step(lr):
        if p.grad is not None:
            p.sub_(p.grad, alpha=lr)

    for p.grad in (None, x, x * 2, None, x * 3):
        step(0.5)
    torch.testing.assert_close(p.detach(), x * -3)


@pytest.mark.parametrize(
    "source",
    [random.random, functools.partial(random.random), time.perf_counter, iter(range(1, 99)).__next__],
)
def test_a_value_that_cannot_be_checked_is_read_every_time(x, source):
    fused = fuselet.fuse(lambda x: x.double() * 0 + source())
    with pytest.warns(fuselet.FallbackWarning, match="on every call"):
        assert len({fused(x)[0, 0].item() for _ in range(8)}) == 8


def test_side_effects_happen_on_every_call(x, capsys):
    log, counter = [], types.SimpleNamespace(n=0)

    def fn(x, k):
        log.append((x * k, k, x.shape[0]))
        counter.n += 1
        print("called")
        return x + counter.n

    fused = fuselet.fuse(fn)
    with pytest.warns(fuselet.FallbackWarning):
        for n in range(1, 9):
            torch.testing.assert_close(fused(x, 2.0), x + n)
    assert capsys.readouterr().out.count("called") == len(log) == 8
    for y, k, rows in log:
        assert (type(y), type(k), type(rows)) == (torch.Tensor, float, int)
        torch.testing.assert_close(y, x * 2)


def test_a_function_that_fills_a_cache_settles(x):
    class Cached:
        table = None

        def __call__(self, x):
            if self.table is None:
                self.table = torch.arange(5, device=x.device) * 2.0
            return x + self.table

    cached = Cached()
    fused = fuselet.fuse(cached)
    with traces() as count:
        for _ in range(10):
            torch.testing.assert_close(fused(x), x + torch.arange(5, device=x.device) * 2)
    assert count() == 2
    assert type(cached.table) is torch.Tensor


def test_the_same_tensor_twice_is_not_two_tensors(x):
    fused = fuselet.fuse(lambda a, b: a + 1 if a is b else a - b, strict=True)
    y = x + 1
    for a, b in [(x, y), (x, x), (y, x), (y, y)] * 2:
        torch.testing.assert_close(fused(a, b), a + 1 if a is b else a - b)


def test_the_default_dtype(x):
    def change():
        torch.set_default_dtype(torch.float64)

    try:
        follows(lambda x: x.long() / 2, x, change)
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_context_variable(x):
    gain = contextvars.ContextVar("gain", default=1.0)
    follows(lambda x: x * gain.get(), x, lambda: gain.set(2.0), lambda: gain.set(3.0))


def test_an_attribute_under_another_name(x):
    config = pytest.importorskip("transformers").GPT2Config()
    follows(lambda x: x * config.hidden_size, x, lambda: setattr(config, "n_embd", 8))


def test_a_table_keyed_by_identity(x):
    class Layer:
        @fuselet.fuse(strict=True)
        def scaled(self, x):
            return x * rates[id(self)]

    layers = [Layer(), Layer()]
    rates = {id(layer): float(k) for k, layer in enumerate(layers)}
    with traces() as count:
        for k in (0, 1) * 4:
            assert torch.equal(layers[k].scaled(x), x * k)
    assert count() == 2


def test_an_attribute_getter(x):
    holder, getter = types.SimpleNamespace(gain=1.0, shift=1.0), operator.attrgetter("gain")
    follows(lambda x: x * getter(holder), x, lambda: setattr(holder, "gain", 2.0))
    follows(lambda x: x + operator.attrgetter("shift")(holder), x, lambda: setattr(holder, "shift", 2.0))


def test_a_name_on_one_object_guards_no_other(x):
    def fn(x, a, b):
        return x * a.gain + b.shift

    fused = fuselet.fuse(fn, strict=True)
    with traces() as count:
        for unread in ("one", "two", "three"):
            a, b = (
                types.SimpleNamespace(**{"gain": unread, "shift": unread, n: 2.0}) for n in ("gain", "shift")
            )
            assert torch.equal(fused(x, a, b), x * 2 + 2)
    assert count() == 1


def test_an_attribute_of_either_of_two_objects(x):
    def gain(first, second):
        return (first if first.is_on else second).gain

    class Forwarding:
        def __getattr__(self, name):
            return object.__getattribute__(inner, name)

    off, inner = types.SimpleNamespace(is_on=False), types.SimpleNamespace(gain=2.0, shift=1.0)
    shift, outer = (lambda holder: holder.shift), Forwarding()
    follows(lambda x: x * gain(off, inner), x, lambda: setattr(inner, "gain", 3.0))
    follows(lambda x: x + shift(outer), x, lambda: setattr(inner, "shift", 3.0))


def test_class_attributes_behind_super_and_behind_a_new_object(x):
    class Base:
        gain = 2.0

    class Derived(Base):
        gain = shift = 3.0

        def apply(self, x):
            return x * super().gain + self.shift

    changes = lambda: setattr(Base, "gain", 5.0), lambda: setattr(Derived, "shift", 5.0)
    follows(lambda x: Derived().apply(x), x, *changes)


def test_attributes_of_functions_enums_and_the_tensor_class(x, monkeypatch):
    def patch(fn):
        monkeypatch.setattr(torch.Tensor, "scaled", fn, raising=False)

    mode = enum.Enum("Mode", "FAST").FAST
    mode.gain = 2.0
    patch(lambda x: x * 2)
    follows(
        lambda x: x.scaled() * mode.gain + getattr(patch, "shift", 0.0),
        x,
        lambda: patch(lambda x: x * 3),
        lambda: setattr(mode, "gain", 3.0),
        lambda: setattr(patch, "shift", 1.0),
    )


@pytest.mark.parametrize(
    "fetch",
    [
        lambda root, path: functools.reduce(getattr, path.split("."), root),
        lambda root, path, get=getattr: get(root.inner, path[6:]),
    ],
)
def test_getattr_as_a_value(x, fetch):
    root = types.SimpleNamespace(inner=types.SimpleNamespace(scale=2.0))
    follows(lambda x: x * fetch(root, "inner.scale"), x, lambda: setattr(root.inner, "scale", 3.0))


@pytest.mark.parametrize("make", [lambda: type("Options", (), {}), lambda: types.ModuleType("options")])
def test_a_computed_name_in_a_class_or_a_module(x, make):
    holder = make()
    holder.SCALE = 2.0
    follows(lambda x: x * getattr(holder, "scale".upper()), x, lambda: setattr(holder, "SCALE", 3.0))


def test_attributes_in_unusual_places(x):
    class Kind(type):
        k = 1

    class Name(str, metaclass=Kind):
        pass

    name, bound, tensor = Name("a"), functools.partial(max, 2), x.clone()
    name.j = bound.j = tensor.j = 1
    choice = enum.Enum("Choice", {"ONLY": [1]}).ONLY
    changes = [functools.partial(setattr, holder, "j", 2) for holder in (name, bound, tensor)]
    follows(
        lambda x: x * (name.j + bound.j + tensor.__dict__["j"] + Name.k + choice.value[0]),
        x,
        *changes,
        lambda: setattr(Kind, "k", 2),
        lambda: choice.value.insert(0, 2),
    )


def test_the_dtype_of_an_autocast_that_is_off(x):
    def fn(x):
        return x.to(torch.get_autocast_dtype(x.device.type))

    fused = fuselet.fuse(fn, strict=True)
    for dtype in (torch.bfloat16, torch.float16) * 2:
        with torch.autocast(x.device.type, dtype, enabled=False):
            assert fused(x).dtype is dtype


def test_a_replaced_method_of_tensor(x, monkeypatch):
    patch = functools.partial(functools.partial, monkeypatch.setattr, torch.Tensor, raising=False)
    changes = patch("sin", torch.Tensor.cos), patch("__rsub__", lambda x, other: x + other)
    follows(lambda x: 1 - x.sin(), x, *changes, monkeypatch.undo)


def test_an_operator_added_to_a_class(x):
    class Options:
        pass

    options = Options()
    follows(lambda x: x + 1 if options else x - 1, x, lambda: setattr(Options, "__len__", lambda self: 0))


def test_a_replaced_builtin(x, monkeypatch):
    follows(lambda x: x * len(bin(9)), x, lambda: monkeypatch.setattr(builtins, "bin", hex))


def test_an_attribute_that_a_format_string_reads(x):
    options, template = types.SimpleNamespace(kind="relu"), "{0.kind}"
    follows(lambda x: x * len(template.format(options)), x, lambda: setattr(options, "kind", "sigmoid"))


def test_the_current_gpu(x, monkeypatch):
    current = [0]
    monkeypatch.setattr(private, "current_device", current.__len__)
    scopes = []
    monkeypatch.setattr(
        conversions, "full_device", lambda call, device: scopes.append(call.scope.current_gpu()) or x.device
    )
    fused = fuselet.fuse(lambda x: x.to("cuda") + 1, strict=True)
    for _ in range(2):
        current.append(0)
        for _ in range(3):
            fused(x)
    assert scopes == [2, 3]


def test_memory_that_numpy_changes_meanwhile():
    def scale(x, array):
        doubled = x * 2
        array += 1
        return doubled + x

    fused, array = fuselet.fuse(scale), np.ones(4, np.float32)
    with pytest.warns(fuselet.FallbackWarning, match="share its memory"):
        assert [fused(torch.from_numpy(array), array)[0] for _ in range(3)] == [4, 7, 10]


def test_two_objects_that_become_one(x):
    holder = types.SimpleNamespace(a=nn.Tanh(), b=nn.Tanh())
    follows(lambda x: x + (holder.a is holder.b), x, lambda: setattr(holder, "b", holder.a))


def test_a_weak_reference_and_a_table_keyed_by_tensors(x):
    a, b, module = x + 1, x + 2, nn.Dropout(0.5)
    state, chosen, reference = {a: 2.0, b: 3.0}, [a], weakref.ref(module)
    follows(
        lambda x: x * state[chosen[0]] + reference().p,
        x,
        lambda: state.update({a: 4.0}),
        lambda: chosen.insert(0, b),
        lambda: setattr(module, "p", 0.25),
    )


def test_a_setting_of_torch(x):
    def fn(x):
        return x * (2 + torch.are_deterministic_algorithms_enabled())

    try:
        follows(fn, x, lambda: torch.use_deterministic_algorithms(True))
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("size", [None, 4])
def test_what_a_cached_function_holds(x, size):
    @functools.lru_cache(size)
    def options():
        return types.SimpleNamespace(gain=2.0, shift=torch.ones_like(x))

    fused = fuselet.fuse(lambda x: x * options().gain + options().shift)
    for change in (
        int,
        lambda: setattr(options(), "gain", 3.0),
        lambda: options().shift.add_(1),
        options.cache_clear,
    ):
        change()
        for _ in range(3):
            with traces() as count:
                torch.testing.assert_close(fused(x), x * options().gain + options().shift)
        assert count() == 0


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_a_log_level(x, caplog):
    logger = logging.getLogger("model")
    fused = fuselet.fuse(lambda x: logger.debug("shape %s", x.shape) or x + 1)
    with traces() as count:
        for _ in range(5):
            fused(x)
    assert count() <= 2
    with caplog.at_level(logging.DEBUG, "model"):
        fused(x), fused(x)
    assert caplog.messages == [f"shape {x.shape}"] * 2


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_a_store_of_the_value_that_was_there(x):
    def reset(x, counts):
        counts["seen"] = 0
        return x + 1

    fused = fuselet.fuse(reset)
    for seen in (0, 0, 0, 5):
        counts = {"seen": seen}
        fused(x, counts)
        assert counts == {"seen": 0}


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_stores_to_a_function_and_past_setattr(x):
    def on_function(x):
        on_function.last = x + 1

    holder = types.SimpleNamespace()
    for fn, owner in [
        (on_function, on_function),
        (lambda x: object.__setattr__(holder, "last", x + 1), holder),
    ]:
        fused = fuselet.fuse(fn)
        for _ in range(3):
            fused(x)
            assert torch.equal(vars(owner).pop("last"), x + 1)


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_a_passing_change_that_a_custom_function_reads(x):
    state = types.SimpleNamespace(gain=1.0)

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * state.gain

    def fn(x):
        usual, state.gain = state.gain, 5.0
        y = Scale.apply(x)
        state.gain = usual
        return y

    fused = fuselet.fuse(fn)
    assert all(torch.equal(fused(x), x * 5) for _ in range(3))


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
@pytest.mark.parametrize(
    "take", [lambda x, n: x[:n], lambda x, n: x.topk(n).values, lambda x, n: torch.arange(n)]
)
def test_a_size_in_a_tensor_after_a_write(take):
    fused, n = fuselet.fuse(lambda x, n: take(x.add_(1), n) * 2), torch.tensor(2)
    assert [len(fused(torch.ones(9), n.add_(1))) for _ in range(3)] == [3, 4, 5]


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_an_error_that_the_function_suppresses():
    @fuselet.fuse
    def fn(x, index):
        with contextlib.suppress(IndexError):
            x = x[index]
        return x * 2

    assert [len(fn(torch.ones(3), torch.tensor([k]))) for k in (0, 0, 9)] == [1, 1, 3]


def test_a_cached_function_of_an_object(x):
    gain = functools.cache(lambda module: module.p)
    fused, modules = fuselet.fuse(lambda x, module: x * gain(module)), [nn.Dropout(0.5), nn.Dropout(0.25)]
    for module in modules * 4:
        assert torch.equal(fused(x, module), x * module.p)


@pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")
def test_a_set_of_tensors_in_a_function_over_lists(x):
    tensors = [x + k for k in range(4)]
    chosen = {tensors[2]}
    doubled = fuselet.foreach(lambda t: t * (1 + (t in chosen)))
    for _ in range(3):
        torch.testing.assert_close(list(doubled(tensors)), [t * k for t, k in zip(tensors, (1, 1, 2, 1))])
