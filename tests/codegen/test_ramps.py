import numpy as np
import pytest

from fuselet.codegen.elementwise import apply
from fuselet.codegen.ramps import Ramp
from lanes import run

LANES = 16
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@pytest.mark.parametrize("step", [1, -1, 4])
@pytest.mark.parametrize("op", COMPARISONS)
def test_a_ramp_compares_as_its_lanes_do(op, step):
    far = [-(2**63), -(2**32), 2**32, 2**40 + 3, 2**63 - 1]
    firsts, limits = (each.reshape(-1, 1) for each in np.meshgrid([-5, 0, 7, 2**40], [*range(-70, 70), *far]))
    indices, limits = (firsts + step * np.arange(LANES)).ravel(), limits.repeat(LANES)

    def compare(x, limit):
        return apply(op, Ramp(x, x.lane(0), step), limit.lane(0))

    assert np.array_equal(run(compare, indices, limits, lanes=LANES), COMPARISONS[op](indices, limits))
