import numpy as np
import pytest

from fuselet.codegen.random import EvenRun, random_bits, random_uniform
from lanes import HOST_FEATURES, run


def words(*numbers):
    return np.array(numbers, np.uint64).view(np.int64)


@pytest.mark.parametrize("features", [HOST_FEATURES, frozenset()], ids=["host", "plain"])
def test_known_answers_of_philox(features):
    """The test vectors of Random123, with the first word in the low half."""
    keys, counters = words(0, 0xFFFFFFFF, 0x13198A2E), words(0, 2**64 - 1, 0x85A308D3_243F6A88)
    expected = words(0x6CD10DF2_FF1DAE59, 0xAB4FD7AD_2C3F628B, 0xF62A4C12_DD7CE038)
    assert run(random_bits, keys, counters, features=features).tolist() == expected.tolist()


def test_every_bit_of_the_key_and_the_counter_matters():
    bits, zeros = words(0, *(1 << i for i in range(64))), words(*[0] * 65)
    assert len(set(run(random_bits, bits, zeros))) == 65
    assert len(set(run(random_bits, zeros, bits))) == 65


def test_uniform_is_made_of_the_bits():
    counters = np.arange(2**16)
    keys = np.full_like(counters, -12345)
    uniform = run(lambda key, counter: random_uniform(key.lane(0), counter), keys, counters)
    assert uniform.dtype == np.float32
    halves = run(random_bits, keys, counters // 2) >> counters % 2 * 32
    assert np.array_equal(uniform * 2**24, halves >> 8 & 0xFFFFFF)
    paired = run(lambda key, counter: random_uniform(key, EvenRun(counter, counter.lane(0))), keys, counters)
    assert np.array_equal(paired, uniform)
    assert abs(uniform.mean() - 0.5) < 0.005
