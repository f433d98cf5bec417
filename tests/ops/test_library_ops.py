"""What all the library's ops with a schedule of their own do alike."""

import pytest
import torch

import fuselet
from fuselet.ops.split_products import add_low_rank

# Each op, and the shapes of its tensors. Those of one dim, other than a bias, are ids.
OPS = {
    "matmul": (fuselet.matmul, [(2, 64), (64, 8)]),
    "matmul, many rows": (fuselet.matmul, [(40, 64), (64, 8)]),
    "matmul into out": (
        lambda x, w, out: fuselet.matmul(x, w, out=out, accumulate=True),
        [(2, 8), (8, 8), (2, 8)],
    ),
    "linear": (fuselet.linear, [(2, 64), (8, 64), (8,)]),
    "lora": (fuselet.lora, [(2, 64), (4, 64), (8, 4)]),
    "lora with ids": (
        lambda x, a, b, ids: fuselet.lora(x, a, b, adapter_ids=ids),
        [(2, 8), (2, 4, 8), (2, 8, 4), (2,)],
    ),
    "embedding": (fuselet.embedding, [(2,), (3, 64)]),
    "embedding_backward": (lambda grad, ids: fuselet.embedding_backward(grad, ids, 3), [(2, 64), (2,)]),
}


def arguments(name, device, dtype=torch.float32):
    return [
        torch.ones(shape, dtype=torch.int64 if shape == (2,) else dtype, device=device)
        for shape in OPS[name][1]
    ]


@pytest.mark.parametrize("name", OPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("needs_grad", [False, True])
def test_a_freed_or_shrunk_storage_raises(name, dtype, needs_grad, device):
    op, shapes = OPS[name]
    for position in range(len(shapes)):
        for is_freed in (False, True):
            good, bad = arguments(name, device, dtype), arguments(name, device, dtype)
            for args in (good, bad):
                next(x for x in args if x.is_floating_point()).requires_grad_(needs_grad)
            op(*good)
            bad[position].untyped_storage().resize_(0 if is_freed else bad[position].nbytes - 8)
            with pytest.raises(RuntimeError, match=r"the storage of [\w ]+ has \d+ bytes, too few"):
                op(*bad)


class Stop(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: None)


@pytest.mark.parametrize("name", OPS)
def test_a_gradient_that_does_not_arrive_stays_none(name, device):
    args = [x.requires_grad_(x.is_floating_point()) for x in arguments(name, device)]
    Stop.apply(OPS[name][0](*(x.clone() for x in args))).sum().backward()
    assert [x.grad for x in args] == [None] * len(args)


def test_nor_does_one_arrive_through_fused_code_or_split_products():
    x, a, g = (torch.ones(shape, requires_grad=True) for shape in [(4, 4), (4, 4), (4, 1)])
    half = fuselet.weight_norm(x, g).bfloat16()
    Stop.apply(add_low_rank(half.clone(), half, a, a, 1.0)).sum().backward()
    assert [x.grad, a.grad, g.grad] == [None] * 3
