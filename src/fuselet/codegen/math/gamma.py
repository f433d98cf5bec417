"""lgamma and digamma. Both cancel near their negative zeros, so float32 is computed in float64."""

from __future__ import annotations

import math

from fuselet.codegen.builder import Value
from fuselet.codegen.math import floats, trigonometric
from fuselet.codegen.math.floats import choose, polynomial
from fuselet.codegen.math.logarithm import log_pair
from fuselet.codegen.math.pairs import Pair
from fuselet.ir.dtypes import float64, int32

_SHIFTS = 7


def _log(x: Pair) -> Pair:
    high, low = log_pair(x.high)
    return Pair(high, low + x.low / x.high)


def _lgamma_positive(x: Value) -> Pair:
    """Stirling's series, or lgamma(2 + t) for |t| <= 1/2 and the log of the factors between there and x."""
    fn, large = x.fn, x > _SHIFTS + 0.5
    whole = x.intrinsic("roundeven")
    t = x - whole
    near_two = Pair.constant("one_minus_euler", x).plus(Pair.product(polynomial("lgamma", t), t)).times(t)

    high, low = fn.variable(x.like(1)), fn.variable(x.like(0))
    with fn.loop(fn.constant(2, int32), _SHIFTS + 1, carry=[high, low]) as i:
        step = i.cast(float64)
        high.value, low.value = Pair(high.value, low.value).times((step < whole).select(t + step, 1))
    below_two = Pair.ordered_sum(x.like(1), whole.eq(0).select(x, 0)).times(x)
    factors = below_two.where((whole < 2) | large, Pair(high.value, low.value))
    log = _log(factors)

    inverse = 1 / x
    series = Pair.constant("stirling", x).plus(polynomial("lgamma_large", inverse * inverse) * inverse)
    stirling = log.plus(x.like(-1)).times(Pair.sum(x, -0.5)).plus(series)
    return stirling.where(large, near_two.plus(log.scaled((whole < 2).select(x.like(-1), 1))))


def _lgamma(x: Value) -> Value:
    size = abs(x)
    positive = _lgamma_positive(size)
    # gamma(-s) gamma(s) = -pi / (s sin(pi s))
    sine = abs(trigonometric.sine_of(*trigonometric.half_turns(size)))
    reflection = _log(Pair.product(sine, size).over(Pair.constant("half_pi", x).scaled(2)))
    result = reflection.plus(positive).scaled(-1).where(x < -(2.0**-70), positive).rounded()
    pole = (x <= 0) & x.intrinsic("trunc").eq(x)
    return choose(result, (x.is_nan(), x), (pole | ~floats.is_finite(result) | size.eq(math.inf), math.inf))


def _digamma_positive(x: Value) -> Pair:
    """The asymptotic series, or digamma between 1 and 2 and the reciprocals between there and x."""
    fn, whole = x.fn, x.intrinsic("floor")
    fraction = x - whole
    root_high, root_low, _ = floats.words("digamma_root", x)
    t = Pair.ordered_sum(*Pair.sum(fraction, 1 - root_high).plus(x.like(-root_low)))
    start = t.times(Pair.ordered_sum(x.like(1), polynomial("digamma", t.high)))

    high, low = fn.variable(start.high), fn.variable(start.low)
    with fn.loop(fn.constant(1, int32), _SHIFTS, carry=[high, low]) as i:
        step = i.cast(float64)
        high.value, low.value = Pair(high.value, low.value).plus(
            (step < whole).select(1 / (fraction + step), 0)
        )
    inverse = 1 / x
    small = Pair(high.value, low.value).plus((x < 1).select(-inverse, 0))
    series = polynomial("digamma_large", inverse * inverse).fma(inverse, -0.5) * inverse
    return log_pair(x).plus(series).where(x >= _SHIFTS + 1, small)


def _digamma(x: Value) -> Value:
    size = abs(x)
    positive = _digamma_positive(size)
    # digamma(-s) = digamma(s) + 1 / s + pi / tan(pi s)
    rest, quarters = trigonometric.half_turns(size)
    minus_cotangent = trigonometric.tangent_of(rest, quarters + 1)
    reflected = positive.plus(1 / size).plus(Pair.constant("half_pi", x).times(minus_cotangent * -2))
    return choose(
        reflected.where(x < 0, positive).rounded(),
        (size < 2.0**-70, -1 / x),
        ((x < 0) & x.intrinsic("trunc").eq(x), math.nan),
        (~(x < math.inf), x),
    )


def lgamma(x: Value) -> Value:
    return x.fn.call_outlined("lgamma", _lgamma, x.cast(float64)).cast(x.dtype)


def digamma(x: Value) -> Value:
    return x.fn.call_outlined("digamma", _digamma, x.cast(float64)).cast(x.dtype)
