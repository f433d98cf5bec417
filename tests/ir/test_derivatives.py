"""Torch's conventions at kinks and ties, where any choice of subgradient would pass a numerical check."""

import math

import pytest
import torch
import torch.nn.functional as F

from checks import assert_matches_eager

KINKS = [-6.0, -3, -1, -0.5, -0.0, 0.0, 0.5, 1, 3, 6]
TIES = [[2.0, 2, -2, -2], [0, 0, 0, 0], [1, 3, 3, 0], [0, 5, 0, 7], [4, 1, 0, 2]]

AT_KINKS = {
    "abs": torch.abs,
    "relu": F.relu,
    "relu6": F.relu6,
    "leaky_relu": F.leaky_relu,
    "elu": lambda x: F.elu(x, 2.0) + F.selu(x) + 1,
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "softplus": lambda x: F.softplus(x, threshold=3),
    "threshold": lambda x: F.threshold(x, 1, 9),
    "logsigmoid": F.logsigmoid,
    "clamp": lambda x: x.clamp(-1, 3),
    "clamp_to_a_point": lambda x: x.clamp(1, 1),
    "clamp_min": lambda x: x.clamp_min(0),
    "clamp_max": lambda x: x.clamp(max=3),
    "steps": lambda x: x.floor() + x.sign() + x.round() + x.frac(),
    "powers": lambda x: x**0 + x**1 + x**2,
    "sqrt": torch.sqrt,
    "logit": lambda x: torch.logit(x, 0.5),
    "untaken_branch": lambda x: torch.where(x > 0, x.log(), x),
    "nan_to_num": lambda x: (1 / x).nan_to_num(posinf=1, neginf=-1),
}
OF_PAIRS = {
    "maximum": torch.maximum,
    "minimum": torch.minimum,
    "fmax": torch.fmax,
    "clamp_min": lambda a, b: a.clamp(min=b),
    "fmin": torch.fmin,
    "clamp_max": torch.clamp_max,
    "clamp": lambda a, b: a.clamp(b, 1 - b),
    "clamp_to_a_point": lambda a, b: a.clamp(b, b * b),
    "pow": torch.pow,
    "copysign": torch.copysign,
    "xlogy": torch.xlogy,
    "logaddexp": torch.logaddexp,
    "hypot": torch.hypot,
}
AT_TIES = {
    "amax": lambda x: x.amax(1),
    "amin": lambda x: x.amin((0, 1)),
    "max_along": lambda x: x.max(1).values,
    "min_of_all": lambda x: x.min(),
    "prod": lambda x: x.prod(1),
    "std": lambda x: x.std(1),
    **{f"norm_{p}": lambda x, p=p: x.norm(p, dim=1) for p in (0.5, 1, 2, 3, math.inf, -math.inf)},
}


def leaf(values):
    return torch.tensor(values, requires_grad=True)


@pytest.mark.parametrize("name", AT_KINKS)
def test_kinks(name, device):
    assert_matches_eager(AT_KINKS[name], leaf(KINKS), device=device)


@pytest.mark.parametrize("name", OF_PAIRS)
def test_every_pair_of_kinks(name, device):
    values = torch.tensor([-1.0, 0.0, 1.0, 2.0])
    a, b = (x.contiguous().requires_grad_() for x in torch.cartesian_prod(values, values).t())
    assert_matches_eager(OF_PAIRS[name], a, b, device=device)


@pytest.mark.parametrize("name", AT_TIES)
def test_ties_and_zeros(name, device):
    assert_matches_eager(AT_TIES[name], leaf(TIES), device=device)
