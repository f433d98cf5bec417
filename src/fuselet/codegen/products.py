"""What every target's product kernels do alike: pick a row's adapter, and finish its sums."""

from __future__ import annotations

from typing import NamedTuple

from fuselet.codegen import halves
from fuselet.codegen.builder import Pointer, Value
from fuselet.codegen.steps import decode, storage
from fuselet.ir.dtypes import DType, float32, float64, int64, uint64
from fuselet.loops.product import Adapters, Matrix, Product


def element(matrix: Matrix, row: Value | int, column: Value | int, layer: Value | int = 0) -> Pointer:
    """The address of one element, whose indices are not negative. `layer` picks a matrix of the stack."""
    address: Value = matrix.address
    space = address.fn.module.table_space  # tensors live where constants do
    pointer = address.as_pointer(storage(matrix.dtype), space)
    steps = (layer, matrix.stack_stride), (row, matrix.row_stride), (column, matrix.column_stride)
    for index, stride in steps:
        if isinstance(index, Value):
            pointer += stride * index.unsigned_bits().cast(int64)
        elif index:
            pointer += stride * index
    return pointer


def read(pointer: Pointer, dtype: DType, lanes: int = 1) -> Value:
    """Consecutive elements of `dtype`, as float32."""
    return decode(pointer.load(lanes), dtype).cast(float32)


def write(pointer: Pointer, dtype: DType, value: Value) -> None:
    pointer.store(halves.narrow(value, dtype) if dtype.is_half else value)


class Choice(NamedTuple):
    """Which weights a row takes, and the factor of its sums. A row with no adapter is not `active`."""

    layer: Value
    active: Value
    scale: Value

    def only(self, count: Value) -> Value:
        """`count`, or 0 for a row with no adapter."""
        return self.active.select(count, 0)


def choose(product: Product, row: Value) -> Choice:
    fn = row.fn
    layer = fn.constant(0)
    active = layer.eq(0)
    if (adapters := product.adapters) is not None:
        chosen = element(adapters.ids, row, 0).load().cast(int64)
        active = chosen.cast(uint64) < adapters.count.cast(uint64)
        layer = active.select(chosen, 0)
    scale = fn.variable(active.select(product.scale.bitcast(float64).cast(float32), 0.0))
    if product.scales is not None:
        with fn.when(active):
            scale.value *= read(element(product.scales, 0, 0, layer), product.scales.dtype)
    return Choice(layer, active, scale.value)


def has_bad_id(adapters: Adapters, row: Value) -> Value:
    """Whether the row's id is neither -1 nor in the stack."""
    chosen = element(adapters.ids, row, 0).load().cast(int64)
    count: Value = adapters.count
    return chosen.ne(-1) & (chosen.cast(uint64) >= count.cast(uint64))


def addend(product: Product, row: Value, column: Value, lanes: int = 1) -> Value:
    """What is added to the scaled sums: the bias, and what `out` holds if it accumulates."""
    fn, out, bias = row.fn, product.out, product.bias
    total = fn.variable(fn.constant(0, float32, lanes))
    with fn.when(bias.address.ne(0)):
        total.value = read(element(bias, 0, column), bias.dtype, lanes)
    with fn.when(product.accumulate.ne(0)):
        total.value += read(element(out, row, column), out.dtype, lanes)
    return total.value


def finish(
    product: Product, row: Value, column: Value, sums: Value, scale: Value, layer: Value | int = 0
) -> None:
    """Stores the results that `sums` are for, with their one rounding."""
    result = sums * scale + addend(product, row, column, sums.lanes)
    write(element(product.out, row, column, layer), product.out.dtype, result)


def sum_of_pieces(product: Product, row: Value, column: Value, lanes: int = 1) -> Value:
    """Adds up the stack of partial sums that is `product.x`, from first to last."""
    total = row.fn.variable(row.fn.constant(0, float32, lanes))
    with row.fn.loop(0, product.pieces, carry=[total]) as piece:
        total.value += element(product.x, row, column, piece).load(lanes)
    return total.value
