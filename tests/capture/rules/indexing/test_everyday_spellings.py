"""Writes through masks, and small ops that everyday losses are written with."""

import pytest
import torch
import torch.nn.functional as F

import fuselet
from checks import assert_matches_eager


def assigned(index, value):
    def write(x):
        y = x * 2
        y[index(x)] = value(x) if callable(value) else value
        return y

    return write


def ids(x):
    return x.detach().argmax(-1)


FUSED = {
    "a mask": assigned(lambda x: x > 0, -torch.inf),
    "a mask of rows": assigned(lambda x: x[:, 0, 0] > 0, 0),
    "a mask among slices": assigned(lambda x: (slice(1, None), x[0, :, 0] > 0, 1), 7),
    "a mask of the last dims": assigned(lambda x: (..., x[0] > 0), lambda x: x.mean()),
    "diff": lambda x: x.diff(n=2, dim=1, prepend=x[:, :1] * 3),
    "cross": lambda x: torch.linalg.cross(x, x[:1].sin()),
    "fill_diagonal_": lambda x: x[0].sin().fill_diagonal_(-9),
    "isin": lambda x: torch.isin(ids(x), ids(x)[0, :2], invert=True),
    "index_reduce": lambda x: x[0].index_reduce(0, ids(x)[0], x[1], "mean", include_self=False),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", FUSED)
def test_it_fuses(name, device):
    assert_matches_eager(FUSED[name], torch.randn(6, 5, 3, requires_grad=True), device=device)


def test_a_mask_of_another_shape_fails_as_in_eager():
    with pytest.raises(IndexError, match="shape of the mask"):
        fuselet.fuse(assigned(lambda x: x[:1] > 0, 0))(torch.randn(3, 4))


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_padding_under_autocast_has_eagers_dtype(mode, device):
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(lambda x: F.pad(x, (2, 1), mode), torch.randn(3, 5).bfloat16(), device=device)


def test_gumbel_softmax_draws_by_the_probabilities_and_passes_the_soft_gradient(device):
    chances = torch.tensor([0.1, 0.0, 0.6, 0.3], device=device)
    logits, draws = chances.log().repeat(4000, 1).requires_grad_(), []
    for hard in (False, True):
        torch.manual_seed(0)
        y = fuselet.fuse(lambda x, hard=hard: F.gumbel_softmax(x, 0.5, hard), strict=True)(logits)
        draws.append((y, *torch.autograd.grad(y[:, 0].sum(), logits)))
    (soft, soft_gradient), (one_hot, gradient) = draws
    assert torch.equal(one_hot, F.one_hot(soft.argmax(-1), 4).float())
    torch.testing.assert_close(one_hot.mean(0), chances, atol=0.03, rtol=0)
    torch.testing.assert_close(gradient, soft_gradient)
    torch.testing.assert_close(gradient[:, 0], 2 * soft[:, 0] * (1 - soft[:, 0]))
