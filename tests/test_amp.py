import copy
import inspect
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fuselet
from list_checks import assert_equal, clones, launches, parameters, passes_over, randoms, set_grads


def started(device, kind=fuselet.GradScaler, **options):
    scaler = kind(device, **options)
    scaler.scale(torch.ones((), device=device))
    return scaler


def test_it_is_torchs_scaler_with_the_same_state(device):
    assert issubclass(fuselet.GradScaler, torch.amp.GradScaler)
    assert inspect.signature(fuselet.GradScaler) == inspect.signature(torch.amp.GradScaler)
    ours, theirs = started(device), started(device, torch.amp.GradScaler, init_scale=8.0, growth_interval=7)
    ours.load_state_dict(theirs.state_dict())
    assert copy.deepcopy(ours).state_dict() == theirs.state_dict()


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_torchs_optimizers_take_the_same_steps(device, kind, options, unscale_first):
    values = randoms(device)
    optimizers = [kind(parameters(values), lr=0.1, **options) for _ in range(2)]
    scalers = [
        started(device, each, growth_interval=2) for each in (fuselet.GradScaler, torch.amp.GradScaler)
    ]
    for step in range(5):
        grads = randoms(device)
        grads[4][7] = math.inf if step == 2 else 0
        with launches() as stages:
            for scaler, optimizer in zip(scalers, optimizers):
                set_grads(optimizer.param_groups[0]["params"], grads, scaler.get_scale())
                if unscale_first:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
        assert passes_over(stages, grads) == 1
        assert scalers[0].state_dict() == scalers[1].state_dict()
        assert_equal(*(optimizer.param_groups[0]["params"] for optimizer in optimizers))


OPTIMIZERS = [
    lambda params: torch.optim.SGD(params, lr=1),
    lambda params: fuselet.optim.SGD(params, lr=1),
    lambda params: fuselet.optim.SGD(params, lr=1, max_grad_norm=1, master_weights=True),
]


@pytest.mark.parametrize("make", OPTIMIZERS)
@pytest.mark.parametrize(("value", "scale_after"), [(40000, 2), (400, 4)])
def test_sparse_halves_that_overflow_only_when_added(device, make, value, scale_after):
    (p,) = parameters([torch.zeros(3, dtype=torch.float16, device=device)])
    p.grad = torch.sparse_coo_tensor(
        [[1, 1]], [value] * 2, (3,), dtype=p.dtype, device=device, check_invariants=True
    )
    scaler = started(device, init_scale=4.0)
    scaler.step(make([p]))
    scaler.update()
    assert scaler.get_scale() == scale_after
    assert (p[1] == 0) == (scale_after == 2)


@pytest.mark.parametrize("make", [*OPTIMIZERS, lambda params: torch.optim.Adam(params, fused=True)])
def test_a_gradient_that_overflows_as_it_is_unscaled(device, make):
    (p,) = parameters([torch.zeros(2, device=device)], [torch.tensor([3e38, 1], device=device)])
    scaler = started(device, init_scale=0.25)
    scaler.step(make([p]))
    scaler.update()
    assert scaler.get_scale() == 0.125
    assert not p.any()


@pytest.mark.parametrize("make", OPTIMIZERS[:2])
def test_the_largest_scale_does_not_grow(device, make):
    (p,) = parameters([torch.zeros(2, device=device)], [torch.full((2,), 2.0**127, device=device)])
    scaler = started(device, init_scale=2.0**127, growth_interval=1)
    scaler.step(make([p]))
    scaler.update()
    assert scaler.get_scale() == 2.0**127
    assert (p == -1).all()


def test_dense_halves_are_unscaled_in_place_only_for_master_weights(device):
    values = randoms(device, [(4,)], [torch.float16])
    params = parameters(values, values)
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        started(device).unscale_(torch.optim.SGD(params))
    assert_equal([p.grad for p in params], values)
    started(device, init_scale=2.0).unscale_(fuselet.optim.SGD(params, master_weights=True))
    assert_equal(params[0].grad, values[0] / 2)


def test_two_optimizers_keep_their_own_flags_and_a_disabled_scaler_just_steps(device):
    values = randoms(device, [(4,), (4,)])
    params, scaler = parameters(values, [values[0] / 0, values[1]]), started(device, init_scale=2.0)
    for optimizer in [fuselet.optim.SGD([p], lr=2) for p in params]:
        scaler.step(optimizer)
    assert_equal(params, [values[0], values[1] * 0])
    fuselet.GradScaler(device, enabled=False).step(fuselet.optim.SGD(params[1:], lr=1))
    assert_equal(params[1], -values[1])


def train_with(device, wrap):
    """The weights after a few steps with torch's classes and with fuselet's. The third batch overflows."""
    results = []
    for scaler, module in ((torch.amp.GradScaler, torch.optim), (fuselet.GradScaler, fuselet.optim)):
        torch.manual_seed(0)
        model, batches = torch.nn.Linear(8, 4), list(torch.randn(5, 3, 8))
        batches[2][0, 0] = 1e30
        scaler = scaler(device, init_scale=64.0)
        wrap(model, module.AdamW(model.parameters(), lr=0.1), scaler, batches)
        assert scaler.get_scale() == 32
        results.append(clones(model.parameters()))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)


def test_under_accelerate(device):
    accelerate = pytest.importorskip("accelerate")

    def wrap(model, optimizer, scaler, batches):
        accelerate.state.AcceleratorState._reset_state(True)
        accelerator = accelerate.Accelerator(cpu=device == "cpu")
        accelerator.scaler = scaler
        model, optimizer = accelerator.prepare(model, optimizer)
        for batch in batches:
            with torch.autocast(device, torch.float16):
                accelerator.backward(model(batch.to(device)).float().square().mean())
            optimizer.step()
            optimizer.zero_grad()

    with launches():
        train_with(device, wrap)


def test_under_lightning(device):
    lightning = pytest.importorskip("pytorch_lightning")

    def wrap(model, optimizer, scaler, batches):
        class Module(lightning.LightningModule):
            def training_step(self, batch):
                return self.model(batch).float().square().mean()

            def configure_optimizers(self):
                return optimizer

        module, precision = Module(), lightning.plugins.MixedPrecision("16-mixed", device, scaler)
        module.model = model
        trainer = lightning.Trainer(
            accelerator=device, devices=1, max_epochs=1, barebones=True, plugins=precision
        )
        trainer.fit(module, torch.utils.data.DataLoader(batches, batch_size=None))

    with launches():
        train_with(device, wrap)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="torch has no distributed package")
def test_sharded_gradients_share_their_flag_and_norm(tmp_path):
    script = Path(__file__).with_name("support") / "sharded_step.py"
    ranks = [subprocess.Popen([sys.executable, script, str(rank), tmp_path / "meeting"]) for rank in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
