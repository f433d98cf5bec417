"""How packed weights lie in memory, whatever format they came in, and what values they stand for.

A weight is `scale * level + min`, each step rounded to float32. Its level is `code - zero`, or the code's
entry in a table, or the code as a float8. Neighbours along K share their scale, zero and min in *groups*.
Scales and mins may be small integers, which a *super-group's* floats multiply.

Every array is contiguous, of shape [tiles, count, TILE]: its last dim is 32 neighbouring columns of the
product. So a column is a lane of a CPU's vector, and 16 bytes are a thread's share of two `mma.sync` tiles.

The codes of a *run* of 32 weights along K take `bits` 32-bit words, in planes of 8, 4, 2 or 1 bits. A word's
halves hold neighbouring weights at the same shift, so one mask gives a pair for a 16-bit multiplication.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fuselet.records import NamedTuple

TILE = RUN = 32


class Plane(NamedTuple):
    """`width` bits of each code, from its bit `low` up. They fill the run's words from number `low` on."""

    width: int
    low: int

    def place(self, k: Any) -> tuple[Any, Any]:
        """The word and the shift of weight `k` of a run, for an int or for a tensor of them.

        Weights 4t to 4t + 3 of each 16 lie together, as thread t of a GPU's quad takes them.
        """
        bit = ((k & 12) + (k >> 3 & 2) + (k >> 1 & 1)) * self.width
        return self.low + (bit >> 4), (bit & 15) + (k & 1) * 16


@dataclass(frozen=True)
class Encoding:
    """What a kernel's code depends on, besides the arrays' dtypes."""

    bits: int
    group: int
    zero: int = 0
    """The zero point of all groups, unless each has its own."""
    table: tuple[float, ...] | None = None
    is_float8: bool = False
    """Whether the codes are float8_e4m3fn."""
    super_group: int = 0
    arrays: tuple[str, ...] = ("codes", "scales")
    """Which of the `Arrays` there are."""

    @property
    def planes(self) -> list[Plane]:
        widths = [width for width in (8, 4, 2, 1) if self.bits & width]
        return [Plane(width, sum(widths[:number])) for number, width in enumerate(widths)]

    @property
    def suits_kernels(self) -> bool:
        """Whether each run is within one group, or is two."""
        return (self.group == RUN // 2 or self.group % RUN == 0) and self.super_group % RUN == 0

    @property
    def has_whole_levels(self) -> bool:
        """Whether they are whole numbers that span no more than a byte."""
        levels = self.table or (0.0,)
        return not self.is_float8 and all(x.is_integer() and -128 <= x < 128 for x in levels)

    def count(self, name: str, depth: Any) -> Any:
        """The middle dim of an array, for a padded `depth`."""
        if name == "codes":
            return depth // RUN * self.bits
        return depth // (self.super_group if name.startswith("super") else self.group)


class Arrays(NamedTuple):
    """Tensors, or whatever stands for them in the compiler."""

    codes: Any
    """int32."""
    scales: Any
    zeros: Any = None
    """uint8."""
    mins: Any = None
    super_scales: Any = None
    super_mins: Any = None

    def present(self) -> dict[str, Any]:
        return {name: array for name, array in zip(self._fields, self) if array is not None}
