"""Every spelling of an op finds its rule: operator, method, `torch.`, `F.`, in place and `out=`."""

import importlib
import operator
import pkgutil

import pytest
import torch
import torch.nn.functional as F

from checks import assert_matches_eager
from fuselet.capture import rules
from fuselet.capture.rules import registry

UNARY = (
    "neg negative abs absolute floor trunc fix sqrt rsqrt square reciprocal sigmoid tanh arcsinh exp log1p"
)
BINARY = "add sub subtract mul multiply div divide true_divide floor_divide remainder fmod copysign atan2"
COMPARISONS = "eq ne not_equal lt less le less_equal gt greater ge greater_equal"
BITWISE = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
ACTIVATIONS = "relu relu6 elu celu selu leaky_relu hardtanh hardsigmoid hardswish silu mish"


def positive(*shape):
    return torch.rand(shape) + 0.5


def spellings(name):
    def fn(x, *others):
        function = getattr(torch, name)
        result = function(x, *others)
        out = torch.empty_like(result)
        if name != "square":
            assert function(x, *others, out=out) is out
        return result, getattr(x, name)(*others), getattr(x.clone(), f"{name}_")(*others), out.copy_(result)

    return fn


@pytest.mark.parametrize("name", UNARY.split())
def test_unary(name, device):
    assert_matches_eager(spellings(name), positive(3, 5), device=device, kernels=1)


@pytest.mark.parametrize("name", BINARY.split() + COMPARISONS.split())
def test_binary(name, device):
    assert_matches_eager(spellings(name), positive(3, 5), positive(5), device=device, kernels=1)


@pytest.mark.parametrize("name", BITWISE.split())
def test_bitwise(name, device):
    x, y = torch.randint(-99, 99, (3, 5)), torch.randint(8, (5,))
    assert_matches_eager(spellings(name), x, y, device=device, kernels=1)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_arithmetic_operators(name, device):
    plain, in_place = getattr(operator, name), getattr(operator, f"i{name}")

    def fn(x, y):
        return plain(x, y), plain(x, 3), plain(1.5, x), in_place(x.clone(), 2), in_place(x, y)

    assert_matches_eager(fn, positive(3, 5), positive(5), device=device)


@pytest.mark.parametrize("name", ["and", "or", "xor", "lshift", "rshift"])
def test_bit_operators(name, device):
    plain, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"i{name}")

    def fn(x, y):
        return plain(x, y), plain(x, 3), plain(77, y), ~x, in_place(x.clone(), 2), in_place(x, y)

    assert_matches_eager(fn, torch.randint(-99, 99, (3, 5)), torch.randint(8, (3, 5)), device=device)


def test_comparison_and_sign_operators(device):
    def fn(x, y):
        return x < y, x <= 1, x > y, 1 >= x, x == y, x != 0, -x, +x, abs(x)  # noqa: SIM300

    assert_matches_eager(fn, torch.randint(-2, 3, (3, 5)), torch.randint(-2, 3, (3, 5)), device=device)


@pytest.mark.parametrize("name", ACTIVATIONS.split())
def test_activations(name, device):
    function = getattr(F, name)
    underscored = getattr(F, f"{name}_", function)

    def fn(x):
        return function(x), underscored(x.clone()), function(x, inplace=True)

    assert_matches_eager(fn, 4 * torch.randn(3, 5), device=device, kernels=1)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: torch.add(input=x, other=y, alpha=2),
        lambda x, y: torch.sum(input=x, axis=1, keepdims=True),
        lambda x, y: torch.where(condition=x > 1, input=x, other=y),
        lambda x, y: x.where(x > 1, y),
        lambda x, y: torch.clip(x, max=y),
        lambda x, y: torch.concatenate([x, y], axis=1),
        lambda x, y: torch.pow(x, exponent=y),
        lambda x, y: torch.max(x, other=y),
        lambda x, y: x.max(dim=1).indices,
        lambda x, y: x.to(y, copy=True),
        lambda x, y: x.view(size=(5, 3)) + y.reshape(shape=[5, -1]),
        lambda x, y: x.permute(dims=(1, 0)) + y.T + x.mT,
        lambda x, y: torch.special.expit(x) + torch.linalg.vector_norm(x=y, ord=1),
        lambda x, y: F.softmax(x, dim=-1) + x.softmax(-1) + torch.special.softmax(x, -1),
        lambda x, y: F.logsigmoid(x) + F.threshold(y, 1, 7),
        lambda x, y: torch.sum(x, 1, out=y[:, 0]),
        lambda x, y: torch.cat([x[:1], x[1:] * 2], out=y),
        lambda x, y: torch.mul(x, y, out=x),
    ],
)
def test_keywords_aliases_and_out(fn, device):
    assert_matches_eager(fn, positive(3, 5), positive(3, 5), device=device)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, y: torch.add(x, y, out=x.new_empty(0)),
        lambda x, y: torch.add(x, y, out=x.double()),
        lambda x, y: torch.max(x, 1, out=(x.new_empty(3), x.new_empty(3).long())),
        lambda x, y: (x + 1).t_(),
        lambda x, y: (x + 1).unsqueeze_(0),
        lambda x, y: x.view(torch.int32) + 1,
        lambda x, y: torch.where(x > 1),
    ],
)
def test_spellings_that_mean_something_else_give_torchs_answer(fn, device):
    assert_matches_eager(fn, positive(3, 5), positive(3, 5), device=device, strict=False)


def test_anothers_function_of_the_same_name_has_no_rule():
    def relu(x):
        return x

    assert rules.find(torch.relu) is not None
    assert rules.find(relu) is None
    assert rules.find(operator.add) is None


def test_no_module_of_rules_is_missing_from_the_families():
    assert rules.find(torch.matrix_exp) is None
    known = set(registry.RULES)
    for module in pkgutil.walk_packages(rules.__path__, f"{rules.__name__}."):
        importlib.import_module(module.name)
    assert set(registry.RULES) == known
