"""One of two ranks that step with DTensor gradients, beside the same steps on whole tensors."""

import math
import os
import sys
from datetime import timedelta

import torch
from torch.distributed.device_mesh import init_device_mesh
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


def main(rank, meeting):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.distributed.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=120), 2, int(rank))
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    check_steps(mesh, lambda params: fuselet.optim.AdamW(params, lr=0.1, eps=0.1, max_grad_norm=1), False)
    check_steps(mesh, lambda params: torch.optim.AdamW(params, lr=0.1, eps=0.1), True)
    check_functions(mesh)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
