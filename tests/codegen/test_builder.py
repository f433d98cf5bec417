import math

import numpy as np
import pytest

from fuselet.codegen.builder import Module
from fuselet.ir.dtypes import float32, int32, int64, uint32
from lanes import run


def test_a_variable_takes_the_value_of_the_branch_that_ran():
    def body(x):
        result = x.fn.variable(x)
        with x.fn.when(x > 1):
            result.value = x * 10
            with x.fn.when(x > 2, rarely=True):
                result.value += 1
        return result.value

    assert run(body, np.arange(4), lanes=1).tolist() == [0, 1, 20, 31]


def test_nested_loops_carry_variables_and_run_at_least_once():
    def body(n):
        total = n.fn.variable(n.like(0))
        with n.fn.loop(0, n, carry=[total]) as i:
            with n.fn.loop(0, 6, 2, carry=[total]) as j:
                total.value += i + j
        return total.value

    assert run(body, np.array([0, 1, 3]), lanes=1).tolist() == [6, 6, 27]


def test_a_loop_refuses_a_variable_that_it_does_not_carry():
    fn = Module().function("f")
    total = fn.variable(fn.constant(0))
    with pytest.raises(AssertionError, match="not carried"), fn.loop(0, 4) as i:
        total.value += i


def test_an_outlined_body_is_emitted_once():
    emitted = []

    def double(x):
        emitted.append(x)
        return x * 2

    def body(x):
        return x.fn.call_outlined("double", double, x.fn.call_outlined("double", double, x))

    assert run(body, np.arange(3)).tolist() == [0, 4, 8]
    assert len(emitted) == 1


def test_masked_lanes_are_left_alone():
    def body(x):
        scratch = x.fn.stack_array(int32, 4)
        scratch.store(x.like(-1))
        scratch.masked_store(x, x > 1)
        scratch.scatter(x * 10, x ^ 1, x.eq(1))
        return scratch.masked_load(x < 3)

    assert run(body, np.arange(4, dtype=np.int32), lanes=4).tolist() == [10, -1, 2, 0]


def test_gather_from_a_table():
    got = run(lambda i: i.fn.table("t", [0.5, 1.5], float32).gather(i, i < 2), np.array([1, 2**40, 0]))
    assert got.tolist() == [1.5, 0, 0.5]


def test_signedness_picks_the_instruction():
    x = np.int32([-8])
    assert run(lambda v: (v >> 1).cast(int64), x).tolist() == [-4]
    assert run(lambda v: (v.bitcast(uint32) >> 1).cast(int64), x).tolist() == [2**31 - 4]


def test_constants_round_to_their_type():
    got = run(lambda v: v.fn.vector([0.1, 1e39, -1e39, 1e-50], float32), np.zeros(4), lanes=4)
    assert got.tolist() == [np.float32(0.1), math.inf, -math.inf, 0]


def test_a_value_has_no_truth():
    with pytest.raises(TypeError, match="no truth"):
        bool(Module().function("f").constant(1))
