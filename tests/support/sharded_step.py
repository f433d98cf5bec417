"""One of two ranks that step with DTensor gradients, beside the same steps on whole tensors."""

import copy
import math
import os
import sys
from datetime import timedelta

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import fuselet
from list_checks import launches, parameters, randoms, set_grads

# The second leaves rank 1 with an empty shard.
SHAPES, PLACEMENTS = [(5, 3), (1, 4), (6,), (4, 4)], [Shard(0), Shard(0), Replicate(), Shard(1)]


def spread(tensors, mesh):
    return [distribute_tensor(x.clone(), mesh, [placement]) for x, placement in zip(tensors, PLACEMENTS)]


def whole(tensors):
    return [x.full_tensor() for x in tensors]


def check_steps(mesh, make, separately):
    values = randoms("cpu", SHAPES)
    ours, theirs = parameters(spread(values, mesh)), parameters(values)
    optimizer, reference = make(ours), torch.optim.AdamW(theirs, lr=0.1, eps=0.1)
    scaler = fuselet.GradScaler("cpu", init_scale=8.0)
    scaler.scale(torch.ones(()))
    for step in range(3):
        grads = randoms("cpu", SHAPES)
        grads[0][-1, -1] = math.inf if step == 1 else 5  # only rank 1 holds this
        set_grads(ours, spread(grads, mesh), scaler.get_scale())
        with launches():
            if separately:
                scaler.unscale_(optimizer)
                norm = fuselet.clip_grad_norm_(ours, 1).full_tensor()
            scaler.step(optimizer)
        scaler.update()
        if step != 1:
            set_grads(theirs, grads)
            expected = torch.nn.utils.clip_grad_norm_(theirs, 1)
            torch.testing.assert_close(norm if separately else optimizer.grad_norm.float(), expected)
            reference.step()
        torch.testing.assert_close(whole(ours), theirs)
    assert scaler.get_scale() == 4


def check_functions(mesh):
    grads, found_inf = randoms("cpu", SHAPES), torch.zeros(1)
    out = spread(randoms("cpu", SHAPES), mesh)
    grads[0][-1, -1] = math.inf
    fuselet.unscale(spread(grads, mesh), 0.5, found_inf, out=out)
    assert found_inf == 1
    torch.testing.assert_close(whole(out), [grad / 2 for grad in grads])

    (p,) = parameters([distribute_tensor(torch.zeros(2), mesh, [Replicate()])])
    p.grad = DTensor.from_local(torch.tensor([1.5, 2.0]), mesh, [Partial()])
    assert fuselet.clip_grad_norm_(p, 1).full_tensor() == 5
    torch.testing.assert_close(p.grad.full_tensor(), torch.tensor([0.6, 0.8]))


def check_sharded_scaler(rank):
    (p,), scaler = parameters([torch.zeros(2)]), ShardedGradScaler("cpu", init_scale=8.0)
    optimizer = fuselet.optim.SGD([p], lr=1)
    for slope, wanted in ((math.inf if rank else 1.0, 0), (2.0, -2)):
        optimizer.zero_grad()
        scaler.scale(p.sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
        assert p.eq(wanted).all() and scaler.get_scale() == 4
    with pytest.raises(ValueError, match="each of FSDP1's ranks by its own norm"):
        scaler.step(fuselet.optim.SGD([p], max_grad_norm=1))

    for use_orig_params in (False, True):
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        model = FullyShardedDataParallel(torch.nn.Linear(2, 2), **options)
        scaler = fuselet.GradScaler("cpu")
        scaler.scale(model(torch.ones(2)).sum()).backward()
        with pytest.raises(ValueError, match="by its own norm"):
            fuselet.optim.AdamW(model.parameters(), max_grad_norm=1).step()
        with pytest.raises(ValueError, match="use its ShardedGradScaler"):
            scaler.step(fuselet.optim.AdamW(model.parameters()))


def check_zero_redundancy():
    def make(params):
        return ZeroRedundancyOptimizer(params, fuselet.optim.AdamW, lr=0.01, master_weights=True)

    values = randoms("cpu", SHAPES, [torch.float16])
    ours, theirs = parameters(values), parameters(values)
    optimizers = [make(ours), fuselet.optim.AdamW(theirs, lr=0.01, master_weights=True)]
    for _ in range(3):
        grads, scaler = randoms("cpu", SHAPES), fuselet.GradScaler("cpu", init_scale=1024.0)
        scaler.scale(torch.ones(()))
        for params, optimizer in zip((ours, theirs), optimizers):
            set_grads(params, grads, 1e-3)
            scaler.step(optimizer)
        for rank in range(2):
            optimizers[0].consolidate_state_dict(rank)
            if rank == torch.distributed.get_rank():
                saved = copy.deepcopy(optimizers[0].state_dict())
        torch.testing.assert_close(saved["state"], optimizers[1].state_dict()["state"], rtol=0, atol=0)
        optimizers[0] = make(ours)
        optimizers[0].load_state_dict(saved)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    with pytest.raises(ValueError, match="under ZeroRedundancyOptimizer use clip_grad_norm_"):
        ZeroRedundancyOptimizer(ours, fuselet.optim.AdamW, max_grad_norm=1)


def main(rank, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=120), 2, int(rank))
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check_steps(mesh, lambda params: fuselet.optim.AdamW(params, lr=0.1, eps=0.1, max_grad_norm=1), False)
    check_steps(mesh, lambda params: torch.optim.AdamW(params, lr=0.1, eps=0.1), True)
    check_functions(mesh)
    check_sharded_scaler(int(rank))
    check_zero_redundancy()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
