"""The order of summation on every CPU. Nothing here depends on the instruction set, so the bits do not.

- A row goes in runs of `RUN` elements. Element `i` of a run is added to lane `i % ROW_LANES`. The lanes are
  then folded in halves down to `TOTAL_LANES`, and added to the row's totals, which are float64.
- A column is added in order, in pieces of `column_piece` rows, and then the pieces in order, in float64.
- A product with contiguous columns adds term `k` to lane `k % DOT_LANES`. Each four lanes are folded in
  halves, and then their four sums. In any other layout it adds slices of `DOT_SLICE` terms, in order.

Narrower registers hold these lanes between them, and wider ones hold several rows' lanes. The one exception
is products with SSE2, which has no FMA: emulating it would be many times slower, so they round twice.
"""

from __future__ import annotations

from fuselet.ir import ops, sizes
from fuselet.ir.dtypes import DType, float64
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size

RUN, ROW_LANES, TOTAL_LANES = 2048, 16, 4
# Longer rows and columns are split into pieces that threads can share. So is every tensor of a list.
LONGEST_ROW, ROW_PIECE, LONGEST_COLUMN = 1 << 17, 1 << 14, 512
# Up to this length, a row's squares are summed in float64 without trying float32 first.
LONGEST_SHORT_ROW = 28

# A scan along a row takes so many elements at once, by a Sklansky network. Along a column it goes in order.
SCAN_LANES = 16

DOT_LANES, DOT_SLICE = 8, 8
# Split-K: the most terms to sum at once, with contiguous columns and with any other layout.
DOT_PIECE, SLICED_DOT_PIECE = 4096, 1024


def column_piece(length: Size, shapes: Shapes) -> Size:
    """Up to 32 pieces of at least 16 rows, and from there on pieces of 256."""
    return 16 * sizes.ceil_div(length, 512) if shapes.at_least(8192, length) else 256


def order_matters(kind: str, dtype: DType) -> bool:
    return dtype.is_float and ops.reducer(kind).rounds


def total_dtype(kind: str, dtype: DType) -> DType:
    """The type in which the results of runs or pieces are combined, on any target."""
    return float64 if order_matters(kind, dtype) else dtype
