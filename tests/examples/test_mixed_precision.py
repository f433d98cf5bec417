import importlib.util
import re
import sys
from pathlib import Path

import pytest
import torch


def test_losses_and_scales_follow_torch_through_an_overflow(device, monkeypatch, capsys):
    transformers = pytest.importorskip("transformers")
    path = Path(__file__).parents[2] / "examples" / "mixed_precision.py"
    spec = importlib.util.spec_from_file_location("mixed_precision", path)
    example = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(example)

    config = transformers.GPT2Config(vocab_size=256, n_embd=32, n_layer=1, n_head=2, n_positions=32)
    tokens = torch.tensor(list(path.read_bytes()))
    monkeypatch.setattr(example, "load", lambda options: (transformers.GPT2LMHeadModel(config), tokens))
    monkeypatch.setattr(example, "LEARNING_RATE", 1e-2)
    monkeypatch.setattr(sys, "argv", ["mixed_precision.py", "--device", device])
    example.main()

    out = capsys.readouterr().out
    rows = [line.split() for line in out.splitlines()[1:13]]
    assert float(rows[-1][1]) < float(rows[0][1]) - 0.5
    assert float(rows[5][3]) == float(rows[4][3]) / 2
    assert "12 of 12 scales are equal" in out
    assert float(re.search(r"at most (\S+),", out)[1]) < 0.01
