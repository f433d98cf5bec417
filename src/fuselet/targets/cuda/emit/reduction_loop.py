"""One thread's loops over the reduced axes, which row and column kernels share."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from fuselet.codegen import squares
from fuselet.codegen.builder import Value, Variable
from fuselet.codegen.steps import storage
from fuselet.ir import ops
from fuselet.ir.dtypes import float32, float64
from fuselet.loops.nest import Access, Nest, Partial, Store
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.block_reduce import ColumnReduce, RowReduce, Squares, Total
from fuselet.targets.cuda.emit.layout import Space
from fuselet.targets.cuda.emit.scope import Body, Point, store_run


class Runs(NamedTuple):
    """A thread takes `length` indices at a stretch. In a `transposed` result they make an aligned vector."""

    length: int = 1
    transposed: tuple[Access, ...] = ()


_SINGLY = Runs()


class ReductionLoop:
    """One thread's share of the reduced indices below `stop`: runs that start at `first`, `step` apart.

    `base` is the thread's place along the kept axes, and holds the values that do not vary in a pass.
    It takes `points` points at a time. If those `stay`, they are its whole share, and what one pass has
    loaded or computed is still in registers for the next. The first `sure` of them are known to be in range.
    """

    def __init__(
        self,
        base: Point,
        space: Space,
        span: tuple[Value, Value, Value],
        points: int,
        runs: Runs = _SINGLY,
        *,
        stay: bool = False,
        sure: int = 0,
    ) -> None:
        self.base, self.body, self._space, self._points = base, base.body, space, points
        (self._first, self._stop, self._step), self._runs, self._sure = span, runs, sure
        self._inside: dict[Point, Value | None] = {}
        self.resident = self._points_from(self._first, points, sure) if stay else None

    def run(self, inputs: Sequence[tuple[Total, int]], stores: Sequence[Store]) -> None:
        """Takes a step into each total of `inputs`, and makes `stores`, at every index.

        Widening is the slow part of a float64 sum of squares, so a thread first tries its share in float32.
        """
        fn, nest = self.body.fn, self.body.nest
        narrowed: dict[Total, tuple[Total, int]] = {}
        for total, number in () if stores and self.body.code.rereads else inputs:
            if (root := squares.narrow_root(nest, total.kind, number)) is not None:
                narrowed[total] = Squares(fn, float32, total.value.lanes), root
        self._run([narrowed.get(total, (total, number)) for total, number in inputs], stores)
        for total, (quick, root) in narrowed.items():
            total.value, is_in_range = quick.value.cast(float64), squares.is_in_range(quick.value)
            with fn.when((~is_in_range).any(), rarely=True):
                exact, span = Squares(fn, float64, total.value.lanes), (self._first, self._stop, self._step)
                again = ReductionLoop(self.base, self._space, span, self._runs.length, self._runs)
                again._run([(exact, root)], ())
                total.value = is_in_range.select(total.value, exact.value)

    def _run(self, inputs: Sequence[tuple[Total, int]], stores: Sequence[Store]) -> None:
        nest = self.body.nest
        wanted = [number for _, number in inputs] + [store.value for store in stores]
        if not wanted:
            return
        self.base.hoist(wanted, nest.reduced_axes)

        transposed = [store for store in stores if store.access in self._runs.transposed]

        def take(points: Sequence[Point]) -> None:
            for point in points:
                point.values.update(self.base.values)
                point.preload(nest.needed(wanted, point.values))
            for end, point in enumerate(points, 1):
                point.evaluate(wanted)
                for total, number in inputs:
                    total.include(point.values[number].splat(point.lanes), self._inside[point])
                point.store([store for store in stores if store not in transposed])
                if transposed and end % self._runs.length == 0:
                    store_run(points[end - self._runs.length : end], transposed)

        carried = [total.variable for total, _ in inputs]
        if self.resident is not None:
            take(self.resident)
        elif nest.partials:
            self._loop_without_masks(take, carried)
        else:
            stride = self._step * (self._points // self._runs.length)
            with self.body.fn.loop(self._first, self._stop, stride, carry=carried) as first:
                take(self._points_from(first, self._points, 0))

    def recompute_addresses(self) -> None:
        """Rematerializes the resident points' addresses, which compilers would keep in registers."""
        if self.resident is not None:
            disguised = threads.exchange(self._first, 0)
            for point, fresh in zip(self.resident, self._points_from(disguised, self._points, self._sure)):
                point.indices, point.valid = fresh.indices, fresh.valid

    def values(self, number: int) -> Iterator[Value]:
        """A step at each of the points that stay."""
        self.base.hoist([number], self.body.nest.reduced_axes)
        for point in self.resident or ():
            point.values.update(self.base.values)
            point.evaluate([number])
            yield point.values[number].splat(point.lanes)

    def _loop_without_masks(
        self, take: Callable[[Sequence[Point]], None], carried: Sequence[Variable]
    ) -> None:
        """Whole batches, which is all that most pieces have, and then the rest one point at a time."""
        fn = self.body.fn
        first = fn.variable(self._first)
        for count in dict.fromkeys((self._points, 1)):

            def fits(reach: Value = self._step * (count - 1)) -> Value:
                return first.value + reach < self._stop

            with fn.when(fits()), fn.repeat(fits, first, *carried):
                take(self._points_from(first.value, count, count))
                first.value += self._step * count

    def _points_from(self, first: Value, count: int, sure: int) -> list[Point]:
        points = []
        for number in range(count):
            run, place = divmod(number, self._runs.length)
            index, valid = first + self._step * run + place, self.base.valid
            inside = None if number < sure else index < self._stop
            if inside is not None:
                index, valid = inside.select(index, 0), inside if valid is None else inside & valid
            indices = [*self.base.indices, *self.body.unflatten(index, self._space)]
            points.append(Point(self.body, indices, self.body.code.lanes, valid))
            self._inside[points[-1]] = inside
        return points


def reduce_whole(
    loop: ReductionLoop,
    team: RowReduce | ColumnReduce,
    after_pass: Callable[[int], None] = lambda ended: None,
) -> None:
    """All the passes and stores of a `row` or `column` nest. `after_pass` is told how many have ended."""
    base, nest = loop.base, loop.body.nest
    for point in loop.resident or ():
        point.preload(_row_loads(loop.body))
    # What a whole row shares would otherwise be asked for only after the reductions.
    base.preload(n for n, step in enumerate(nest.steps) if not step.axes & nest.reduced_axes)
    after_pass(0)
    stores = nest.stores_of(along_reduced=True)
    is_late = loop.resident is not None or count_passes(nest) > len(nest.passes)
    for ended, reductions in enumerate(nest.passes, 1):
        steps = [nest.steps[number] for number in reductions]
        totals = [Total(base.body.fn, step.attr, step.dtype, base.lanes) for step in steps]
        inputs = [(total, step.args[0]) for total, step in zip(totals, steps, strict=True)]
        loop.run(inputs, stores if ended == len(nest.passes) and not is_late else ())
        team.combine(totals)
        base.values.update(zip(reductions, (total.value for total in totals), strict=True))
        after_pass(ended)
    if is_late:
        if nest.kind == "column":
            loop.recompute_addresses()
        loop.run((), stores)
    _store_per_row(base, team, team.is_first)


def count_passes(nest: Nest) -> int:
    """Stores along the reduced axes take a pass of their own only if they wait for the last reductions."""
    stages = (nest.steps[store.value].stage + 1 for store in nest.stores_of(along_reduced=True))
    return max([len(nest.passes), *stages])


def reduce_piece(loop: ReductionLoop, team: RowReduce | ColumnReduce, piece: Value) -> None:
    """One piece of a `row_pieces` or `column_pieces` nest."""
    base, nest = loop.base, loop.body.nest
    totals = partial_totals(loop.body, base.lanes)
    inputs = [(total, partial.value) for total, partial in zip(totals, nest.partials, strict=True)]
    loop.run(inputs, nest.stores_of(along_reduced=True))
    team.combine(totals)
    with base.body.fn.when(team.is_first):
        write_partials(base, nest.partials, totals, piece)
    _store_per_row(base, team, team.is_first & piece.eq(0))


def _row_loads(body: Body) -> list[int]:
    """The loads that differ from row to row and along each: unlike a weight, they are not in any cache."""
    nest, mask = body.nest, body.nest.reduced_axes
    return [
        n
        for n, step in enumerate(nest.steps)
        if step.op is ops.LOAD and step.axes & mask and step.axes & ~mask
    ]


def partial_totals(body: Body, lanes: int) -> list[Total]:
    steps = body.nest.steps
    return [Total(body.fn, partial.kind, steps[partial.value].dtype, lanes) for partial in body.nest.partials]


def write_partials(point: Point, partials: Sequence[Partial], totals: Sequence[Total], piece: Value) -> None:
    with point.if_valid():
        for partial, total in zip(partials, totals, strict=True):
            stride = point.body.number(partial.piece_stride)
            raw = total.value.cast(storage(partial.access.dtype))
            point.write(partial.access, raw, piece.cast(stride.dtype) * stride)


def _store_per_row(base: Point, team: RowReduce | ColumnReduce, is_writer: Value) -> None:
    body = base.body
    if stores := body.nest.stores_of(along_reduced=False):
        if body.code.rereads:
            team.barrier()  # the rest of the team may not have read the old values yet
        with body.fn.when(is_writer):
            base.store(stores)
