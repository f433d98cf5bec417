import pytest
import torch

import cases
import fuselet
import loss_cases
from checks import assert_call_matches, assert_matches_eager, copy_arguments

CASES = cases.CASES | loss_cases.CASES
SEQUENCES = cases.SEQUENCES | loss_cases.SEQUENCES
RAISES = cases.RAISES | loss_cases.RAISES

EXACT = ("round_", "div_", "int_", "bool_", "zero_", "rng_")

# Outputs without elements need no kernel.
NO_KERNEL = {"empty_broadcast_with_one"}

# A tensor whose sign lives in a flag may be left to torch, and so may a sort.
MAY_USE_TORCH = {"stride_lazy_negation_flag", "sample_top_p_on_boundary"}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom", "ignore::fuselet.errors.FallbackWarning")
@pytest.mark.parametrize("name", CASES)
def test_case_matches_eager(name, device):
    if name == "div_int_min_by_minus_one" and torch.__version__ < "2.13":
        pytest.skip("older torch's own division kills the process")
    fn, build = CASES[name]
    assert_matches_eager(
        fn,
        *build(),
        device=device,
        exact=name.startswith(EXACT),
        strict=name not in MAY_USE_TORCH,
        kernels=0 if name in NO_KERNEL else None,
    )


@pytest.mark.parametrize("name", SEQUENCES)
def test_each_call_of_a_sequence_matches_eager(name, device):
    fn, build = SEQUENCES[name]
    fused = fuselet.fuse(fn, strict=True)
    for args in build() * 2:
        assert_call_matches(fused, fn, args, device=device, exact=name in cases.SEQUENCES)


@pytest.mark.parametrize("name", RAISES)
def test_what_eager_refuses_is_refused_alike(name, device):
    if (name, device) == ("integer_division_by_zero", "cuda"):
        pytest.skip("on CUDA an error that depends on data gives a value, not a synchronisation")
    if name in loss_cases.RAISES and device == "cuda":
        pytest.skip("a device-side assertion ends the process")
    fn, build = RAISES[name]
    with pytest.raises((RuntimeError, IndexError)) as eager:
        fn(*copy_arguments(build(), device))
    fused = fuselet.fuse(fn)
    for _ in range(2):
        with pytest.raises(eager.type) as caught:
            fused(*copy_arguments(build(), device))
        assert caught.type is eager.type
