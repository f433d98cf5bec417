import math

import pytest
import torch

import fuselet
from list_checks import (
    FLOATS,
    SHAPES,
    assert_equal,
    clones,
    launches,
    no_synchronisation,
    passes_over,
    randoms,
)


def flag(device, value=0, dtype=torch.float32):
    return torch.full((1,), value, dtype=dtype, device=device)


def reference(grad, factor):
    return grad.to(torch.promote_types(grad.dtype, torch.float32)) * factor


@pytest.mark.parametrize("as_tensor", [False, True])
def test_unscales_every_dtype_in_place_in_one_pass(device, as_tensor):
    grads, found_inf = randoms(device, dtypes=FLOATS), flag(device)
    expected = [reference(grad, 0.375).to(grad.dtype) for grad in grads]
    versions = [grad._version for grad in grads]
    with launches() as stages:
        fuselet.unscale(grads, flag(device, 0.375) if as_tensor else 0.375, found_inf)
    assert_equal(grads, expected)
    assert found_inf == 0
    assert passes_over(stages, grads) == 1
    assert all(grad._version > version for grad, version in zip(grads, versions))


def test_unscales_into_masters_and_leaves_the_gradients(device):
    grads = randoms(device, dtypes=FLOATS)
    before, out, found_inf = (
        clones(grads),
        [torch.full(s, math.nan, device=device) for s in SHAPES],
        flag(device),
    )
    with launches():
        fuselet.unscale(grads, 0.1, found_inf, out=out)
    assert_equal(out, [reference(grad, 0.1).float() for grad in before])
    assert_equal(grads, before)
    assert found_inf == 0


@pytest.mark.parametrize("flag_dtype", [torch.float32, torch.int32])
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan])
def test_a_non_finite_value_anywhere_sets_the_flag(device, bad, flag_dtype):
    for victim in range(len(SHAPES)):
        for position in (0, -1):
            grads, found_inf = randoms(device, dtypes=FLOATS), flag(device, dtype=flag_dtype)
            grads[victim].view(-1)[position] = bad
            fuselet.unscale(grads, 0.0, found_inf)
            assert found_inf == 1


@pytest.mark.parametrize(
    ("values", "dtype", "factor"), [([3e38, 1], torch.float32, 4), ([40000, 1], torch.float16, 2)]
)
def test_a_result_that_overflows_sets_the_flag(device, values, dtype, factor):
    found_inf = flag(device)
    fuselet.unscale(torch.tensor(values, dtype=dtype, device=device), factor, found_inf)
    assert found_inf == 1


def test_nothing_clears_the_flag(device):
    found_inf = flag(device, 1)
    fuselet.unscale(randoms(device), 0.5, found_inf)
    fuselet.unscale([], 0.5, found_inf)
    assert found_inf == 1


@pytest.mark.parametrize(
    ("dtype", "value", "factor", "expected"),
    [(torch.bfloat16, 1024, 2**-10, 1), (torch.float16, 32768, 2**-26, 2**-11)],
)
@pytest.mark.parametrize("shape", [(), (1,), (9,)])
def test_the_scale_is_not_rounded_to_half(device, dtype, value, factor, expected, shape):
    for inv_scale in (factor, flag(device, factor)):
        grad = torch.full(shape, value, dtype=dtype, device=device)
        fuselet.unscale(grad, inv_scale, flag(device))
        assert (grad == expected).all()


def test_empty_strided_and_sparse_gradients(device):
    base = torch.ones(6, 6, device=device)
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 4.0], (3,), device=device, check_invariants=True)
    found_inf = flag(device)
    fuselet.unscale([base[:0], base[:2, ::2], sparse, base[2:4].t()], 0.5, found_inf)
    assert base.sum() == 36 - 9
    assert sparse.to_dense().tolist() == [0, 3, 0]
    assert found_inf == 0
    base[1, 2] = math.inf
    fuselet.unscale([base[3], base[:2, ::2]], 0.5, found_inf)
    assert found_inf == 1


def test_the_host_never_waits(device):
    grads, inv_scale, found_inf = randoms(device), flag(device, 0.5), flag(device)
    fuselet.unscale(grads, inv_scale, found_inf)
    with no_synchronisation(device), launches():
        fuselet.unscale(grads, inv_scale, found_inf)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_the_last_of_more_than_two_billion_elements():
    grad, found_inf = torch.ones(2**31 + 8, dtype=torch.float16, device="cuda"), flag("cuda")
    fuselet.unscale(grad, 0.5, found_inf)
    assert found_inf == 0
    assert [extreme.item() for extreme in grad.aminmax()] == [0.5, 0.5]
    grad[-1] = math.inf
    fuselet.unscale(grad, 0.5, found_inf)
    assert found_inf == 1


BAD = {
    "out has length 1 but grads has length 2": lambda ones: {"out": [ones(3)]},
    r"out\[1\] has the shape": lambda ones: {"out": [ones(3), ones(4)]},
    r"out\[0\] has the device meta": lambda ones: {"out": [ones(3).to("meta"), ones(2, 2)]},
    r"out\[1\] is torch.float16 but must be float32": lambda ones: {"out": [ones(3), ones(2, 2).half()]},
    r"grads\[1\] is torch.int64": lambda ones: {"grads": [ones(3), ones(3).long()]},
    r"grads\[1\] is NoneType but must be a tensor": lambda ones: {"grads": [ones(3), None]},
    r"grads\[1\] is on the device meta": lambda ones: {"grads": [ones(3), ones(3).to("meta")]},
    "found_inf is torch.bool": lambda ones: {"found_inf": ones(1).bool()},
    "found_inf has 2 elements": lambda ones: {"found_inf": ones(2)},
    "inv_scale has 2 elements": lambda ones: {"inv_scale": ones(2)},
    "inv_scale is str": lambda ones: {"inv_scale": "2"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_arguments_are_refused_before_anything_is_written(device, message):
    def ones(*shape):
        return torch.ones(shape, device=device)

    arguments = {"grads": [ones(3), ones(2, 2)], "inv_scale": 0.5, "found_inf": flag(device)} | BAD[message](
        ones
    )
    with pytest.raises((TypeError, ValueError), match=f"unscale: {message}"):
        fuselet.unscale(**arguments)
    for x in [*arguments["grads"], *arguments.get("out", [])]:
        assert x is None or x.is_meta or (x == 1).all()


def unwritable(kind, device):
    with torch.inference_mode(kind == "inference"):
        x = torch.ones(4, device=device)
    if kind == "storage":
        x.untyped_storage().resize_(4)
    return x[:1].expand(4) if kind == "share memory" else x


@pytest.mark.parametrize("kind", ["share memory", "inference", "storage"])
def test_every_tensor_is_checked_before_one_is_written(device, kind):
    good, bad, ones = (
        torch.ones(4, device=device),
        unwritable(kind, device),
        [torch.ones(4, device=device)] * 2,
    )
    for grads, out in [([good, bad], None), (ones, [good, bad])] * 2:
        with pytest.raises(RuntimeError, match=kind):
            fuselet.unscale(grads, 0.5, flag(device), out=out)
    with torch.inference_mode():
        frozen = flag(device)
    with pytest.raises(RuntimeError, match="found_inf"):
        fuselet.unscale([good], 0.5, frozen)
    assert good.tolist() == [1] * 4
