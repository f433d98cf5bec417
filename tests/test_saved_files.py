"""What earlier releases saved loads whole. See fixtures/README.md."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import fuselet
from list_checks import assert_equal
from write_fixtures import OPTIMIZERS, step

FOLDER = Path(__file__).with_name("fixtures") / "0.1.0"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_and_its_scaler_resume(device, name):
    (kind, _, options, steps), saved = OPTIMIZERS[name], torch.load(FOLDER / f"{name}.pt")
    p, scaler = nn.Parameter(saved["param"].to(device)), fuselet.GradScaler(device)
    optimizer = getattr(fuselet.optim, kind)([p], master_weights="master_weights" in options)
    optimizer.load_state_dict(saved["optimizer"])
    scaler.load_state_dict(saved["scaler"])
    assert scaler.state_dict() == saved["scaler"]
    assert optimizer.state_dict()["param_groups"] == saved["optimizer"]["param_groups"]
    wanted = saved["optimizer"]["state"][0] if steps else {}
    wanted = {key: x.to(device) for key, x in wanted.items() if (kind, key) != ("SGD", "step")}
    assert_equal(optimizer.state[p], wanted)
    step(optimizer, scaler, 1.0)
    assert_equal(p.cpu(), saved["next"])


def test_a_distributed_checkpoint_with_masters():
    saved, p = torch.load(FOLDER / "adamw_masters.pt"), nn.Parameter(torch.zeros(5, dtype=torch.bfloat16))
    optimizer, p.grad = fuselet.optim.AdamW([p], master_weights=True), torch.zeros_like(p)
    optimizer.step()
    dcp.load({"param": p.detach(), "optimizer": optimizer}, checkpoint_id=FOLDER / "adamw_masters")
    assert_equal([p, optimizer.state[p]], [saved["param"], saved["optimizer"]["state"][0]])


def test_weight_norm(device):
    saved = torch.load(FOLDER / "weight_norm.pt", map_location=device)
    layer = fuselet.nn.weight_norm(nn.Conv1d(2, 3, 2, device=device), dim=2)
    layer.load_state_dict(saved["state"])
    assert_equal(layer.state_dict(), saved["state"])
    torch.testing.assert_close(layer.weight, saved["weight"])


def test_a_fused_module_and_functions_that_were_pickled_whole():
    module, function, over_lists = torch.load(FOLDER / "pickled.pt", weights_only=False)
    x = torch.tensor([[1.0, 3.0]])
    assert fuselet.explain(module.forward)(x).kernels
    torch.testing.assert_close(module(x), module[0](x).tanh())
    torch.testing.assert_close(function(x), x.tanh())
    torch.testing.assert_close(over_lists([x, -x]), [x.exp(), (-x).exp()])
