import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

import fuselet
from fuselet.cli import main
from fuselet.runtime import cache


def test_python_dash_m_shows_versions():
    done = subprocess.run(
        [sys.executable, "-m", "fuselet", "info"], capture_output=True, text=True, check=True
    )
    assert fuselet.__version__ in done.stdout
    assert torch.__version__ in done.stdout


def test_cache_is_shown_and_cleared_without_touching_other_files(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FUSELET_CACHE_DIR", str(tmp_path))
    cache.write("a key", b"some code")
    (tmp_path / "notes.txt").write_text("mine")

    assert main(["cache"]) == 0
    assert capsys.readouterr().out.split()[:4] == ["directory", str(tmp_path), "kernels", "1"]
    assert main(["cache", "clear"]) == 0
    assert capsys.readouterr().out.startswith("kernels removed: 1\n")
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_bench_prints_a_table_and_writes_both_files(device, tmp_path, capsys):
    figures, plot = tmp_path / "figures.json", tmp_path / "plot.svg"
    options = ["--device", device, "--peers", "eager", "--json", str(figures), "--plot", str(plot)]
    assert main(["bench", "calls/tiny/swiglu", "training/tiny/swiglu", *options]) == 0

    assert "within 1× of one eager add" in capsys.readouterr().out
    calls, training = json.loads(figures.read_text())["suites"]
    assert set(calls["rows"][0]["values"]) == {"one eager add", "eager", "fuselet"}
    assert set(training["rows"][0]["values"]) == {"eager", "fuselet"}
    assert "over eager" in {element.text for element in ElementTree.parse(plot).iter()}


def test_bench_fails_when_fuselet_is_wrong(monkeypatch, capsys):
    monkeypatch.setattr(fuselet, "fuse", lambda fn, strict: torch.add)
    assert main(["bench", "calls/tiny/swiglu", "--device", "cpu", "--without", "torch.compile"]) == 1
    assert "swiglu: fuselet wrong" in capsys.readouterr().out


def test_bench_lists_cases(capsys):
    assert main(["bench", "forward/large/rotary", "--list", "--device", "cpu"]) == 0
    assert capsys.readouterr().out == "forward/large/rotary/float32\nforward/large/rotary/bfloat16\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nonsense"], "no case matches 'nonsense'"),
        (["--device", "tpu"], "--device is 'tpu' but this machine has cpu"),
        (["--device", "cuda:99"], "--device is 'cuda:99'"),
        (["--peers", "eagre"], "there is no peer 'eagre'; the peers are"),
        (["--json", "missing/figures.json"], "there is no directory missing"),
        (["--json", "figures.json", "--plot", "."], "it is a directory"),
    ],
)
def test_bench_refuses_bad_options_before_it_starts(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["bench", *arguments]) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert not out
    assert not list(tmp_path.iterdir())


def test_bench_refuses_to_measure_a_disabled_fuselet(monkeypatch, capsys):
    monkeypatch.setenv("FUSELET_DISABLE", "1")
    assert main(["bench", "calls/tiny/swiglu"]) == 2
    assert "FUSELET_DISABLE" in capsys.readouterr().err


def test_bench_names_the_extra_that_it_lacks(monkeypatch, capsys):
    for name in [name for name in sys.modules if name.startswith("fuselet.bench")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "tabulate", None)
    assert main(["bench", "--list"]) == 2
    assert "tabulate is missing: install the `bench` extra" in capsys.readouterr().err
