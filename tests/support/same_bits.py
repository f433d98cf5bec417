import numpy as np


def assert_same_bits(got, expected, operands=()):
    """For NumPy arrays. Any NaN matches any other."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    same = (got == expected) & (np.signbit(got) == np.signbit(expected)) | (got != got) & (
        expected != expected
    )
    for i in np.flatnonzero(~same)[:1]:
        raise AssertionError(f"{[x[i] for x in operands]} gave {got[i]!r}, not {expected[i]!r}")
