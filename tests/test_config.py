import subprocess
import sys

SCRIPT = """
import os, pytest, torch, fuselet

x = torch.ones(2, 2)
p = torch.nn.Parameter(x.clone())
p.grad = x.clone()
CALLS = [
    lambda: fuselet.fuse(lambda x: x)(x),
    lambda: fuselet.explain(torch.relu)(x),
    lambda: fuselet.foreach(torch.relu)([x]),
    lambda: fuselet.linear(x, x),
    lambda: fuselet.embedding(torch.tensor([0]), x),
    lambda: fuselet.weight_norm(x, x[:, :1]),
    lambda: fuselet.unscale([x], 0.5, torch.zeros(1)),
    lambda: fuselet.clip_grad_norm_([p], 1),
    lambda: fuselet.optim.SGD([p]).step(),
]
for name in ("DISABLE", "DEBUG", "CPU", "MATMUL_ROWS", "LAUNCHER"):
    os.environ[f"FUSELET_{name}"] = "bad"
    for call in CALLS:
        with pytest.raises(ValueError, match=f"FUSELET_{name} is 'bad'"):
            call()
    del os.environ[f"FUSELET_{name}"]
assert x.eq(1).all() and p.eq(1).all() and p.grad.eq(1).all()
"""


def test_a_bad_setting_is_refused_on_the_first_call_of_each_entry_point():
    subprocess.run([sys.executable, "-c", SCRIPT], check=True)
