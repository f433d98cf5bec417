"""Random torch programs, and their comparison with eager. `scripts/fuzz.py` runs many of them.

An exact program uses ops whose bits eager fixes, on any dtypes. A smooth one uses any op on float64, and its
gradients are compared too. Each is called on two sets of sizes, so that a replay is checked beside a trace.
"""

import math
import random
import warnings
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import fuselet
from checks import assert_call_matches, copy_arguments, observe, strides_in_use

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float32, torch.float64]
DTYPES = [*FLOATS, torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SIZES = [0, 1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 15, 16, 17, 33, 64, 70]
CLOSE = {"rtol": 1e-7, "atol": 1e-7}
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, float("inf"), float("-inf"), float("nan")]

# a, b and c are tensors; d and e are dims; n is a small count, and k one of the program's numbers.
VIEWS = """
{a}.transpose({d}, {e}) ; {a}.unsqueeze({d}) ; {a}.squeeze({d}) ; {a}.flatten() ; {a}.flatten({d})
{a}.reshape({a}.shape[-1], -1) ; {a}.unflatten({d}, (2, -1)) ; {a}.chunk({n}, {d})[-1] ; {a}.chunk(2, {d})[0]
{a}.split({n}, {d})[0] ; {a}.unbind({d})[-1] ; {a}[{n}:] ; {a}[..., :-1] ; {a}[..., ::{n}] ; {a}[:, None, 0]
{a}[..., {a}.shape[-1] // 2 :] ; {a}.narrow({d}, 1, {a}.size({d}) - 1) ; {a}.expand_as({b})
{a}.expand({n}, *{a}.shape) ; {a}.movedim({d}, {e}) ; {a}.detach() ; {a}.contiguous() ; {a}.clone()
{a}.flip({d}) ; {a}.roll({n}, {d}) ; {a}.repeat_interleave({n}, {d}) ; F.pad({a}, ({n}, 1))
torch.cat([{a}, {b}], {d}) ; torch.cat([{a}, {a} * 2, {a}], {d}) ; torch.stack([{a}, {b}], {d})
{a}[whole:] ; {a}[..., whole - 3 : whole + {n}] ; {a}[whole - 2] ; {a}[: {b}.shape[{d}]] ; {a}.mT.clone()
{a}.reshape(whole, -1) ; {a}.split(whole, {d})[-1] ; F.pad({a}, (whole - 2, {n} - whole))
"""
COMMON = """
{a} + {b} ; {a} - {b} ; {a} * {b} ; {a} + {b} ; {a} * {b} ; {a} * {k} ; {k} - {a} ; -{a} ; {a}.abs()
{a}.square() ; {a}.relu() ; torch.where({c} > 0, {a}, {b}) ; {a}.masked_fill({b} < 0, {k})
torch.maximum({a}, {b}) + 0 ; {a}.clamp(-1, 2) + 0 ; {a}.amax({d}) + 0 ; {a}.amin(({d}, {e}), True) + 0
{a} * {a}.shape[{d}] ; {a} + torch.arange({a}.shape[-1], device={a}.device) ; torch.full_like({a}, {k})
{a}.mul_({k}) ; {a}.add_({b}) ; {a}.copy_({b}) ; {a}.neg_() ; {a}[0].zero_()
{a}[..., 1::2].mul_({b}.amax() + 0) ; {a}.masked_fill_({b} > 0, 1) ; {a}.t().sub_(1)
{a}[whole:].zero_() ; {a}[..., -whole:].copy_({b}[..., :whole]) ; {a}.detach().mul_(2)
{a}.index_select({d}, torch.tensor([0, 0], device={a}.device)) ; {a}.diagonal() ; {a}.tril()
{a}[picks({b}, len({a})) - len({a})] ; {a}[..., picks({b}, {a}.shape[-1])[..., :{n}]]
{a}.gather({d}, picks({b}, {a}.size({d}))) ; {a}.index_select({d}, picks({b}, {a}.size({d})).flatten())
{a}[picks({b}, len({a})).flatten(), ..., picks({b}, {a}.shape[-1]).flatten().flip(0)]
{a}.index_fill_({d}, picks({b}, {a}.size({d})).flatten()[:{n}], {k}) ; F.pad({a}, ({n}, 1), "reflect")
{a}.index_copy_({d}, torch.arange({b}.size({d}), device={a}.device).flip(0), {b} * 1)
{a}.scatter({d}, picks({b}, {a}.size({d})), 1) ; F.one_hot(picks({a}, {n}), {n})
"""
EXACT = """
{a} / {b} ; {a} / {k} ; {a}.sign() ; {a}.floor() ; {a}.round() ; {a}.trunc() ; {a} == {b} ; {a} < {k}
{a} >= {b} ; {a} & {b} ; {a} | {b} ; {a} ^ {b} ; ~{a} ; {a}.logical_and({b}) ; {a}.isnan() ; {a} << {n}
{a}.to({floating}) ; {a}.nan_to_num().clamp(0, 100).to({dtype}) ; {a}.bool()
{a}.nan_to_num().clamp(-9, 9).long() // {n} ; {a}.nan_to_num().clamp(-9, 9).int() % {n} ; ({a} > 0).sum({d})
({a} > {b}).any({d}, True) ; {a}.bool().all() ; {a}.argmax({d}) ; {a}.min({d})[1]
({a} > 0).float().sum(({d}, {e}), True) ; torch.bucketize({a}, torch.arange(9, device={a}.device))
({a} > 0).int().scatter_add_({d}, picks({b}, {a}.size({d})), ({b} < 0).int())
({a} > 0).to({floating}) @ ({b} < 1).to({floating}).mT + 0 ; ({a} > 0).float() @ ({b} < 1).float() + 0
F.linear(({a} > 0).half(), ({b} < 1).half().flatten(0, -2)) + 0 ; ({a} < 1).float() @ ({a} > 0).float().mT + 0
torch.einsum("...k,...k->...", ({a} > 0).bfloat16(), ({a} < 2).bfloat16()) + 0
"""
SMOOTH = """
{a}.tanh() ; {a}.sigmoid() ; {a}.sin() ; {a}.tanh().exp() ; {a}.erf() ; F.gelu({a}) ; F.silu({a})
F.softplus({a}) ; {a} / ({b}.square() + 1) ; ({a}.square() + 1).rsqrt() ; ({a}.abs() + 1).log()
({a}.abs() + 0.5) ** {k} ; {a}.lerp({b}, {k}) ; {a}.addcmul({b}, {c}) ; {a}.sum({d}) ; {a}.sum({d}, True)
{a}.sum() ; {a}.mean(({d}, {e}), True) ; {a} - {a}.mean({d}, True) ; {a}.var({d}, correction=0)
({a}.square() + 1).norm(dim={d}) ; {a}.softmax({d}) ; {a}.log_softmax({d}) ; {a}.logsumexp({d}, True)
F.layer_norm({a}, {a}.shape[-1:], eps=0.1) ; F.rms_norm({a}, {a}.shape[-2:], eps=0.1) ; {a}.tanh().prod({d})
{a} @ {b}.transpose(-1, -2) ; {a}.cumsum({d}) ; {a}.cummax({d})[0] ; {a}.tanh().cumprod({d})
{a}.detach().topk(1)[0] ; {a}.logcumsumexp({d}) ; {a}.sort({d})[0] ; {a}.tanh_()
{a}.scatter_add({d}, picks({b}, {a}.size({d})), {b}) ; F.huber_loss({a}, {b}.expand_as({a}))
{a}.index_add_({d}, picks({c}, {a}.size({d})).flatten()[: {b}.size({d})], {b}.sin())
{a}.scatter_reduce({d}, picks({b}, {a}.size({d})), {b}, "mean", include_self=False)
F.cross_entropy({a}, picks({a}[:, 0], {a}.size(1)), reduction="none") ; F.cosine_similarity({a}, {b}, {d})
"""


def picks(like, size):
    """Indices below `size`, with repeats, in the shape of `like`."""
    return (torch.arange(like.numel(), device=like.device).square() // 3 % max(size, 1)).view(like.shape)


def heads(y, keys):
    return y.unflatten(-1, (-1, keys.size(-1))).transpose(1, 2)


def templates(*tables):
    return [
        part.strip() for table in tables for line in table.splitlines() for part in line.split(" ; ") if part
    ]


@dataclass
class Program:
    source: str
    is_exact: bool
    calls: list

    def function(self):
        namespace = {"torch": torch, "F": F, "fuselet": fuselet, "picks": picks, "heads": heads}
        namespace["attend"] = F.scaled_dot_product_attention
        exec(self.source, namespace)
        return namespace["program"]

    def __str__(self):
        def show(x):
            return (
                f"{x.dtype}{list(x.shape)}/{x.stride()}{'+grad' * x.requires_grad}"
                if torch.is_tensor(x)
                else x
            )

        return "\n".join([self.source, *(str(list(map(show, args))) for args in self.calls)])


def layout(rng, shape):
    """Dense, or permuted, stepped and broadcast."""
    order = list(range(len(shape)))
    if rng.random() < 0.3:
        rng.shuffle(order)
    strides, span = [0] * len(shape), 1
    for dim in reversed(order):
        strides[dim] = span * rng.choice([1] * 12 + [2, 0])
        span = max(span, strides[dim] * shape[dim])
    offset = rng.choice([0, 0, 1, 3])
    return strides, offset, span + offset


def _values(count, dtype, is_exact, generator):
    values = torch.randn(count, dtype=torch.float64, generator=generator)
    if not dtype.is_floating_point:
        return values > 0 if dtype is torch.bool else (values * 50).long().to(dtype)
    if is_exact:
        special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), (count,), generator=generator)]
        values = torch.where(torch.rand(count, generator=generator) < 0.1, special, values * 3)
    return values.to(dtype)


def _arguments(recipe, sizes, is_exact, generator, numbers):
    tensors = []
    for dims, dtype, needs_grad, layout_seed in recipe:
        shape = [1 if dim is None else sizes[dim] for dim in dims]
        strides, offset, count = layout(random.Random(layout_seed), shape)
        x = _values(count, dtype, is_exact, generator).as_strided(shape, strides, offset)
        tensors.append(x.detach().requires_grad_(needs_grad))
    return (*tensors, *numbers)


def generate(rng):
    is_exact, ndim = rng.random() < 0.5, rng.choice([1, 2, 2, 2, 3, 3, 4])
    recipe = []
    for _ in range(rng.randint(1, 3)):
        dims = [None if rng.random() < 0.1 else dim for dim in range(rng.choice([0, 0, 0, 1, ndim]), ndim)]
        dtype = rng.choice(DTYPES) if is_exact else torch.float64
        recipe.append((dims, dtype, not is_exact and rng.random() < 0.6, rng.randrange(1000)))
    generator, calls = torch.Generator().manual_seed(rng.randrange(2**31)), []
    sizes = [rng.choice(SIZES if is_exact else SIZES[1:]) for _ in range(ndim)]
    while _room(sizes) > 20_000:
        sizes[sizes.index(max(sizes))] //= 4
    for _ in range(2):
        numbers = [rng.choice([0.5, 1.5, -2.0, 3.0, 0.1]), rng.randint(1, 4)]
        calls.append(_arguments(recipe, sizes, is_exact, generator, numbers))
        sizes = [size + rng.choice([0, 0, 2, 1]) * (size > 1) for size in sizes]

    names = [f"x{k}" for k in range(len(recipe))]
    header = f"def program({', '.join(names)}, real, whole):"
    choices = templates(VIEWS, COMMON, *[EXACT if is_exact else SMOOTH] * 2)
    lines, wanted = [], rng.randint(1, 10)
    for _ in range(3 * wanted):
        fields = {key: rng.choice(names[-2:] + names) for key in "abc"}
        fields |= {key: rng.randrange(-ndim, ndim) for key in "de"}
        fields |= {"n": rng.randint(1, 3), "k": rng.choice(["real", "whole", "2", "0.25"])}
        fields |= {"dtype": rng.choice(DTYPES), "floating": rng.choice(FLOATS)}
        line = f"    v{len(lines)} = {rng.choice(choices).format(**fields)}"
        if len(lines) < wanted and _runs(
            "\n".join([header, *lines, line, f"    return v{len(lines)}"]), calls[0], is_exact
        ):
            names.append(f"v{len(lines)}")
            lines.append(line)
    results = dict.fromkeys([names[-1], *rng.sample(names, min(len(names), rng.randint(0, 2)))])
    return Program("\n".join([header, *lines, f"    return {', '.join(results)},"]), is_exact, calls)


def _runs(source, args, is_exact):
    """Whether eager takes the program, forward and backward, and its result stays small."""
    try:
        result = Program(source, False, []).function()(*copy_arguments(args))
        if result.requires_grad:
            result.sum().backward()
    except (RuntimeError, IndexError, TypeError, ValueError):
        return False
    # Inexact programs are held to float64's tolerance, but a math function of integers is float32.
    is_comparable = is_exact or result.dtype == torch.float64 or not result.is_floating_point()
    return is_comparable and _room(result.shape) <= 100_000


def _room(sizes):
    """Without the empty dims, which a later op may reduce away."""
    return math.prod(size for size in sizes if size)


def check(program, device):
    fn = program.function()
    fused = fuselet.fuse(fn)
    options = {"exact": True} if program.is_exact else {**CLOSE, "signed_zeros": False}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        for args in (*program.calls, program.calls[0]):
            try:
                observe(fn, copy_arguments(args))
            except (RuntimeError, IndexError, ValueError):
                continue
            try:
                assert_call_matches(fused, fn, args, device=device, **options)
            except AssertionError:
                excuses = (
                    [_varies_by_device] if program.is_exact else [_spreads_gradients, _hangs_on_rounding]
                )
                if not any(excuse(fn, args, device) for excuse in (_races, *excuses)):
                    raise


def _races(fn, args, device):
    """Whether a write over its own operands is left to torch, whose threads then take no fixed order."""
    overlaps = {"a write to elements that share memory", "an operand overlaps the tensor written"}
    return device != "cpu" and bool(overlaps & {*fuselet.explain(fn)(*copy_arguments(args, device)).reasons})


def _varies_by_device(fn, args, device):
    """Whether eager lays its results out differently there, as it may when it converts dtypes."""
    here, there = (fn(*copy_arguments(args, place)) for place in ("cpu", device))
    if [x.stride() for x in here] == [x.stride() for x in there]:
        return False
    for got, values, layout in zip(fuselet.fuse(fn)(*copy_arguments(args, device)), here, there):
        torch.testing.assert_close(got.cpu(), values, rtol=0, atol=0, equal_nan=True)
        assert strides_in_use(got) == strides_in_use(layout)
    return True


def _spreads_gradients(fn, args, device):
    """Whether eager, after a write to a leaf whose elements share memory, shares their gradient out."""
    copies = copy_arguments(args)
    shared = {
        k: x for k, x in enumerate(copies) if torch.is_tensor(x) and x.requires_grad and 0 in x.stride()
    }
    versions = [x._version for x in shared.values()]
    fn(*copies)
    if versions == [x._version for x in shared.values()]:
        return False

    def expanding(f):
        return lambda *xs: f(*(x.expand(shared[k].shape) if k in shared else x for k, x in enumerate(xs)))

    once = [
        x[tuple(slice(None if step else 1) for step in x.stride())] if k in shared else x
        for k, x in enumerate(args)
    ]
    assert_call_matches(expanding(fuselet.fuse(fn)), expanding(fn), once, device=device, **CLOSE)
    return True


def _hangs_on_rounding(fn, args, device):
    """Whether eager's own answer jumps when the last bits change, as the sign of `x - x.mean()` may."""

    def answer(noise):
        shaken = [
            x * (1 + noise * torch.randn(x.shape, dtype=x.dtype)) if torch.is_tensor(x) else x for x in args
        ]
        seen = observe(fn, copy_arguments(shaken))
        return seen.outputs, seen.gradients

    try:
        for _ in range(10):
            torch.testing.assert_close(answer(1e-14), answer(1e-14), equal_nan=True, **CLOSE)
    except AssertionError:
        return True
    return False
