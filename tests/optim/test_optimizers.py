import copy
import inspect
import io
import math
import pickle

import pytest
import torch

import fuselet
from list_checks import (
    assert_equal,
    clones,
    launches,
    no_synchronisation,
    parameters,
    passes_over,
    randoms,
    set_grads,
)

SHAPES = [(5, 7), (3,), (20000,), ()]
CONFIGURATIONS = [
    ("AdamW", {}),
    ("AdamW", {"amsgrad": True, "maximize": True, "weight_decay": 0, "betas": (0.5, 0.6)}),
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
]
each_configuration = pytest.mark.parametrize(("name", "options"), CONFIGURATIONS)
with_state = pytest.mark.parametrize(("name", "options"), [CONFIGURATIONS[0], CONFIGURATIONS[-1]])


def pair(name, values, options, **extra):
    ours = getattr(fuselet.optim, name)(parameters(values), lr=0.05, **options, **extra)
    return ours, getattr(torch.optim, name)(parameters(values), lr=0.05, **options)


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def run(optimizers, steps):
    for _ in range(steps):
        grads = [torch.randn_like(p) for p in params_of(optimizers[0])]
        for optimizer in optimizers:
            set_grads(params_of(optimizer), grads)
            optimizer.step()


def scaler_for(device, kind=fuselet.GradScaler):
    scaler = kind(device, init_scale=1024.0)
    scaler.scale(torch.ones((), device=device))
    return scaler


def everything(optimizer):
    return clones([*params_of(optimizer), *(x for state in optimizer.state.values() for x in state.values())])


@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_the_arguments_are_torchs_and_two_more(name):
    ours, theirs = (
        [(p.name, p.default, p.kind) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (fuselet.optim, torch.optim)
    )
    keyword = inspect.Parameter.KEYWORD_ONLY
    assert ours == [*theirs, ("max_grad_norm", None, keyword), ("master_weights", False, keyword)]


@each_configuration
def test_steps_follow_torch(device, name, options):
    ours, theirs = pair(name, randoms(device, SHAPES, [torch.float32, torch.float64]), options)
    with launches():
        run([ours, theirs], 5)
    torch.testing.assert_close(params_of(ours), params_of(theirs))
    for p, q in zip(params_of(ours), params_of(theirs)):
        for key, value in theirs.state[q].items():
            torch.testing.assert_close(ours.state[p][key], value, check_device=False)


@with_state
def test_groups_schedulers_closures_and_missing_gradients(device, name, options):
    values = randoms(device, [(4, 4), (9,), (2, 3), (5,)])
    results = []
    for module in (torch.optim, fuselet.optim):
        params = parameters(values)
        groups = [{"params": params[:2], "weight_decay": 0.2}, {"params": params[2:3], "lr": 0.3}]
        optimizer = getattr(module, name)(groups, lr=0.1, weight_decay=0.1, **options)
        optimizer.add_param_group({"params": params[3:]})
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.3, 0.2], total_steps=8)
        for step in range(7):

            def closure(params=params, step=step):
                loss = sum((p**2).sum() for n, p in enumerate(params) if (n + step) % 3)
                loss.backward()
                return loss

            optimizer.zero_grad()
            compiled = fuselet.stats().compiled
            loss = optimizer.step(closure)
            scheduler.step()
            assert step < 3 or fuselet.stats().compiled == compiled
        results.append([loss, *params])
    torch.testing.assert_close(*results)


@with_state
def test_tensor_rates_complex_and_strided_parameters(device, name, options):
    images = torch.randn(2, 3, 4, 5, device=device).contiguous(memory_format=torch.channels_last)
    ours, theirs = pair(
        name, [images, *randoms(device, [(6,), (3, 3)], [torch.complex64, torch.float32])], options
    )
    ours.param_groups[0]["lr"] = torch.tensor([0.05], device=device)
    for optimizer in (ours, theirs):
        params_of(optimizer)[2].data = params_of(optimizer)[2].data.repeat(1, 2)[:, ::2]
    run([ours, theirs], 3)
    torch.testing.assert_close(params_of(ours), params_of(theirs))


@each_configuration
def test_each_loads_the_others_state(device, name, options):
    values = randoms(device, SHAPES)
    ours, theirs = pair(name, values, options)
    run([ours, theirs], 2)
    saved = [copy.deepcopy(optimizer.state_dict()) for optimizer in (ours, theirs)]
    assert saved[0]["param_groups"] == saved[1]["param_groups"]
    new_ours, new_theirs = pair(name, params_of(theirs), options)
    new_ours.load_state_dict(saved[1])
    new_theirs.load_state_dict(saved[0])
    with launches():
        run([theirs, new_ours, new_theirs], 2)
    torch.testing.assert_close([params_of(new_ours), params_of(new_theirs)], [params_of(theirs)] * 2)


@with_state
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_masters_follow_float32_and_survive_saving(device, name, options, dtype):
    values = randoms(device, SHAPES, [dtype, torch.float32, dtype])
    ours, _ = pair(name, values, options, master_weights=True)
    _, theirs = pair(name, [x.float() for x in values], options)
    run([ours, theirs], 3)
    file = io.BytesIO()
    torch.save(ours.state_dict(), file)
    resumed, _ = pair(name, params_of(ours), options, master_weights=True)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), map_location="cpu"))
    with launches():
        run([ours, resumed, theirs], 2)
    assert_equal(everything(resumed), everything(ours))
    for p, q in zip(params_of(ours), params_of(theirs)):
        master = ours.state[p].get("master", p)
        assert ("master" in ours.state[p]) == (p.dtype == dtype)
        torch.testing.assert_close(master, q)
        assert_equal(p, master.to(p.dtype))


def test_masters_gather_small_steps_and_notice_new_weights(device):
    (p,) = parameters([torch.ones(4, dtype=torch.bfloat16, device=device)])
    optimizer = fuselet.optim.SGD([p], lr=2**-12, master_weights=True)
    p.grad = torch.ones_like(p)
    for _ in range(64):
        optimizer.step()
    assert (p == 1 - 2**-6).all()
    p.data.fill_(8)
    optimizer.step()
    assert (optimizer.state[p]["master"] == 8 - 2**-12).all()


@pytest.mark.skipif(not hasattr(torch.Tensor, "grad_dtype"), reason="this torch has no grad_dtype")
def test_a_half_parameter_with_a_float32_gradient_gets_a_master(device):
    (p,) = parameters([torch.ones(4, dtype=torch.bfloat16, device=device)])
    p.grad_dtype = torch.float32
    p.grad = torch.ones(4, device=device)
    optimizer = fuselet.optim.SGD([p], lr=2**-12, master_weights=True)
    with launches():
        for _ in range(64):
            optimizer.step()
    assert (p == 1 - 2**-6).all()


@pytest.mark.parametrize("dampening", [0, 0.5])
def test_a_cleared_buffer_starts_the_momentum_anew(device, dampening):
    optimizers = pair("SGD", randoms(device, [(5,)] * 3), {"momentum": 0.9, "dampening": dampening})
    run(optimizers, 2)
    for optimizer in optimizers:
        first, second, _ = optimizer.state.values()
        first["momentum_buffer"] = None
        del second["momentum_buffer"]
    with launches():
        run(optimizers, 2)
    torch.testing.assert_close(*map(params_of, optimizers))


def test_state_in_another_order_stays_with_its_parameter(device):
    ours, theirs = pair("AdamW", randoms(device, [(5,)] * 3), {})
    run([ours, theirs], 2)
    first = params_of(ours)[0]
    ours.state[first] = ours.state.pop(first)
    run([ours, theirs], 2)
    torch.testing.assert_close(params_of(ours), params_of(theirs))


def test_a_master_that_torchs_optimizer_rounded_is_dropped(device):
    ours, theirs = pair("AdamW", randoms(device, [(5,)], [torch.bfloat16]), {}, master_weights=True)
    run([ours], 1)
    theirs.load_state_dict(ours.state_dict())
    ours.load_state_dict(theirs.state_dict())
    (state,) = ours.state.values()
    assert "master" not in state
    assert state["exp_avg"].dtype == torch.float32


@each_configuration
@pytest.mark.parametrize("way", ["step", "unscale first", "torch's scaler"])
@pytest.mark.parametrize("max_grad_norm", [None, 3.0])
def test_a_scaled_run_with_overflows_follows_torch(device, name, options, way, max_grad_norm):
    ours, theirs = pair(name, randoms(device, SHAPES[:3]), options, max_grad_norm=max_grad_norm)
    scaler = scaler_for(device, torch.amp.GradScaler if way == "torch's scaler" else fuselet.GradScaler)
    reference = scaler_for(device, torch.amp.GradScaler)
    for step in range(5):
        grads = randoms(device, SHAPES[:3])
        if step in (0, 3):
            grads[2][-1] = math.inf if step else math.nan
        for optimizer in (ours, theirs):
            set_grads(params_of(optimizer), grads, reference.get_scale())
        reference.unscale_(theirs)
        norm = max_grad_norm and torch.nn.utils.clip_grad_norm_(params_of(theirs), max_grad_norm)
        reference.step(theirs)
        reference.update()

        if way == "unscale first":
            scaler.unscale_(ours)
        before, given = everything(ours), clones(p.grad for p in params_of(ours))
        with launches():
            scaler.step(ours)
        scaler.update()
        assert_equal([p.grad for p in params_of(ours)], given)
        if step in (0, 3):
            assert_equal(everything(ours)[: len(before)], before)
        elif max_grad_norm:
            torch.testing.assert_close(ours.grad_norm.float(), norm, rtol=1e-5, atol=0)
        assert scaler.get_scale() == reference.get_scale()
        torch.testing.assert_close(params_of(ours), params_of(theirs))


def test_one_norm_and_one_flag_cover_all_groups(device):
    params = parameters(
        [torch.zeros(2, device=device)] * 2, [torch.full((2,), x, device=device) for x in (3, 4.0)]
    )
    optimizer = fuselet.optim.SGD([{"params": [p]} for p in params], lr=1, max_grad_norm=math.sqrt(2))
    optimizer.step()
    torch.testing.assert_close(torch.stack(params)[:, 0].cpu(), torch.tensor([-0.6, -0.8]))
    params[1].grad[1], before = math.inf, clones(params)
    scaler_for(device).step(optimizer)
    assert_equal(params, before)


@with_state
def test_a_scaled_step_is_two_passes_and_never_waits(device, name, options):
    ours, _ = pair(
        name, randoms(device, SHAPES[:3], [torch.float16]), options, max_grad_norm=1, master_weights=True
    )
    scaler = scaler_for(device)
    set_grads(params_of(ours), randoms(device, SHAPES[:3]))
    scaler.step(ours)
    scaler.update()
    versions = [p._version for p in params_of(ours)]
    with no_synchronisation(device), launches() as stages:
        scaler.step(ours)
        scaler.update()
    assert passes_over(stages, params_of(ours)) == 2
    assert all(p._version > version for p, version in zip(params_of(ours), versions))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@with_state
def test_a_scaled_step_in_a_cuda_graph(name, options):
    shapes = [(33,), (9000,)] * 400
    values, grads, rate = randoms("cuda", shapes), randoms("cuda", shapes), torch.tensor(0.1, device="cuda")
    steps, optimizers, scalers = [], [], [scaler_for("cuda"), scaler_for("cuda")]
    for scaler in scalers:
        optimizer = getattr(fuselet.optim, name)(parameters(values), lr=rate, max_grad_norm=1, **options)
        for p, grad in zip(params_of(optimizer), grads):
            p.grad = grad
        optimizers.append(optimizer)
        steps.append(lambda scaler=scaler, optimizer=optimizer: (scaler.step(optimizer), scaler.update()))
        steps[-1]()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        steps[0]()
    for value in (1.0, math.inf, -2.0):
        grads[-1].fill_(value)
        rate *= 0.5
        graph.replay()
        steps[1]()
    assert_equal(*map(everything, optimizers))
    assert [scaler.get_scale() for scaler in scalers] == [512, 512]


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_takes_sparse_gradients(device, momentum):
    ours, theirs = pair("SGD", randoms(device, [(6, 2), (3,)]), {"momentum": momentum})
    scaler = scaler_for(device)
    for value in (1.0, math.inf, 2.0):
        for optimizer, scale in ((ours, scaler.get_scale()), (theirs, 1)):
            table, bias = params_of(optimizer)
            optimizer.zero_grad()
            rows = torch.nn.functional.embedding(torch.tensor([1, 4, 1], device=device), table, sparse=True)
            ((rows.sum() * value + bias.sum()) * scale).backward()
        scaler.step(ours)
        scaler.update()
        if math.isfinite(value):
            theirs.step()
        torch.testing.assert_close(params_of(ours), params_of(theirs))


def test_copies_keep_the_options():
    optimizer = fuselet.optim.AdamW(parameters(randoms("cpu", [(3,)])), max_grad_norm=2, master_weights=True)
    for twin in (copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer))):
        assert (twin.max_grad_norm, twin.master_weights) == (2, True)
        run([twin], 1)


def test_bad_arguments():
    params = parameters(randoms("cpu", [(3,), (3,)]))
    with pytest.raises(ValueError, match="AdamW: max_grad_norm is -1"):
        fuselet.optim.AdamW(params, max_grad_norm=-1)
    with pytest.raises(ValueError, match="SGD: max_grad_norm is in a param group"):
        fuselet.optim.SGD([{"params": params, "max_grad_norm": 1}])
    with pytest.raises(ValueError, match="differentiable"):
        fuselet.optim.SGD(params, differentiable=True)
    with pytest.raises(ValueError, match="learning rate"):
        fuselet.optim.AdamW(params, lr=-1)
    before, params[0].grad, params[1].grad = clones(params), torch.ones(3), torch.ones(3).to_sparse()
    with pytest.raises(RuntimeError, match="AdamW does not support sparse gradients"):
        fuselet.optim.AdamW([{"params": [p]} for p in params]).step()
    assert_equal(params, before)
