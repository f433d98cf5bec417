"""A trace leaves the user's objects as it found them, and shows other code only plain values."""

import gc
import threading
import types
import weakref

import pytest
import torch
from torch import nn

import fuselet
from checks import traces

pytestmark = pytest.mark.filterwarnings("ignore::fuselet.errors.FallbackWarning")


def in_another_thread(fn):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn()))
    thread.start()
    thread.join()
    return results[0]


def test_other_threads_see_plain_and_current_numbers():
    state, seen, x = types.SimpleNamespace(k=1.0, ks=[1]), [], torch.ones(2)
    other = fuselet.fuse(lambda x, state: x * state.k)

    @torch.library.custom_op("fuselet_tests::meanwhile", mutates_args=())
    def meanwhile(x: torch.Tensor) -> torch.Tensor:
        look = lambda: (type(state.k), type(state.ks[0]), other(torch.ones(2), state)[0].item())  # noqa: E731
        seen.append(in_another_thread(look))
        return x.clone()

    fused = fuselet.fuse(lambda x, ks: meanwhile(x * state.k * ks[0]))
    for rank, state.k in enumerate((1.0, 2.0, 3.0, 4.0), 1):
        assert fused(x.view(2, *[1] * rank), state.ks).flatten()[0] == state.k
    assert seen == [(float, int, k) for k in (1.0, 2.0, 3.0, 4.0)]


def test_a_number_that_changes_becomes_a_parameter(device):
    state, x = types.SimpleNamespace(k=1.0, table={"n": [1]}), torch.ones(2, device=device)
    fused = fuselet.fuse(lambda x: x * state.k + state.table["n"][0], strict=True)
    with traces() as count:
        for n in range(1, 9):
            state.k, state.table["n"][0] = n / 2, n
            assert fused(x)[0] == n * 1.5
    assert count() == 2


def test_what_the_function_stores_is_plain_at_once():
    state = types.SimpleNamespace(log=[])

    def fn(x, k):
        state.rows, state.last, state.own = x.shape[0], x * k, []
        state.log.append((k, x.shape))
        state.own.append(k)
        return in_another_thread(
            lambda: [type(v) for v in (*vars(state).values(), *state.log[0], *state.own)]
        )

    assert fuselet.fuse(fn)(torch.ones(3), 2.0) == [list, int, torch.Tensor, list, float, torch.Size, float]


def test_types_are_plain_inside(device):
    def fn(x, n, k):
        y = x * 2
        kinds = type(n), type(k), type(len(x)), type(y), y.__class__, isinstance(n, torch.SymInt)
        return y * (kinds == (int, float, int, torch.Tensor, torch.Tensor, False)) * n * k / len(x)

    fused = fuselet.fuse(fn, strict=True)
    with traces() as count:
        for n in (2, 3, 4):
            assert fused(torch.ones(n, device=device), n, 0.5 * n)[0] == n
    assert count() == 1


def test_no_weak_reference_is_left(device):
    model = fuselet.fuse(nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4)).to(device))
    rates = {id(model[0].weight): 2.0}
    by_identity = fuselet.fuse(lambda p: p * rates[id(p)])
    x = torch.ones(2, 4, device=device)
    gc.disable()
    try:
        with torch.no_grad():
            results = model(x), by_identity(model[0].weight), fuselet.explain(model)(x) and x
            with pytest.raises(RuntimeError):
                model(x[:, :3])
        assert not any(map(weakref.getweakrefs, (*model.parameters(), *results)))
    finally:
        gc.enable()
    torch.utils.swap_tensors(model[0].weight, nn.Parameter(torch.zeros(4, device=device)))


@pytest.mark.parametrize(
    "fn",
    [
        lambda k: k * 2654435761 % 2**32,
        lambda k: k * k * k // (k * k + 1) % 7,
        lambda k: (k + 2**52) * 2**20 // 2**70,
        lambda k: (k - 5) ** 4 % 1000,
        lambda k: k / 3 - k // 3,
        lambda k: -k % 9,
        lambda k: k == k + 0.0,
        lambda k: k * 2**52 * 2**52 % 11,
    ],
)
def test_whole_numbers_follow_pythons_arithmetic(fn, device):
    fused, x = fuselet.fuse(lambda x, k: x * fn(k), strict=True), torch.ones(2, device=device).double()
    for k in (0, 3, 3, 10**10 + 1, 2**53 + 1, 2**62, -(2**63), 2**70, 4):
        assert torch.equal(fused(x, k), x * fn(k))


def test_arithmetic_on_a_size_follows_pythons():
    fused = fuselet.fuse(lambda x: x[:1] * (x.shape[0] ** 4 * 2654435761 % 1000003), strict=True)
    for n in (3, 3, 100_000):
        assert fused(torch.ones(n)).item() == n**4 * 2654435761 % 1000003


@pytest.mark.parametrize("when", ["always", "later"])
def test_state_that_a_custom_function_sets(when):
    state = types.SimpleNamespace(k=1.0)

    class Note(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if when == "always" or x[0] > 1:
                note(x[0].item())
            return x.clone()

    def note(k):
        state.k = k

    fused = fuselet.fuse(lambda x: Note.apply(x) * state.k)
    assert [fused(torch.full((1,), k)).item() for k in (1.0, 1.0, 1.0, 2.0, 3.0, 3.0)] == [1, 1, 1, 4, 9, 9]


def test_a_torch_function_whose_code_is_edited(monkeypatch):
    fused, x = fuselet.fuse(lambda x: nn.functional.softsign(x) + 1), torch.ones(2)
    assert fused(x)[0] == fused(x)[0] == 1.5
    monkeypatch.setattr(nn.functional.softsign, "__code__", (lambda input: input * 4).__code__)
    assert fused(x)[0] == fused(x)[0] == 5


def test_guards_grow_with_what_is_read_and_not_with_what_is_there():
    def instructions(junk):
        config = types.SimpleNamespace(k=2.0, rest=[[n] for n in range(junk)])
        vars(config).update({f"other{n}": [n] for n in range(junk)})
        fused = fuselet.fuse(
            lambda x, name: x * getattr(config, name) * next(iter(config.rest))[0], strict=True
        )
        fused(torch.ones(2), "k")
        return len(fused._fuselet_launcher.programs[0].code)

    assert instructions(1) == instructions(10_000)


def test_an_error_that_a_context_manager_swallows():
    class Forgiving:
        def __enter__(self):
            pass

        def __exit__(self, kind, *_):
            return kind is IndexError

    @fuselet.fuse
    def fn(x, index):
        with Forgiving():
            x = x[index]
        return x * 2

    assert [len(fn(torch.ones(3), torch.tensor([k]))) for k in (0, 0, 9)] == [1, 1, 3]


def test_an_error_caught_outside_a_with_statement():
    @fuselet.fuse
    def fn(x, index):
        try:
            with torch.no_grad():
                x = x[index]
        except IndexError:
            pass
        return x * 2

    assert [len(fn(torch.ones(3), torch.tensor([k]))) for k in (0, 0, 9)] == [1, 1, 3]
