"""Scans. A team of threads takes a row, or a few columns, a chunk at a time.

Each thread combines four neighbouring positions. Warps scan those totals with shuffles, and share theirs
through shared memory. The team follows from the length alone, so the bits do not depend on the batch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fuselet.codegen import scans
from fuselet.codegen.builder import Function, Value, Variable
from fuselet.ir.sizes import Size, ceil_div
from fuselet.loops.nest import Step
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.layout import BlockSize, Code, NestLayout, NestTask, Space, streams
from fuselet.targets.cuda.emit.scope import Body, Point
from fuselet.targets.cuda.emit.threads import WARP

LONGEST = 1 << 17
"""A longer scan is cut into pieces, which blocks can share."""

_POSITIONS = _LANES = 4

# The longest scan that each size of team takes.
_ROW_TEAMS = ((8, 1), (64, 8), (1024, WARP), (None, threads.BLOCK))
_COLUMN_TEAMS = ((16, 1), (128, 4), (None, 64))


def _team(layout: NestLayout) -> int:
    length = layout.count(layout.nest.reduced)
    teams = _ROW_TEAMS if layout.nest.kind == "row_scan" else _COLUMN_TEAMS
    return next(team for longest, team in teams if longest is None or layout.shapes.at_least(longest, length))


def block_size(layout: NestLayout) -> BlockSize:
    is_wide = layout.nest.kind == "column_scan" and _team(layout) == _COLUMN_TEAMS[-1][1]
    return BlockSize(*[threads.ROOMY_BLOCK if is_wide else threads.BLOCK] * 2)


def lay_out(layout: NestLayout, block_threads: Size) -> NestTask:
    assert isinstance(block_threads, int)
    nest, team = layout.nest, _team(layout)
    lanes = _LANES if layout.fills_vectors(_LANES) else 1
    vectors = layout.count(nest.kept) // (lanes if nest.kind == "column_scan" else 1)
    work = ScanSchedule(layout.code(lanes), layout.space(nest.kept), team, block_threads)
    return NestTask(work, layout.params, ceil_div(vectors, block_threads // team))


class ScanSchedule(NamedTuple):
    """Along a row, a team's members are neighbours in the block. Along columns, its teams are."""

    code: Code
    space: Space
    team: int
    block_threads: int

    @property
    def _in_rows(self) -> bool:
        return self.code.nest.kind == "row_scan"

    def emit(self, fn: Function, params: Sequence[Value], block: Value) -> None:
        body, nest, teams = Body(fn, self.code, params), self.code.nest, self.block_threads // self.team
        thread, width = (
            threads.thread_index(fn).cast(body.index_type),
            1 if self._in_rows else self.code.lanes,
        )
        if self._in_rows:
            own_team, member = thread // self.team, thread % self.team
        else:
            own_team, member = thread % teams, thread // teams
        first = (block.cast(body.index_type) * teams + own_team) * width
        exists = first < body.count(self.space.length)
        kept, length = body.unflatten(exists.select(first, 0), self.space), body.count(nest.reduced[0])
        states = {
            number: Variable(scans.identity(step.attr.kind, fn.constant(0, step.dtype, width))[-1])
            for number, step in nest.scans.items()
        }
        chunk = self.team * _POSITIONS
        with fn.loop(length.like(0), length, chunk, carry=list(states.values())) as done:
            start = done + member * _POSITIONS
            points = self._points(body, kept, start, length, exists)
            for point in points:
                point.preload(range(len(nest.steps)))
            for ahead in self._points(body, kept, start + chunk, length, exists)[
                : 1 if self._in_rows else None
            ]:
                for access in streams(nest) if self.team > WARP else ():
                    threads.prefetch(ahead.addresses(access)[0])
            for number, step in nest.scans.items():
                self._scan(number, step, points, states[number], own_team, member)
            for point in points:
                point.store(nest.stores)

    def _points(
        self, body: Body, kept: list[Value], start: Value, length: Value, exists: Value
    ) -> list[Point]:
        """A thread's positions in the scan's order. Those past the end come last, so they spoil nothing."""
        points, step = [], self.code.lanes if self._in_rows else 1
        for position in (start + offset for offset in range(0, _POSITIONS, step)):
            is_inside = position < length
            index = is_inside.select(length - step - position if body.nest.runs_backwards else position, 0)
            points.append(Point(body, [*kept, index], self.code.lanes, exists & is_inside))
        return points

    def _scan(
        self, number: int, step: Step, points: list[Point], state: Variable, own_team: Value, member: Value
    ) -> None:
        kind, lanes = step.attr.kind, self.code.lanes
        elements: list[scans.Element] = []
        for point in points:
            point.evaluate(step.args)
            elements.append([point.values[arg].splat(lanes) for arg in step.args])
        is_one_vector, order = self._in_rows and lanes > 1, slice(None, None, -1 if step.attr.reverse else 1)
        if is_one_vector:
            elements = [[part.lane(lane) for part in elements[0]] for lane in range(lanes)[order]]
        total = functools.reduce(functools.partial(scans.combine, kind), elements)
        prefixes = [self._state_before(kind, total, state, own_team, member)]
        for element in elements:
            prefixes.append(scans.advance(kind, prefixes[-1], element))
        if self.team == 1:
            state.value = prefixes[-1]
        results = prefixes[:-1] if step.attr.exclusive else prefixes[1:]
        for point, result in zip(points, [member.fn.pack(results[order])] if is_one_vector else results):
            point.values[number] = result

    def _state_before(
        self, kind: str, total: scans.Element, state: Variable, own_team: Value, member: Value
    ) -> Value:
        """The state at this thread's first position. It moves `state` past the whole chunk."""
        if self.team == 1:
            return state.value
        fn, teams = member.fn, self.block_threads // self.team
        distance = 1 if self._in_rows else teams
        in_warp = min(self.team, max(WARP // distance, 1))
        before = scans.identity(kind, total[0])
        for bit in (1 << level for level in range(in_warp.bit_length() - 1)):
            other, is_later = [threads.exchange(part, bit * distance) for part in total], (member & bit).ne(0)
            before = scans.select(is_later, scans.combine(kind, other, before), before)
            total = scans.combine(
                kind, scans.select(is_later, other, total), scans.select(is_later, total, other)
            )
        warps, width, own = self.team // in_warp, total[0].lanes, state.value
        if warps == 1:
            state.value = scans.skip(kind, own, total)
            return scans.skip(kind, own, before)
        size, warp = len(total) * width, member // in_warp
        shared = (
            threads.shared_array(fn, threads.SCRATCH, total[0].dtype, warps * teams * size) + own_team * size
        )
        align = min(width * total[0].dtype.itemsize, 16)
        with fn.when((member % in_warp).eq(0)):
            for position, part in enumerate(total):
                (shared + (warp * (teams * size) + position * width)).store(part, align=align)
        threads.barrier(fn)
        for other_warp in range(warps):
            own = warp.eq(other_warp).select(state.value, own)
            places = (
                shared + (other_warp * teams * size + position * width) for position in range(len(total))
            )
            state.value = scans.skip(kind, state.value, [place.load(width, align=align) for place in places])
        threads.barrier(fn)
        return scans.skip(kind, own, before)
