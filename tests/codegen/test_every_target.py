"""Each op compiles for each back end with no call into a library, since none is linked."""

import re
import shutil
import subprocess

import llvmlite.binding as llvm
import pytest

from fuselet.codegen import halves
from fuselet.codegen.builder import Module
from fuselet.codegen.elementwise import apply, convert
from fuselet.ir.dtypes import TENSOR_DTYPES, bfloat16, float16, float32, float64, int8, int64, uint16
from fuselet.ir.ops import ELEMENTWISE
from lanes import map_module

NVPTX = "nvptx64-nvidia-cuda"
TARGETS = {
    "skylake-avx512": ("x86_64-linux-gnu", {"avx512", "avx2"}, 16),
    "haswell": ("x86_64-linux-gnu", {"avx2"}, 8),
    "cortex-a72": ("aarch64-linux-gnu", {"neon"}, 4),
    "sm_70": (NVPTX, {"cuda", "sm_70"}, 1),
    "sm_80": (NVPTX, {"cuda", "sm_70", "sm_80"}, 1),
    "sm_90": (NVPTX, {"cuda", "sm_70", "sm_80", "sm_90"}, 2),
}
INTEGER_ONLY = {"not", "and", "or", "xor", "shl", "shr", "gcd", "random_bits", "random_uniform"}
INTEGER_TOO = {"floor_div", "remainder", "pow", "maximum"}


def assemble(module, cpu):
    triple = TARGETS[cpu][0]
    parsed = llvm.parse_assembly(str(module))
    parsed.triple = triple
    parsed.verify()
    features = "+ptx78" if triple == NVPTX else ""
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, codemodel="small")
    return machine.emit_assembly(parsed)


def half_arithmetic(raw, dtype):
    x = halves.widen(raw, dtype)
    product = halves.round_to(apply("mul", apply("neg", x), x), dtype)
    return halves.narrow(apply("add", product, x), dtype)


def everything(cpu):
    """One function that loads operands for each op and cast, and stores every result."""
    triple, features, lanes = TARGETS[cpu]
    module = Module(frozenset(features), table_space=int(triple == NVPTX))
    fn = module.function("everything", prefix="ptx_kernel" if triple == NVPTX else "")
    memory = fn.pointer_parameter(int64)

    def load(dtype, count=1):
        return [(memory.to(dtype) + i * lanes).load(lanes) for i in range(count)]

    def store(value):
        nonlocal memory
        memory += lanes
        value = value.cast(int8) if value.dtype.kind == "bool" else value
        memory.to(value.dtype).store(value)

    for op in sorted(set(ELEMENTWISE) - {"where"}):
        types = [] if op in INTEGER_ONLY else [float32, float64]
        for dtype in types + [int64] * (op in INTEGER_ONLY | INTEGER_TOO) + [int8] * (op in INTEGER_TOO):
            store(apply(op, *load(dtype, ELEMENTWISE[op].arity)))
    for source in (float32, float64, int64):
        for target in TENSOR_DTYPES:
            store(convert(*load(source), source, target))
    for dtype in (float16, bfloat16):
        store(half_arithmetic(*load(uint16), dtype))
    fn.finish()
    return module


@pytest.mark.parametrize("cpu", TARGETS)
def test_no_library_calls(cpu, tmp_path):
    module = everything(cpu)
    text = assemble(module, cpu)
    if TARGETS[cpu][0] != NVPTX:
        called = set(re.findall(r"^\s+(?:callq|bl)\s+(\w+)", text, re.MULTILINE))
        assert called == set(module.functions) - {"everything"}
        return
    assert ".extern" not in text
    # ptxas may contract a multiply and an add unless they name their rounding.
    assert not re.findall(r"\b(?:add|sub|mul)\.b?f(?:16|32|64)", text)
    if ptxas := shutil.which("ptxas"):
        (tmp_path / "k.ptx").write_text(text)
        subprocess.run([ptxas, "-O0", "-arch=sm_90", "k.ptx", "-o", "k.cubin"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(("dtype", "name"), [(float16, "f16x2"), (bfloat16, "bf16x2")])
def test_half_arithmetic_stays_packed_on_cuda(dtype, name):
    module, _ = map_module(
        lambda raw: half_arithmetic(raw, dtype), [uint16], 8, frozenset(TARGETS["sm_90"][1])
    )
    text = assemble(module, "sm_90")
    assert (text.count(f"mul.rn.{name}"), text.count(".f32")) == (4, 0)
