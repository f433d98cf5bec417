import importlib.util
import sys
from pathlib import Path

import pytest

import fuselet


@pytest.fixture
def demo():
    pytest.importorskip("transformers")
    spec = importlib.util.spec_from_file_location("demo", Path(__file__).parents[2] / "examples" / "demo.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_without_a_network_the_demo_says_so_and_agrees_with_eager(demo, device, monkeypatch, capsys):
    def unreachable(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(demo, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(demo.AutoTokenizer, "from_pretrained", unreachable)
    monkeypatch.setattr(sys, "argv", ["demo.py", "--tokens", "4", "--device", device])
    demo.SHAPE.update(vocab_size=256, num_hidden_layers=2)
    before = fuselet.stats()
    demo.main()

    out = capsys.readouterr().out
    assert "could not be downloaded" in out
    assert "4 of 4 tokens equal eager's" in out
    assert fuselet.stats().traces >= before.traces + 3
    assert fuselet.stats().fallbacks == before.fallbacks
