"""Random models, options and changes. `scripts/fuzz.py --kinds decoding` runs other seeds."""

import random

import pytest

import random_decoding


@pytest.mark.parametrize("seed", [11, 15, 17])
def test_a_patched_model_generates_as_the_unpatched_one(seed, device):
    random_decoding.check(random_decoding.generate(random.Random(seed)), device)
