"""Runs torch's own OpInfo database through `fuse(strict=True)`: values, strides, gradients and errors.

    python tests/opinfo.py            every op, dtype and sample; rewrites docs/ops.md
    python tests/opinfo.py add 'nn.*' only these ops, and writes nothing

A float passes if it is close to eager's, or close to what eager gives in float64: eager itself rounds
between the steps of some ops, or loses digits that fuselet keeps.
"""

import argparse
import fnmatch
import itertools
import random
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, UnaryUfuncInfo
from torch.utils._pytree import tree_leaves, tree_map_only

import fuselet
from checks import copy_arguments

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]

RANDOM = "bernoulli dropout dropout2d dropout3d rand_like randn randn_like"
UNDEFINED = "empty empty_like new_empty"
NAMED = {
    "Selection and arithmetic": "where clamp lerp addcmul addcdiv masked_fill logaddexp2 tril triu outer",
    "Activations": "gelu glu hardswish leaky_relu softmax softmin log_softmax",
    "Reductions": "logsumexp max min aminmax var_mean std_mean",
    "Norms": "norm normalize layer_norm rms_norm group_norm instance_norm batch_norm",
    "Views and joins": "cat stack hstack vstack chunk split split_with_sizes unbind narrow select __getitem__ "
    "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze expand expand_as broadcast_to "
    "broadcast_tensors permute transpose t T mT movedim flip fliplr flipud roll repeat tile repeat_interleave "
    "constant_pad_nd pad.constant clone contiguous to",
    "Creation": f"arange full full_like new_full ones ones_like new_ones zeros zeros_like new_zeros zero_ {UNDEFINED}",
    "Random": RANDOM,
}
KINDS = {UnaryUfuncInfo: "Unary", BinaryUfuncInfo: "Binary", ReductionOpInfo: "Reductions"}
# These take or give only complex numbers, or compile CUDA source.
NOT_REAL = {"imag", "cdouble", "cfloat", "chalf", "complex", "polar", "silu.complex"}


def short_name(op):
    return op.full_name.removeprefix("nn.functional.")


def family(op):
    if short_name(op) in NOT_REAL or op.name.startswith("jiterator"):
        return None
    names = {short_name(op), op.name.removeprefix("nn.functional.")}
    by_kind = (title for kind, title in KINDS.items() if isinstance(op, kind))
    by_name = (title for title, members in NAMED.items() if names & set(members.split()))
    return next(itertools.chain(by_kind, by_name), None)


OPS = [op for op in op_db if family(op)]


@dataclass
class Tally:
    fused: int = 0
    refused: int = 0
    left: dict = field(default_factory=dict)
    wrong: list = field(default_factory=list)

    @property
    def samples(self):
        return self.fused + sum(self.left.values())


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _observe(fn, arguments):
    """The results, the arguments afterwards, and the gradients."""
    args, kwargs = arguments
    outputs = tree_leaves(fn(*args, **kwargs))
    given = _tensors(arguments)
    ends = [y for y in _tensors(outputs) if y.requires_grad]
    leaves = [x for x in given if x.requires_grad]
    gradients = []
    if ends and leaves:
        generator = torch.Generator().manual_seed(0)
        # Exact in every float type, so that the float64 run gets the same ones.
        incoming = [(torch.randint(-64, 64, y.shape, generator=generator) / 32).to(y) for y in ends]
        gradients = torch.autograd.grad(ends, leaves, incoming, allow_unused=True)
    storages = [x.untyped_storage()._cdata for x in given + _tensors(outputs)]
    objects = [id(x) for x in given + _tensors(outputs)]
    layout = [
        (
            type(y),
            y.dtype,
            y.shape,
            y.requires_grad,
            [s for n, s in zip(y.shape, y.stride(), strict=True) if n > 1 and y.numel()],
        )
        for y in _tensors(outputs)
    ]
    aliasing = [*map(storages.index, storages), *map(objects.index, objects)]
    return (layout, aliasing), {"output": outputs, "argument": given, "gradient": gradients}


def _in_float64(arguments):
    def widen(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    arguments = tree_map_only(torch.Tensor, widen, copy_arguments(arguments))
    return tree_map_only(torch.dtype, lambda d: torch.float64 if d.is_floating_point else d, arguments)


def _close(actual, expected):
    """Within `assert_close`'s default tolerance for the dtype, element by element."""
    rtol, atol = {
        torch.float16: (1e-3, 1e-5),
        torch.bfloat16: (1.6e-2, 1e-5),
        torch.float32: (1.3e-6, 1e-5),
        torch.float64: (1e-7, 1e-7),
    }[actual.dtype]
    expected = expected.to(actual.dtype)
    return torch.isclose(actual.double(), expected.double(), rtol=rtol, atol=atol, equal_nan=True)


def _mismatch(actual, expected, precise):
    if not isinstance(expected, torch.Tensor) or not isinstance(actual, torch.Tensor):
        return None if type(actual) is type(expected) and actual == expected else f"{actual}, not {expected}"
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{list(actual.shape)}, not {expected.dtype}{list(expected.shape)}"
    actual, expected = actual.detach().cpu(), expected.detach().cpu()
    good = _close(actual, expected) if actual.is_floating_point() else actual == expected
    if not good.all() and actual.is_floating_point() and (reference := precise()) is not None:
        reference = reference.detach().cpu()
        good |= _close(actual, reference) | ((actual - reference).abs() <= (expected - reference).abs())
    if good.all():
        return None
    return f"{int((~good).sum())} of {good.numel()}: {actual[~good][:3].tolist()}, not {expected[~good][:3].tolist()}"


def check_call(fn, arguments, tally, *, label, values=True):
    def call(*args, **kwargs):
        return fn(*args, **kwargs)

    try:
        expected = _observe(call, copy_arguments(arguments))
    except Exception as error:
        try:
            _observe(fuselet.fuse(call), copy_arguments(arguments))
        except Exception as own:
            tally.refused += 1
            if type(own) is not type(error):
                tally.wrong.append(f"{label}: raised {own!r}, not {error!r}")
        else:
            tally.wrong.append(f"{label}: did not raise {error!r}")
        return
    try:
        actual = _observe(fuselet.fuse(call, strict=True), copy_arguments(arguments))
    except fuselet.NotFusable as error:
        tally.left[str(error)] = tally.left.get(str(error), 0) + 1
        return
    except Exception as error:
        tally.wrong.append(f"{label}: raised {error!r}")
        return

    def precise(kind, index):
        try:
            return _observe(call, _in_float64(arguments))[1][kind][index]
        except RuntimeError:
            return None

    tally.fused += 1
    if actual[0] != expected[0]:
        tally.wrong.append(f"{label}: layout and aliasing {actual[0]}, not {expected[0]}")
    for kind, wanted in expected[1].items() if values else ():
        for index, pair in enumerate(itertools.zip_longest(actual[1][kind], wanted)):
            if problem := _mismatch(*pair, lambda: precise(kind, index)):  # noqa: B023
                tally.wrong.append(f"{label}: {kind} {index}: {problem}")


def _reversed_dims(x):
    order = list(range(x.ndim))[::-1]
    return x.detach().permute(order).contiguous().permute(order).requires_grad_(x.requires_grad)


def _arguments(sample):
    return (sample.input, *sample.args), sample.kwargs


def _describe(arguments):
    return str(tree_map_only(torch.Tensor, lambda x: f"{x.dtype}{list(x.shape)}{x.stride()}", arguments))


def _function(op):
    """Random ops are wrapped to seed themselves, which is a side effect of the wrapper and not of the op."""
    return torch.bernoulli if op.name == "bernoulli" else _RANDOM_FUNCTIONS.get(short_name(op), op.op)


_RANDOM_FUNCTIONS = {
    name: getattr(torch.nn.functional if "dropout" in name else torch, name)
    for name in [*RANDOM.split(), "rrelu"]
}


def calls(op, dtype, device, references):
    """Each sample as given, with gaps, with its dims reversed in memory, and in place."""
    differentiable = (
        op.supports_autograd and dtype in op.supported_backward_dtypes(device) and dtype in FLOATS
    )
    samples = list(op.sample_inputs(device, dtype, requires_grad=differentiable))
    for sample in samples:
        if any(x.layout != torch.strided or x.is_complex() for x in _tensors(_arguments(sample))):
            continue
        yield _function(op), _arguments(sample)
        if any(x.numel() > 1 for x in _tensors(_arguments(sample))):
            gapped = tree_map_only(torch.Tensor, _as_leaf, _arguments(sample.noncontiguous()))
            yield _function(op), gapped
        if any(x.ndim > 1 for x in _tensors(_arguments(sample))):
            yield _function(op), tree_map_only(torch.Tensor, _reversed_dims, _arguments(sample))
        if op.inplace_variant and isinstance(sample.input, torch.Tensor) and family(op) != "Views and joins":
            yield op.inplace_variant, tree_map_only(torch.Tensor, torch.Tensor.detach, _arguments(sample))
    if references and op.reference_inputs_func:
        for sample in itertools.islice(op.reference_inputs(device, dtype), len(samples), None):
            if all(x.numel() < 10_000 and not x.is_complex() for x in _tensors(_arguments(sample))):
                yield _function(op), _arguments(sample)


def _as_leaf(x):
    return x.detach().requires_grad_(x.requires_grad)


def check_op(op, device="cpu", *, most=None, seed=0, dtypes=DTYPES, references=False):
    """With `most`, only that many calls of one float dtype and one other, chosen by `seed`."""
    chooser, tally = random.Random(f"{seed} {op.full_name}"), Tally()
    dtypes = [dtype for dtype in dtypes if op.supports_dtype(dtype, device)]
    if most:
        dtypes = chooser.sample(dtypes, min(2, len(dtypes)))
    torch.manual_seed(seed)
    values = short_name(op) not in f"{RANDOM} {UNDEFINED}".split()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        work = [call for dtype in dtypes for call in calls(op, dtype, device, references)]
        errors = (
            [(_function(op), _arguments(e.sample_input)) for e in op.error_inputs(device)]
            if op.error_inputs_func
            else []
        )
        errors = [e for e in errors if all(x.layout == torch.strided for x in _tensors(e[1]))]
        for group, limit in ((work, most), (errors, most and 1)):
            for fn, arguments in chooser.sample(group, min(limit, len(group))) if limit else group:
                label = f"{getattr(fn, '__name__', op.name)}{_describe(arguments)}"
                check_call(fn, arguments, tally, label=label, values=values)
    return tally


def report(tallies):
    whole = [name for name, tally in tallies.items() if tally.samples and not tally.left]
    lines = [
        "# Ops",
        "",
        "This page is written by `python tests/opinfo.py`, which runs torch's own `OpInfo` samples through",
        f"`fuse(strict=True)`, here on the CPU with torch {torch.__version__.split('+')[0]}. Each sample runs in every real dtype that torch",
        "supports: as given, with gaps in memory, with its dims reversed in memory, and in place. Dtypes, shapes,",
        "strides, aliasing, values, gradients and errors are compared with eager's. A call that is not fused runs",
        "through torch and gives torch's answer, as does any op that is not listed and anything complex.",
        "",
        "| ops | fused on every sample | calls fused | errors matched | wrong answers |",
        "|---|---|---|---|---|",
        f"| {len(tallies)} | {len(whole)} ({len(whole) / len(tallies):.0%}) | {sum(t.fused for t in tallies.values()):,} "
        f"| {sum(t.refused for t in tallies.values()):,} | {sum(len(t.wrong) for t in tallies.values())} |",
    ]
    for title in dict.fromkeys([*KINDS.values(), *NAMED]):
        groups = {"fused": [], "fused in part (share of calls)": [], "left to torch": []}
        fused, partly, left = groups.values()
        for name in sorted((short_name(op) for op in OPS if family(op) == title), key=str.lower):
            tally = tallies[name]
            if tally.fused and tally.left:
                partly.append(f"`{name}` ({tally.fused * 100 // tally.samples}%)")
            else:
                (fused if name in whole else left).append(f"`{name}`")
        lines += ["", f"## {title}", "", "| | ops |", "|---|---|"]
        lines += [f"| {heading} | {', '.join(names)} |" for heading, names in groups.items() if names]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", help="names of ops, with shell wildcards")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name), default=DTYPES)
    parser.add_argument("--most", type=int, help="a seeded sample of this many calls an op")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--references", action="store_true", help="add torch's extreme and mixed-dtype inputs"
    )
    options = vars(parser.parse_args())
    patterns = options.pop("patterns")
    tallies = {}
    for op in OPS:
        if not patterns or any(
            fnmatch.fnmatch(name, p) for p in patterns for name in (op.full_name, short_name(op))
        ):
            tally = tallies[short_name(op)] = check_op(op, **options)
            print(
                f"{op.full_name}: {tally.fused} of {tally.samples} fused, {len(tally.wrong)} wrong",
                flush=True,
            )
            for line in [
                *(f"left: {reason}" for reason in tally.left),
                *(f"WRONG {w}" for w in tally.wrong[:4]),
            ]:
                print("   ", line)
    if len(sys.argv) == 1:
        (Path(__file__).parents[1] / "docs" / "ops.md").write_text(report(tallies))
    return any(tally.wrong for tally in tallies.values())


if __name__ == "__main__":
    sys.exit(main())
