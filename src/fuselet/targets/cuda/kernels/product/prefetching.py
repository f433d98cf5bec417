"""What a product prefetches into L2 before it waits, so that memory works while the last kernel ends."""

from __future__ import annotations

from fuselet.codegen.builder import Value
from fuselet.codegen.products import element
from fuselet.ir import ops, packing
from fuselet.ir.dtypes import int32, int64, uint8, uint32
from fuselet.loops.product import BATCH, LINE, RUN, Computed, Matrix, Operand, Packed
from fuselet.targets.cuda.emit import instructions, threads
from fuselet.targets.cuda.emit.threads import GLOBAL
from fuselet.targets.cuda.kernels.product.operands import WarpOperandEvaluator
from fuselet.targets.cuda.kernels.product.tiles import Tile, Tiling, Weights

# A block asks for this many lines of weights. More only hold up its loads.
_EARLY_LINES, _LINE_BYTES = 128, 128


def weights(tiling: Tiling, own: Weights, tile: Tile, sharers: int, block_size: int) -> None:
    """The start of each column of the tile. `sharers` is how many weights go through K together."""
    w, thread = own.operand, threads.thread_index(tile.row.fn).cast(int32)
    # Along the columns, two blocks share each line.
    lines = _EARLY_LINES // sharers * (2 if isinstance(w, Matrix) and not tiling.along_depth else 1)
    if isinstance(w, Matrix) and w.pick:
        return  # The last kernel may be what picks the matrix.
    for line in (thread + first for first in range(0, lines, block_size)):
        if isinstance(w, Packed):
            column, reach = own.column(line.like(0)), tile.depth.min(lines * packing.RUN // w.encoding.bits)
            for name, array in w.arrays.present().items():
                nbytes = w.encoding.count(name, reach).max(1) * (packing.TILE * array.dtype.itemsize)
                start = element(array, 0, 0, column.cast(uint32) // packing.TILE).to(uint8)
                instructions.prefetch_if(line * _LINE_BYTES < nbytes, start + line * _LINE_BYTES)
        elif isinstance(w, Matrix) and not tiling.along_depth:
            pointer = element(w, own.column(line.like(0)), line, tile.member)
            instructions.prefetch_if(line < tile.depth.min(lines), pointer)
        else:
            n, offset = line % tiling.width, line // tiling.width * _LINE_BYTES
            for first, last in _spans(w, tile, own.column(n)):
                address = first + offset.cast(int64)
                is_wanted = (line < lines) & (n < tile.columns) & (address <= last)
                instructions.prefetch_if(is_wanted, address.as_pointer(uint8, GLOBAL))


def _spans(w: Operand, tile: Tile, column: Value) -> list[tuple[Value, Value]]:
    """The addresses of the first and the last read of the column, in each tensor."""
    if isinstance(w, Matrix):
        firsts, lasts = ([element(w, column, k, tile.member)] for k in (0, tile.depth - 1))
    else:
        evaluator = WarpOperandEvaluator(column.fn, w)
        scope, runs = evaluator.stream_scope(tile.member, column), tile.depth // evaluator.lanes
        firsts, lasts = (evaluator.addresses(scope, run) for run in (runs.like(0), runs - 1))
    return [(first.address(), last.address()) for first, last in zip(firsts, lasts, strict=True)]


def shared_by_rows(x: Operand, tile: Tile) -> None:
    """What all rows of x read, such as a norm's gain, which is in no cache."""
    if not isinstance(x, Computed):
        return
    fn, steps = tile.row.fn, x.expression.steps
    evaluator = WarpOperandEvaluator(fn, x)
    wanted = [step.args[0] for step in steps if step.op is ops.READ and step.axes == 1 << RUN]
    wanted = [n for n in wanted if not any(steps[m].op.reads_memory for m in evaluator.nest.needed([n]))]
    run = threads.thread_index(fn).cast(int32) * 4
    values = evaluator.at({BATCH: fn.constant(0), LINE: fn.constant(0)}, run, wanted)
    for number in wanted:
        instructions.prefetch_if(run * evaluator.lanes < tile.depth, values[number].as_pointer(uint8, GLOBAL))
