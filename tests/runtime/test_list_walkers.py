"""The native walker and its Python twin must tell the same tensors apart, and find the same overlaps."""

import itertools
import random
from array import array

import pytest
import torch

from fuselet.runtime.lists.native import NativeWalker
from fuselet.runtime.lists.walking import Walker


@pytest.fixture(params=[Walker, NativeWalker])
def walker(request):
    return request.param()


def test_a_signature_has_what_a_trace_depends_on(walker, device):
    x = torch.ones(4, 4, device=device)
    with torch.inference_mode():
        frozen = x.clone()
    deep = torch.ones([1] * 40, device=device)
    usable = [
        x,
        x.t(),
        x[:2],
        x[0],
        x[:0],
        x.half(),
        torch.nn.Parameter(x),
        x.detach().requires_grad_(),
        frozen,
        deep,
    ]
    others = [None, 1, 1.0, x.to_sparse()]
    walk = walker.walk(((*usable, *others),))
    assert len(set(walk.item_signatures())) == len(usable) + len(others)
    assert list(walk.addresses) == [*(each.data_ptr() for each in usable), *[0] * len(others)]
    assert walker.walk(((deep,), (x,)))[:2] == walker.walk(((deep.clone(),), (x + 1,)))[:2]


def test_tensors_that_kernels_cannot_read_get_no_address(walker, device):
    class Subclass(torch.Tensor):
        pass

    x, shrunk = (torch.ones(8, device=device) for _ in range(2))
    shrunk.untyped_storage().resize_(28)
    misaligned = torch.frombuffer(bytearray(17), dtype=torch.float32, offset=1)
    entries = x._neg_view(), x.as_subclass(Subclass), x.to("meta"), shrunk, misaligned
    assert not any(walker.walk((entries,)).addresses)


def test_overlaps_agree_with_a_search_of_all_pairs(walker):
    rng, answers = random.Random(0), set()
    for _ in range(300):
        spans = [(0, n, rng.randint(1, 9), rng.random() < 0.4) for n in range(rng.randint(1, 14))]
        words = array("q", itertools.chain(*spans))
        for _ in range(2):  # The second call starts from the order that the first has left.
            pool = array("q", [rng.randint(1, 200) for _ in spans])
            expected = not any(
                (a[3] or b[3]) and pool[a[1]] < pool[b[1]] + b[2] and pool[b[1]] < pool[a[1]] + a[2]
                for a, b in itertools.combinations(spans, 2)
            )
            assert walker.are_apart(words, pool) == expected
            answers.add(expected)
    assert answers == {True, False}


def test_versions_are_bumped_where_there_are_any(walker):
    base = torch.ones(4)
    with torch.inference_mode():
        frozen = torch.ones(4)
    walker.bump_versions((base[:2], frozen, base))
    assert base._version == 2
