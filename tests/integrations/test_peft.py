"""A patched model follows whatever is done to PEFT's adapters afterwards."""

import copy

import pytest
import torch
from torch import nn

import fuselet
from tiny_models import build, generate, llama, patched_copy, same_gradients, tokens

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("error::fuselet.errors.FallbackWarning", "ignore:fan_in_fan_out")


def config(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear", **settings})


def adapted(model, **adapters):
    for name, settings in adapters.items():
        if isinstance(model, peft.PeftModel):
            model.add_adapter(name, config(**settings))
        else:
            model = peft.get_peft_model(model, config(**settings), adapter_name=name)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    return model.eval()


def kernels_of(call):
    with torch.profiler.profile() as profile:
        call()
    return [event.name for event in profile.events()]


@torch.no_grad()
def assert_same_logits(models, device, batch=1, **options):
    for length in (1, 2, 12, 1):
        got, wanted = (model(input_ids=tokens(length, device, batch), **options).logits for model in models)
        torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-4)


def test_decoding_leaves_no_product_to_torch(device):
    model = adapted(llama(device), one={})
    other, report = patched_copy(model)
    assert generate(other, device) == generate(model, device)
    assert sum("LoRA kernels" in text for text in report.replaced.values()) == 14
    with torch.no_grad():
        names = kernels_of(lambda: other(input_ids=tokens(1, device)))
    assert "aten::linear" not in names and any(name.startswith(("lora[", "matmul[")) for name in names)


def test_live_state(device):
    model = adapted(llama(device), one={}, two={"r": 3, "target_modules": ["q_proj", "up_proj"]})
    models = patched_copy(model)[0], model

    def rescale(model):
        for layer in model.modules():
            if isinstance(layer, peft.tuners.lora.LoraLayer):
                layer.scale_layer(0.5)

    def add(model):
        torch.manual_seed(1)
        model.add_adapter("three", config(init_lora_weights=False))
        model.set_adapter("three")

    for change in [
        lambda m: None,
        lambda m: m.set_adapter("two"),
        lambda m: m.base_model.set_adapter(["one", "two"]),
        rescale,
        lambda m: m.merge_adapter(),
        lambda m: m.unmerge_adapter(),
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: m.base_model.enable_adapter_layers(),
        lambda m: [p.data.mul_(1.5) for name, p in m.named_parameters() if "lora_A" in name],
        add,
        lambda m: m.delete_adapter("one"),
    ]:
        for m in models:
            change(m)
        assert_same_logits(models, device)
    assert_same_logits([m.merge_and_unload() for m in models], device)


def test_a_learned_scaling_gets_its_gradient(device):
    model = adapted(llama(device), one={"target_modules": ["q_proj"]})
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.gain = layer.scaling["one"] = nn.Parameter(torch.rand(layer.out_features, device=device))
    models = patched_copy(model)[0], model
    assert_same_logits(models, device)
    for m in models:
        m(input_ids=tokens(3, device), labels=tokens(3, device)).loss.backward()
    same_gradients(*models)


def test_a_mixed_batch(device):
    model = adapted(llama(device), one={}, two={"r": 3})
    models = patched_copy(model)[0], model
    for names in (["one", "two", "__base__"], ["two", "two", "one"]):
        assert_same_logits(models, device, batch=3, adapter_names=names)
    with torch.no_grad():
        names = kernels_of(lambda: models[0](input_ids=tokens(1, device, 3), adapter_names=names))
    assert "aten::linear" not in names
    with pytest.raises(ValueError, match="adapter_names"):
        models[0](input_ids=tokens(2, device, 3), adapter_names=["one"])


VARIANTS = {
    "lora": ("llama", {"one": {}}),
    "rslora with a bias": (
        "qwen2",
        {"one": {"use_rslora": True, "lora_bias": True, "target_modules": ["q_proj"]}},
    ),
    "dora": ("qwen2", {"one": {"use_dora": True}}),
    "lora, dora, lora": ("llama", {"one": {}, "two": {"use_dora": True}, "three": {"r": 2}}),
    "fan_in_fan_out": ("gpt2", {"one": {"fan_in_fan_out": True}}),
    "dora, fan_in_fan_out": ("gpt2", {"one": {"fan_in_fan_out": True, "use_dora": True}}),
    "an embedding": ("llama", {"one": {"target_modules": ["embed_tokens", "v_proj"]}}),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_outputs_and_gradients(name, device):
    architecture, adapters = VARIANTS[name]
    model = adapted(build(architecture, device)[0], **adapters)
    model.base_model.set_adapter(list(adapters))
    models = patched_copy(model)[0], model
    assert_same_logits(models, device)
    for length in (3, 14):
        for m in models:
            m(input_ids=tokens(length, device), labels=tokens(length, device)).loss.backward()
    same_gradients(*models)


@pytest.mark.parametrize("use_dora", [False, True])
def test_dropout_reaches_only_the_adapter(use_dora, device):
    layer = nn.Sequential(nn.Linear(16, 8)).to(device)
    model = adapted(layer, one={"target_modules": ["0"], "lora_dropout": 0.5, "use_dora": use_dora}).train()
    other, x = patched_copy(model)[0], torch.randn(1, 16, device=device).expand(20_000, 16)
    got, wanted = other(x), model(x)
    torch.testing.assert_close(got.mean(0), wanted.mean(0), rtol=0, atol=0.02)
    torch.testing.assert_close(got.std(0), wanted.std(0), rtol=0.05, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("use_dora", [False, True])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_close_to_float32_as_it_was(dtype, use_dora, autocast, device):
    half = adapted(llama(device).to(dtype), one={"use_dora": use_dora})
    exact = copy.deepcopy(half).float()
    half = copy.deepcopy(exact) if autocast else half
    models = patched_copy(half)[0], half
    for batch, grad in [(4, False), (30, False), (30, True)]:
        ids = tokens(2, device, batch)
        wanted = exact(input_ids=ids).logits
        with torch.autocast(device, dtype, enabled=autocast), torch.set_grad_enabled(grad):
            errors = [(m(input_ids=ids).logits - wanted).norm() for m in models]
        assert errors[0] <= 1.25 * errors[1]


def one_layer(device, dtype, w, a, b, dtypes=(torch.float32, torch.float32), **settings):
    """A model of one linear layer with these weights and a scaling of 1, and that layer."""
    w, a, b = (torch.as_tensor(value, dtype=torch.float64, device=device) for value in (w, a, b))
    base = nn.Sequential(nn.Linear(*w.shape[::-1], bias=False, device=device, dtype=dtype))
    base[0].weight.data.copy_(w)
    model = adapted(base, one={"r": len(a), "lora_alpha": len(a), "target_modules": ["0"], **settings})
    layer = model.base_model.model[0]
    layer.lora_A["one"].weight.data, layer.lora_B["one"].weight.data = a.to(dtypes[0]), b.to(dtypes[1])
    return model, layer


def test_doras_norm_does_not_overflow_float16(device):
    model, _ = one_layer(device, torch.float16, [[300, 0]], [[300, 400]], [[0]], use_dora=True)
    x = torch.ones(1, 2, dtype=torch.float16, device=device)
    assert patched_copy(model)[0](x).item() == model(x).item() == 300


@pytest.mark.parametrize(
    ("dtype", "w"), [(torch.bfloat16, [3, 7]), (torch.float16, [33, 47]), (torch.float32, [3001, 4001])]
)
def test_doras_update_nearly_cancels_the_weight(dtype, w, device):
    model, layer = one_layer(device, dtype, [w], [[w[0], w[1] - 2**-4]], [[-1]], use_dora=True)
    layer.lora_magnitude_vector["one"].weight.data.fill_(1)
    x = torch.tensor([[0, 1]], dtype=dtype, device=device)
    assert patched_copy(model)[0](x).item() == model(x).item() == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, {"use_dora": True}, {"lora_dropout": 1e-9}], ids=str)
def test_a_float32_adapter_keeps_its_accuracy_in_training(dtype, settings, device):
    """4097 and 4096 are one number in half precision, so a rounded adapter gives 0."""
    model, _ = one_layer(device, dtype, [[0, 0]], [[4097, -4096]], [[1 + 2**-12]], **settings)
    models = patched_copy(model.train())[0], model
    x = torch.ones(16, 2, dtype=dtype, device=device)
    for m in models:
        m.base_model.model[0].lora_magnitude_vector.apply(
            lambda part: [p.data.fill_(4096) for p in part.parameters()]
        )
    got, wanted = (m(x) for m in models)
    assert wanted.all() and torch.equal(got, wanted)
    (got.sum() + wanted.sum()).backward()
    for mine, theirs in zip(*(m.parameters() for m in models), strict=True):
        torch.testing.assert_close(mine.grad, theirs.grad, rtol=1e-6, atol=0)


FLOATS = [torch.bfloat16, torch.float16, torch.float32, torch.float64]


@pytest.mark.parametrize("base", FLOATS, ids=str)
@pytest.mark.parametrize("use_dora", [False, True])
def test_every_mix_of_dtypes_that_peft_takes(base, use_dora, device):
    w, a, b, x = (torch.randn(shape, device=device) for shape in [(6, 8), (2, 8), (6, 2), (12, 8)])
    model, layer = one_layer(device, base, w, a, b, use_dora=use_dora)
    other, x = patched_copy(model)[0], x.to(base)
    mixes = [(dtype, dtype, False) for dtype in FLOATS]
    mixes += [(*pair, True) for pair in [FLOATS[2::-2], FLOATS[::2], FLOATS[:2], FLOATS[3:] * 2]]
    for first, second, autocast in mixes:
        for each in (layer, other.base_model.model[0]):
            each.lora_A["one"].weight.data, each.lora_B["one"].weight.data = a.to(first), b.to(second)
        narrowest = max(torch.finfo(dtype).eps for dtype in (base, first, *FLOATS[:autocast]))
        for rows, grad in [(2, False), (12, True)]:
            with torch.autocast(device, torch.bfloat16, enabled=autocast), torch.set_grad_enabled(grad):
                got, wanted = other(x[:rows]), model(x[:rows])
            torch.testing.assert_close(got, wanted, rtol=0, atol=8 * narrowest * wanted.abs().max().item())


@pytest.mark.parametrize("rows", [1, 12])
def test_adapters_that_cancel_are_added_before_rounding(rows, device):
    model, layer = one_layer(device, torch.bfloat16, [[1, 0]], [[1024, 0]], [[1]])
    model.add_adapter("two", config(r=1, lora_alpha=1, target_modules=["0"]))
    layer.lora_A["two"].weight.data = -layer.lora_A["one"].weight.data
    layer.lora_B["two"].weight.data = layer.lora_B["one"].weight.data
    model.base_model.set_adapter(["one", "two"])
    x = torch.ones(rows, 2, dtype=torch.bfloat16, device=device)
    with torch.no_grad():
        assert patched_copy(model)[0](x).eq(1).all() and model(x).eq(1).all()


def test_a_part_whose_class_changes(device, monkeypatch):
    model, layer = one_layer(device, torch.float32, [[1, 2]], [[1, 1]], [[4]], use_dora=True)
    other, x = patched_copy(model)[0], torch.ones(1, 2, device=device)
    for kind in (type(layer.lora_magnitude_vector["one"]), nn.Linear, type(layer)):
        before = other(x)
        with monkeypatch.context() as changed:
            plain = kind.forward
            changed.setattr(kind, "forward", lambda *args, plain=plain, **kwargs: plain(*args, **kwargs) + 1)
            torch.testing.assert_close(other(x), model(x))
            assert other(x) != before


def test_hooks_on_a_layers_parts_run(device):
    model, _ = patched_copy(adapted(llama(device), one={}))
    layer, ids, seen = model.base_model.model.model.layers[0].mlp.up_proj, tokens(2, device), []
    expected = model(input_ids=ids).logits
    for part in (layer.base_layer, layer.lora_A["one"], layer.lora_B["one"]):
        with part.register_forward_hook(lambda module, *_: seen.append(module)):
            torch.testing.assert_close(model(input_ids=ids).logits, expected, rtol=1e-4, atol=1e-4)
        assert seen.pop() is part


def test_other_layers_stay_with_peft(device):
    class Quantised(nn.Linear):
        def forward(self, x):
            return super().forward(x).round()

    model = nn.Sequential(Quantised(4, 4), nn.Conv1d(3, 3, 1)).to(device)
    model = adapted(model, one={"target_modules": ["0", "1"]})
    other, report = patched_copy(model)
    x = torch.randn(2, 3, 4, device=device)
    torch.testing.assert_close(other(x), model(x))
    assert "quantised" in report.left["base_model.model.0"] and "PEFT" in report.left["base_model.model.1"]


def test_fine_tuning_follows_the_unpatched_run(device):
    model = adapted(llama(device), one={}).train()
    curves = []
    for m, kind in [(patched_copy(model)[0], fuselet.optim.AdamW), (model, torch.optim.AdamW)]:
        optimizer = kind([p for p in m.parameters() if p.requires_grad], lr=3e-3)
        curves.append([])
        for step in range(12):
            ids = tokens(10 + step % 3, device, 2)
            loss = m(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            curves[-1].append(loss.item())
    assert curves[0] == pytest.approx(curves[1], abs=2e-3)
    assert curves[0][-1] < 0.8 * curves[0][0]
