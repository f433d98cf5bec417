"""Scatters in one pass over the positions, in their order. No two threads have the same row."""

from __future__ import annotations

from fuselet.codegen.arguments import Word
from fuselet.codegen.builder import Value, each
from fuselet.codegen.scatter import combine, is_below, narrow, widen
from fuselet.loops.scatter import RowMatrix, ScatterPart, ScatterPlanner
from fuselet.records import NamedTuple
from fuselet.targets.cpu.emit.costs import element_cost
from fuselet.targets.cpu.kernels import launching
from fuselet.targets.cpu.kernels.launching import Worker
from fuselet.targets.cpu.kernels.scatter import vectors as rows
from fuselet.targets.cpu.kernels.scatter.producers import Producer, Row
from fuselet.targets.cpu.kernels.scatter.vectors import LANES, TableRow

# In the units of `costs`.
_WORK_PER_THREAD = 200_000


class InOrderPass(NamedTuple):
    """Threads share out the `lines` if there are several, and else the rows. No `width` means one column."""

    kind: str
    keys: Producer
    values: Producer
    table: RowMatrix
    rows: Word
    width: Word | None
    line: Word
    lines: Word | None


def pass_of(planner: ScatterPlanner, part: ScatterPart) -> InOrderPass:
    return InOrderPass(
        part.kind,
        Producer.of(part.keys, has_columns=False),
        Producer.of(part.values, has_columns=True),
        planner.matrix(part.table),
        part.rows,
        None if part.width == 1 else part.width,
        part.line,
        None if part.length == part.line else part.length // part.line,
    )


def plan(planner: ScatterPlanner, part: ScatterPart, features: frozenset[str]) -> None:
    args = pass_of(planner, part)
    work = part.length * (part.width + LANES) * (element_cost(part.values.nest) + 2)
    # Each thread reads all the keys of a single line, which is most of the work for one column.
    threads = 1 if args.lines is None and args.width is None else work // _WORK_PER_THREAD + 1
    planner.plan.launches.append(launching.launch("scatter_in_order", scatter, args, threads, features))


def scatter(worker: Worker, args: InOrderPass) -> None:
    zero, dtype = args.rows.like(0), args.table.dtype
    low, high = worker.share(args.rows) if args.lines is None else (zero, args.rows)
    span = (zero, args.line) if args.lines is None else (n * args.line for n in worker.share(args.lines))

    def updated(old: Value, value: Value) -> Value:
        return narrow(combine(args.kind, widen(old, dtype, value.dtype), value), dtype)

    with each(*span) as position:
        key = args.keys.element(position)
        with zero.fn.when(is_below(key - low, high - low)):
            target = TableRow(args.table, key)
            if args.width is None:
                target.start.store(updated(target.start.load(), args.values.element(position)))
            else:
                row = Row(args.values, position, zero)
                with rows.vectors(args.width) as (lanes, column):
                    value = row.vector(lanes, column)
                    new = (
                        narrow(value, dtype)
                        if args.kind == "set"
                        else updated(target.load(lanes, column), value)
                    )
                    target.store(lanes, column, new)
