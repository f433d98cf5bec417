"""float64 has over twice float32's digits, so its results round to the right float32 ones."""

import torch

import fuselet


def assert_same_bits(got, wanted):
    same = (got.view(torch.int32) == wanted.view(torch.int32)) | (got.isnan() & wanted.isnan())
    assert same.all(), f"{got[~same][:4].tolist()}, not {wanted[~same][:4].tolist()}"


def test_square_roots(device):
    """On a GPU, of every float32."""
    sqrt, step = fuselet.fuse(torch.sqrt, strict=True), 1 if device == "cuda" else 4099
    for start in range(-(2**31), 2**31, 2**26):
        x = torch.arange(start, start + 2**26, step, device=device).int().view(torch.float32)
        assert_same_bits(sqrt(x), x.double().sqrt().float())


def test_quotients(device):
    div, count = fuselet.fuse(torch.div, strict=True), 2**25 if device == "cuda" else 2**16
    # Every exponent, with the mantissas that are nearest to ties and to the next power of two.
    mantissas = torch.tensor([0, 1, 2, 3, 1 << 22, 3 << 21, (1 << 23) - 2, (1 << 23) - 1], device=device)
    edges = (torch.arange(512, device=device)[:, None] << 23 | mantissas).flatten().int().view(torch.float32)
    pairs = [(edges[:, None], edges if device == "cuda" else edges[::37])]
    for _ in range(8):
        pairs.append(torch.randint(2**32, (2, count), device=device).int().view(torch.float32))
        pairs.append(torch.randn(2, count, device=device))
    for a, b in pairs:
        assert_same_bits(div(a, b), (a.double() / b.double()).float())
