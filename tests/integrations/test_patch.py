"""`patch` on small random models of each architecture. `test_checkpoints.py` has the real ones."""

import copy
import importlib
import inspect
import io
import re
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fuselet
from tiny_models import ARCHITECTURES, LLAMA, build, generate, llama, patched_copy, same_gradients, tokens

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::fuselet.errors.FallbackWarning")


def kinds(table):
    return {text.partition(":")[0] for text in table.values()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients_stay(name, device):
    model, inputs, expected_kinds = build(name, device)
    other, report = patched_copy(model)
    for length in (12, 17, 12):
        given = inputs(length)
        got, wanted = (m(**given)[-1 if name == "encodec" else 0] for m in (other, model))
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        if wanted.requires_grad:
            (got.sin().mean() + wanted.sin().mean()).backward()
    same_gradients(other, model)
    assert kinds(report.replaced) >= expected_kinds


def test_the_report_fills_in_on_the_first_call(device):
    model = llama(device)
    report = fuselet.patch(model)
    assert "model.norm" in report.waiting and "lm_head" in report.replaced
    model(tokens(5, device))
    assert not report.waiting
    assert "model.layers.1.self_attn:apply_rotary_pos_emb" in report.replaced
    assert re.search(r"modeling_llama.py:\d+: it takes a cache", report.left["model.layers.0.self_attn"])
    assert re.search(r"fused +5 × LlamaRMSNorm", str(report))
    assert str(fuselet.patch(model)) == str(report)


def test_a_llama_with_every_name_changed(device, tmp_path, monkeypatch):
    source = inspect.getsource(transformers.models.llama.modeling_llama)
    source = source.replace("from ...", "from transformers.").replace(
        "from .", "from transformers.models.llama."
    )
    source = re.sub(r"Llama(?!Config)", "Okapi", source).replace("@auto_docstring", "")
    for old, new in {
        "OkapiRMSNorm": "Steady", "OkapiMLP": "Mixer", "OkapiAttention": "Looker", "rotate_half": "swap",
        "apply_rotary_pos_emb": "twist", "gate_proj": "left", "up_proj": "right", "variance_epsilon": "tiny",
    }.items():  # fmt: skip
        source = source.replace(old, new)
    (tmp_path / "okapi.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "okapi", raising=False)
    model = (
        importlib.import_module("okapi").OkapiForCausalLM(transformers.LlamaConfig(**LLAMA)).to(device).eval()
    )
    other, report = patched_copy(model)
    assert generate(other, device) == generate(model, device)
    assert kinds(report.replaced) >= {"Steady", "Mixer", "twist in Looker"}


def test_greedy_tokens_stay_and_new_lengths_compile_nothing(device):
    model = llama(device)
    other, _ = patched_copy(model)
    for length in (1, 2, 5, 9, 40):
        assert generate(other, device, length) == generate(model, device, length)
    before = fuselet.stats()
    for length in range(3, 53):
        generate(other, device, length, count=2)
    assert fuselet.stats() == before


def test_bfloat16_is_as_close_to_float32_as_it_was(device):
    model = llama(device)
    half, ids = copy.deepcopy(model).bfloat16(), tokens(8, device)
    exact = model(ids).logits
    errors = [(m(ids).logits - exact).norm() for m in (patched_copy(half)[0], half)]
    assert errors[0] <= 1.1 * errors[1]


def test_nothing_else_changes_and_unpatch_undoes_it(device):
    model, bystander = llama(device, tie_word_embeddings=True), llama(device)
    home = transformers.models.llama.modeling_llama

    def state():
        classes = {kind: dict(vars(kind)) for kind in map(type, model.modules())}
        return dict(vars(home)), classes, list(model.state_dict()), [id(p) for p in model.parameters()]

    generate(model, device), generate(bystander, device)
    before, attributes = state(), [set(vars(module)) for module in model.modules()]
    fuselet.patch(model), fuselet.patch(model)
    expected = generate(model, device)
    assert state() == before
    assert model.lm_head.weight is model.model.embed_tokens.weight
    fuselet.unpatch(model)
    assert [set(vars(module)) for module in model.modules()] == attributes
    counts = fuselet.stats()
    with torch.profiler.profile() as profile:
        assert generate(model, device) == expected
        generate(bystander, device)
    assert fuselet.stats() == counts
    assert not [event for event in profile.events() if event.name.startswith("fuse")]


def test_a_global_that_is_rebound_later_is_seen(device, monkeypatch):
    model = llama(device)
    other, _ = patched_copy(model)
    ids = tokens(6, device)
    other(ids)
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama, "apply_rotary_pos_emb", lambda q, k, *_: (q * 9, k)
    )
    torch.testing.assert_close(other(ids).logits, model(ids).logits)


def test_hooks_run_inside_fused_modules(device):
    model, _ = patched_copy(llama(device))
    ids, seen, mlp = tokens(4, device), [], model.model.layers[0].mlp
    expected = model(ids).logits
    handles = [
        part.register_forward_hook(lambda _, args, y: seen.append(y))
        for part in (mlp.act_fn, mlp.up_proj, mlp)
    ]
    for calls in range(1, 7):
        torch.testing.assert_close(model(ids).logits, expected)
        assert len(seen) == 3 * calls and all(type(y) is torch.Tensor for y in seen)
    for handle in handles:
        handle.remove()
    mlp.gate_proj.register_forward_hook(lambda _, args, y: y * 0)
    assert not mlp(torch.randn(2, 32, device=device)).any()


def test_copies_conversions_and_files(device, tmp_path):
    model, _ = patched_copy(llama(device))
    expected, file = generate(model, device), io.BytesIO()
    model.save_pretrained(tmp_path)
    torch.save(model.model.layers, file)
    twin = copy.deepcopy(model)
    assert (
        generate(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(device), device) == expected
    )
    assert generate(twin.double(), device) == expected
    twin.model.layers = torch.load(io.BytesIO(file.getvalue()), weights_only=False).double()
    assert generate(twin, device) == expected
    assert "model.layers.0.mlp.up_proj" in fuselet.patch(twin).replaced
    nn.init.zeros_(twin.model.norm.weight)
    assert not twin(tokens(3, device)).logits.any()
    fuselet.unpatch(twin)
    assert generate(model, device) == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_from_the_first_call(reentrant, device):
    model = llama(device).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    other, _ = patched_copy(model)
    for length in (10, 11, 10):
        ids = tokens(length, device)
        for m in (other, model):
            m(ids, labels=ids, use_cache=False).loss.backward()
    same_gradients(other, model)


@pytest.mark.skipif(torch.__version__ < "2.7", reason="Dynamo cannot trace transformers' own wrappers")
def test_it_compiles_whole_afterwards(device):
    model, ids = llama(device), tokens(5, device)
    other, _ = patched_copy(model)
    other(ids)
    torch.compiler.reset()
    compiled = torch.compile(other, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(ids, use_cache=False).logits, model(ids).logits)


class Squash(nn.Module):
    def forward(self, x):
        return (x * 0.5).sigmoid().exp()


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.act, self.calls = Squash(), 0

    def forward(self, x):
        self.calls += 1
        return self.act(x) * x.sum().item()


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.old = nn.utils.weight_norm(nn.Linear(6, 6))
        self.new = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1), dim=None)
        self.table, self.limited = nn.Embedding(9, 6, padding_idx=-1), nn.Embedding(9, 6, max_norm=1.0)
        self.squash, self.counts = Squash(), Counts()
        self.head = nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Dropout(0.0))

    def forward(self, ids):
        x = self.new(self.old(self.table(ids) + self.limited(ids))) * 1
        x += self.squash(x)  # Eager allows this, since `squash` saves only what it computes.
        return self.head(F.normalize(self.counts(x), dim=-1))


def test_a_plain_module(device):
    model, other = Plain().to(device), Plain().to(device)
    other.load_state_dict(model.state_dict())
    report = fuselet.patch(other)
    for _ in range(4):
        ids = torch.randint(9, (2, 4), device=device)
        got, wanted = other(ids), model(ids)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)
        (got.sum() + wanted.sum()).backward()
    same_gradients(other, model)
    assert other.counts.calls == 4
    assert {"squash", "counts.act", "head", "table", "old:weight", "new.parametrizations.weight.0"} <= {
        *report.replaced
    }
    assert re.search(rf"{re.escape(__file__)}:\d+: item", report.left["counts"])
    fuselet.unpatch(other)
    assert not [
        m
        for m in (*other.modules(), *other.old._forward_pre_hooks.values())
        if {"forward", "compute_weight"} & {*vars(m)}
    ]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("normalise", [nn.utils.parametrizations.weight_norm, nn.utils.weight_norm])
def test_dtypes_that_the_kernels_lack_stay_with_torch(device, normalise):
    table = nn.Embedding(5, 4, device=device).to(torch.float8_e4m3fn)
    conv = normalise(nn.Conv1d(2, 3, 3, device=device, dtype=torch.complex64), dim=1)
    ids, x = torch.tensor([3, 1], device=device), torch.randn(1, 2, 5, device=device, dtype=torch.complex64)
    wanted = table(ids).float(), conv(x)
    fuselet.patch(nn.ModuleList([table, conv]))
    torch.testing.assert_close((table(ids).float(), conv(x)), wanted)


def test_a_forward_of_the_users_own_is_left():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(Squash()))
    model[0].forward = own = lambda x: x
    assert "forward of its own" in fuselet.patch(model).left["0"]
    fuselet.unpatch(model)
    assert model[0].forward is own


@pytest.mark.parametrize("function", ["patch", "unpatch"])
def test_only_modules_are_taken(function):
    with pytest.raises(TypeError, match=f"{function}: model is a builtin"):
        getattr(fuselet, function)(torch.relu)


def test_it_needs_neither_transformers_nor_peft():
    script = (
        "import sys; sys.modules['transformers'] = sys.modules['peft'] = None; import torch, fuselet;"
        "m = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.GELU()); r = fuselet.patch(m);"
        "m(torch.ones(2)); assert set(r.replaced) == {'', '0', '1'}, r"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
