"""The reductions on the x side of a product, such as a norm's. Each block does them for its own rows.

A warp takes a row through all its passes, so the order of a sum depends on the row's length alone.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from fuselet.codegen import elementwise
from fuselet.codegen.builder import Pointer, Value, each
from fuselet.codegen.products import Values
from fuselet.ir import ops
from fuselet.ir.dtypes import bool_, int32, uint8, uint32
from fuselet.loops.product import BATCH, LINE, Computed, Matrix, Operand
from fuselet.targets.cuda.emit import threads
from fuselet.targets.cuda.emit.threads import WARP
from fuselet.targets.cuda.kernels.product.operands import WarpOperandEvaluator
from fuselet.targets.cuda.kernels.product.tiles import Tile

_RUNS_IN_FLIGHT = 8


def reduce_rows(x: Operand, tile: Tile, height: int, warps: int, name: str) -> Callable[[Value], Values]:
    """Gives the results for a row of the tile. The whole block must get here."""
    if isinstance(x, Matrix) or not x.expression.reductions:
        return lambda row: {}
    fn, steps = tile.row.fn, x.expression.steps
    tables: dict[int, Pointer] = {
        n: threads.shared_array(
            fn, f"{name}_{n}", uint8 if steps[n].dtype is bool_ else steps[n].dtype, height
        )
        for n in x.expression.reductions
    }
    thread = threads.thread_index(fn)
    with each((thread // WARP).cast(int32), tile.rows, warps) as row:
        values = reduce_row(x, tile, tile.row + row)
        with fn.when((thread % WARP).eq(0)):
            for number, table in tables.items():
                (table + row).store(values[number].cast(table.dtype))
    threads.barrier(fn)
    return lambda row: {n: (table + row).load().cast(steps[n].dtype) for n, table in tables.items()}


def reduce_row(x: Computed, tile: Tile, row: Value) -> Values:
    """A scope with the results for this row of x. The whole warp must get here."""
    fn = row.fn
    evaluator = WarpOperandEvaluator(fn, x)
    steps, runs = x.expression.steps, tile.depth.cast(uint32) // evaluator.lanes
    values = {BATCH: tile.member.cast(steps[BATCH].dtype), LINE: row.cast(steps[LINE].dtype)}
    for numbers in evaluator.nest.passes:
        operands = [steps[number].args[0] for number in numbers]
        starts = [fn.constant(ops.identity(steps[n].attr, steps[n].dtype), steps[n].dtype) for n in numbers]
        totals = [fn.variable(start.splat(evaluator.lanes)) for start in starts]
        for operand in operands:
            evaluator.prepare(values, operand)
        with fn.loop(runs.like(0), runs, _RUNS_IN_FLIGHT * WARP, carry=totals) as first:
            own = [first + threads.thread_index(fn) % WARP + at * WARP for at in range(_RUNS_IN_FLIGHT)]
            for run, found in [(run, evaluator.at(values, run.min(runs - 1), operands)) for run in own]:
                for number, operand, total in zip(numbers, operands, totals):
                    combined = elementwise.apply(steps[number].attr, total.value, found[operand])
                    total.value = (run < runs).select(combined, total.value)
        for number, total in zip(numbers, totals):
            combine = functools.partial(elementwise.apply, steps[number].attr)
            result = functools.reduce(combine, map(total.value.lane, range(evaluator.lanes)))
            values[number] = threads.across(result, combine)
    return values
