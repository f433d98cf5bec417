"""Builds a nest from a group of writes: coalesces and orders its loops, and makes each size a parameter."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import cast

from fuselet.ir import ops
from fuselet.ir.dtypes import DType
from fuselet.ir.graph import in_order
from fuselet.ir.reals import Number
from fuselet.ir.sizes import Polynomial, Size, Symbol
from fuselet.loops.nest import Access, Kind, Nest, Param, Part, Partial, Step, Store, Stride
from fuselet.loops.scatter import ScatterPart
from fuselet.schedule.grouping import NestGroup, RootWrite
from fuselet.schedule.indexing import Affine, Loops
from fuselet.schedule.lowering import Term
from fuselet.schedule.memory_order import is_close


class _Axis:
    """`strides` has one entry for each of the nest's locations."""

    def __init__(self, extent: Size, strides: list[Size]) -> None:
        self.extent, self.strides = extent, strides


def bind(group: NestGroup, loops: Loops) -> Part:
    # Depth first keeps few values alive, and gives equal computations equal steps.
    terms = in_order(write.term for write in group.writes)
    read = [term for term in terms if isinstance(term.attr, Affine)]
    locations = [term.attr for term in read] + [write.location for write in group.writes]
    strides = [dict(location.strides) for location in locations]
    # What is broadcast stays in cache, and scattering costs more than gathering.
    moving = max(map(len, strides))
    weights = [0 if term.op is ops.INDEX else 8 if len(term.attr.strides) == moving else 1 for term in read]
    weights += [12 if group.reduction or group.partials else 8 * len(read) + 1] * len(group.writes)

    def axes_of(variables: Sequence[Symbol]) -> list[_Axis]:
        axes = [_Axis(loops.extents[v], [each.get(v, 0) for each in strides]) for v in variables]
        return _coalesce(axes)

    first = group.writes[0].root
    variables = list(dict.fromkeys(first.cell.loops + first.reduced))
    shape = group.reduction or group.partials
    kept = axes_of([v for v in variables if not shape or v in shape.kept]) or [_Axis(1, [0] * len(locations))]
    reduced = axes_of([v for v in variables if shape and v in shape.reduced])
    if not (group.reduction and group.partials):
        kept.sort(key=lambda axis: -max(abs(loops.shapes.hint(stride)) for stride in axis.strides))
        _put_closest_last(kept, weights)
    if shape and shape.order == "row":
        _put_closest_last(reduced, weights[: len(read)])

    binder = _Binder(kept + reduced)
    extents = tuple(binder.param(axis.extent) for axis in kept + reduced)
    steps = binder.steps(terms, read, len(kept))
    numbers = {term: number for number, term in enumerate(terms)}

    stores, partials = [], []
    for n, write in enumerate(group.writes, len(read)):
        access, value = binder.access(write.term.dtype, write.location, n), numbers[write.term]
        if write.root.partials:
            partials.append(
                Partial(access, value, write.root.node.attr.kind, binder.stride(write.piece_stride))
            )
        else:
            stores.append(Store(access, value))

    cut = group.partials or group.reduction
    piece = binder.param(cut.piece) if cut and cut.piece is not None else None
    suffix = "_pieces" if not group.reduction else "_scan" * abs(group.reduction.direction)
    kind = cast(Kind, shape.order + suffix if shape else "map")
    body = tuple(steps), tuple(stores), tuple(partials)
    overwrites = any(write.in_place for write in group.writes)
    nest = Nest(
        kind, extents[: len(kept)], extents[len(kept) :], *body, piece, len(binder.params), overwrites
    )
    return Part(nest, binder.params)


def bind_scatter(write: RootWrite, loops: Loops) -> ScatterPart:
    assert write.table
    kind, *settings = write.root.node.attr
    (keys, values), (*positions, column) = write.term.args, write.root.cell.loops
    parts = _bind_value(keys, positions, [], loops), _bind_value(values, positions, [column], loops)
    return ScatterPart(kind, *parts, write.table, *settings)


def _bind_value(value: Term, positions: list[Symbol], columns: list[Symbol], loops: Loops) -> Part:
    """A map that only computes `value`. Its loops keep their order, and so count the same positions."""
    terms = in_order([value])
    read = [term for term in terms if isinstance(term.attr, Affine)]

    def axis_of(variable: Symbol) -> _Axis:
        return _Axis(loops.extents[variable], [dict(term.attr.strides).get(variable, 0) for term in read])

    axes: list[_Axis] = []
    for variable in positions:
        axes[-1:] = _coalesce([*axes[-1:], axis_of(variable)], in_order=True)
    axes = [*(axes or [_Axis(1, [0] * len(read))]), *map(axis_of, columns)]
    binder = _Binder(axes)
    extents = tuple(binder.param(axis.extent) for axis in axes)
    steps = tuple(binder.steps(terms, read, len(axes)))
    return Part(Nest("map", extents, (), steps, (), (), None, len(binder.params)), binder.params)


def _coalesce(axes: list[_Axis], in_order: bool = False) -> list[_Axis]:
    """Joins two axes wherever one step of the outer is a whole run of the inner in every location."""
    for outer, inner in itertools.pairwise(axes) if in_order else itertools.permutations(axes, 2):
        pairs = zip(outer.strides, inner.strides, strict=True)
        if all(big == small * inner.extent for big, small in pairs):
            outer.extent, outer.strides = outer.extent * inner.extent, inner.strides
            return _coalesce([axis for axis in axes if axis is not inner])
    return axes


def _put_closest_last(axes: list[_Axis], weights: list[int]) -> None:
    """The last axis is the one to vectorise: that along which the most memory is adjacent."""

    def closeness(axis: _Axis) -> int:
        scores = (
            2 if stride == 1 else 0 if stride == 0 else 1 if is_close(stride) else -2
            for stride in axis.strides
        )
        return sum(weight * score for weight, score in zip(weights, scores, strict=False))

    best = max(reversed(axes), key=closeness)
    axes.remove(best)
    axes.append(best)


class _Binder:
    def __init__(self, axes: list[_Axis]) -> None:
        self._axes = axes
        self._slots: dict[Polynomial, Param] = {}
        self.params: list[Number] = []

    def param(self, number: Number) -> Param:
        """Equal expressions share a slot. Equal numbers do not, or the code would depend on their values."""
        if isinstance(number, Polynomial) and number in self._slots:
            return self._slots[number]
        param = Param(len(self.params))
        self.params.append(number)
        if isinstance(number, Polynomial):
            self._slots[number] = param
        return param

    def stride(self, stride: Size) -> Stride:
        return stride if isinstance(stride, int) and (stride == 0 or is_close(stride)) else self.param(stride)

    def steps(self, terms: list[Term], read: list[Term], kept: int) -> list[Step]:
        accesses = {term: self.access(term.dtype, term.attr, n) for n, term in enumerate(read)}
        numbers = {term: number for number, term in enumerate(terms)}
        steps: list[Step] = []
        for term in terms:
            args = tuple(numbers[arg] for arg in term.args)
            attr = self.param(term.attr) if term.op is ops.SCALAR else accesses.get(term, term.attr)
            steps.append(Step.after(steps, term.op, term.dtype, args, attr, kept))
        return steps

    def access(self, dtype: DType, location: Affine, number: int) -> Access:
        strides = tuple(self.stride(axis.strides[number]) for axis in self._axes)
        return Access(dtype, self.param(location.base), strides, tuple(map(self.stride, location.jumps)))
