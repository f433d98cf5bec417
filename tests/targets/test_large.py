"""Each family of kernels on a tensor of over 2**31 elements. They take 13 GB, so they need `--large`.

The values that matter lie at the far end, where an offset of 32 bits would not reach.
"""

import pytest
import torch
import torch.nn.functional as F

import fuselet
from fuselet.capture import trees
from packed_weights import packed

pytestmark = pytest.mark.skipif("not config.getoption('large')", reason="needs --large")

WIDTH = 4096
ROWS = 2**31 // WIDTH + 64


def fused(fn, *args):
    return fuselet.fuse(fn, strict=True)(*args)


@pytest.fixture
def large(device):
    """Zeros, but for small whole numbers in the last 64 rows."""
    x = torch.zeros(ROWS, WIDTH, dtype=torch.float16, device=device)
    x[-64:] = torch.randint(-2, 3, (64, WIDTH))
    return x


def assert_zero_but_for(end, result):
    assert torch.equal(result[-len(end) :].float(), end)
    assert [bound.item() for bound in result[: -len(end)].aminmax()] == [0, 0]


@pytest.mark.parametrize("dim", [0, 1])
def test_scan(large, dim):
    assert_zero_but_for(large[-64:].float().cumsum(dim), fused(lambda x: x.cumsum(dim), large))


def test_scan_of_one_long_row(large):
    result = fused(lambda x: x.flatten().cumsum(0), large).view_as(large)
    assert_zero_but_for(large[-64:].flatten().float().cumsum(0).view(64, -1), result)


def test_gather(large):
    ids = torch.tensor([ROWS - 1, 0, ROWS - 64], device=large.device)
    assert torch.equal(fused(lambda x, ids: x[ids] + 1, large, ids), large[ids] + 1)
    ids = torch.arange(large.numel() - 99, large.numel(), device=large.device)
    assert torch.equal(fused(lambda x, ids: x.view(-1)[ids] + 1, large, ids), large[-1, -99:] + 1)


def test_scatter_into_it(large):
    end, ids = large[-64:].float(), torch.arange(128, device=large.device) % 64
    fused(lambda x, ids, rows: x.index_add_(0, ids, rows), large, ids + ROWS - 64, end.repeat(2, 1).half())
    assert_zero_but_for(3 * end, large)
    places = torch.arange(large.numel() - WIDTH, large.numel(), device=large.device)
    add = fuselet.fuse(lambda x, ids, ones: x.view(-1).scatter_add_(0, ids, ones))  # left to torch
    add(large, places, large.new_ones(WIDTH))
    assert torch.equal(large[-1].float(), 3 * end[-1] + 1)


def test_scatter_from_it(large):
    ids = torch.arange(ROWS, device=large.device) % 64
    result = fused(lambda x, ids: x.new_zeros(64, WIDTH).index_add(0, ids, x), large, ids)
    assert torch.equal(result, large[-64:])


@pytest.mark.parametrize("rows", [1, 8])
def test_product(large, rows):
    x, end = large[-rows:].sign(), large[-64:].float()
    assert_zero_but_for((end @ x.float().T).half().float(), fused(F.linear, x, large).T)
    tall = large.new_ones(rows, ROWS)
    assert torch.equal(fused(torch.matmul, tall, large).float(), end.sum(0).expand(rows, -1))


def test_packed_product(device):
    """Columns are packed in tiles, so repeating each array repeats the columns."""
    (small, _), count = packed("q8_0", 64, WIDTH, device=device), ROWS // 64

    def repeated(leaf):
        return torch.cat([leaf] * count) if torch.is_tensor(leaf) else leaf

    weight = type(small)(ROWS, trees.map_leaves(repeated, small.packing))
    x = torch.randn(2, WIDTH, dtype=torch.bfloat16, device=device)
    assert torch.equal(fused(F.linear, x, weight), fused(F.linear, x, small).repeat(1, count))


def test_attention(large):
    keys = large.view(-1, 8, 64, 128)  # the last sequence holds all the numbers of the last 16 rows
    query = torch.randn(len(keys), 8, 1, 128, dtype=torch.float16, device=large.device)
    result = fused(F.scaled_dot_product_attention, query, keys, keys)
    wanted = F.scaled_dot_product_attention(*(x[-4:].float() for x in (query, keys, keys)))
    torch.testing.assert_close(result[-4:].float(), wanted, rtol=2e-3, atol=2e-3)
    assert not result[:-4].any()
