"""Every row of the op table has its other pieces: code, a derivative, a meaning in torch, and a use."""

import contextlib
import re
from pathlib import Path

import pytest

import fuselet
from fuselet.capture.gradients.evaluation import torch_function
from fuselet.codegen import elementwise
from fuselet.codegen.builder import Module
from fuselet.ir import ops
from fuselet.ir.dtypes import bool_, float32, int64
from fuselet.ir.graph import const

every_op = pytest.mark.parametrize("op", ops.ELEMENTWISE.values(), ids=repr)
RANDOM = ("random_bits", "random_uniform")


def operand_dtypes(op):
    """Those for which there is code."""
    found = []
    for dtype in [int64] if op.name in RANDOM else [float32, int64]:
        dtypes, fn = [bool_] * op.conditions + [dtype] * (op.arity - op.conditions), Module().function("f")
        with contextlib.suppress(TypeError):
            assert elementwise.apply(op.name, *map(fn.parameter, dtypes)).dtype is op.result_dtype(dtypes)
            found.append(dtypes)
    return found


@every_op
def test_it_has_code(op):
    assert operand_dtypes(op), f"{op} has no code in codegen/elementwise.py"


@every_op
def test_from_floats_to_floats_it_has_a_derivative(op):
    for dtypes in operand_dtypes(op):
        y = const(1, dtypes[0]).apply(op.name, *(const(1, dtype) for dtype in dtypes[1:]))
        if y.dtype is dtypes[-1] is float32:
            assert op.derivative, f"{op} has no derivative in ir/ops.py"
            assert len(op.derivative(const(1, float32), y, *y.args)) == op.arity


@pytest.mark.parametrize("op", [op for op in ops.ELEMENTWISE.values() if op.name not in RANDOM], ids=repr)
def test_it_has_a_meaning_in_torch(op):
    try:
        torch_function(op)
    except AttributeError:
        pytest.fail(f"{op} needs a torch_name in ir/ops.py")


@every_op
def test_a_rule_or_a_pass_makes_it(op):
    root = Path(fuselet.__file__).parent
    sources = [*root.glob("capture/rules/**/*.py"), *root.glob("passes/*.py"), root / "ir/graph.py"]
    stem = op.name.removesuffix("_div")  # those two are named after torch's rounding modes
    named = re.compile(rf'"(\w+ )*{stem}( \w+)*"')
    assert any(named.search(path.read_text()) for path in sources), f"{op} has no rule in capture/rules/"
