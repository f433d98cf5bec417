"""Loop nests: what the scheduler hands to a target.

A `Nest` is pure structure, so it can key a kernel. Every extent, address, large stride and Python number is
a `Param`, whose value is in the `Part` that uses the nest.

A nest's axes are its `kept` axes followed by its `reduced` ones, each group outermost first. There is always
a kept axis, and every extent is at least 1. The kinds:

| kind            | neighbours in memory  | what it does                                                     |
|-----------------|-----------------------|------------------------------------------------------------------|
| `map`           | the last kept axis    | has no reduced axes                                              |
| `row`           | the last reduced axis | at each kept index, makes `passes` over the reduced axes         |
| `column`        | the last kept axis    | the same                                                         |
| `row_pieces`    | the last reduced axis | has no `reduce` steps; writes `partials` along the reduced axes  |
| `column_pieces` | the last kept axis    | the same                                                         |
| `row_scan`      | the reduced axis      | makes one pass along its one reduced axis, with `scan` steps     |
| `column_scan`   | the last kept axis    | the same                                                         |

A `row` nest may have `partials` too, along its *kept* axes: the column sums in a norm's backward pass.

A store may overwrite what a load reads at the same index. So at each index all loads come before any store,
stores along the reduced axes go in the last pass, and the other stores come after that pass.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable
from typing import Any, Literal

from fuselet.ir import ops
from fuselet.ir.dtypes import DType
from fuselet.ir.reals import Number
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Size
from fuselet.records import NamedTuple

Kind = Literal["map", "row", "column", "row_pieces", "column_pieces", "row_scan", "column_scan"]

# Strides up to this size are part of the code when they are known without looking at a tensor.
SMALL_STRIDE = 4


class Param(NamedTuple):
    """The 64-bit number at `Part.params[slot]`."""

    slot: int

    def __repr__(self) -> str:
        return f"${self.slot}"


Stride = int | Param


class Access(NamedTuple):
    """An affine function of the axes, with one stride for each.

    For memory, `base` is an address in bytes and the strides count elements of `dtype`. For an `index` step
    the value is the int64 `base + sum(stride * index)`. If a `load_at` has `jumps`, what it adds to the
    address is a sum of multiples of them.
    """

    dtype: DType
    base: Param
    strides: tuple[Stride, ...]
    jumps: tuple[Stride, ...] = ()

    @property
    def axes(self) -> int:
        return sum(1 << axis for axis, stride in enumerate(self.strides) if stride != 0)

    @property
    def is_transposed(self) -> bool:
        """Whether it jumps far along the last axis, and is dense along another."""
        return isinstance(self.strides[-1], Param) and 1 in self.strides


class Step(NamedTuple):
    """One scalar operation on earlier steps.

    | op                  | attr     | args                                                                  |
    |---------------------|----------|-----------------------------------------------------------------------|
    | `const`             | repr     | none; the number is `float(attr)` or `int(attr)`                      |
    | `scalar`            | `Param`  | none; an int64 or a float64                                           |
    | `index`             | `Access` | none                                                                  |
    | `load`              | `Access` | none                                                                  |
    | `load_if`           | `Access` | a bool; where it is false, no memory is touched and any value will do |
    | `load_at`           | `Access` | such a bool, and an int64 count of elements to add to the address     |
    | `check`             | None     | an index, which is its value, and a bool that a GPU asserts           |
    | `reduce`            | its kind | the value to combine over all the reduced axes                        |
    | `scan`              | `Scan`   | the operands. A nest's scans all run the same way                     |
    | `cast`, elementwise | None     | the operands                                                          |

    Bit `a` of `axes` is set if the value varies along axis `a`. `stage` is how many passes must have ended
    before the value exists, so pass `p` computes the `reduce` steps of stage `p + 1`.
    """

    op: ops.OpDef
    dtype: DType
    args: tuple[int, ...]
    attr: Any
    axes: int
    stage: int

    @staticmethod
    def after(
        steps: list[Step], op: ops.OpDef, dtype: DType, args: tuple[int, ...], attr: Any, kept: int
    ) -> Step:
        """The step that follows `steps`, in a nest of `kept` kept axes."""
        axes, stage = attr.axes if isinstance(attr, Access) else 0, 0
        for arg in args:
            axes, stage = axes | steps[arg].axes, max(stage, steps[arg].stage)
        if op is ops.REDUCE:
            axes, stage = (1 << kept) - 1, stage + 1
        return Step(op, dtype, args, attr, axes | (op is ops.SCAN) << kept, stage)


class Store(NamedTuple):
    """Writes step `value` at each index of the kept axes, and of the reduced axes if it has strides there."""

    access: Access
    value: int


class Partial(NamedTuple):
    """Combines step `value` with the op `kind` over each piece, and writes one result for each piece.

    Piece `p` is the indices `[p * piece, (p + 1) * piece)` of the combined axes, flattened; the last may be
    short. `access` has no strides along those axes, and `p * piece_stride` elements are added to it.
    """

    access: Access
    value: int
    kind: str
    piece_stride: Stride


class Nest(NamedTuple):
    """`piece` is set if there are `partials`, and in a `column` nest, which may sum in the same pieces.

    Unless the nest `overwrites`, its stores go to new memory, so doing an index twice does no harm.
    """

    kind: Kind
    kept: tuple[Param, ...]
    reduced: tuple[Param, ...]
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]
    partials: tuple[Partial, ...]
    piece: Param | None
    param_count: int
    overwrites: bool = True

    @property
    def reduced_axes(self) -> int:
        """A mask to test `Step.axes` and `Access.axes` with."""
        return ((1 << len(self.reduced)) - 1) << len(self.kept)

    @property
    def lane_axis(self) -> int:
        """The axis along which neighbours in memory lie."""
        return len(self.kept) + (len(self.reduced) if self.kind.startswith("row") else 0) - 1

    @property
    def accesses(self) -> list[Access]:
        """Those of the steps, the stores and the partials, each once."""
        read = [step.attr for step in self.steps if isinstance(step.attr, Access)]
        written = [store.access for store in self.stores] + [partial.access for partial in self.partials]
        return list(dict.fromkeys(read + written))

    @property
    def loads(self) -> list[Access]:
        """Those of the plain `load` steps."""
        return [step.attr for step in self.steps if step.op is ops.LOAD]

    @property
    def scans(self) -> dict[int, Step]:
        return {number: step for number, step in enumerate(self.steps) if step.op is ops.SCAN}

    @property
    def runs_backwards(self) -> bool:
        return any(step.attr.reverse for step in self.scans.values())

    def stores_of(self, *, along_reduced: bool) -> list[Store]:
        return [each for each in self.stores if bool(each.access.axes & self.reduced_axes) == along_reduced]

    @property
    def plain_accesses(self) -> list[Access]:
        """Those of the `load` steps and the stores, each once."""
        return list(dict.fromkeys(self.loads + [store.access for store in self.stores]))

    @property
    def passes(self) -> list[list[int]]:
        """The `reduce` steps of each pass, without the last pass that stores may need."""
        passes: list[list[int]] = [[] for _ in range(max(step.stage for step in self.steps))]
        for number, step in enumerate(self.steps):
            if step.op is ops.REDUCE:
                passes[step.stage - 1].append(number)
        return passes

    def needed(self, wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The steps to evaluate, in order, to get `wanted` from `known`. It stops at `reduce` steps."""
        found: set[int] = set()
        pending = list(wanted)
        while pending:
            number = pending.pop()
            if number not in found and number not in known:
                found.add(number)
                if self.steps[number].op is not ops.REDUCE:
                    pending.extend(self.steps[number].args)
        return sorted(found)

    def __str__(self) -> str:
        def place(access: Access) -> str:
            return f"{access.base}{list(access.strides)}"

        pieces = f" in pieces of {self.piece}" if self.piece else ""
        lines = [f"{self.kind} over {list(self.kept)}, reducing {list(self.reduced)}{pieces}"]
        for number, step in enumerate(self.steps):
            detail = place(step.attr) if isinstance(step.attr, Access) else step.attr
            operands = [f"%{arg}" for arg in step.args] + ([] if detail is None else [str(detail)])
            lines.append(f"%{number} = {step.op}({', '.join(operands)}): {step.dtype}")
        lines += [f"store %{store.value} to {place(store.access)}" for store in self.stores]
        lines += [f"{each.kind} pieces of %{each.value} to {place(each.access)}" for each in self.partials]
        return "\n  ".join(lines)


class Part(NamedTuple):
    """A nest with the values of its parameters."""

    nest: Nest
    params: list[Number]

    def size(self, stride: Stride) -> Size:
        """The value of an extent, a stride or an address."""
        value = self.params[stride.slot] if isinstance(stride, Param) else stride
        assert isinstance(value, Size)
        return value


class Limits(NamedTuple):
    """How a target wants reductions cut. The piece sizes must follow from the length alone.

    Rows up to `partials_in_rows` long may carry column partials, in pieces of `row_partial_piece` rows.
    Those up to `short_row` long do not, from `elements_for_reuse` on, and get a kernel that suits them.
    From `elements_for_reuse` on, a result pays for a launch that computes its costly broadcast operands.
    From `elements_for_reshapes` on, a reshape that would divide for each element is worth eliminating.
    A softmax over more than `longest_softmax` elements is online, in pieces of `softmax_piece`.
    """

    longest_row: int
    row_piece: int
    longest_column: int
    column_piece: Callable[[Size, Shapes], Size]
    partials_in_rows: int
    row_partial_piece: Callable[[Size, Shapes], Size]
    elements_for_reuse: int = 1 << 22
    elements_for_reshapes: int | None = None
    short_row: int = 0
    longest_softmax: int | None = None
    softmax_piece: int = 0
    longest_scan: int | None = None
