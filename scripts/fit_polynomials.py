"""Fits the math functions' polynomials and writes them, with their constants, to coefficients.py.

    python scripts/fit_polynomials.py [NAME...]

Each is the shortest minimax polynomial that meets its tolerance, found by the Remez exchange on a grid.
With names, only those are fitted again.
"""

from __future__ import annotations

import argparse
import itertools
import runpy
import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from mpmath import mp

OUTPUT = Path(__file__).parent.parent / "src/fuselet/codegen/math/coefficients.py"
PRECISION = {32: 24, 64: 53}
GRID_POINTS = 360
mp.dps = 60

Real = Any
Sample = tuple[Real, Real, Real]


@dataclass(frozen=True)
class Fit:
    """`model(t)` gives the wanted P(t), and the relative error in the result for a unit of error in P."""

    model: Callable[[Real], tuple[Real, Real]]
    low: float
    high: float
    tolerance: float = 0.2  # in units of 2**-precision
    widths: tuple[int, ...] = (32, 64)


def after_linear(function: Callable[[Real], Real]) -> Callable[[Real], tuple[Real, Real]]:
    """f(t) = t + t^2 P(t)"""
    return lambda t: ((function(t) - t) / t**2, t**2 / function(t))


def odd(function: Callable[[Real], Real]) -> Callable[[Real], tuple[Real, Real]]:
    """f(r) = r + r^3 P(r^2)"""

    def model(t: Real) -> tuple[Real, Real]:
        ratio = function(mp.sqrt(t)) / mp.sqrt(t)
        return (ratio - 1) / t, t / ratio

    return model


def exp2(t: Real) -> tuple[Real, Real]:
    """2^t = 1 + t P(t)"""
    return (2**t - 1) / t, t / 2**t


def cos(t: Real) -> tuple[Real, Real]:
    """cos(r) = 1 + r^2 P(r^2)"""
    value = mp.cos(mp.sqrt(t))
    return (value - 1) / t, t / value


def atanh_tail(t: Real) -> tuple[Real, Real]:
    """atanh(s) = s + s^3 (1/3 + s^2 P(s^2)); pow magnifies its error by up to 2^10."""
    ratio = mp.atanh(mp.sqrt(t)) / mp.sqrt(t)
    return ((ratio - 1) / t - mp.mpf(1) / 3) / t, 1024 * t**2


def erf(t: Real) -> tuple[Real, Real]:
    """erfc(t) = exp(-t - t P(t))"""
    return -mp.log(mp.erfc(t)) / t - 1, t * mp.erfc(t) / mp.erf(t)


def erfcx(t: Real) -> tuple[Real, Real]:
    """(1 + 2x) erfcx(x) = 1 + P((x - 2) / (x + 2))"""
    x = 2 * (1 + t) / (1 - t)
    value = (1 + 2 * x) * mp.erfc(x) * mp.exp(x * x)
    return value - 1, 1 / value


def erfinv(to_w: Callable[[Real], Real], offset: Callable[[Real], Real]) -> Callable[[Real], Any]:
    """erfinv(x) / x = offset(t) + P(t), where to_w(t) = -log(1 - x^2)"""

    def model(t: Real) -> tuple[Real, Real]:
        x = mp.sqrt(-mp.expm1(-to_w(t)))
        ratio = mp.erfinv(x) / x
        return ratio - offset(t), 1 / ratio

    return model


def lgamma(t: Real) -> tuple[Real, Real]:
    """lgamma(2 + t) = (1 - euler) t + t^2 P(t)"""
    return (mp.loggamma(2 + t) - (1 - mp.euler) * t) / t**2, t**2 / mp.loggamma(1 + t)


def lgamma_large(t: Real) -> tuple[Real, Real]:
    """lgamma(x) = (x - 1/2) log(x) - x + log(2 pi) / 2 + P(1 / x^2) / x"""
    x = 1 / mp.sqrt(t)
    value = mp.loggamma(x)
    return (value - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x, 1 / (x * value)


DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)


def digamma(t: Real) -> tuple[Real, Real]:
    """digamma(root + t) = t + t P(t)"""
    ratio = mp.digamma(DIGAMMA_ROOT + t) / t
    return ratio - 1, 1 / ratio


def digamma_large(t: Real) -> tuple[Real, Real]:
    """digamma(x) = log(x) - 1 / (2x) + P(1 / x^2) / x^2"""
    x = 1 / mp.sqrt(t)
    return (mp.digamma(x) - mp.log(x) + 0.5 / x) / t, t / mp.digamma(x)


# A name may have a fit for each width, where their intervals differ.
FITS = [
    ("expm1", Fit(after_linear(mp.expm1), -0.3467, 0.3467, 0.3)),
    ("exp2", Fit(exp2, -0.5, 0.5)),
    ("tanh", Fit(odd(mp.tanh), 0, 0.1733**2, 1.0)),
    ("sinh", Fit(odd(mp.sinh), 0, 1, 0.5)),
    ("log1p", Fit(after_linear(mp.log1p), -0.293, 0.4143, 0.6)),
    ("atanh_tail", Fit(atanh_tail, 0, 0.1716**2, 0.3)),
    ("sin", Fit(odd(mp.sin), 0, 0.8**2)),
    ("cos", Fit(cos, 0, 0.8**2)),
    ("tan", Fit(odd(mp.tan), 0, 0.8**2, 0.4)),
    ("asin", Fit(odd(mp.asin), 0, 0.25)),
    ("atan", Fit(odd(mp.atan), 0, 1, 0.3)),
    ("erf", Fit(erf, 0, 4, 1.0, (32,))),
    ("erf", Fit(erf, 0, 6, 0.3, (64,))),
    ("erfcx", Fit(erfcx, -1, 1, 0.3)),
    ("erfinv", Fit(erfinv(lambda t: t, lambda t: 1), 0, 4)),
    ("erfinv_tail", Fit(erfinv(lambda t: (t + 3) ** 2, lambda t: t + 3), -1, 1)),
    ("erfinv_far", Fit(erfinv(lambda t: (t + 5) ** 2, lambda t: t + 5), -1, 1.01, widths=(64,))),
    ("lgamma", Fit(lgamma, -0.5, 0.5, 0.1, (64,))),
    ("lgamma_large", Fit(lgamma_large, 0, 1 / 7.5**2, 0.02, (64,))),
    ("digamma", Fit(digamma, -0.462, 0.539, 0.1, (64,))),
    ("digamma_large", Fit(digamma_large, 0, 1 / 8**2, 0.05, (64,))),
]

CONSTANTS = {
    "ln2": mp.ln2,
    "log2_e": 1 / mp.ln2,
    "log10_e": 1 / mp.ln10,
    "log10_2": mp.ln2 / mp.ln10,
    "half_pi": mp.pi / 2,
    "third": mp.mpf(1) / 3,
    "one_minus_euler": 1 - mp.euler,
    "stirling": (mp.log(2 * mp.pi) - 1) / 2,
    "digamma_root": DIGAMMA_ROOT,
}


def rounded(value: Real, width: int) -> float:
    with mp.workprec(PRECISION[width]):
        return float(+value)


def words(value: Real, width: int) -> tuple[float, ...]:
    """Three floats of decreasing size whose sum is `value`."""
    parts: list[float] = []
    for _ in range(3):
        parts.append(rounded(value - mp.fsum(parts), width))
    return tuple(parts)


def errors(samples: list[Sample], coefficients: list[Real]) -> list[Real]:
    return [(mp.polyval(coefficients[::-1], t) - wanted) * weight for t, wanted, weight in samples]


def remez(samples: list[Sample], terms: int, give_up_above: Real = mp.inf) -> tuple[list[Real], Real]:
    """The minimax coefficients, lowest power first, and their weighted error."""
    reference = [(len(samples) - 1) * (2 * i + 1) // (2 * terms + 3) for i in range(terms + 1)]
    for _ in range(20):
        nodes = [samples[i] for i in reference]
        rows = [[t**k for k in range(terms)] + [(-1) ** i / w] for i, (t, _, w) in enumerate(nodes)]
        *coefficients, level = mp.lu_solve(rows, [wanted for _, wanted, _ in nodes])
        if abs(level) > give_up_above:  # the levelled error is a lower bound
            return coefficients, abs(level)
        signed = errors(samples, coefficients)
        sizes = [abs(error) for error in signed]
        if max(sizes) < 1.02 * abs(level):
            break
        runs = itertools.groupby(range(len(samples)), key=[error > 0 for error in signed].__getitem__)
        reference = [max(run, key=sizes.__getitem__) for _, run in runs]
        while len(reference) > terms + 1:
            reference.pop(0 if sizes[reference[0]] < sizes[reference[-1]] else -1)
    return coefficients, max(sizes)


def lawson(basis: Any, wanted: Any) -> Any:
    """The combination of columns with the least largest error, by reweighted least squares."""
    scale, weights = np.abs(basis).max(axis=0), np.ones(len(wanted))
    for _ in range(30):
        root = np.sqrt(weights)
        solution = np.linalg.lstsq(basis / scale * root[:, None], wanted * root, rcond=None)[0] / scale
        weights *= np.abs(basis @ solution - wanted) + 1e-9
        weights /= weights.max()
    return solution


def representable(samples: list[Sample], terms: int, width: int) -> list[float]:
    """Rounds the coefficients from the lowest power up, so that later ones absorb each rounding."""
    coefficients, _ = remez(samples, terms)
    basis = np.array([[float(weight) * float(t) ** k for k in range(terms)] for t, _, weight in samples])
    error = np.array(errors(samples, coefficients), dtype=float)
    for k in range(terms):
        error += basis[:, k] * float(rounded(coefficients[k], width) - coefficients[k])
        coefficients[k] = rounded(coefficients[k], width)
        if k + 1 < terms:
            changes = lawson(basis[:, k + 1 :], -error)
            error += basis[:, k + 1 :] @ changes
            coefficients[k + 1 :] = [
                c + float(d) for c, d in zip(coefficients[k + 1 :], changes, strict=True)
            ]
    return coefficients


def solve(name: str, fit: Fit, width: int) -> tuple[float, ...]:
    samples = []
    for i in range(GRID_POINTS):
        t = fit.low + (fit.high - fit.low) * mp.sinpi(mp.mpf(2 * i + 1) / (4 * GRID_POINTS)) ** 2
        wanted, weight = fit.model(t)
        samples.append((t, wanted, abs(weight) * 2 ** PRECISION[width]))
    terms = next(n for n in itertools.count(1) if remez(samples, n, fit.tolerance)[1] <= fit.tolerance)
    coefficients = representable(samples, terms, width)
    error = max(map(abs, errors(samples, coefficients)))
    print(f"{name:14} float{width} {terms:3} terms, error {float(error):.3f} * 2**-{PRECISION[width]}")
    return tuple(coefficients)


def wrapped(text: str, indent: str) -> str:
    return textwrap.fill(text, 110, initial_indent=indent, subsequent_indent=indent, break_on_hyphens=False)


def table(title: str, entries: dict[tuple[str, int], tuple[float, ...]]) -> str:
    rows = [
        f'    ("{name}", {width}): (\n{wrapped(", ".join(map(repr, numbers)) + ",", " " * 8)}\n    ),\n'
        for (name, width), numbers in entries.items()
    ]
    return f"{title}: dict[tuple[str, int], tuple[float, ...]] = {{\n{''.join(rows)}}}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names
    if unknown := set(names) - {name for name, _ in FITS}:
        parser.error(f"no polynomial is named {', '.join(sorted(unknown))}")
    kept = runpy.run_path(str(OUTPUT))["POLYNOMIALS"] if names else {}
    polynomials = {
        (name, width): solve(name, fit, width) if name in names or not names else kept[name, width]
        for name, fit in FITS
        for width in fit.widths
    }
    constants = {(name, width): words(c, width) for name, c in CONSTANTS.items() for width in PRECISION}
    with mp.workprec(1400):
        bits = int(mp.ldexp(2 / mp.pi, 64 * 19))
    two_over_pi = ", ".join(f"0x{bits >> 64 * i & (2**64 - 1):016X}" for i in reversed(range(20)))
    OUTPUT.write_text(
        '"""Written by scripts/fit_polynomials.py, which defines each entry. Keys are (name, bits)."""\n\n'
        f"# fmt: off\n# Lowest power first.\n{table('POLYNOMIALS', polynomials)}\n"
        f"# Each is the sum of its words.\n{table('CONSTANTS', constants)}\n"
        "# The binary expansion of 2 / pi, starting with the 64 bits before the point.\n"
        f"TWO_OVER_PI = (\n{wrapped(two_over_pi + ',', ' ' * 4)}\n)\n"
    )


if __name__ == "__main__":
    main()
