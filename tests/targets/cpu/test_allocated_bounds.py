"""Products, attention, scans and scatters, whose results and scratch memory touch guard pages too."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import fuselet
import random_layers
from cpu_variants import beside_guard_page
from fuselet.runtime import native, private
from packed_weights import packed


@pytest.fixture(params=["start", "end"])
def allocations(request, monkeypatch):
    """Programs that are built from here on allocate beside a guard page, and note it in this list."""
    made = []

    def allocate(sizes, strides, dtype):
        made.append(sizes)
        span = 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides)) if math.prod(sizes) else 1
        with private.without_function_modes():
            pages = beside_guard_page(request.param, torch.full((span,), 77, dtype=dtype))
            return torch.from_dlpack(pages).as_strided(sizes, strides).data

    native.load()
    monkeypatch.setattr(private, "allocator", lambda device: allocate)
    return made


@pytest.mark.parametrize("seed", range(6))
def test_random_layers(seed, allocations):
    random_layers.check(random_layers.generate(random.Random(seed)), "cpu")
    assert allocations


@pytest.mark.parametrize(("kind", "rows"), [("gptq4_act_order", 1), ("q4_k", 3), ("fp8", 7)])
def test_packed_products(kind, rows, allocations):
    (weight, values), x = packed(kind, 37, 256, torch.float32), torch.randn(rows, 256)
    result = fuselet.fuse(lambda x, weight: F.linear(x.tanh(), weight).relu(), strict=True)(x, weight)
    torch.testing.assert_close(result, F.linear(x.tanh(), values).relu(), rtol=1e-4, atol=1e-3)
    assert (rows, 37) in allocations
