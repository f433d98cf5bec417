"""Every family of CUDA kernels under NVIDIA's compute-sanitizer, which runs this file as a script."""

import itertools
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import fuselet
import transformer_parts as parts
from packed_weights import packed

DTYPES = (torch.float32, torch.bfloat16)


def ones(*shape, dtype=torch.float16):
    return torch.ones(shape, dtype=dtype).cuda()


def run(fn, *args):
    """Copying the results out shows initcheck every element that was left unwritten."""
    results = fuselet.fuse(fn, strict=True)(*args)
    for result in results if isinstance(results, tuple) else [results]:
        assert result.cpu().isfinite().all()


def maps():
    for dtype in DTYPES:
        for length, start in itertools.product([*range(2, 18), 2047, 4107], (0, 1)):
            run(lambda x: x.mul_(2) + 1, ones(length + start, dtype=dtype)[start:])
        for rows, length in [(37, 64), (37, 65), (700, 7), (520, 536), (521, 533)]:
            x, row = ones(rows, length, dtype=dtype), ones(length, dtype=dtype)
            run(lambda x, row: F.dropout(x + row), x, row)
            run(lambda x, row: x * row.exp(), x, row)
            run(lambda x, y: x - y.T, x, ones(length, rows, dtype=dtype))
            run(lambda x: torch.cat([F.pad(x, (3, 2)), x.flip(0)[:, ::2]], 1), x)


def rows():
    def with_column_sums(x, y):
        return x * (x * y).sum(1, keepdim=True), (x * y).sum(0)

    short, long = [3, 8, 13, 77, 136, 4095, 4096], [4104, 16383, 32768, 32776, 131071, 262143, 262144, 270001]
    for dtype in DTYPES:
        for length in short + long:
            run(lambda x: x.softmax(1), ones(2 if length > 2000 else 67, length, dtype=dtype))
        run(lambda x: x.sub_(x.amax(1, keepdim=True)), ones(2 * 40000 + 1, dtype=dtype)[1:].view(2, -1))
        for length in (16392, 131080):
            run(lambda x, y: y * (x - (x * y).sum(1, keepdim=True)), *ones(2, 2, length, dtype=dtype))
        for shape in [(5, 8), (1100, 24), (70, 1001), (6, 8192)]:
            run(with_column_sums, ones(*shape, dtype=dtype), ones(*shape, dtype=dtype))


def columns():
    for dtype in DTYPES:
        for shape in [
            (2, 64),
            (9, 3),
            (21, 13000),
            (96, 2801),
            (300, 7),
            (1020, 264),
            (1300, 264),
            (9000, 3),
        ]:
            x = ones(*shape, dtype=dtype)
            run(lambda x: x.softmax(0), x)
            run(lambda x: x.T.softmax(1), x)
            run(lambda x: x.sub_(x.sum(0)), x)
            run(lambda x: x[:, ::2].softmax(1), x)
        for shape in [(40, 6, 7, 7), (40, 6, 14, 14), (40, 6, 90, 90)]:
            run(lambda x: F.batch_norm(x, None, None, training=True), ones(*shape, dtype=dtype))


def lists():
    lengths = [1, 3, 8, 1025, 8192, 8195, 16385]
    for dtype, start in itertools.product(DTYPES, (0, 1)):
        params = [torch.nn.Parameter(ones(length + start, dtype=dtype)[start:]) for length in lengths]
        for p in params:
            p.grad = ones(p.numel() + start, dtype=dtype)[start:]
        fuselet.clip_grad_norm_(params, 1.0).cpu()
        fuselet.optim.AdamW(params).step()
        assert all(p.detach().cpu().isfinite().all() for p in params)


def embeddings():
    for size, width, count in [(50, 8, 100), (3000, 3, 999), (700, 256, 5001), (2**21, 2, 4500)]:
        ids = (torch.rand(count) ** 9 * (size + 2)).long().cuda() - 1
        ids[::2] = 5
        grad = torch.randn(count, width).bfloat16().cuda()
        table = fuselet.embedding_backward(grad, ids, size)
        fuselet.embedding(ids, table, start_index=1).cpu()
        total = table.float()
        fuselet.embedding_backward(grad, ids, size, out=total, accumulate=True, deterministic=False).cpu()


def products():
    shapes = [(3, 257, 97), (8, 136, 40), (5, 4104, 24), (2, 16392, 8)]
    for (count, depth, width), dtype in [*itertools.product(shapes, [torch.float16]), (shapes[2], DTYPES[0])]:
        x, w, bias = (
            ones(count, depth, dtype=dtype),
            ones(depth, width, dtype=dtype),
            ones(width, dtype=dtype),
        )
        results = fuselet.matmul(x, w), fuselet.linear(x, w.view(width, depth), bias)
        assert all(result.cpu().min() >= depth * 0.99 for result in results)
    ids = torch.tensor([1, -1, 1, -1, 0]).cuda()
    for depth, rank in [(257, 3), (1160, 16), (1160, 56), (64, 72)]:
        x, a, b = ones(5, depth), ones(2, rank, depth), ones(2, 97, rank)
        out = fuselet.lora(x, a, b, scale=ones(2), adapter_ids=ids)
        assert fuselet.lora(x, a[1], b[1], out=out, accumulate=True).cpu().min() > 0


def joined_products():
    os.environ["FUSELET_MATMUL_ROWS"] = "32"
    for count, width, inner in [(3, 264, 41), (27, 136, 24), (9, 24, 1032)]:
        shapes = (count, width), (width,), (inner, width), (inner, width), (width, inner)
        fuselet.fuse(parts.feed_forward)(*(ones(*shape) for shape in shapes)).cpu()
    shapes = (3, 1, 40), (40,), (36, 40), (12, 40), (12, 40), (12,), (12,), (3, 1, 5, 12), (3, 1, 5, 12)
    fuselet.fuse(parts.attention_inputs)(*(ones(*shape) for shape in shapes), torch.tensor([4]).cuda()).cpu()
    codes = ones(19, 3, 16, dtype=torch.uint8), ones(19, 3, 1), ones(16)
    for unpack in parts.FORMATS[1:3]:
        fuselet.fuse(lambda x, unpack=unpack: x @ unpack(*codes).T)(ones(2, 96)).cpu()


def packed_products():
    for kind, count, depth in [
        ("gptq4", 3, 384),
        ("q5_1", 11, 2336),
        ("q6_k", 1, 256),
        ("nf4", 20, 64),
        ("fp8", 2, 96),
    ]:
        for dtype in DTYPES[kind != "q5_1" :]:
            run(
                lambda x, w: F.linear(x / 4, w),
                ones(count, depth, dtype=dtype),
                packed(kind, 37, depth, dtype, "cuda")[0],
            )


def scans():
    for shape, dim in itertools.product([(3, 17), (2, 2052), (300, 12)], (0, 1)):
        run(lambda x, dim=dim: fuselet.linear_scan(x / 2, x, dim), ones(*shape, dtype=torch.float32))
    run(lambda x: x.topk(20).values, ones(2, 3001))


def attention():
    for count, keys, depth in [(1, 40, 64), (3, 601, 128), (2, 257, 13), (1, 300, 256), (1, 8200, 8)]:
        q, k, mask = (
            ones(2, 4, count, depth),
            ones(2, 2, keys, depth),
            (torch.arange(keys)[None] < 270).cuda(),
        )
        for extra in ((), (mask,)):
            run(lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True), q, k, k.clone(), *extra)


FAMILIES = {
    family.__name__: family
    for family in (
        maps,
        rows,
        columns,
        lists,
        embeddings,
        products,
        joined_products,
        packed_products,
        scans,
        attention,
    )
}


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="no compute-sanitizer")
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool, family):
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "1", sys.executable, __file__, family]
    exact_allocations = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    exact_allocations["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run(command, env=exact_allocations, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[:3000] + done.stderr[-3000:]
    assert "0 errors" in done.stdout and "Warning" not in done.stdout, done.stdout[:3000]


if __name__ == "__main__":
    FAMILIES[sys.argv[1]]()
    assert fuselet.stats().fallbacks == 0 and fuselet.stats().compiled + fuselet.stats().loaded > 0
