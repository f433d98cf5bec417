"""Runs torch's own OpInfo database through `fuse(strict=True)`: values, strides, gradients and errors.

python tests/support/opinfo.py              every op, dtype and sample; rewrites the table in docs/ops.md
python tests/support/opinfo.py add 'nn.*'   only these ops, and writes nothing
"""

import argparse
import fnmatch
import functools
import itertools
import random
import re
import sys
import warnings
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_map_only

from opinfo_checks import Checker, Tally, tensors
from workers import outcomes

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]

RANDOM = "bernoulli dropout dropout2d dropout3d rand_like randn randn_like rrelu"
UNDEFINED = "empty empty_like new_empty"
NAMED = {
    "Selection and arithmetic": "where clamp lerp addcmul addcdiv masked_fill logaddexp2 tril triu outer "
    "diff cross linalg.cross isin",
    "Activations": "gelu glu hardswish leaky_relu softmax softmin log_softmax",
    "Reductions": "logsumexp max min aminmax var_mean std_mean",
    "Norms": "norm linalg.norm normalize layer_norm rms_norm group_norm instance_norm batch_norm",
    "Views and joins": "cat stack hstack vstack chunk split split_with_sizes unbind narrow select "
    "__getitem__ view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as "
    "broadcast_to broadcast_tensors permute transpose t T mT movedim flip fliplr flipud roll repeat tile "
    "repeat_interleave H mH constant_pad_nd pad clone contiguous to unsafe_chunk unsafe_split resolve_conj "
    "resolve_neg",
    "Indexing": "gather take take_along_dim index_select embedding one_hot searchsorted bucketize index_add "
    "interpolate.nearest interpolate.nearest-exact index_reduce topk "
    "index_copy index_fill index_put scatter scatter_add scatter_reduce",
    "Products": "matmul mm bmm addmm linear einsum scaled_dot_product_attention",
    "Scans": "cumsum cumprod cummax cummin logcumsumexp",
    "Losses": "cross_entropy nll_loss kl_div mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy "
    "binary_cross_entropy_with_logits cosine_similarity pairwise_distance margin_ranking_loss "
    "hinge_embedding_loss soft_margin_loss multilabel_soft_margin_loss cosine_embedding_loss "
    "triplet_margin_loss multi_margin_loss multilabel_margin_loss",
    "Creation": "arange full full_like new_full ones ones_like new_ones zeros zeros_like new_zeros zero_ eye "
    f"linspace scalar_tensor {UNDEFINED}",
    "Random": RANDOM,
}
KINDS = {UnaryUfuncInfo: "Unary", BinaryUfuncInfo: "Binary", ReductionOpInfo: "Reductions"}
# These take or give only complex numbers; the last two are variants that have no rule.
LEFT_OUT = (
    "imag cdouble cfloat chalf complex polar silu.complex batch_norm.without_cudnn linspace.tensor_overload"
)
# Single IEEE operations, casts and selections.
EXACT = (
    "mul div true_divide floor_divide fmod reciprocal neg abs sign floor ceil trunc frac copysign nextafter "
    "square relu threshold where masked_fill __radd__ __rsub__ __rmul__ __rdiv__ bfloat16 half float double "
    f"nan_to_num fill tril triu {NAMED['Views and joins']}"
)
# OpInfo wraps these to seed them first, which is a side effect of the wrapper and not of the op.
UNWRAPPED = {
    name: getattr(torch.nn.functional if name.startswith(("dropout", "rrelu")) else torch, name)
    for name in RANDOM.split()
}
# The samples' scores reach 100, where one rounding of a score moves eager's result past the tolerance too.
UNWRAPPED["scaled_dot_product_attention"] = lambda query, *args, **kwargs: (
    torch.nn.functional.scaled_dot_product_attention(query / 16, *args, **kwargs)
)
# The masked reductions are Python on top of the other ops, and alone have a third of all the samples.
MOST_MASKED = 8

PAGE = Path(__file__).parents[2] / "docs" / "ops.md"


def short_name(op):
    return op.full_name.removeprefix("nn.functional.")


def is_among(op, names):
    return bool({short_name(op), op.name.removeprefix("nn.functional.")} & set(names.split()))


def family(op):
    if short_name(op) in LEFT_OUT.split() or op.name.startswith("jiterator"):
        return None
    by_kind = (title for kind, title in KINDS.items() if isinstance(op, kind))
    by_name = (title for title, members in NAMED.items() if is_among(op, members))
    return next(itertools.chain(by_kind, by_name), None)


OPS = [op for op in op_db if family(op)]


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _is_real(sample):
    return all(x.layout == torch.strided and not x.is_complex() for x in tensors(_arguments(sample)))


def _specified(op, sample):
    """Changes what torch leaves open: which of equal values `topk` takes, and an integer `% 0` on CUDA."""
    x = sample.input
    if op.name == "topk" and x.ndim:
        dim = sample.args[1] if len(sample.args) > 1 else -1
        ranks = x.argsort(dim=dim, stable=True).argsort(dim)
        sample.input = (ranks - 2).to(x.dtype).requires_grad_(x.requires_grad)
    elif op.name == "__rmod__" and x.is_cuda and not x.is_floating_point():
        sample.input = x.masked_fill(x == 0, 1)
    return sample


def _function(op):
    return UNWRAPPED.get(short_name(op), op.op)


def _with_gaps(x):
    return torch.stack([torch.zeros_like(x), x], -1).detach()[..., 1].requires_grad_(x.requires_grad)


def _reversed_dims(x):
    order = list(range(x.ndim))[::-1]
    return x.detach().permute(order).contiguous().permute(order).requires_grad_(x.requires_grad)


def _forms(op, sample):
    """The sample as given, with gaps in memory, with its dims reversed in memory, and in place."""
    fn, arguments = _function(op), _arguments(sample)
    yield fn, arguments
    if any(x.numel() > 1 for x in tensors(arguments)):
        yield fn, tree_map_only(torch.Tensor, _with_gaps, arguments)
    if any(sum(size > 1 for size in x.shape) > 1 for x in tensors(arguments)):
        yield fn, tree_map_only(torch.Tensor, _reversed_dims, arguments)
    if op.inplace_variant and isinstance(sample.input, torch.Tensor) and family(op) != "Views and joins":
        in_place = functools.partial(fn, inplace=True) if short_name(op) in UNWRAPPED else op.inplace_variant
        yield in_place, tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)


def _calls(op, dtype, device, chooser, references):
    """Every form of every sample in float32. In the other dtypes, one form of each."""
    differentiable = (
        op.supports_autograd and dtype in FLOATS and dtype in op.supported_backward_dtypes(device)
    )
    differentiable &= not is_among(op, "scaled_dot_product_attention")  # which is torch's in training
    samples = [_specified(op, each) for each in op.sample_inputs(device, dtype, requires_grad=differentiable)]
    for sample in filter(_is_real, samples):
        forms = list(_forms(op, sample))
        yield from forms if dtype is torch.float32 else [chooser.choice(forms)]
    if references and op.reference_inputs_func:
        for sample in filter(
            _is_real, itertools.islice(op.reference_inputs(device, dtype), len(samples), None)
        ):
            if all(x.numel() < 10_000 for x in tensors(_arguments(sample))):
                yield _function(op), _arguments(sample)


def _standard(op, device):
    if is_among(op, f"{RANDOM} {UNDEFINED}"):
        return None
    if is_among(op, "polygamma special.polygamma"):
        return "poles"
    return "exact" if device == "cpu" and is_among(op, EXACT) else "close"


def check_op(op, device="cpu", *, most=None, seed=0, dtypes=DTYPES, references=False):
    """With `most`, only that many calls in each dtype, and that many error inputs, chosen by `seed`."""
    if op.name.startswith("masked."):
        most = min(most or MOST_MASKED, MOST_MASKED)
    checker = Checker(_standard(op, device), order=2 if op.supports_gradgrad else 1)
    # Eager's second gradient is NaN wherever a cotangent, or the norm, is 0.
    if op.name in ("logcumsumexp", "linalg.norm"):
        checker.order = 1
    chooser = random.Random(f"{seed} {op.full_name}")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        supported = [dtype for dtype in dtypes if op.supports_dtype(dtype, device)]
        groups = [list(_calls(op, dtype, device, chooser, references)) for dtype in supported]
        errors = [error.sample_input for error in op.error_inputs(device)] if op.error_inputs_func else []
        groups.append([(_function(op), _arguments(sample)) for sample in filter(_is_real, errors)])
        for group in groups:
            for fn, arguments in chooser.sample(group, most) if most and most < len(group) else group:
                checker.check(fn, arguments)
    return checker.tally


def report(tallies):
    whole = [name for name, tally in tallies.items() if tally.calls and not tally.left]
    fused, refused = (
        sum(getattr(tally, kind) for tally in tallies.values()) for kind in ("fused", "refused")
    )
    lines = [
        f"On the CPU, with torch {torch.__version__.split('+')[0]}:",
        "",
        "| ops | fused on every call | calls fused | errors matched | wrong answers |",
        "|---|---|---|---|---|",
        f"| {len(tallies)} | {len(whole)} ({len(whole) / len(tallies):.0%}) | {fused:,} | {refused:,} "
        f"| {sum(len(tally.wrong) for tally in tallies.values())} |",
    ]
    for title in dict.fromkeys([*KINDS.values(), *NAMED]):
        groups = {"fused": [], "fused in part (share of calls)": [], "left to torch": []}
        entirely, partly, left = groups.values()
        for name in sorted((short_name(op) for op in OPS if family(op) == title), key=str.lower):
            tally = tallies[name]
            if tally.fused and tally.left:
                partly.append(f"`{name}` ({tally.fused * 100 // tally.calls}%)")
            else:
                (entirely if name in whole else left).append(f"`{name}`")
        lines += ["", f"### {title}", "", "| | ops |", "|---|---|"]
        lines += [f"| {heading} | {', '.join(names)} |" for heading, names in groups.items() if names]
    return "\n".join(lines)


def write_table(tallies):
    between_marks = re.compile(r"(?<=<!-- table -->\n).*(?=<!-- end of table -->)", re.DOTALL)
    PAGE.write_text(between_marks.sub(lambda _: report(tallies) + "\n", PAGE.read_text()))


@functools.cache
def published_as_fused():
    return {
        name for row in re.findall(r"\| fused \|.*", PAGE.read_text()) for name in re.findall("`(.*?)`", row)
    }


def _check_numbered(number, device, **options):
    tally = check_op(OPS[number], device, **options)
    torch.ones(1, device=device).item()  # A failed assertion on a GPU must not pass for eager's error.
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="names of ops, with shell wildcards")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name), default=DTYPES)
    parser.add_argument("--most", type=int, help="a seeded sample of this many calls for each op and dtype")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--references", action="store_true", help="add torch's extreme and mixed-dtype inputs"
    )
    parser.add_argument("--jobs", type=int, default=1)
    options = vars(parser.parse_args())
    is_whole = all(
        value in ([], parser.get_default(name)) for name, value in options.items() if name != "jobs"
    )
    patterns, jobs = options.pop("patterns") or ["*"], options.pop("jobs")
    numbers = [
        number
        for number, op in enumerate(OPS)
        if any(fnmatch.filter((op.full_name, short_name(op)), pattern) for pattern in patterns)
    ]
    tallies = {}
    for number, result in outcomes(functools.partial(_check_numbered, **options), numbers, jobs):
        op, error = OPS[number], result.exception()
        tally = tallies[short_name(op)] = Tally(wrong=[repr(error)]) if error else result.result()
        print(f"{op.full_name}: {tally.fused} of {tally.calls} fused, {len(tally.wrong)} wrong")
        for line in [*(f"left: {why}" for why in tally.left), *(f"WRONG {w}" for w in tally.wrong[:4])]:
            print("   ", line)
        sys.stdout.flush()
    if is_whole:
        write_table(tallies)
    return any(tally.wrong for tally in tallies.values())


if __name__ == "__main__":
    sys.exit(main())
