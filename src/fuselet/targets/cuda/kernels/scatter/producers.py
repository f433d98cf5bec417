"""Computes a scatter's keys and values where its kernels need them, at any position."""

from __future__ import annotations

from collections.abc import Sequence

from fuselet.codegen.arguments import Static, Word
from fuselet.codegen.builder import Value
from fuselet.codegen.scatter import is_below
from fuselet.records import NamedTuple
from fuselet.targets.cuda.emit.layout import Code, NestLayout, Space
from fuselet.targets.cuda.emit.scope import Body, Point, start_loads


class ThreadProducer(NamedTuple):
    """A nest, and the space of its positions."""

    form: Static[tuple[Code, Space]]
    params: tuple[Word, ...]

    @staticmethod
    def of(layout: NestLayout, lanes: int | None = None) -> ThreadProducer:
        """With `lanes`, the nest has columns."""
        space = layout.space(layout.nest.kept[:-1] if lanes else layout.nest.kept)
        return ThreadProducer(Static((layout.code(lanes or 1), space)), tuple(layout.params))

    def at(
        self, positions: Sequence[Value], vector: Value | None = None, *, invariant: bool = False
    ) -> list[Value]:
        """The loads for all the positions are in flight together."""
        code, space = self.form.value
        body, wanted = Body(positions[0].fn, code, self.params, invariant), len(code.nest.steps) - 1
        columns = [] if vector is None else [vector.cast(body.index_type) * code.lanes]
        points = [
            Point(body, [*body.unflatten(position.cast(body.index_type), space), *columns], code.lanes)
            for position in positions
        ]
        start_loads(points, [wanted])
        for point in points:
            point.evaluate([wanted])
        return [point.values[wanted].splat(code.lanes) for point in points]


class Keys(NamedTuple):
    producer: ThreadProducer
    length: Word
    rows: Word

    def at(self, positions: Sequence[Value]) -> list[tuple[Value, Value]]:
        """Each key, and whether the table has such a row. A position past the end has none."""
        length = self.length.cast(positions[0].dtype)
        keys = self.producer.at([position.min(length - 1) for position in positions])
        return [
            (key, is_below(key, self.rows) & (at < length)) for key, at in zip(keys, positions, strict=True)
        ]
