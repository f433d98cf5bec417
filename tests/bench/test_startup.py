import torch

from fuselet.bench.functions import DETERMINISTIC
from fuselet.bench.suite import FUSELET
from fuselet.bench.suites import startup


def test_the_probe_times_each_function_and_leaves_the_users_cache_alone(device, tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELET_CACHE_DIR", str(tmp_path))
    cold, warm = startup._cold_then_warm(FUSELET, torch.device(device))
    assert len(cold) == len(warm) == len(DETERMINISTIC)
    assert not list(tmp_path.iterdir())
