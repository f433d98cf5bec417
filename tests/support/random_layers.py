"""Random layers in float32 and the half types: a product with all three slots, and then attention, a scan, a
scatter or a loss. Eager does not fix their bits, so both it and fuselet are measured against float64.
"""

import math
import random
import re
import warnings

import torch
from torch.utils._pytree import tree_map_only

import fuselet
from checks import copy_arguments, observe, strides_in_use
from random_programs import Program, layout, templates

SIZES = {
    "B": [1, 1, 2, 3],
    "R": [1, 1, 1, 2, 3, 4, 8, 9, 33],
    "P": [1, 2, 3, 8, 16, 17, 32, 64, 100],  # K is 2 * P
    "G": [1, 1, 2, 3],  # key heads
    "Q": [1, 1, 2, 4],  # query heads for each
    "D": [1, 2, 5, 8, 16, 24, 64],  # N is G * Q * D
    "T": [1, 2, 7, 16, 33, 257, 300],
    "E": [1, 2, 5],
    "A": [1, 3, 16],
}

# <f N K> is a new argument of that shape: f of floats, w of floats that keep a product near 1, u of bytes,
# b of bools, and a size's name for indices below that size.
X = """
x ; x ; F.rms_norm(x, x.shape[-1:], <f K>, 0.1) ; F.layer_norm(x, x.shape[-1:], <f K>, <f K>, 0.1)
F.silu(x) * <f B R K> ; x + <f R K> ; x.softmax(-1) ; x - x.mean(-1, True) ; x * real ; <f T K>[<T B R>] + x
torch.cat([x[..., 1::2], -x[..., ::2]], -1) ; x.flip(1) ; x.tanh().cumsum(1)
"""
W = """
<w N K> ; <w N K> ; <w K N>.T ; <w N K> * <f N 1> ; <w N K> + <w N A> @ <w A K> ; <w E N K>[<E 1>][0]
(<u N K>.to(x.dtype) - 128) * <w N 1> / 64 ; <w 16>[<u N K>.long() & 15] ; torch.cat([<w N P>, <w N P>], 1)
((torch.cat([(c := <u N 1 P>) & 15, c >> 4], 1).to(x.dtype) - 8) * <w N 2 1>).flatten(1) / 4
(torch.stack([(c := <u N P>) & 15, c >> 4], -1).flatten(1).to(x.dtype) - 8) * <w N 1> / 4 ; <w T K>[<T N>]
"""
PRODUCTS = """
F.linear(h, w) ; F.linear(h, w, <f N>) ; h @ w.T ; torch.einsum("brk,nk->brn", h, w) ; (w @ h.mT).mT
torch.addmm(<f N>, h.flatten(0, 1), w.T, alpha=real).unflatten(0, h.shape[:2]) ; h @ (w * <f B 1 1>).mT
F.linear(h, w) + F.linear(F.linear(h, <w A K>), <w N A>) * real
F.silu(F.linear(h, w)) * F.linear(h, <w N K>)
F.linear(h, w) + (h[..., None, :] @ <w E N K>[<E B R>].mT)[..., 0, :]
"""
EPILOGUES = """
y ; y + <f B R N> ; F.gelu(y) ; y * <f N> + <f R 1> ; (y / 3).tanh() * 3
y * <f R N> + y.roll(1, -1) * <f R N>
y.masked_fill(<b R N>, real) ; F.linear(y.sigmoid(), <w N N>) ; F.rms_norm(y, y.shape[-1:], eps=0.1)
"""
ENDS = """
y ; y, h ; <f B T+R N>.detach().index_copy_(1, torch.arange(y.size(1), device=y.device) + 1, y.detach())
attend(heads(y, k := <f B G T D>), k, <f B G T D>, enable_gqa=True)
attend(heads(y, k := <f B G T D>), k, <f B G T A>, <b B 1 R T>, scale=0.3, enable_gqa=True)
attend(heads(y, k := <f B G T D>), k * <f T D>, <f B T G D>.transpose(1, 2), <f R T>, enable_gqa=True).tanh()
attend(heads(y, k := <f B G T D>), k, k, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2) + y
attend(q := heads(y, k := <f B G T D>), torch.cat([k, q[:, : k.size(1)]], 2), <f B G T+R D>, enable_gqa=True)
F.cross_entropy(y.flatten(0, 1), <N B*R>, label_smoothing=0.1)
F.cross_entropy(y.mT, <N B R>, reduction="none")
F.kl_div(y.log_softmax(-1), <f B R N>.softmax(-1), reduction="sum") ; F.mse_loss(y, <f B R N>)
F.binary_cross_entropy_with_logits(y, <f B R N>.sigmoid()) ; y.log_softmax(-1).gather(2, <N B R A>)
y.cumsum(-1) ; y.logcumsumexp(1) ; fuselet.linear_scan(<f B R N>.sigmoid(), y, 1, reverse=True)
<f B E N>.index_add(1, <E R>, y) ; <f B R E>.scatter_add(2, <E B R N>, y)
"""


def _tensor(kind, shape, sizes, dtype, seed, generator):
    strides, offset, count = layout(random.Random(seed), shape)
    if kind in "fw":
        values = torch.randn(count, generator=generator) / math.sqrt(sizes["K"] if kind == "w" else 1)
    else:
        values = torch.randint({"u": 256, "b": 2, **sizes}[kind], (count,), generator=generator)
    values = values.to({"f": dtype, "w": dtype, "u": torch.uint8, "b": torch.bool}.get(kind, torch.int64))
    x = values.as_strided(shape, strides, offset).detach()
    return x.contiguous() if seed % 2 or 0 in strides else x


def generate(rng):
    recipe = [("f", ["B", "R", "K"])]

    def argument(match):
        kind, *dims = match[1].split()
        recipe.append((kind, dims))
        return f"x{len(recipe) - 1}"

    steps = {"h = ": X, "w = ": W, "y = ": PRODUCTS, "y  = ": EPILOGUES, "return ": ENDS}
    body = "".join(f"\n    {start}{rng.choice(templates(table))}" for start, table in steps.items())
    body = re.sub(r"<(\w [\w +*]+)>", argument, body)
    source = f"def program(x, {''.join(f'x{k}, ' for k in range(1, len(recipe)))}real):{body}"

    dtype, trains = rng.choice([torch.float32, torch.float16, torch.bfloat16]), rng.random() < 0.4
    seeds = [(rng.randrange(1000), trains and rng.random() < 0.6) for _ in recipe]
    sizes = {name: rng.choice(choices) for name, choices in SIZES.items()}
    generator, calls = torch.Generator().manual_seed(rng.randrange(2**31)), []
    for _ in range(2):
        sizes |= {"K": 2 * sizes["P"], "N": sizes["G"] * sizes["Q"] * sizes["D"]}
        tensors = []
        for (kind, dims), (seed, needs_grad) in zip(recipe, seeds):
            x = _tensor(kind, [eval(dim, {}, sizes) for dim in dims], sizes, dtype, seed, generator)
            tensors.append(x.requires_grad_(needs_grad and x.is_floating_point()))
        calls.append((*tensors, rng.choice([0.5, 1.5, -2.0])))
        sizes |= {name: sizes[name] + rng.choice([0, 0, 1, 2]) * (sizes[name] > 1) for name in "BRPT"}
    return Program(source, False, calls)


def _in_float64(args):
    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    return tree_map_only(torch.Tensor, widen, copy_arguments(args))


def _aligned(x):
    return x.detach().clone(memory_format=torch.contiguous_format).requires_grad_(x.requires_grad)


def _error(x, truth):
    return (x.detach().cpu().double() - truth.detach()).abs().max().item()


def check(program, device):
    fn = program.function()
    fused = fuselet.fuse(fn)
    for args in (*program.calls, program.calls[0]):
        if device != "cpu" and "attend(" in program.source:
            # torch's own attention crashes on keys or masks that are not aligned. Its cuDNN backward keeps
            # the strides of the first gradient that it gets, so it is wrong for a second layout.
            torch.backends.cuda.enable_cudnn_sdp(False)
            args = tree_map_only(torch.Tensor, _aligned, args)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            truth, eager = observe(fn, _in_float64(args)), observe(fn, copy_arguments(args, device))
            fallbacks = fuselet.stats().fallbacks
            ours = observe(fused, copy_arguments(args, device))
        assert fuselet.stats().fallbacks == fallbacks, "the call ran as plain torch"
        assert (ours.structure, ours.aliasing, ours.written) == (
            eager.structure,
            eager.aliasing,
            eager.written,
        )
        for got, theirs in zip(ours.outputs, eager.outputs, strict=True):
            # On CUDA torch pads some heads, and its result keeps the gaps.
            is_padded = (
                "attend(" in program.source and theirs.is_cuda and theirs.dim() == 4 and theirs.size(3) % 8
            )
            assert is_padded or strides_in_use(got) == strides_in_use(theirs)
        for kind in ("outputs", "arguments", "gradients"):
            triples = zip(*(getattr(each, kind) for each in (ours, eager, truth)), strict=True)
            for k, (got, theirs, wanted) in enumerate(triples):
                assert (got is None) == (theirs is None), f"{kind}[{k}]"
                if got is None:
                    continue
                assert (got.dtype, got.shape) == (theirs.dtype, theirs.shape), f"{kind}[{k}]"
                if got.is_floating_point() and theirs.isfinite().all():
                    # Eager may be right by luck, so a few roundings of the largest value are always allowed.
                    rounding = torch.finfo(got.dtype).eps * max(wanted.abs().max().item(), 1)
                    error, allowed = _error(got, wanted), 4 * _error(theirs, wanted) + 16 * rounding
                    assert error <= allowed, f"{kind}[{k}] is off by {error}, and may be by {allowed}"
