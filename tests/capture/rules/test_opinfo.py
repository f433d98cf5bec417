"""A seeded sample of torch's own op suite. `make ops` runs all of it."""

import random

import pytest
import torch

import fuselet
import opinfo
from opinfo_checks import differences


@pytest.mark.parametrize("op", opinfo.OPS, ids=opinfo.short_name)
def test_sample(op, device):
    dtypes = [dtype for dtype in opinfo.DTYPES if op.supports_dtype(dtype, device)]
    tally = opinfo.check_op(op, device, most=1, dtypes=[random.Random(op.full_name).choice(dtypes)])
    assert not tally.wrong
    if device == "cpu" and opinfo.short_name(op) in opinfo.published_as_fused():
        assert not tally.left


def test_the_published_share_of_fused_ops_is_at_least_85_per_cent():
    """Products and indexing leave some samples to torch by design: many rows, and masks."""
    counted = {
        opinfo.short_name(op) for op in opinfo.OPS if opinfo.family(op) not in ("Products", "Indexing")
    }
    assert len(counted & opinfo.published_as_fused()) >= 0.85 * len(counted)


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x: x.sin() + 1e-4, "output 0"),
        (lambda x: x.sin().contiguous(), "layout"),
        (lambda x: x.sin().detach() + x - x.detach(), "gradient 0"),
        (lambda x: x.sin().detach() + (x - x.detach()) * x.cos().detach(), "second gradient 0"),
    ],
)
def test_the_comparison_sees_a_fault(wrong, complaint):
    arguments = (torch.randn(3, 4).t().requires_grad_(),), {}
    assert next(differences(wrong, torch.sin, arguments, order=2)).startswith(complaint)


def test_linspace_in_a_half_type_starts_from_bounds_that_are_not_rounded(device):
    def ramp(x):
        return x + torch.linspace(4.3, -3, 50, dtype=x.dtype, device=x.device)

    x = torch.zeros(50, device=device)
    assert torch.equal(fuselet.fuse(ramp, strict=True)(x.bfloat16()), ramp(x.double()).bfloat16())
