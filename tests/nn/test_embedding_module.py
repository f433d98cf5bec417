import copy
import json
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import embedding_ranks
from fuselet.nn import VocabParallelEmbedding
from marks import needs_cuda

on_gpu = [pytest.mark.cuda, needs_cuda]


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=on_gpu)])
def failures_by_rank(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    subprocess.run([sys.executable, embedding_ranks.__file__, folder, request.param], check=True, timeout=600)
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(embedding_ranks.WORLD)]


@pytest.mark.parametrize("check", embedding_ranks.CHECKS)
def test_across_processes(failures_by_rank, check):
    for failures in failures_by_rank:
        assert not failures[check], failures[check]


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_with_no_group_it_replaces_nn_embedding(device, dtype):
    modules = []
    for kind in (nn.Embedding, VocabParallelEmbedding):
        torch.manual_seed(3)
        modules.append(kind(30, 8, -2, device=device, dtype=dtype))
    theirs, ours = modules
    ids = torch.arange(40, device=device).view(5, 8) % 30
    assert torch.equal(ours(input=ids), theirs(ids))
    (ours(ids).sum() + theirs(ids).sum()).backward()
    assert torch.equal(ours.weight.grad, theirs.weight.grad)
    assert (ours.vocab_start_index, ours.vocab_end_index, ours.padding_idx) == (0, 30, 28)
    assert ours.extra_repr() == theirs.extra_repr()
    theirs.load_state_dict(ours.state_dict())
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert torch.equal(clone(ids), theirs(ids))


def test_with_no_group_a_bad_id_is_an_error():
    with pytest.raises(IndexError, match="out of range"):
        VocabParallelEmbedding(5, 3)(torch.tensor([5]))


def test_from_embedding_copies_and_draws_no_numbers():
    whole = nn.Embedding(6, 4, padding_idx=1, dtype=torch.float64).requires_grad_(False).eval()
    state = torch.get_rng_state()
    module = VocabParallelEmbedding.from_embedding(whole)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(module.weight, whole.weight) and module.weight.data_ptr() != whole.weight.data_ptr()
    assert (module.padding_idx, module.weight.requires_grad, module.training) == (1, False, False)


def test_it_can_start_on_the_meta_device():
    module = VocabParallelEmbedding(6, 4, device="meta")
    assert module(torch.zeros(3, dtype=torch.long, device="meta")).shape == (3, 4)
    module.to_empty(device="cpu").reset_parameters()
    torch.manual_seed(0)
    assert torch.equal(module.weight, nn.Embedding(6, 4).weight)


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * 2


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: VocabParallelEmbedding(-1, 4), ValueError, "num_embeddings is -1 but must be at least 0"),
        (lambda: VocabParallelEmbedding(4, 2.0), TypeError, "embedding_dim is a float but must be an int"),
        (
            lambda: VocabParallelEmbedding(4, 2, 4),
            ValueError,
            "padding_idx is 4 but must be at least -4 and below 4",
        ),
        (
            lambda: VocabParallelEmbedding(4, 2, dtype=torch.int8),
            TypeError,
            "dtype is torch.int8 but must be",
        ),
        (lambda: VocabParallelEmbedding(4, 2).sharded(torch.ones(2)), ValueError, r"rows has shape \(2,\)"),
        (
            lambda: VocabParallelEmbedding.from_embedding(nn.Linear(2, 2)),
            TypeError,
            "is a Linear but must be",
        ),
        (lambda: VocabParallelEmbedding.from_embedding(Scaled(2, 2)), TypeError, "own forward would be lost"),
        (
            lambda: VocabParallelEmbedding.from_embedding(nn.Embedding(2, 2, max_norm=1)),
            ValueError,
            "max_norm is 1",
        ),
        (
            lambda: VocabParallelEmbedding.from_embedding(nn.Embedding(2, 2, sparse=True)),
            ValueError,
            "sparse is True",
        ),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=on_gpu)])
def device_of_one_rank(request, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        request.param, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1
    )
    yield "cuda" if request.param == "nccl" else "cpu"
    dist.destroy_process_group()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_a_group_of_one(device_of_one_rank, backend):
    whole = nn.Embedding(30, 8, 3, device=device_of_one_rank)
    module, ids = (
        VocabParallelEmbedding.from_embedding(whole),
        torch.arange(90, device=device_of_one_rank) % 30,
    )
    out = torch.compile(module, backend=backend, fullgraph=True)(ids) if backend else module(ids)
    assert torch.equal(out, whole(ids))
    (out.sum() + whole(ids).sum()).backward()
    assert torch.equal(module.weight.grad, whole.weight.grad)
    whole.load_state_dict(module.state_dict())
