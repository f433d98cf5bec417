"""The algebra of a scan, which both targets' kernels share.

An *element* stands for a run of positions. It is one value for `add` and its kin, and for `linear` the pair
`(a, b)` of the map `h -> a * h + b`. The *state* is the scan's result so far.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen import elementwise
from fuselet.codegen.builder import Value
from fuselet.ir import ops

Element = Sequence[Value]


def identity(kind: str, like: Value) -> Element:
    """Its last part is the state that a scan starts from."""
    return [like.like(number).splat(like.lanes) for number in ops.scan_identity(kind, like.dtype)]


def advance(kind: str, state: Value, element: Element) -> Value:
    """The state after one position."""
    return element[0] * state + element[1] if kind == "linear" else elementwise.apply(kind, state, *element)


def skip(kind: str, state: Value, element: Element) -> Value:
    """The state after a run. A product of factors may overflow where the state itself stays zero."""
    if kind != "linear":
        return advance(kind, state, element)
    return (state.eq(0) & ~element[0].is_nan()).select(element[1], advance(kind, state, element))


def combine(kind: str, earlier: Element, later: Element) -> Element:
    factors = [a * b for a, b in zip(earlier[:-1], later[:-1], strict=True)]
    return [*factors, skip(kind, earlier[-1], later)]


def select(condition: Value, if_true: Element, if_false: Element) -> Element:
    return [condition.select(a, b) for a, b in zip(if_true, if_false, strict=True)]
