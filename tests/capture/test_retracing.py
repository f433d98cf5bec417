"""What must not be traced or compiled again, and the warning for what is."""

import math
import types

import numpy as np
import pytest
import torch

import fuselet
from checks import assert_matches_eager, traces

USES = {
    "operand": lambda x, k: x * k,
    "arithmetic": lambda x, k: (x * (1 - k * 3) + -k, k * 3, k),
    "of two": lambda x, k: x * (np.float32(3) * k * k + np.float32(2)),
    "converted": lambda x, k: x * float(k) + int(k),
    "in torch": lambda x, k: (torch.histc(x.float(), 4, 0, k + 1), torch.tensor(k)),
    "compared": lambda x, k: x + 1 if k > 5 else x - k,
}


@pytest.mark.parametrize("kind", [np.float32, np.float16, np.int32, np.int64])
@pytest.mark.parametrize("use", USES)
def test_a_numpy_number_is_a_parameter(use, kind):
    x, fused = torch.rand(5, dtype=torch.float64), fuselet.fuse(USES[use])
    with traces() as count:
        for k in map(kind, np.arange(1, 30) * 1.1):
            got, wanted = fused(x, k), USES[use](x, k)
            torch.testing.assert_close(got, wanted, rtol=1e-12, atol=0)
            assert type(got) is not tuple or list(map(type, got)) == list(map(type, wanted))
    assert count() <= 4


def _by_size(x, settings):
    return x / math.sqrt(x.shape[0])


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (_by_size, rf"test_retracing.py:{_by_size.__code__.co_firstlineno + 1} needs the very value"),
        (lambda x, settings: x * len(settings.mode), r"\.mode keeps changing"),
    ],
)
def test_the_eighth_trace_warns_with_the_cause(fn, cause):
    fused = fuselet.fuse(fn)
    calls = [(torch.ones(n), types.SimpleNamespace(mode="a" * n)) for n in range(2, 14)]
    for call in calls[:7]:
        fused(*call)
    with pytest.warns(fuselet.FallbackWarning, match=f"traced 8 times, because .*{cause}") as caught:
        for call in calls[7:]:
            fused(*call)
    assert len(caught) == 1


def test_the_steps_of_a_loop_share_kernels(device):
    def smooth(x, a):
        out, h = torch.empty_like(x), torch.zeros_like(x[0])
        for t in range(x.shape[0]):
            out[t] = h = a[t] * h + x[t].tanh()
        return out

    x = torch.randn(128, 8, 16, device=device)
    assert len({kernel.source for kernel in fuselet.explain(smooth)(x, x.sigmoid()).kernels}) <= 6
    assert_matches_eager(smooth, x, x.sigmoid())


def test_interleaved_slices_have_one_backward_kernel(device):
    def rotate(x):
        even, odd = x[..., 0::2], x[..., 1::2]
        return torch.stack([even * 2 - odd, odd * even], -1).flatten(-2)

    x = torch.randn(6, 64, device=device, requires_grad=True)
    assert len(fuselet.explain(rotate)(x).backward_kernels) == 1
    assert_matches_eager(rotate, x)


def test_explain_lists_steps_in_order_with_their_lines():
    def block(x):
        y = x.exp()
        y = y + 1
        return y.sort().values.tanh()

    line = block.__code__.co_firstlineno
    report = fuselet.explain(block)(torch.randn(4, 5, requires_grad=True))
    first, last = f"test_retracing.py:{line + 1}-{line + 2}", f"test_retracing.py:{line + 3}"
    expected = [("kernel", first), ("torch", last), ("kernel", last), ("backward", last), ("backward", first)]
    assert [(kind, where) for kind, _, where in report.steps] == expected
    assert f"  torch     sort: it has no rule  ({last})" in str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_eye_and_linspace_follow_sizes(dtype, device):
    def fn(x):
        like = {"dtype": dtype, "device": x.device}
        return x * torch.eye(*x.shape, **like), x + torch.linspace(-1, 3, x.shape[1], **like)

    fused = fuselet.fuse(fn, strict=True)
    with traces() as count:
        for n in (3, 5, 9, 17):
            x = torch.randn(4, n, dtype=dtype, device=device)
            torch.testing.assert_close(fused(x), fn(x))
    assert count() == 1
