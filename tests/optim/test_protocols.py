"""The optimizers beside hooks, scalers and checkpoints that were written for torch's."""

import copy
import math

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim.optimizer import register_optimizer_step_pre_hook

import fuselet
from list_checks import assert_equal, clones, launches, no_synchronisation, parameters, randoms

each_scaler = pytest.mark.parametrize("scaler", [fuselet.GradScaler, torch.amp.GradScaler])
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def scaled_step(optimizer, scaler, slope):
    optimizer.zero_grad()
    scaler.scale(sum((p.float() * slope).sum() for p in optimizer.param_groups[0]["params"])).backward()
    scaler.step(optimizer)
    scaler.update()


@each_scaler
@pytest.mark.parametrize("then", ["torch loads it", "dampening is set", "nothing"])
def test_an_overflow_on_sgds_first_step_leaves_no_buffer(device, scaler, then):
    (p,), scaler = parameters([torch.zeros(1, device=device)]), scaler(device, init_scale=4.0)
    optimizer = fuselet.optim.SGD([p], lr=1.0, momentum=0.9, dampening=0.5 * (then != "dampening is set"))
    scaled_step(optimizer, scaler, math.inf)
    assert not optimizer.state
    if then == "torch loads it":
        saved, optimizer = optimizer.state_dict(), torch.optim.SGD([p])
        optimizer.load_state_dict(saved)
    optimizer.param_groups[0]["dampening"] = 0.5
    scaled_step(optimizer, scaler, 2.0)
    assert p == -2 and list(optimizer.state[p]) == ["momentum_buffer"]


@each_scaler
@pytest.mark.parametrize("way", ["hook", "global hook", "subclass", "replaced step", "post hook"])
def test_other_code_in_a_step_sees_true_gradients(device, scaler, way, request):
    (p,), seen = parameters([torch.ones(1, device=device)]), []

    def clip(*_):
        seen.append(p.grad.item())
        nn.utils.clip_grad_value_([p], 1.0)

    class Clipping(fuselet.optim.SGD):
        def step(self, closure=None):
            clip()
            return super().step(closure)

    optimizer = (Clipping if way == "subclass" else fuselet.optim.SGD)([p], lr=0.25)
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    if way == "global hook":
        request.addfinalizer(register_optimizer_step_pre_hook(clip).remove)
    elif way == "replaced step":
        plain = optimizer.step
        optimizer.step = lambda: (clip(), plain())
    elif way != "subclass":
        (optimizer.register_step_pre_hook if way == "hook" else optimizer.register_step_post_hook)(clip)
    scaler = scaler(device, init_scale=1024.0)
    for slope in (2.0, math.inf):
        scaled_step(optimizer, scaler, slope)
    assert (seen, p.item(), scaler.get_scale()) == ([2], 0.5 if way == "post hook" else 0.75, 512)


def test_a_scheduler_or_a_plain_subclass_costs_no_wait(device):
    class Named(fuselet.optim.AdamW):
        pass

    optimizer, scaler = Named(parameters(randoms(device, [(3,)])), fused=True), fuselet.GradScaler(device)
    torch.optim.lr_scheduler.StepLR(optimizer, 10)
    scaled_step(optimizer, scaler, 1.0)
    with no_synchronisation(device), launches():
        scaled_step(optimizer, scaler, 1.0)


def test_unscaling_float16_in_place_loses_no_small_gradient(device):
    (p,) = parameters([torch.zeros(3, dtype=torch.float16, device=device)])
    optimizer = fuselet.optim.SGD([p], lr=2.0**20, master_weights=True)

    def edit(*_):
        p.grad.data[1], p.grad.data[2] = 0, 2.0**-20

    optimizer.register_step_pre_hook(edit)
    with launches():
        scaled_step(optimizer, fuselet.GradScaler(device), 3 * 2.0**-30)
    assert p.tolist() == [-3 * 2.0**-10, 0, -1]


@each_scaler
@pytest.mark.parametrize("unscale_first", [False, True])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_preset_grad_scale_is_multiplied_in_once(device, scaler, unscale_first, as_tensor):
    (p,), scaler = parameters([torch.zeros(1, device=device)]), scaler(device, init_scale=4.0)
    optimizer = fuselet.optim.SGD([p], lr=1.0)
    optimizer.grad_scale = torch.tensor(8.0, device=device) if as_tensor else 8
    scaler.scale(p.sum() * 16).backward()
    if unscale_first:
        scaler.unscale_(optimizer)
    scaler.step(optimizer)
    scaler.update()
    assert p == -2
    scaled_step(optimizer, scaler, 16)
    assert p == -18


def trained(kind, device="cpu", dtype=torch.bfloat16, steps=2, **options):
    model = nn.Linear(3, 2).to(device, dtype)
    optimizer = kind(model.parameters(), lr=0.01, **options)
    for _ in range(steps):
        train(model, optimizer)
    return model, optimizer


def train(model, optimizer):
    sum(p.square().sum() for p in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_masters_come_with_the_state(device):
    model, optimizer = trained(fuselet.optim.AdamW, device, master_weights=True)
    twin = copy.deepcopy(model)
    resumed = fuselet.optim.AdamW(twin.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer), train(twin, resumed)
    assert resumed.master_weights
    assert_equal(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_model_that_resumes_in_float32_takes_its_masters(device):
    model, optimizer = trained(fuselet.optim.AdamW, device, master_weights=True)
    wide = copy.deepcopy(model).float()
    resumed = fuselet.optim.AdamW(wide.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    train(model, optimizer), train(wide, resumed)
    assert_equal(wide.weight, optimizer.state[model.weight]["master"])
    assert "master" not in resumed.state[wide.weight]


def through_a_checkpoint(folder, source, target, flatten=False):
    options = StateDictOptions(flatten_optimizer_state_dict=flatten)
    saved, loaded = (dict(zip("mo", get_state_dict(*each, options=options))) for each in (source, target))
    dcp.save({"app": saved}, checkpoint_id=folder)
    dcp.load({"app": loaded}, checkpoint_id=folder)
    set_state_dict(*target, model_state_dict=loaded["m"], optim_state_dict=loaded["o"], options=options)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(("name", "options"), [("AdamW", {}), ("SGD", {"momentum": 0.9, "dampening": 0.5})])
@pytest.mark.parametrize("from_torch", [False, True])
def test_a_distributed_checkpoint_loads_with_masters(tmp_path, name, options, flatten, from_torch):
    ours = {"kind": getattr(fuselet.optim, name), "master_weights": True, **options}
    source = trained(getattr(torch.optim, name), **options) if from_torch else trained(**ours)
    model, optimizer = target = trained(**ours, steps=0)
    through_a_checkpoint(tmp_path, source, target, flatten)
    wanted = {key: x.float() for key, x in source[1].state[source[0].weight].items()}
    assert_equal(optimizer.state[model.weight], wanted)
    train(*source), train(*target)
    assert_equal(optimizer.state[model.weight]["master"].bfloat16(), model.weight)
    torch.testing.assert_close(model.weight, source[0].weight)


def test_a_distributed_checkpoints_masters_are_not_passed_over(tmp_path):
    source = trained(fuselet.optim.AdamW, master_weights=True)
    with pytest.raises(dcp.CheckpointException, match="master_weights=True"):
        through_a_checkpoint(tmp_path / "ours", source, trained(fuselet.optim.AdamW))
    model, _ = target = trained(torch.optim.AdamW)
    through_a_checkpoint(tmp_path / "torchs", source, target)
    assert_equal(model.weight, source[0].weight)


@pytest.mark.parametrize("freed", ["param", "grad", "exp_avg"])
@pytest.mark.parametrize("masters", [False, True])
def test_a_freed_tensor_in_a_later_group_raises_before_any_write(device, freed, masters):
    values = randoms(device, [(64,), (64,)], [torch.bfloat16])
    first, second = parameters(values, values)
    optimizer = fuselet.optim.AdamW([{"params": [first]}, {"params": [second]}], 0.1, master_weights=masters)
    optimizer.step()
    before = clones([first])
    ({"param": second, "grad": second.grad} | optimizer.state[second])[freed].untyped_storage().resize_(8)
    with pytest.raises(RuntimeError, match="storage"):
        optimizer.step()
    assert_equal([first], before)
