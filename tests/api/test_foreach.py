import contextlib
import copy
import math
import sys
import threading

import pytest
import torch

import fuselet
import list_emulator
from fuselet import config
from fuselet.runtime.lists import native
from fuselet.runtime.lists.launches import Queue
from fuselet.runtime.lists.walking import Walker
from list_checks import FLOATS, SHAPES, assert_equal, clones, launches, parameters, passes_over, randoms

DECAY = 0.5


def lion(p, g, m, lr, betas=(0.9, 0.99), *, decay=0.1):
    p.mul_(1 - lr * decay).sub_((m * betas[0] + g * (1 - betas[0])).sign() * lr)
    m.mul_(betas[1]).add_(g * (1 - betas[1]))


def statistics(x):
    return x.sum(), x.mean(), x.abs().amax(), (x > 0).sum(), (x > 3).any(), x.var(), x.norm()


def lars(p, g, step):
    step += 1
    g = g - g.mean()
    p -= g * (p.norm() / g.norm() / step)
    return g


def in_a_loop(fn, *args, **kwargs):
    length = len(next(arg for arg in args if isinstance(arg, list)))
    rows = [fn(*(arg[n] if isinstance(arg, list) else arg for arg in args), **kwargs) for n in range(length)]
    return None if rows[0] is None else tuple(map(list, zip(*rows))) if isinstance(rows[0], tuple) else rows


def check(fn, *args, loops=False, compare=assert_equal, **kwargs):
    """Three calls: one that traces, one that finds a route, and one that follows it."""
    listed, expected_args = fuselet.foreach(fn, strict=not loops), copy.deepcopy(args)
    for _ in range(3):
        with launches(loops=loops) as stages:
            result = listed(*args, **kwargs)
        compare((result, args), (in_a_loop(fn, *expected_args, **kwargs), expected_args))
    return stages


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=2e-4, equal_nan=True)


@pytest.fixture(params=["cpu", "python walker", "emulated gpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def place(request, monkeypatch):
    """A device, under each way in which lists are walked and run."""
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    if request.param == "python walker":
        monkeypatch.setattr(native, "_loaded", Walker())
    with list_emulator.emulated() if request.param == "emulated gpu" else contextlib.nullcontext():
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("reduces", [False, True])
def test_huge_lists_are_written_whole_at_any_alignment(device, reduces):
    def convert(x, wide, narrow):
        wide.copy_(x)
        narrow.copy_(x)
        return x.amax() if reduces else None

    spans = [(0, 1 << 24), (0, 20003), (1, 20003), (8, 16384), (0, 5)]
    xs = [torch.randint(9, (length,), device=device, dtype=torch.uint8) for _, length in spans]
    frames = [
        [torch.full((length + 32,), -1, device=device, dtype=dtype) for _, length in spans]
        for dtype in (torch.float32, torch.bfloat16)
    ]
    outs = [[x[start : start + length] for x, (start, length) in zip(each, spans)] for each in frames]
    with launches():
        fuselet.foreach(convert, strict=True)(xs, *outs)
    for each, written in zip(frames, outs):
        for frame, out, x in zip(each, written, xs):
            assert torch.equal(out, x.to(out.dtype))
            assert (frame == -1).sum() == 32


def test_an_optimizer_is_one_pass_with_eagers_bits(place):
    p, g, m = (
        randoms(place, [*SHAPES, (), (1, 1), (0, 3)], [torch.float32, torch.float64]) for _ in range(3)
    )
    assert passes_over(check(lion, p, g, m, 0.01, decay=0.3), p) == 1


def test_outputs_have_eagers_dtypes_and_strides(place):
    dtypes = [*FLOATS, torch.int32, torch.bool]
    xs = [*randoms(place, dtypes=dtypes), torch.randn(2, 3, 4, 5, device=place).permute(2, 0, 3, 1)]
    check(lambda x, y: (x * y + 2, x > 0), xs, clones(xs))
    assert [y.stride() for y in fuselet.foreach(lambda x: x * 2)(xs)] == [x.stride() for x in xs]


def test_reductions_share_one_pass(place):
    xs = randoms(place, dtypes=[torch.float32, torch.float64])
    check(statistics, xs, compare=close)
    assert passes_over(check(lambda x: (x.sum(), x.amax()), xs, compare=close), xs) == 1
    check(
        lambda x: (x.sum(), x.all(), x.prod()), randoms(place, [(0,), (3,), (), (2, 0), (1,)]), compare=close
    )


def test_reductions_feed_updates(place):
    p, g = randoms(place), randoms(place)
    check(lars, p, g, [torch.full((), float(n), device=place) for n in range(len(p))], compare=close)


def test_a_first_element_is_read_before_it_is_overwritten(place):
    def rebase(x, y):
        first, doubled = x.flatten()[0].clone(), (x * 2).flatten()[0]
        y.sub_(y.flatten()[0].clone())
        x.add_(doubled)
        return first + x.amax()

    check(rebase, randoms(place), randoms(place))
    xs = randoms(place)
    check(lambda x: x - x.flatten()[0], xs)
    assert passes_over(check(lambda x: x.var(), xs, compare=close), xs) == 1
    check(lambda x: x - x.flatten()[1], xs, loops=True)
    check(lambda x: x[:2].amax(), xs, loops=True)


def test_more_items_than_one_table_takes(place, monkeypatch):
    monkeypatch.setattr(Queue, "capacity", lambda *_: 4)
    p, g = (randoms(place, [(n,) for n in (9000, *range(2, 10), 20000)]) for _ in range(2))
    stages = check(lars, p, g, [torch.ones((), device=place) for _ in p], compare=close)
    assert len({elements for _, elements in stages}) == 3


def test_a_sum_has_the_same_bits_wherever_its_tensor_is(place):
    total = fuselet.foreach(lambda x: (x * x).sum(), strict=True)
    xs = randoms(place, [(50_001,), (8193,), (7,)])
    shifted = [torch.cat([x[:1], x])[1:] for x in xs]
    threads = torch.get_num_threads()
    try:
        alone = [total([x])[0] for x in xs]
        torch.set_num_threads(3)
        assert_equal(total([*xs, *shifted] * 3), alone * 6)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_no_length_or_alignment_writes_outside_its_tensor(place, dtype):
    memory, expected = (torch.zeros(60_000, dtype=dtype, device=place) for _ in range(2))
    views, start = [], 1
    for length in [*range(2, 35), 1023, 8191, 8193, 16387]:
        views.append(memory[start : start + length])
        expected[start : start + length] = 1
        start += length + 3
    with launches():
        fuselet.foreach(lambda x: x.add_(1))(views)
    assert_equal(memory, expected)


def test_it_compiles_once_whatever_the_lists(device):
    listed = fuselet.foreach(lambda x, y, scale: x.mul_(scale).add_(y).sum(), strict=True)
    listed(randoms(device, [(9,)]), randoms(device, [(9,)]), 0.5)
    before = fuselet.stats()
    for count in (2, 9, 300):
        shapes = (SHAPES * 34)[:count]
        listed(randoms(device, shapes), randoms(device, shapes), count / 7)
    after = fuselet.stats()
    assert (after.compiled, after.loaded) == (before.compiled, before.loaded)


def test_ten_thousand_tensors_take_no_python_each(device):
    if not config.native_launcher():
        pytest.skip("FUSELET_LAUNCHER asks for Python")
    listed = fuselet.foreach(lambda x, y: x.add_(y).sum(), strict=True)
    xs, ys = (list(torch.ones(35_000, device=device).split([2, 5] * 5000)) for _ in range(2))
    for _ in range(2):
        listed(xs, ys)
    events = []
    sys.setprofile(lambda *event: events.append(event[1]))
    try:
        sums = listed(xs, ys)
    finally:
        sys.setprofile(None)
    assert torch.stack(sums).tolist() == [8, 20] * 5000
    assert len(events) < 2000


def test_a_function_may_look_at_rank_and_size(place):
    def fn(x, threshold):
        if x.ndim > 1:
            x.mul_(0.5 / x.shape[0])
        if x.numel() > threshold:
            x.neg_()

    xs = randoms(place, [(4,), (2, 3), (9,), (4, 3), (5,), (2, 3)])
    listed, expected = fuselet.foreach(fn, strict=True), clones(xs)
    for threshold in (3, 3, 4, 4, 8, 100, 100, 4):
        listed(xs, threshold)
        in_a_loop(fn, expected, threshold)
        assert_equal(xs, expected)


def test_lists_of_numbers_and_nones_go_in_step(place):
    def fn(x, y, rate):
        return x * rate if y is None or rate < 0 else x * (1 - rate) + y

    xs, ys = randoms(place, [(5,)] * 4), [None, *randoms(place, [(5,)] * 3)]
    listed = fuselet.foreach(fn, strict=True)
    for rates in ([0.1, 0.2, 0.3, 0.4], [0.5, 0.6, 0.7, 0.8], [0.5, 0.6, -0.7, 0.8]):
        assert_equal(listed(xs, ys, rate=rates), in_a_loop(fn, xs, ys, rates))


def test_it_is_never_stale(device, monkeypatch):
    shift, op, xs = torch.tensor(1.0, device=device), torch.neg, randoms(device)

    def fn(x):
        return op(x) * DECAY + shift * getattr(x, "weight", 1)

    listed = fuselet.foreach(fn, strict=True)
    for change in range(6):
        for _ in range(2):
            assert_equal(listed(xs), in_a_loop(fn, xs))
        monkeypatch.setitem(globals(), "DECAY", change / 8)
        shift, op = shift.add_(1) if change % 2 else shift * 2, torch.abs if change == 3 else op
        xs[change].weight = 2.0 * change


def test_one_tensor_in_two_lists_for_only_some_items(device):
    xs, ys = randoms(device, [(5,)] * 3), randoms(device, [(5,)] * 3)
    listed = fuselet.foreach(lambda x, y: x - y)
    for others in (xs, xs, [xs[0], *ys[1:]], ys):
        assert_equal(listed(xs, others), in_a_loop(torch.sub, xs, others))


@pytest.mark.filterwarnings("ignore::fuselet.FallbackWarning")
def test_a_function_may_single_out_one_tensor(device):
    xs = randoms(device, [(5,)] * 3)
    special = xs[1]

    def fn(x):
        return x * 3 if x is special else x * 2

    listed = fuselet.foreach(fn, strict=True)
    for _ in range(3):
        assert_equal(listed(xs), in_a_loop(fn, xs))
    rates = {id(x): n + 0.5 for n, x in enumerate(xs)}
    with pytest.raises(fuselet.NotFusable, match="takes the id"):
        fuselet.foreach(lambda x: x * rates[id(x)], strict=True)(xs)
    assert_equal(fuselet.foreach(lambda x: x * rates[id(x)])(xs), [x * rates[id(x)] for x in xs])


def test_written_tensors_are_returned_with_new_versions(device):
    params, ys = parameters(randoms(device)), randoms(device)
    listed, loss = fuselet.foreach(lambda p, y: p.add_(y), strict=True), (params[-1] ** 2).sum()
    for _ in range(3):
        versions = [p._version for p in params]
        with torch.no_grad():
            assert all(a is b for a, b in zip(listed(params, ys), params, strict=True))
        assert all(p._version > version for p, version in zip(params, versions))
    assert not any(y._version for y in ys)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        fuselet.foreach(lambda p, y: p.add_(y))(params, ys)


def test_a_write_to_data_keeps_the_version(device):
    @fuselet.foreach(strict=True)
    def descend(p, g):
        p.data.add_(g, alpha=-2)

    values, grads = randoms(device), randoms(device)
    params = parameters(values)
    for _ in range(3):
        descend(params, grads)
        values = [value - 2 * grad for value, grad in zip(values, grads)]
    assert_equal(params, values)
    assert not any(p._version for p in params)


def test_only_strided_items_run_on_their_own(place):
    def lists():
        base = torch.arange(200.0, device=place).view(20, 10)
        xs = [base[:2], base[2:6, ::2], base[6:8].t(), base[8:10].t(), base[10]]
        return xs, [
            torch.ones_like(xs[0]),
            *(torch.randn(x.shape, device=place) for x in xs[1:3]),
            xs[2] * 2,
            xs[4] + 1,
        ]

    stages = check(lambda x, y: (x.add_(y), x * y), *lists(), loops=True)
    assert sum(elements for _, elements in stages) == 20 + 20 + 10


@pytest.mark.parametrize(
    "views",
    [
        lambda x: ([x[:4], x[:4]], [x[4:8], x[8:]]),
        lambda x: ([x[:4], x[2:6]], [x[8:], x[8:]]),
        lambda x: ([x[:4], x[4:8]], [x[8:], x[:4]]),
        lambda x: ([x[:4], x[4:8]], [x[4:8], x[8:]]),
        lambda x: ([x[:4], x[4:8]], [x[8:], x[4:8]]),
        lambda x: ([x[:4], x[4:8]], x[1]),
    ],
)
def test_overlapping_items_run_in_order(place, views):
    def fn(x, y):
        x.copy_(x * y + 1)

    listed, actual, expected = fuselet.foreach(fn), *(torch.arange(12.0, device=place) for _ in range(2))
    apart = [[x.clone() for x in each] if isinstance(each, list) else each.clone() for each in views(actual)]
    for _ in range(2):
        listed(*views(actual))
        in_a_loop(fn, *views(expected))
        assert_equal(actual, expected)
        with launches():
            listed(*apart)


def test_overlaps_are_found_among_many_shuffled_tensors(device):
    listed, memory = fuselet.foreach(lambda x: x.mul_(2)), torch.ones(2001, device=device)
    for round_ in range(1, 5):
        views = [memory[2 * n : 2 * n + 2] for n in torch.randperm(1000).tolist()]
        with launches():
            listed(views)
        assert (memory[:-1] == 2**round_).all()
    with launches(loops=True):
        listed([*views[:500], memory[1999:], *views[500:]])
    assert memory[-3:].tolist() == [32, 64, 2]


LOOPS = {
    "broadcasts, slices or reduces along": lambda x, s: x.softmax(-1),
    "where elements lie": lambda x, s: x.flip(0),
    "all items share": lambda x, s: s.add_(x.sum()) * 1,
    "through a view": lambda x, s: x.t().copy_(x * 2) * 1,
    "would run in torch": lambda x, s: x.inverse(),
    "not one region": lambda x, s: x + torch.rand_like(x) * 0,
    "returns something other": lambda x, s: (x * 2, x.numel()),
}


@pytest.mark.parametrize("reason", LOOPS)
def test_what_is_not_list_kernels_loops_or_is_refused(device, reason):
    args = randoms(device, [(3, 3), (4, 4), (2, 2)]), torch.zeros((), device=device)
    check(LOOPS[reason], *args, loops=True, compare=close)
    before = copy.deepcopy(args)
    with pytest.raises(fuselet.NotFusable, match=reason):
        fuselet.foreach(LOOPS[reason], strict=True)(*args)
    assert_equal(args, before)


def test_only_some_ranks_need_the_loop(device):
    def fn(x, total):
        x.add_(total)
        if x.ndim == 2:
            total += (x @ x).sum()

    check(fn, randoms(device, [(3,), (2, 2), (4,)]), torch.ones((), device=device), loops=True, compare=close)


@pytest.mark.filterwarnings("ignore::fuselet.FallbackWarning")
def test_python_effects_happen_once_for_each_item(device):
    seen, xs = [], randoms(device)
    listed = fuselet.foreach(lambda x: seen.append(x.add_(1) * 2))
    expected = [(x + 1) * 2 for x in xs]
    listed(xs)
    assert_equal(seen, expected)
    listed(xs)
    assert len(seen) == 2 * len(xs)


def test_gradients_flow(device):
    params = parameters(randoms(device))
    sum(fuselet.foreach(lambda p: (p * p).sum())(params)).backward()
    assert_equal([p.grad for p in params], [2 * p for p in params])


def test_kinds_of_lists_and_results(device):
    xs = randoms(device, [(3,), (4,)])
    listed = fuselet.foreach(lambda x, dims=(): {"twice": x * 2, "nothing": None}, strict=True)
    assert listed([]) == []
    with torch.no_grad():
        for given in (tuple(xs), iter(xs), dict(enumerate(xs)).values(), torch.nn.ParameterList(xs)):
            assert_equal(listed(x=given, dims=(0, 1)), {"twice": [x * 2 for x in xs], "nothing": None})
    assert listed([]) == {"twice": [], "nothing": None}


def test_inside_fuse_compile_and_inference_mode(device):
    listed, xs = fuselet.foreach(lambda x, k: x * k + DECAY), randoms(device, [(3,), (4, 2)])
    expected = [x * 3 + DECAY for x in xs]
    fused = fuselet.fuse(lambda xs: listed(xs, 3), strict=True)
    for _ in range(2):
        assert_equal(fused(xs), expected)
        with torch.inference_mode(), launches():
            assert_equal(fuselet.foreach(lambda x: x.mul_(3).add_(DECAY))(clones(xs)), expected)
    assert_equal(torch.compile(lambda xs: listed(xs, 3), backend="eager", fullgraph=True)(xs), expected)


def test_threads_share_one_function(device):
    listed, failures = fuselet.foreach(lambda x, k: x.add_(k).sum()), []

    def work(k):
        xs = [torch.zeros(n, device=device) for n in (5, 40_000)]
        for step in range(1, 30):
            if torch.stack(listed(xs, k)).tolist() != [5 * k * step, 40_000 * k * step]:
                failures.append((k, step))

    threads = [threading.Thread(target=work, args=(k,)) for k in (1, 2, 3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


BAD = {
    "argument 1 has length 1 but argument 0 has length 2": lambda ones: [ones(3)],
    r"item 1 of argument 1 has the shape \(4,\) but that of argument 0 has \(2, 2\)": lambda ones: [
        ones(3),
        ones(4),
    ],
    "item 1 of argument 1 has the device meta": lambda ones: [ones(3), ones(2, 2).to("meta")],
}


@pytest.mark.parametrize("message", BAD)
def test_unequal_lists_are_refused_before_anything_is_written(device, message):
    def ones(*shape):
        return torch.ones(shape, device=device)

    listed, xs = fuselet.foreach(lambda x, y: x.add_(y)), [ones(3), ones(2, 2)]
    listed(clones(xs), xs)
    with pytest.raises(ValueError, match=message):
        listed(xs, BAD[message](ones))
    assert all((x == 1).all() for x in xs)


def test_other_misuse(device):
    with pytest.raises(TypeError, match="must be callable"):
        fuselet.foreach(math.pi)
    listed, xs = fuselet.foreach(lambda x: x * 2), randoms(device, [(64,), (64,)])
    with pytest.raises(TypeError, match="needs at least one"):
        listed(xs[0])
    listed(xs)
    xs[1].untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage"):
        listed(xs)
