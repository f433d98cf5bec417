import runpy
import sys
from pathlib import Path

import pytest


def test_the_fused_loss_falls_as_the_plain_one_does(device, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["own_loss.py", "--device", device, "--steps", "4"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_loss.py"), run_name="__main__")
    ours, theirs = zip(*(map(float, line.split()[1:3]) for line in capsys.readouterr().out.splitlines()[1:]))
    assert ours == pytest.approx(theirs, abs=2e-3) and ours[-1] < ours[0] - 0.5
