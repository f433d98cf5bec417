"""Where fuselet cannot generate code, or cannot trust its native launcher, answers stay torch's."""

import subprocess
import sys

import pytest

_SCRIPT = """if True:
    import platform, sys, warnings, torch, fuselet
    {damage}
    x, ids = torch.arange(6.0).view(2, 3), torch.tensor([1, 0])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        functions = [lambda x: x + 1, lambda x: x.sum(1)]
        for fn, fused in zip(functions, map(fuselet.fuse, functions)):
            assert all(torch.equal(fused(x), fn(x)) for _ in range(5))
        for _ in range(5):
            assert torch.equal(fuselet.matmul(x, x.T), x @ x.T)
            assert torch.equal(fuselet.embedding(ids, x), x[ids])
            weight = x.clone().requires_grad_()
            weight.grad = torch.full_like(x, 2)
            assert fuselet.clip_grad_norm_([weight], 1.0, norm_type=1.0) == 12
    print(fuselet.stats().compiled + fuselet.stats().loaded > 0, *(w.message for w in caught), sep="\\n")
"""


@pytest.mark.parametrize(
    ("damage", "has_kernels", "message"),
    [
        ("platform.machine = lambda: 'ppc64le'", False, "runs on Linux with x86-64 or AArch64, not"),
        (
            "from fuselet.runtime.native import selftest; selftest.run = lambda bind: 1 / 0",
            True,
            "calls will be slower, without the native launcher",
        ),
    ],
    ids=["another processor", "a failed self-test"],
)
def test_answers_are_torchs_with_one_message(damage, has_kernels, message, monkeypatch):
    monkeypatch.delenv("FUSELET_LAUNCHER", raising=False)
    command = [sys.executable, "-c", _SCRIPT.format(damage=damage)]
    compiled, *warnings = subprocess.check_output(command, text=True).splitlines()
    assert compiled == str(has_kernels)
    assert len(warnings) == 1 and message in warnings[0]
