"""Checks of `VocabParallelEmbedding` for each rank of a gloo group: `embedding_ranks.py FOLDER DEVICE`.

Each rank writes what went wrong in each check, or nothing, to FOLDER/RANK.json.
"""

import copy
import datetime
import itertools
import json
import os
import sys
import traceback
import types
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import fuselet
from fuselet.nn import VocabParallelEmbedding

WORLD = 4
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def own_groups(world):
    """The groups that this rank is in: of 4, of 3 or 1, and of 2."""
    return [None, world.uneven, world.pair]


def own(module, table):
    return table[module.vocab_start_index : module.vocab_end_index]


@check
def rows_are_split_as_dtensor_splits_them(world):
    module = VocabParallelEmbedding(5, 3)
    assert (module.vocab_start_index, module.vocab_end_index) == [(0, 2), (2, 4), (4, 5), (5, 5)][world.rank]
    assert module.weight.shape == ([2, 2, 1, 0][world.rank], 3)


@check
def output_and_gradient_are_those_of_one_process(world):
    for group in own_groups(world):
        for rows, dtype in [
            (5, torch.float32),
            (1, torch.float64),
            (101, torch.bfloat16),
            (9, torch.float16),
        ]:
            whole = nn.Embedding(rows, 12, padding_idx=rows // 3 or None, dtype=dtype, device=world.device)
            module = VocabParallelEmbedding.from_embedding(whole, group)
            ids = torch.randint(rows, (7, 50), device=world.device)
            grad = torch.randn(7, 50, 12, dtype=dtype, device=world.device)
            out = module(ids)
            assert torch.equal(out, whole(ids))
            out.backward(grad)
            wanted = fuselet.embedding_backward(grad, ids, rows, padding_idx=whole.padding_idx)
            assert torch.equal(module.weight.grad, own(module, wanted))
    assert fuselet.stats().fallbacks == 0


@check
def training_on_text_matches_one_process(world):
    text = torch.tensor([*topics["execmodel"].encode()[:2064]], device=world.device).view(4, 4, 129)

    def train(table, head):
        optimizer = torch.optim.Adam([table.weight, *head.parameters()], lr=0.05)
        for batch in text:
            optimizer.zero_grad()
            loss = F.cross_entropy(head(table(batch[:, :-1])).flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            yield loss.item()

    for group in own_groups(world):
        whole, head = (
            layer.to(world.device).double() for layer in (nn.Embedding(256, 16), nn.Linear(16, 256))
        )
        module = VocabParallelEmbedding.from_embedding(whole, group)
        losses = [*train(module, copy.deepcopy(head))]
        assert losses == pytest.approx([*train(whole, head)], rel=1e-12) and losses[-1] < losses[0]
        torch.testing.assert_close(module.weight, own(module, whole.weight))


@check
def a_second_derivative_sums_over_the_ranks(world):
    whole = nn.Embedding(5, 3, dtype=torch.float64, device=world.device)
    ids, found = torch.tensor([0, 4, 2, 4], device=world.device), []
    for module in (whole, VocabParallelEmbedding.from_embedding(whole)):
        scale = torch.full((4, 3), 2.0, dtype=torch.float64, device=world.device, requires_grad=True)
        (table,) = torch.autograd.grad((module(ids) * scale).sum(), module.weight, create_graph=True)
        found += torch.autograd.grad(table.square().sum(), scale)
    assert torch.equal(*found)


@check
def a_seed_gives_one_table_at_every_world_size(world):
    for group in own_groups(world):
        with mock.patch("fuselet.nn.embedding._DRAWN_AT_ONCE", 100):
            torch.manual_seed(1)
            module, after = VocabParallelEmbedding(67, 3, -1, process_group=group), torch.rand(3)
        torch.manual_seed(1)
        assert torch.equal(module.weight, own(module, nn.Embedding(67, 3, -1).weight))
        assert torch.equal(after, torch.rand(3))


@check
def a_bad_id_is_an_error_on_every_rank(world):
    for group in own_groups(world):
        module = VocabParallelEmbedding(5, 3, process_group=group)
        for bad in (-1, 5):
            with pytest.raises(IndexError, match="out of range"):
                module(torch.tensor([1, bad]))
        assert module(torch.tensor([1, 4])).isfinite().all()


@check
def a_bad_id_on_one_rank_leaves_no_rank_waiting(world):
    module = VocabParallelEmbedding(5, 3)
    if world.rank == 2:
        with pytest.raises(IndexError):
            module(torch.tensor([7]))
    else:
        assert module(torch.tensor([0])).isnan().all()


@check
def a_checkpoint_loads_at_another_world_size(world):
    for rows in (5, 50):
        whole, folder = nn.Embedding(rows, 3, device=world.device), world.folder / f"checkpoint{rows}"
        dcp.save(
            nn.Sequential(VocabParallelEmbedding.from_embedding(whole)).state_dict(), checkpoint_id=folder
        )
        for group in own_groups(world):
            model = nn.Sequential(VocabParallelEmbedding(rows, 3, process_group=group, device=world.device))
            state = copy.deepcopy(model).state_dict()
            dcp.load(state, checkpoint_id=folder)
            model.load_state_dict(state)
            assert torch.equal(model[0].weight, own(model[0], whole.weight))
        plain = nn.Sequential(nn.Embedding(rows, 3, device=world.device))
        dcp.load(plain.state_dict(), checkpoint_id=folder)
        assert torch.equal(plain[0].weight, whole.weight)


@check
def replicas_of_shards_save_an_optimizers_state(world):
    moment, folder = torch.randn(7, 3), world.folder / "moment"
    saved, loaded = VocabParallelEmbedding(7, 3, process_group=world.pair), VocabParallelEmbedding(7, 3)
    dcp.save({"moment": saved.sharded(own(saved, moment))}, checkpoint_id=folder)
    rows = torch.zeros_like(loaded.weight)
    dcp.load({"moment": loaded.sharded(rows)}, checkpoint_id=folder)
    assert torch.equal(rows, own(loaded, moment))


def tied_model(world, group, tie="head takes", rows=7):
    """The output layer has this rank's rows too."""
    table = VocabParallelEmbedding(rows, 3, process_group=group, device=world.device)
    head = nn.Linear(3, 1, bias=False, device=world.device)
    if tie == "table takes":
        head.weight = nn.Parameter(table.weight.detach().clone())
        table.weight = head.weight
    else:
        head.weight = table.weight
    layers = {"table": table, "head": head, "mix": nn.Linear(3, 3, device=world.device)}
    model = nn.ModuleDict(reversed(layers.items()) if tie == "table takes" else layers.items())
    return copy.deepcopy(model) if tie == "copied" else model


def train_once(model, optimizer):
    ids = torch.arange(model.table.num_embeddings, device=model.table.weight.device)
    (model.mix(model.table(ids)).square().sum() + model.head.weight.sin().sum()).backward()
    optimizer.step()
    optimizer.zero_grad()


def whole_table(model):
    with torch.no_grad():
        return model.table(torch.arange(model.table.num_embeddings, device=model.table.weight.device))


def with_masters(params, lr):
    return fuselet.optim.AdamW(params, lr, master_weights=True)


@check
def the_ordinary_checkpoint_resumes_exactly_at_any_world_size(world):
    cases = [
        (torch.optim.AdamW, torch.float32, "head takes", 7),
        (fuselet.optim.AdamW, torch.float32, "table takes", 8),
        (with_masters, torch.bfloat16, "copied", 5),
    ]
    for number, (kind, dtype, tie, rows) in enumerate(cases):
        model, folder = tied_model(world, None, tie, rows).to(dtype), world.folder / f"ordinary{number}"
        optimizer = kind(model.parameters(), lr=0.1)
        train_once(model, optimizer)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer))), checkpoint_id=folder / "named")
        dcp.save({"m": model.state_dict(), "o": optimizer.state_dict()}, checkpoint_id=folder / "raw")
        train_once(model, optimizer)
        wanted = whole_table(model)
        for group, way in itertools.product(own_groups(world), ["named", "raw"]):
            resumed = tied_model(world, group, tie, rows).to(dtype)
            other = kind(resumed.parameters(), lr=1.0)
            if way == "named":
                state = dict(zip("mo", get_state_dict(resumed, other)))
                dcp.load(state, checkpoint_id=folder / way)
                set_state_dict(resumed, other, model_state_dict=state["m"], optim_state_dict=state["o"])
            else:
                train_once(resumed, other)
                dcp.load({"m": resumed, "o": other}, checkpoint_id=folder / way)
            train_once(resumed, other)
            assert torch.equal(whole_table(resumed), wanted)


@check
def whole_and_per_rank_states_load_into_a_new_optimizer(world):
    world = types.SimpleNamespace(**vars(world) | {"device": "cpu"})  # gloo gathers DTensors only there
    model = tied_model(world, None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    train_once(model, optimizer)
    full = StateDictOptions(full_state_dict=True)
    gathered, raw = copy.deepcopy([get_state_dict(model, optimizer, options=full), optimizer.state_dict()])
    assert gathered[0]["head.weight"].shape == gathered[1]["state"]["table.weight"]["exp_avg"].shape == (7, 3)
    local = copy.deepcopy(raw | {"state": dict(enumerate(map(optimizer.state.get, model.parameters())))})
    train_once(model, optimizer)
    for state in (None, raw, local):
        resumed = tied_model(world, None)
        other = torch.optim.AdamW(resumed.parameters())
        if state:
            resumed.load_state_dict(gathered[0])
            other.load_state_dict(state)
            assert resumed.state_dict() and other.state_dict()["state"][0]["exp_avg"].shape == (7, 3)
        else:
            parts = dict(zip(["model_state_dict", "optim_state_dict"], copy.deepcopy(gathered)))
            set_state_dict(resumed, other, **parts, options=full)
        train_once(resumed, other)
        assert torch.equal(whole_table(resumed), whole_table(model))


@check
def state_of_another_shape_stays_with_its_rank(world):
    models = [tied_model(world, None, rows=8) for _ in range(2)]
    saved, loaded = (torch.optim.Adafactor(model.parameters()) for model in models)
    train_once(models[0], saved), train_once(models[1], loaded)
    dcp.save({"o": saved}, checkpoint_id=world.folder / "factored")
    dcp.load({"o": loaded}, checkpoint_id=world.folder / "factored")
    torch.testing.assert_close([*loaded.state.values()], [*saved.state.values()], rtol=0, atol=0)


@check
def a_checkpoint_of_the_first_release_loads(world):
    whole = nn.Embedding.from_pretrained(torch.arange(15.0).view(5, 3), freeze=False)
    optimizer = torch.optim.AdamW(whole.parameters(), lr=0.1)
    whole(torch.arange(5)).square().sum().backward()
    optimizer.step()
    for group in own_groups(world):
        model = nn.Sequential(table := VocabParallelEmbedding(5, 3, process_group=group))
        moments = {name: torch.zeros_like(table.weight) for name in ("exp_avg", "exp_avg_sq")}
        state = model.state_dict() | {"moments": {name: table.sharded(x) for name, x in moments.items()}}
        dcp.load(state, checkpoint_id=Path(__file__).parents[1] / "fixtures" / "0.1.0" / "sharded")
        torch.testing.assert_close(table.weight, own(table, whole.weight))
        for name, x in moments.items():
            torch.testing.assert_close(x, own(table, optimizer.state[whole.weight][name]))
        assert table.sharded(state["0.weight"]) is state["0.weight"]


@check
def the_norm_and_the_overflow_cover_all_rows(world):
    whole, ids = nn.Embedding(5, 3, device=world.device), torch.arange(5, device=world.device)
    table, scaler = VocabParallelEmbedding.from_embedding(whole), fuselet.GradScaler(world.device, 4.0)
    optimizer = fuselet.optim.SGD(table.parameters(), lr=1, max_grad_norm=1)
    (whole(ids).square().sum()).backward()
    norm = nn.utils.clip_grad_norm_(whole.weight, 1)
    for last in (torch.inf, 1.0):
        optimizer.zero_grad()
        scaler.scale(table(ids).square().sum(1) @ whole.weight.new_tensor([1, 1, 1, 1, last])).backward()
        scaler.step(optimizer)
        scaler.update()
    torch.testing.assert_close(table.weight, own(table, whole.weight - whole.weight.grad))
    torch.testing.assert_close(fuselet.clip_grad_norm_(table.weight, 1), norm * 2)


@check
def a_whole_state_dict_loads_and_no_other_shape_does(world):
    whole, module = nn.Embedding(8, 3), VocabParallelEmbedding(8, 3)
    for state in (whole.state_dict(), VocabParallelEmbedding.from_embedding(whole, world.pair).state_dict()):
        module.reset_parameters()
        module.load_state_dict(state)
        assert torch.equal(module.weight, own(module, whole.weight))
    with pytest.raises(RuntimeError, match=r"shape \(2, 3\) but must be the whole table, \(8, 3\)"):
        module.load_state_dict(nn.Embedding(2, 3).state_dict())
    empty = VocabParallelEmbedding(8, 3, device="meta")
    empty.load_state_dict(whole.state_dict(), assign=True)
    assert torch.equal(empty.weight, module.weight)


@check
def a_group_without_this_rank_is_refused(world):
    with pytest.raises(TypeError, match="must be a ProcessGroup that has this rank"):
        VocabParallelEmbedding(5, 3, process_group=world.foreign)


@check
def it_works_inside_a_fused_function(world):
    whole, ids = nn.Embedding(5, 3, device=world.device), torch.tensor([0, 4, 2, 4], device=world.device)
    module = VocabParallelEmbedding.from_embedding(whole)
    fused = fuselet.fuse(lambda ids: module(ids) * 2 + 1)
    for _ in range(3):
        module.zero_grad(), whole.zero_grad()
        got, wanted = fused(ids), whole(ids) * 2 + 1
        (got.sum() + wanted.sum()).backward()
        assert torch.equal(got, wanted) and torch.equal(module.weight.grad, own(module, whole.weight.grad))


@check
def the_form_that_torch_compile_traces_is_the_same(world):
    whole, ids = nn.Embedding(5, 3, device=world.device), torch.tensor([0, 4, 2, 4], device=world.device)
    module = VocabParallelEmbedding.from_embedding(whole)
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        got = module(ids)
    (got.sum() + whole(ids).sum()).backward()
    assert torch.equal(got, whole(ids)) and torch.equal(module.weight.grad, own(module, whole.weight.grad))


class World:
    def __init__(self, rank, folder, device):
        self.rank, self.folder, self.device = rank, folder, device
        store, timeout = dist.FileStore(str(folder / "store"), WORLD), datetime.timedelta(seconds=60)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=timeout)
        three, one, low, high = (dist.new_group(ranks, timeout) for ranks in ([0, 1, 2], [3], [0, 1], [2, 3]))
        self.uneven, self.foreign = (three, one) if rank < 3 else (one, three)
        self.pair = low if rank < 2 else high


def run_rank(rank, folder, device):
    torch.set_num_threads(1)
    world, failures = World(rank, folder, device), {}
    for name, function in CHECKS.items():
        torch.manual_seed(0)
        try:
            failures[name] = function(world)
        except (Exception, pytest.fail.Exception, dcp.CheckpointException):
            failures[name] = traceback.format_exc()
    (folder / f"{rank}.json").write_text(json.dumps(failures))
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    # Forked before anything has run, the ranks share one import of torch.
    torch.multiprocessing.start_processes(
        run_rank, (Path(sys.argv[1]), sys.argv[2]), WORLD, start_method="fork"
    )
