"""Prints a digest of each kind of result whose bits are promised to be the same on every CPU."""

import hashlib
import random

import torch
import torch.nn.functional as F

import fuselet

FUNCTIONS = {
    "row sums": lambda x: x.sum(1),
    "column sums": lambda x: x.sum(0),
    "short rows": lambda x: x[:, :7].sum(1),
    "total": lambda x: x.repeat(4, 1).sum(),
    "moments": lambda x: torch.stack([x.mean(1), x.var(1), x.norm(dim=1)]),
    "softmax": lambda x: x.softmax(1),
    "layer norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "math": lambda x: F.gelu(x).tanh() * x.sin() + (x.abs() + 1).log().rsqrt().clamp_max(9),
    "scans": lambda x: x.cumsum(1) + x.cumsum(0),
    "scatter": lambda x: x[:5].index_add(0, torch.arange(len(x)) % 5, x),
    "product": lambda x: F.linear(x[:3], x),
    "product, transposed": lambda x: x[:3, :67] @ x,
    "attention": lambda x: F.scaled_dot_product_attention(x[None, :2, :64], *[x.T[None, :, :64]] * 2),
}

if __name__ == "__main__":
    # torch's own random numbers depend on the CPU.
    rng = random.Random(0)
    values = torch.tensor([rng.uniform(-2, 2) for _ in range(67 * 1031)], dtype=torch.float64).view(67, -1)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for name, fn in FUNCTIONS.items():
            result = fuselet.fuse(fn, strict=True)(values.float().to(dtype)).flatten().view(torch.uint8)
            print(name, dtype, hashlib.sha256(bytes(result.tolist())).hexdigest()[:16])
