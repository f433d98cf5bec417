"""Writes the files that every later release must load: `python write.py`, in an empty folder.

Each holds what a user would have saved, and what the release that wrote it computed next.
"""

import os
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn

import fuselet

OPTIMIZERS = {
    "adamw": ("AdamW", torch.float32, {"amsgrad": True}, 2),
    "adamw_masters": ("AdamW", torch.bfloat16, {"master_weights": True}, 2),
    "sgd": ("SGD", torch.float32, {"momentum": 0.9, "dampening": 0.5}, 2),
    "sgd_masters": ("SGD", torch.float16, {"momentum": 0.9, "master_weights": True}, 2),
    "sgd_overflowed": ("SGD", torch.float32, {"momentum": 0.9, "dampening": 0.5}, 0),
}


def step(optimizer, scaler, slope):
    (p,) = optimizer.param_groups[0]["params"]
    optimizer.zero_grad()
    scaler.scale((p.float().square() * slope).sum()).backward()
    scaler.step(optimizer)
    scaler.update()


def write_optimizers():
    for name, (kind, dtype, options, steps) in OPTIMIZERS.items():
        p, scaler = nn.Parameter(torch.randn(5).to(dtype)), fuselet.GradScaler("cpu", init_scale=16.0)
        optimizer = getattr(fuselet.optim, kind)([p], lr=0.01, **options)
        for slope in [torch.inf, *[1.0] * steps]:
            step(optimizer, scaler, slope)
        saved = {"param": p.detach(), "optimizer": optimizer.state_dict(), "scaler": scaler.state_dict()}
        torch.save(saved, f"{name}.pt")
        if name == "adamw_masters":
            dcp.save({"param": p.detach(), "optimizer": optimizer.state_dict()}, checkpoint_id=name)
        step(optimizer, scaler, 1.0)
        torch.save(torch.load(f"{name}.pt") | {"next": p.detach()}, f"{name}.pt")


def write_weight_norm():
    layer = fuselet.nn.weight_norm(nn.Conv1d(2, 3, 2), dim=2)
    torch.save({"state": layer.state_dict(), "weight": layer.weight.detach()}, "weight_norm.pt")


def write_pickles():
    module = fuselet.fuse(torch.nn.Sequential(torch.nn.LayerNorm(2), torch.nn.Tanh()))
    torch.save([module, fuselet.fuse(torch.tanh), fuselet.foreach(torch.exp)], "pickled.pt")


def write_sharded(rank, store):
    """A table of 5 rows over 2 ranks. The weight is 0, 1, 2, ... before one step of AdamW."""
    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    whole = nn.Embedding.from_pretrained(torch.arange(15.0).view(5, 3), freeze=False)
    model = nn.Sequential(fuselet.nn.VocabParallelEmbedding.from_embedding(whole))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    model(torch.arange(5)).square().sum().backward()
    optimizer.step()
    state = optimizer.state[model[0].weight]
    moments = {name: model[0].sharded(state[name]) for name in ("exp_avg", "exp_avg_sq")}
    dcp.save(model.state_dict() | {"moments": moments}, checkpoint_id="sharded")
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.manual_seed(0)
    write_optimizers()
    write_weight_norm()
    write_pickles()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(write_sharded, (f"{folder}/store",), 2)
