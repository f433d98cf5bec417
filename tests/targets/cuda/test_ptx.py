"""What the CUDA target generates, checked with NVIDIA's assembler and no GPU."""

import importlib.util
import re
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fuselet
from fuselet import compiler
from fuselet.runtime.lists.launches import Queue
from fuselet.targets.cuda.kernels.lists import PIECE, list_kernel
from fuselet.targets.cuda.target import CudaTarget
from packed_weights import packed
from transformer_parts import feed_forward, low_then_high

ARCHITECTURES = ["sm_70", "sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    """Assembles PTX and returns the assembler's report."""
    wheel = importlib.util.find_spec("nvidia")
    folders = wheel.submodule_search_locations if wheel else []
    found = [path for folder in folders for path in Path(folder).glob("*/bin/ptxas")]
    ptxas = found[0] if found else shutil.which("ptxas")
    assert ptxas, "these tests need ptxas: install the development dependencies"
    known = subprocess.run([ptxas, "--help"], capture_output=True, text=True, check=True).stdout
    folder = tmp_path_factory.mktemp("ptx")

    def run(ptx, target):
        # CUDA 13 reads PTX for sm_70, but makes code only for later cards.
        card = next(each for each in ARCHITECTURES[ARCHITECTURES.index(target) :] if f"'{each}'" in known)
        (folder / "kernel.ptx").write_text(ptx)
        # With -c it allots registers as the driver's linker does.
        command = [ptxas, f"-arch={card}", "-c", "-v", "kernel.ptx", "-o", "kernel.cubin"]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        assert all(int(n) <= 48 * 1024 for n in re.findall(r"(\d+) bytes smem", done.stderr))
        return done.stderr

    return run


def listings(fn, *args, target="sm_90"):
    report = fuselet.explain(fn, target=target)(*args)
    assert report.kernels and not report.torch_calls
    return [kernel.assembly for kernel in report.kernels]


def half(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def bias_gelu(x, bias):
    return F.gelu(x + bias, approximate="tanh")


def row_and_column_sums(x, y):
    scaled = x * (x * y).sum(1, keepdim=True)
    return scaled, (x * y).sum(0)


def every_type(x, k):
    return x.double().sin().sum(1), (x > 0).any(1), k.amax(1), k.to(torch.int8).amin(0), x.half() * 2


PROGRAMS = {
    "vector_map": (bias_gelu, lambda: (half(8, 64), half(64))),
    "map_with_tail": (lambda x: x.tanh(), lambda: (half(67),)),
    "odd_map": (bias_gelu, lambda: (half(8, 63), half(63))),
    "transposed_map": (lambda x, y: x + y.t(), lambda: (half(512, 640), half(640, 512))),
    "strips": (lambda x, y: x * y.exp(), lambda: (half(8, 64), half(64))),
    "padded_map": (lambda x: F.pad(x, (3, 2)).exp().sum(1), lambda: (half(8, 64),)),
    "resident_row": (lambda x: x.softmax(1), lambda: (half(3, 4096),)),
    "odd_row": (lambda x: x.softmax(1), lambda: (half(3, 77),)),
    "short_row": (lambda x: x.softmax(1), lambda: (half(30, 12),)),
    "cluster_row": (lambda x: x.softmax(1), lambda: (half(2, 40000),)),
    "looped_row": (lambda x: x.softmax(1), lambda: (half(2, 140001),)),
    "row_pieces": (lambda x: x.sum(), lambda: (half(300000),)),
    "row_with_partials": (row_and_column_sums, lambda: (torch.randn(40, 64), torch.randn(40, 64))),
    "column": (lambda x: x.softmax(0), lambda: (half(40, 64),)),
    "light_column": (lambda x: x - x.sum(0), lambda: (half(40, 64),)),
    "held_column": (lambda x: x.softmax(0), lambda: (half(1000, 512),)),
    "turned_column": (lambda x: x.T.softmax(1), lambda: (half(96, 4096),)),
    "column_pieces": (lambda x: x.sum(0), lambda: (half(2000, 8),)),
    "every_type": (every_type, lambda: (torch.randn(6, 8), torch.arange(48).view(6, 8))),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_schedule_assembles_without_spills(assemble, name):
    fn, arguments = PROGRAMS[name]
    for ptx in listings(fn, *arguments()):
        assert set(re.findall(r"(\d+) bytes spill", assemble(ptx, "sm_90"))) == {"0"}


@pytest.mark.parametrize("target", ["sm_70", "sm_80"])
def test_older_cards_have_every_instruction_that_a_schedule_uses(assemble, target):
    for fn, arguments in PROGRAMS.values():
        for ptx in listings(fn, *arguments(), target=target):
            assemble(ptx, target)


@pytest.mark.parametrize("target", ARCHITECTURES)
def test_each_architecture_assembles(assemble, target):
    def program(x, y, z):
        return (x * y).softmax(1), x.sum(0), y.half().sqrt() + 1, z.sum()

    for ptx in listings(program, half(8, 64), half(8, 64), half(40000), target=target):
        assert f".target {target}" in ptx
        assemble(ptx, target)


@pytest.mark.parametrize("name", ["vector_map", "resident_row", "light_column"])
def test_aligned_memory_moves_sixteen_bytes_at_a_time(name):
    fn, arguments = PROGRAMS[name]
    (ptx,) = listings(fn, *arguments())
    accesses = set(re.findall(r"(?:ld|st)\.global\S*", ptx))
    assert accesses and all(access.endswith((".v4.b32", ".v2.b64")) for access in accesses)


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_kernel_that_starts_early_waits_before_it_touches_memory(name):
    fn, arguments = PROGRAMS[name]
    for ptx in listings(fn, *arguments()):
        before, after = ptx[ptx.index(".entry") :].split("griddepcontrol.wait")
        assert ".global" not in before
        assert name == "every_type" or "ld.global.nc" not in after  # there, a table of constants is read


def test_the_embedding_gradient_has_room_for_all_its_loads(assemble):
    ids = torch.randint(2000, (8192,))
    for ptx in listings(lambda grad: fuselet.embedding_backward(grad, ids, 2000), half(8192, 512)):
        assert " 0 bytes spill stores" in assemble(ptx, "sm_90")


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda x: x * 2, [(2,), (64,), (1001,), (70000,)]),
        (lambda x: x.softmax(1), [(2, 24), (1000, 64), (3, 768), (5, 4096)]),
        (lambda x: x.softmax(1), [(2, 17), (1000, 65), (3, 4095)]),
        (lambda x: x.softmax(1), [(2, 4104), (3, 11008), (2, 16384)]),
        (lambda x: x.sum(0), [(2, 8), (37, 64), (1000, 512)]),
        (lambda x: x.sum(0), [(1025, 8), (300000, 4)]),
    ],
)
def test_other_sizes_share_the_code(fn, shapes):
    reports = [fuselet.explain(fn, target="sm_90")(torch.randn(shape)) for shape in shapes]
    assert len({tuple(kernel.source for kernel in report.kernels) for report in reports}) == 1


def test_many_outputs_fit_the_smallest_parameter_space(assemble):
    kernels = listings(lambda *xs: [x + 1 for x in xs], *(torch.randn(8 + n) for n in range(120)))
    assert len(kernels) > 1
    for ptx in kernels:
        assert ptx.count(".param .u64") * 8 <= 4096
        assemble(ptx, "sm_90")


def test_a_cat_of_many_tensors_fits_the_smallest_parameter_space():
    pieces = [torch.randn(8, 3 + n) for n in range(150)]
    for ptx in listings(lambda *xs: torch.cat(xs, 1).exp().sum(1), *pieces):
        assert ptx.count(".param .u64") * 8 <= 4096


@pytest.mark.parametrize("card", ["sm_75", "sm_80", "sm_90", "sm_120"])
def test_products_use_what_the_card_has(assemble, card):
    x, weight = torch.ones(8, 4096).bfloat16(), torch.ones(16, 4096).bfloat16()
    tall = weight.view(4096, 16)
    calls = (fuselet.matmul, x, tall), (fuselet.linear, x, weight), (fuselet.lora, x, weight, tall)
    kernels = [kernel for fn, *args in calls for kernel in fuselet.explain(fn, target=card)(*args).kernels]
    assert [kernel.name for kernel in kernels] == ["matmul", "matmul", "lora"]
    for kernel in kernels:
        assert ("mma.sync" in kernel.assembly) == (card != "sm_75")
        assert ("st.async" in kernel.assembly) == (card in ("sm_90", "sm_120"))
        assert " 0 bytes spill stores" in assemble(kernel.assembly, card)


def attention_kernels(depth, card):
    q, k, mask = half(1, 8, 1, depth), half(1, 2, 600, depth), torch.ones(1, 600, dtype=torch.bool)
    return listings(
        lambda *args: F.scaled_dot_product_attention(*args, enable_gqa=True), q, k, k + 1, mask, target=card
    )


@pytest.mark.parametrize("card", ["sm_70", "sm_80", "sm_90"])
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_attention_moves_whole_vectors_and_stays_in_registers(assemble, card, depth):
    kernels = attention_kernels(depth, card)
    assert len(kernels) == (1 if card == "sm_90" else 2) and ("mma.sync" in kernels[0]) == (card != "sm_70")
    assert re.search(r"ld\.global\S*\.v(4\.b32|2\.b64)", kernels[0])
    assert all(" 0 bytes spill stores" in assemble(ptx, card) for ptx in kernels)


def test_attention_only_peeks_at_its_mask_before_it_waits():
    before, _ = attention_kernels(64, "sm_90")[0].split("griddepcontrol.wait")
    assert "launch_dependents" in before and "prefetch.global" in before
    assert re.findall(r"(?:ld|st)\S*\.global", before) == ["ld.volatile.global"]


@pytest.mark.parametrize(("card", "version"), [(70, 11000), (80, 11000), (90, 11080)])
def test_the_oldest_drivers_take_every_family_of_kernels(assemble, monkeypatch, card, version):
    monkeypatch.setattr(
        compiler,
        "target_for",
        lambda name, real=compiler.target_for: (
            CudaTarget(card, None, version) if isinstance(name, str) else real(name)
        ),
    )
    x, w, ids = half(3, 256), half(64, 256), torch.randint(64, (300,))
    programs = [
        (feed_forward, x, x[0], w, w + 1, w.view(256, 64)),
        (fuselet.lora, x, w[:8], w.view(-1, 8)),
        (lambda x, w: F.linear(x, w), x, packed("q5_1", 32, 256)[0]),
        (lambda x, w: F.linear(x, w.to(x.dtype) * 2), x, w.to(torch.int8)),
        (lambda x: x.cumsum(1).softmax(1) + torch.rand_like(x), x),
        (lambda x: x.softmax(1).sum(0), half(2, 40000)),
        (lambda x, ids: fuselet.embedding_backward(x, ids, 64), half(300, 8), ids),
    ]
    for ptx in [
        *attention_kernels(64, "sm_70"),
        *(ptx for program in programs for ptx in listings(*program)),
    ]:
        assert f".version 7.{version % 100 // 10}\n.target sm_{card}" in ptx
        assemble(ptx, f"sm_{card}")


@pytest.mark.parametrize("rows", [1, 32])
def test_what_joins_a_product_stays_in_registers(assemble, monkeypatch, rows):
    monkeypatch.setenv("FUSELET_MATMUL_ROWS", "32")
    x, w, codes = half(rows, 512), half(4096, 512), torch.ones(4096, 16, 16, dtype=torch.uint8)
    kernels = listings(feed_forward, x, w[0], w, w + 1, w.view(512, 4096))
    kernels += listings(
        lambda x, *packed: F.linear(x, low_then_high(*packed)), x, codes, half(4096, 16, 1), x
    )
    for ptx in kernels:
        before, after = ptx.split("griddepcontrol.wait")
        assert (
            "prefetch.global" in before
            and ("mma.sync" in after or "matmul_rows" in before)
            and ".v4." in after
        )
        assert " 0 bytes spill stores" in assemble(ptx, "sm_90")


def test_few_columns_of_tall_tiles_fit_in_shared_memory(assemble):
    x = half(11, 8192)
    for ptx in listings(
        lambda x, w, codes: (x @ w, F.linear(x + 1, codes)), x, half(8192, 32), packed("q4_0", 32, 8192)[0]
    ):
        assemble(ptx, "sm_90")


@pytest.mark.parametrize("columns", [16, 4096])
def test_products_only_prefetch_before_they_wait(columns):
    def adapters(x, stack, ids):
        return fuselet.lora(x, stack, stack.view(2, 4096, 8), adapter_ids=ids)

    x, stack, ids = half(2, 4096), half(2, 8, 4096), torch.tensor([0, 1])
    for ptx in listings(fuselet.linear, x, half(columns, 4096)) + listings(adapters, x, stack, ids)[-1:]:
        before, _ = ptx.split("griddepcontrol.wait")
        assert not re.search(r"(ld|st)\.global", before)


@pytest.mark.parametrize("target", ["sm_70", "sm_90"])
def test_list_kernels_read_their_table_in_place_and_move_whole_vectors(assemble, target):
    def update(p, g, step):
        p -= g * (g.float().norm() / step.add_(1))

    machine, plans = compiler.target_for(target), []
    with mock.patch.object(Queue, "load", lambda queue, plan: plans.append(plan) or []):
        fuselet.foreach(update, strict=True)([torch.ones(9)], [half(9)], [torch.ones(())])
    (plan,) = plans
    assert [stage.over for stage in plan.stages] == ["pieces", "items", "pieces"]
    for stage in plan.stages:
        ptx = machine.assembly(list_kernel(plan._replace(piece=PIECE), stage, machine.features).kernel.emit())
        assert " 0 bytes stack frame" in assemble(ptx, target)
        assert bool(re.search(r"ld\.global(\.nc)?\.v[24]", ptx)) == (stage.over == "pieces")
