import random

import pytest

import random_layers
import random_programs

hypothesis = pytest.importorskip("hypothesis")


def test_random_programs_match_eager(device):
    @hypothesis.settings(
        max_examples=200,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(hypothesis.strategies.randoms(use_true_random=False))
    def matches(rng):
        program = random_programs.generate(rng)
        hypothesis.note(str(program))
        random_programs.check(program, device)

    matches()


@pytest.mark.parametrize("seed", range(100, 112))
def test_random_layers_are_as_accurate_as_eager(seed, device):
    random_layers.check(random_layers.generate(random.Random(seed)), device)
