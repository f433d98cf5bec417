"""Measures the math functions against higher precision, and writes the table in docs/accuracy.md.

    python scripts/accuracy.py [--stride N] [--samples N] [OP...]

float32 is held to torch's float64, and float64 to mpmath. With ops named, the table is only printed.
"""

from __future__ import annotations

import argparse
import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mpmath import mp

from fuselet.codegen.builder import Value
from fuselet.codegen.elementwise import apply
from fuselet.ir.dtypes import float32, float64
from fuselet.ir.ops import ELEMENTWISE
from lanes import Map

PAGE = Path(__file__).parent.parent / "docs/accuracy.md"

Array = Any


@dataclass(frozen=True)
class Function:
    """`spans` are where the function is interesting; the sweep covers the whole range besides."""

    exact: Callable[..., Any]
    spans: tuple[float, ...] = (1, 4)


def _erfc(x: Any) -> Any:
    return mp.erfc(min(max(x, -100), 100))


def _erfcx(x: Any) -> Any:
    return mp.erfc(x) * mp.exp(x * x) if x < 1e12 else 1 / (mp.sqrt(mp.pi) * x)


FUNCTIONS = {
    "exp": Function(mp.exp, (1, 105, 750)),
    "exp2": Function(lambda x: 2**x, (1, 152, 1080)),
    "expm1": Function(mp.expm1, (1, 40, 712)),
    "sigmoid": Function(mp.sigmoid, (4, 40, 750)),
    "log": Function(mp.log),
    "log2": Function(lambda x: mp.log(x, 2)),
    "log10": Function(mp.log10),
    "log1p": Function(mp.log1p),
    "pow": Function(mp.power, (2, 30)),
    "hypot": Function(mp.hypot),
    "sin": Function(mp.sin, (4, 2e5, 2e12)),
    "cos": Function(mp.cos, (4, 2e5, 2e12)),
    "tan": Function(mp.tan, (4, 2e5, 2e12)),
    "asin": Function(mp.asin, (1,)),
    "acos": Function(mp.acos, (1,)),
    "atan": Function(mp.atan),
    "atan2": Function(mp.atan2),
    "sinh": Function(mp.sinh, (2, 90, 712)),
    "cosh": Function(mp.cosh, (2, 90, 712)),
    "tanh": Function(mp.tanh, (1, 20)),
    "asinh": Function(mp.asinh),
    "acosh": Function(mp.acosh),
    "atanh": Function(mp.atanh, (1,)),
    "erf": Function(mp.erf, (1, 6)),
    "erfc": Function(_erfc, (2, 11, 28)),
    "erfcx": Function(_erfcx, (2, 28)),
    "erfinv": Function(mp.erfinv, (1,)),
    "lgamma": Function(lambda x: mp.loggamma(x).real, (3, 12, 200)),
    "digamma": Function(mp.digamma, (3, 12, 200)),
}

# These cancel near their zeros on the negative axis, where only their absolute error is small.
CANCELLING = ("lgamma", "digamma")


def special_values(dtype: Any) -> Array:
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny, info.eps, 0.5, 1, 1.5, 2, 3, 1 / info.eps + 1, info.max]
    return np.array([sign * x for x in [*sizes, math.inf] for sign in (1, -1)] + [math.nan], dtype)


def random_floats(rng: np.random.Generator, dtype: Any, count: int) -> Array:
    """Every bit pattern is as likely as any other."""
    return np.frombuffer(rng.bytes(count * np.dtype(dtype).itemsize), dtype)


@np.errstate(all="ignore")
def operands(op: str, dtype: Any, count: int, seed: int = 0) -> list[Array]:
    """Every combination of special values, then about `count` random ones."""
    rng, spans = np.random.default_rng(seed), FUNCTIONS[op].spans
    share = count // (len(spans) + 3)

    def column() -> Array:
        signs = rng.choice([-1, 1], (3, share))
        small = 2.0 ** rng.uniform(-np.finfo(dtype).nmant, 0, share)
        pieces = [random_floats(rng, dtype, share), signs[0] * 2.0 ** rng.uniform(-40, 40, share)]
        pieces += [signs[1] + signs[2] * small, *(rng.uniform(-span, span, share) for span in spans)]
        return np.concatenate([piece.astype(dtype) for piece in pieces])

    columns = [column() for _ in range(ELEMENTWISE[op].arity)]
    if op == "pow":  # half of the exponents spread the results over the whole range
        spread = rng.uniform(-1.2, 1, len(columns[0])) * np.finfo(dtype).maxexp / np.log2(abs(columns[0]))
        columns[1][::2] = np.where(columns[0] < 0, spread.round(), spread)[::2]
    if op in ("sin", "cos", "tan"):
        columns[0][::4] = (columns[0][::4].astype(float) / (math.pi / 2)).round() * (math.pi / 2)
    specials = np.array(list(itertools.product(special_values(dtype), repeat=ELEMENTWISE[op].arity))).T
    return [np.concatenate(pair) for pair in zip(specials, columns, strict=True)]


def in_float64(op: str, arrays: list[Array]) -> Array:
    tensors = [torch.from_numpy(array.astype(np.float64)) for array in arrays]
    return (getattr(torch, op, None) or getattr(torch.special, op))(*tensors).numpy()


def _reference(op: str, arrays: list[Array]) -> tuple[Array, Array]:
    """The true values, as the nearest float64 and what is left over in units of its last place."""
    nearest = in_float64(op, arrays)
    left = np.zeros_like(nearest)
    if arrays[0].dtype == np.float32:
        if op == "digamma":  # torch's loses the reflection's precision near the poles
            return _reflected_digamma(arrays[0].astype(np.float64), nearest), left
        return nearest, left
    # torch settles the special cases, but flushes to zero or overflows early at the ends of some ranges.
    doubtful = np.isfinite(nearest) & (nearest != 0) | (abs(arrays[0]) < 750) & (abs(arrays[0]) > 700)
    doubtful |= (op == "log1p") & (nearest == np.inf)
    doubtful &= ~np.isnan(nearest) & np.all([np.isfinite(a) & (a != 0) for a in arrays], axis=0)
    with mp.workprec(120):
        for i in np.flatnonzero(doubtful):
            true = mp.re(FUNCTIONS[op].exact(*(mp.mpf(float(array[i])) for array in arrays)))
            nearest[i] = float(true)
            if math.isfinite(nearest[i]):
                left[i] = (true - float(nearest[i])) / math.ulp(nearest[i])
    return nearest, left


def _reflected_digamma(x: Array, otherwise: Array) -> Array:
    reflected = in_float64("digamma", [1 - x]) - math.pi / np.tan(math.pi * (x - x.round()))
    return np.where((x < 0) & np.isfinite(otherwise), reflected, otherwise)


@np.errstate(all="ignore")
def ulp_errors(op: str, got: Array, arrays: list[Array]) -> Array:
    """Infinite where a NaN or a sign is wrong. Infinity counts as one unit past the largest float."""
    info = np.finfo(got.dtype)
    true, left = _reference(op, arrays)
    scale = np.clip(abs(true), info.tiny, info.max)
    if op in CANCELLING and got.dtype == np.float64:
        mirrored = np.clip(abs(in_float64(op, [-arrays[0]])), 2, info.max)
        scale = np.where(arrays[0] < 0, np.maximum(scale, mirrored), scale)
    unit = np.ldexp(1.0, np.frexp(scale)[1] - 1 - info.nmant)

    def in_units(x: Array) -> Array:
        return np.clip(x / unit, -(2.0**62), 2.0**62)

    limit = in_units(np.full_like(unit, info.max)) + 1
    found, wanted = (np.clip(in_units(x.astype(np.float64)), -limit, limit) for x in (got, true))
    errors = abs(found - wanted - left * np.spacing(np.minimum(abs(true), 1e308)) / unit)
    wrong_zero = (got == 0) & (true == 0) & (np.signbit(got) != np.signbit(true))
    errors[wrong_zero | np.isnan(errors)] = math.inf
    errors[np.isnan(got) & np.isnan(true)] = 0
    return errors


def _suspects(op: str) -> Array:
    """Tries every float32 from 2^-10 to 2^7 in size, and keeps those furthest from fuselet's own float64."""

    def distance(x: Value) -> Value:
        wide = apply(op, x.cast(float64))
        binade = (wide.signed_bits() & (0x7FF << 52)).bitcast(float64).max(2.0**-126)
        return (abs(apply(op, x).cast(float64) - wide) / binade).max(0).cast(float32).min(1)

    kernel, suspects, size = Map(distance, [np.float32]), [], 1 << 16
    batch = np.arange(size, dtype=np.uint32)
    for sign, start in itertools.product((0, 1 << 31), range(117 << 23, 134 << 23, size)):
        x = (batch + np.uint32(sign + start)).view(np.float32)
        suspects.append(x[kernel(x).argmax()])
    return np.array(suspects)


def _batches(op: str, dtype: Any, stride: int, samples: int) -> Iterator[list[Array]]:
    if dtype is np.float64:
        yield operands(op, dtype, samples)
        return
    if ELEMENTWISE[op].arity == 1:
        yield [_suspects(op)]
    size = 1 << 16
    for seed, start in enumerate(range(0, 1 << 32, size * stride)):
        if ELEMENTWISE[op].arity > 1 or seed == 0:
            yield operands(op, dtype, size, seed)
        if ELEMENTWISE[op].arity == 1:
            yield [np.arange(start, start + size * stride, stride).astype(np.uint32).view(dtype)]


@np.errstate(all="ignore")
def worst_case(op: str, dtype: Any, stride: int, samples: int) -> tuple[float, str]:
    kernel = Map(partial(apply, op), [dtype] * ELEMENTWISE[op].arity)
    worst = (0.0, "")
    for arrays in _batches(op, dtype, stride, samples):
        errors = ulp_errors(op, kernel(*arrays), arrays)
        i = errors.argmax()
        worst = max(worst, (errors[i], ", ".join(str(array[i]) for array in arrays)))
    return worst


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", metavar="OP")
    parser.add_argument("--stride", type=int, default=1021, help="try every Nth float32; 1 tries them all")
    parser.add_argument("--samples", type=int, default=10000, help="float64 operands for each function")
    arguments = parser.parse_args()
    if unknown := set(arguments.ops) - set(FUNCTIONS):
        parser.error(f"not a math function: {', '.join(sorted(unknown))}")
    if arguments.stride < 1 or arguments.samples < 1:
        parser.error("--stride and --samples must be positive")
    torch.set_num_threads(1)
    rows = ["| Function | float32 | at | float64 | at |", "|---|--:|---|--:|---|"]
    for op in arguments.ops or FUNCTIONS:
        cases = [
            worst_case(op, dtype, arguments.stride, arguments.samples) for dtype in (np.float32, np.float64)
        ]
        note = " (see below)" if op in CANCELLING else ""
        rows.append(f"| `{op}`{note} | " + " | ".join(f"{error:.2f} | {at}" for error, at in cases) + " |")
        print(rows[-1], flush=True)
    if not arguments.ops:
        command = f"python scripts/accuracy.py --stride {arguments.stride} --samples {arguments.samples}"
        table = "\n".join([f"<!-- table -->\nFrom `{command}`:\n", *rows, "<!-- end -->"])
        PAGE.write_text(re.sub("<!-- table -->.*<!-- end -->", table, PAGE.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()
