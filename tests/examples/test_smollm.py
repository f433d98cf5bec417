"""The examples on SmolLM2, with no network and a model cut down to size."""

import importlib
import io
import sys
from pathlib import Path

import pytest

import fuselet


@pytest.fixture
def run(device, monkeypatch, capsys):
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    smollm = importlib.import_module("smollm")

    def unreachable(*args, **kwargs):
        raise OSError("no network")

    monkeypatch.setattr(smollm, "get_hf_file_metadata", unreachable)
    monkeypatch.setattr(smollm.AutoTokenizer, "from_pretrained", unreachable)
    monkeypatch.setattr(smollm, "SHAPE", {**smollm.SHAPE, "vocab_size": 256, "num_hidden_layers": 2})

    def run(name, *options):
        monkeypatch.setattr(
            sys, "argv", [name, "--tokens", "4", "--steps", "3", "--device", device, *options]
        )
        before = fuselet.stats()
        importlib.import_module(name).main()
        assert fuselet.stats().traces >= before.traces + 3
        assert fuselet.stats().fallbacks == before.fallbacks
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", ["demo", "decoding", "decoding --by-hand"])
def test_it_says_that_there_is_no_network_and_agrees_with_eager(command, run):
    out = run(*command.split())
    assert "could not be downloaded" in out
    assert "4 of 4 tokens equal eager's" in out


def test_the_chat_answers_each_line(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\nAgain\n"))
    assert run("chat").count("(4 tokens in") == 2


def test_the_loss_follows_torchs(run):
    assert "Losses differ by at most 0.000" in run("fine_tuning")
