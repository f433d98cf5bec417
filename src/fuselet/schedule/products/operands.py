"""Lowers a product's operand: to a matrix if it lies in memory, or to steps that compute a run of it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from fuselet.ir import ops, ranges, sizes
from fuselet.ir.dtypes import DType, float32, int8, int64, uint8
from fuselet.ir.graph import Buffer, Node
from fuselet.ir.packing import TILE, Arrays
from fuselet.ir.reals import Number
from fuselet.ir.sizes import Atom, Monomial, Polynomial, Size, Symbol
from fuselet.loops.nest import Param, Step
from fuselet.loops.plan import Plan
from fuselet.loops.product import BATCH, LINE, RUN, Computed, Expression, Matrix, Packed, Read
from fuselet.schedule.products.positions import Index, Irregular, Position, matching_dims

_VECTOR_BYTES = 16
# Strides along K up to this size are part of the code. They follow from a packed format's blocks.
_SMALL = 512
# A load may span so many elements for each that it uses.
_MOST_SPREAD = 4
_LONGEST_TABLE = 16
_MOST_STEPS, _MOST_DEPTH = 1500, 100
# Every block of a kernel computes x anew, so it must be cheap, and its rows must be in the cache.
_MOST_COST_OF_X, _LONGEST_REDUCED = 24, 1 << 14


def as_matrix(node: Node, plan: Plan) -> Matrix | None:
    """The operand as it lies in memory, if it is a view with one stride for each axis."""
    try:
        return _Lowering(node, 1, plan).matrix()
    except Irregular:
        return None


def as_packed(node: Node) -> Packed:
    """Of an `unpack` node, whose operands are contiguous inputs."""
    arrays = {
        name: Matrix(array.dtype, array.attr.address, 1, TILE, array.shape[1] * TILE)
        for name, array in zip(node.attr.arrays, node.args, strict=True)
    }
    return Packed(node.dtype, node.attr, Arrays(**arrays))


def computed_weights(node: Node, runs: Sequence[int], plan: Plan) -> Computed | None:
    """In the first of the `runs` that loads whole vectors and knows each lane's piece of every `cat`."""
    found: list[tuple[int, Computed]] = []
    for lanes in runs:
        if plan.shapes.divisible(node.shape[-1], lanes):
            lowering = _Lowering(node, lanes, plan)
            try:
                computed = lowering.computed()
            except Irregular:
                continue
            if not lowering.choices and lowering.widest_read >= _VECTOR_BYTES:
                return computed
            found.append((lowering.choices, computed))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def computed_x(node: Node, lanes: int, plan: Plan) -> Computed | None:
    if not plan.shapes.divisible(node.shape[-1], lanes):
        return None
    try:
        computed = _Lowering(node, lanes, plan, reduces=True).computed()
    except Irregular:
        return None
    steps = computed.expression.steps
    cost = sum(step.op.cost for step in steps if step.axes >> RUN and step.dtype.is_float)
    return computed if cost <= _MOST_COST_OF_X else None


class _Lowering:
    def __init__(self, root: Node, lanes: int, plan: Plan, *, reduces: bool = False) -> None:
        self._root, self._lanes, self._plan, self._shapes = root, lanes, plan, plan.shapes
        self._reduces, self._depth = reduces, 0
        self._steps: list[Step] = []
        self._numbers: dict[Hashable, int] = {}
        self._values: dict[tuple[Node, Index], int] = {}
        self._params: list[Number] = []
        self._slots: dict[Polynomial, int] = {}
        self._variables: dict[Symbol, int] = {}
        """The step of each symbol that varies within the kernel."""
        self._axes = [self._variable(self._step(ops.INDEX, int64, attr=axis)) for axis in (BATCH, LINE, RUN)]
        self._run = Position.of(self._axes[RUN].size * lanes, range(lanes))
        every = (Position(self._axes[BATCH].size), Position(self._axes[LINE].size), self._run)
        self._index = _broadcast(root, every)
        self.choices = self.widest_read = 0
        """How many pieces are chosen between as the kernel runs; and the most bytes that a read uses."""

    def matrix(self) -> Matrix:
        node, index = self._root, self._index
        while node.op is not ops.INPUT:
            index = self._source_index(node, index)
            node = node.args[0]
        strides = self._split(_offset(node.attr, index))
        start = node.attr.address + strides.pop((), 0) * node.dtype.itemsize
        stack, line, depth = (strides.pop((axis,), 0) for axis in self._axes)
        if not strides:
            return Matrix(node.dtype, start, line, depth, stack)
        (atoms, stride), *others = strides.items()
        pick = self._monomial(atoms)
        if others or stack != 0 or self._steps[pick].axes >> LINE:
            raise Irregular
        return Matrix(node.dtype, start, line, depth, stride, self._finish(pick))

    def computed(self) -> Computed:
        return self._finish(self._value(self._root, self._index))

    def _finish(self, result: int) -> Computed:
        return Computed(Expression(tuple(self._steps[: result + 1]), self._lanes), tuple(self._params))

    # Steps

    def _step(self, op: ops.OpDef, dtype: DType, *args: int, attr: Any = None) -> int:
        key = op, dtype, args, attr
        if key not in self._numbers:
            if len(self._steps) > _MOST_STEPS:
                raise Irregular
            step = Step.after(self._steps, op, dtype, args, attr, RUN)
            self._numbers[key] = len(self._steps)
            self._steps.append(step._replace(axes=1 << attr) if op is ops.INDEX else step)
        return self._numbers[key]

    def _apply(self, name: str, *args: int) -> int:
        op = ops.ELEMENTWISE[name]
        return self._step(op, op.result or self._steps[args[-1]].dtype, *args)

    def _constant(self, number: float, dtype: DType = int64) -> int:
        return self._step(ops.CONST, dtype, attr=repr(number))

    def _param(self, number: Number, dtype: DType = int64) -> int:
        slot = len(self._params)
        if isinstance(number, Polynomial):
            slot = self._slots.setdefault(number, slot)
        self._params[slot : slot + 1] = [number]
        return self._step(ops.SCALAR, dtype, attr=Param(slot))

    def _variable(self, step: int) -> Symbol:
        known = next((symbol for symbol, number in self._variables.items() if number == step), None)
        self._variables[symbol := known or Symbol(f"v{step}", 0)] = step
        return symbol

    # Integers

    def _split(self, size: Size) -> dict[Monomial, Size]:
        """The coefficient of each product of atoms that vary."""
        parts: dict[Monomial, Size] = {}
        for monomial, factor in sizes.sorted_terms(size):
            moving = tuple(atom for atom in monomial if not atom.symbols.isdisjoint(self._variables))
            fixed = sizes.term((atom for atom in monomial if atom not in moving), factor)
            parts[moving] = parts.get(moving, 0) + fixed
        return parts

    def _integer(self, size: Size) -> int:
        """What varies least is added first, so that it can be hoisted."""
        parts = self._split(size)
        terms = [self._param(parts.pop(()))] if () in parts else []
        for atoms, factor in parts.items():
            term = self._monomial(atoms)
            if isinstance(factor, int) and abs(factor) <= _SMALL and self._steps[term].axes >> RUN:
                term = self._apply("mul", term, self._constant(factor))
            elif factor != 1:
                term = self._apply("mul", term, self._param(factor))
            terms.append(term)
        total, *others = sorted(terms, key=lambda term: self._steps[term].axes) or [self._constant(0)]
        for term in others:
            total = self._apply("add", total, term)
        return total

    def _monomial(self, atoms: Monomial) -> int:
        (atom,) = atoms
        return self._atom(atom)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self._variables[atom]
        numerator, divisor = self._integer(atom.numerator), atom.denominator
        if not isinstance(divisor, int):
            return self._apply("floor_div", numerator, self._param(divisor))
        if divisor.bit_count() == 1:
            return self._apply("shr", numerator, self._constant(divisor.bit_length() - 1))
        return self._apply("floor_div", numerator, self._constant(divisor))

    def _moves_along_depth(self, position: Position) -> bool:
        varying = (self._variables[s] for s in sizes.symbols(position.base) if s in self._variables)
        return bool(position.offsets) or any(self._steps[step].axes >> RUN for step in varying)

    # Values

    def _value(self, node: Node, index: Index) -> int:
        """Lanes that are at the same element share its computation."""
        if (node, index) not in self._values:
            self._depth += 1
            if self._depth > _MOST_DEPTH:
                raise Irregular
            places = list(zip(*(position.offsets for position in index if position.offsets)))
            distinct = {place: places.index(place) for place in sorted(set(places))}
            if len(distinct) < len(places):
                few = self._value(node, tuple(position.only([*distinct.values()]) for position in index))
                picks = tuple(map([*distinct].index, places))
                value = self._step(ops.SHUFFLE, node.dtype, few, attr=((len(distinct),), picks))
            else:
                value = self._compute(node, index)
            self._values[node, index] = value
            self._depth -= 1
        return self._values[node, index]

    def _compute(self, node: Node, index: Index) -> int:
        match node.op:
            case ops.INPUT:
                return self._read(node.attr, index)
            case ops.CONST:
                return self._constant(node.attr, node.dtype)
            case ops.SCALAR if type(node.attr) is int and not self._reduces:
                return self._constant(node.attr)  # a format's shifts and masks
            case ops.SCALAR:
                return self._param(node.attr, node.dtype)
            case ops.IOTA:
                base, offsets = index[0]
                lanes = self._step(ops.LANES, int64, attr=offsets) if offsets else self._constant(0)
                return lanes if base == 0 else self._apply("add", self._integer(base), lanes)
            case ops.CAT:
                return self._cat(node, index)
            case ops.REDUCE:
                return self._reduce(node, index)
            case ops.GATHER if any(p.offsets for arg in node.args[1:] for p in _broadcast(arg, index)):
                return self._look_up(node, index)
        if node.op.is_elementwise or node.op in (ops.CAST, ops.CHECK):
            args = [self._value(arg, _broadcast(arg, index)) for arg in node.args]
            if node.op is ops.CAST:
                return self._cast(args[0], node.dtype)
            return self._step(node.op, node.dtype, *args)
        source_index = self._source_index(node, index)
        return self._value(node.args[0], source_index)

    def _cast(self, number: int, dtype: DType) -> int:
        """Small constants are folded, and bytes go straight to a half type."""
        source = self._steps[number]
        is_plain = dtype.bits > 1 and dtype.compute is dtype
        if source.op is ops.CONST and is_plain and source.attr.isdecimal() and int(source.attr) < 128:
            return self._constant(int(source.attr), dtype)
        if source.op is ops.CAST and source.dtype is float32 and dtype.is_half:
            number = source.args[0] if self._steps[source.args[0]].dtype in (int8, uint8) else number
        return self._step(ops.CAST, dtype, number)

    def _source_index(self, node: Node, index: Index) -> Index:
        """Of a view."""
        match node.op:
            case ops.EXPAND:
                return _broadcast(node.args[0], index)
            case ops.PERMUTE:
                return tuple(index[node.attr.index(dim)] for dim in range(node.ndim))
            case ops.SLICE:
                dim, start, step = node.attr
                if self._moves_along_depth(index[dim]):
                    start = self._shapes.pin(start)
                return _replaced(index, dim, index[dim].scaled(step).plus(Position(start)))
            case ops.RESHAPE:
                return self._reshaped(node, index)
            case ops.GATHER if not any(p.offsets for arg in node.args[1:] for p in _broadcast(arg, index)):
                return self._gathered(node, index)
        raise Irregular

    def _gathered(self, node: Node, index: Index) -> Index:
        """The source's index, with a variable for each of the gather's. None reads outside its dim."""
        picks, result = iter(node.args[1:]), []
        for size, axis in zip(node.args[0].shape, node.attr, strict=True):
            if axis is not None:
                result.append(Position(0) if size == 1 else index[axis])
                continue
            step = self._value(pick := next(picks), _broadcast(pick, index))
            if (most := ranges.most(pick)) is None or self._shapes.at_least(most, size):
                step = self._apply("minimum", step, self._param(size - 1))
                step = self._apply("maximum", step, self._constant(0))
            result.append(Position(self._variable(step).size))
        return tuple(result)

    def _look_up(self, node: Node, index: Index) -> int:
        """A gather whose index differs by lane. A small table stays in registers; others are read by lane."""
        source, at = node.args[0], self._gathered(node, index)
        dim = node.attr.index(None)
        is_alone = len(node.args) == 2 and not any(position.offsets for position in at)
        if is_alone and self._shapes.at_least(_LONGEST_TABLE, source.shape[dim]):
            length = self._shapes.pin(source.shape[dim])
            table = self._value(source, _replaced(at, dim, Position.of(0, range(length))))
            return self._step(ops.LOOKUP, node.dtype, table, self._integer(at[dim].base), attr=length)
        if source.op is not ops.INPUT:
            raise Irregular
        itemsize = node.dtype.itemsize
        address = self._integer(source.attr.address + _offset(source.attr, at) * itemsize)
        for position, stride in zip(at, source.attr.strides, strict=True):
            if position.offsets:
                lanes = self._step(ops.LANES, int64, attr=position.offsets)
                address = self._apply(
                    "add", address, self._apply("mul", lanes, self._param(stride * itemsize))
                )
        return self._step(ops.READ, node.dtype, address, attr=Read((0,), itemsize))

    def _reshaped(self, node: Node, index: Index) -> Index:
        shape, source = node.shape, node.args[0].shape
        result = [Position(0)] * len(source)
        for ours, theirs in matching_dims(shape, source, self._shapes):
            # Dividing by a variable would be too slow for the inner loop.
            is_inner = any(self._moves_along_depth(index[dim]) for dim in ours)
            flat = index[ours[0]]
            for dim in ours[1:]:
                wider = (
                    flat.scaled(self._shapes.pin(shape[dim]))
                    if is_inner
                    else Position(flat.base * shape[dim])
                )
                flat = wider.plus(index[dim])
            for dim in reversed(theirs[1:]):
                flat, result[dim] = flat.divided(self._shapes.pin(source[dim]) if is_inner else source[dim])
            result[theirs[0]] = flat
        return tuple(result)

    def _joined(self, dtype: DType, keys: Sequence[Hashable], part: Callable[[list[int]], int]) -> int:
        """A vector in which the lanes that have the same key are computed together, by `part`."""
        groups = [[lane for lane, own in enumerate(keys) if own == key] for key in dict.fromkeys(keys)]
        if len(groups) == 1:
            return part(groups[0])
        order = list(itertools.chain(*groups))
        attr = tuple(map(len, groups)), tuple(map(order.index, range(len(keys))))
        return self._step(ops.SHUFFLE, dtype, *map(part, groups), attr=attr)

    def _read(self, buffer: Buffer, index: Index) -> int:
        base, itemsize = buffer.address, buffer.dtype.itemsize
        assert base is not None
        moving = [(p.offsets, stride) for p, stride in zip(index, buffer.strides, strict=True) if p.offsets]
        strides = [self._shapes.pin(s) if self._is_within_block(s) else s for _, s in moving]
        lanes = zip(*(offsets for offsets, _ in moving))
        offsets = [sizes.total(at * stride for at, stride in zip(lane, strides)) for lane in lanes] or [0]
        hints, start = self._shapes.hint_all(offsets), _offset(buffer, index)
        is_dense = all(isinstance(offset, int) for offset in offsets) and (
            max(hints) - min(hints) < _MOST_SPREAD * len(offsets)
        )

        def part(chosen: list[int]) -> int:
            first = min(chosen, key=hints.__getitem__)
            address = base + (start + offsets[first]) * itemsize
            spread = tuple(hints[lane] - hints[first] for lane in chosen)
            self.widest_read = max(self.widest_read, len(chosen) * itemsize)
            alignment = self._alignment(address, itemsize, (max(spread) + 1) * itemsize)
            return self._step(ops.READ, buffer.dtype, self._integer(address), attr=Read(spread, alignment))

        return self._joined(buffer.dtype, [0] * len(offsets) if is_dense else offsets, part)

    def _is_within_block(self, stride: Size) -> bool:
        return self._lanes > _VECTOR_BYTES and self._shapes.hint(stride) <= self._lanes

    def _alignment(self, address: Size, itemsize: int, nbytes: int) -> int:
        parts, alignment = self._split(address).values(), itemsize
        while 2 * alignment <= min(nbytes, _VECTOR_BYTES) and all(
            self._plan.is_aligned(part, 2 * alignment) for part in parts
        ):
            alignment *= 2
        return alignment

    def _cat(self, node: Node, index: Index) -> int:
        dim = node.attr
        position, lengths = index[dim], [piece.shape[dim] for piece in node.args]
        if self._moves_along_depth(position) or isinstance(position.base, int):
            lengths = [*map(self._shapes.pin, lengths)]
        count = max(len(each.offsets) for each in index) or 1
        if isinstance(position.base, int):
            edges = [*itertools.accumulate(self._shapes.hint_all(lengths), initial=0)]
            places = [position.base + offset for offset in position.offsets or [0] * count]
            numbers = [sum(place >= edge for edge in edges[1:]) for place in places]
            choice = Position.of(0, numbers)
            within = Position.of(0, (place - edges[number] for place, number in zip(places, numbers)))
        elif all(self._shapes.equal(length, lengths[0]) for length in lengths):
            choice, within = position.divided(lengths[0])
        else:
            raise Irregular
        inside = _replaced(index, dim, within)

        def part(lanes: list[int]) -> int:
            own, chosen = tuple(each.only(lanes) for each in inside), choice.only(lanes).base
            if isinstance(chosen, int):
                return self._value(node.args[chosen], own)
            self.choices += len(node.args)
            value, *others = (self._value(piece, own) for piece in node.args)
            for number, other in enumerate(others, 1):
                is_chosen = self._apply("eq", self._integer(chosen), self._constant(number))
                value = self._apply("where", is_chosen, other, value)
            return value

        return self._joined(node.dtype, choice.offsets or [0] * count, part)

    def _reduce(self, node: Node, index: Index) -> int:
        (kind, (dim, *others)), (source,) = node.attr, node.args
        length = source.shape[dim]
        if not self._reduces or others or any(map(self._moves_along_depth, index)):
            raise Irregular
        if not self._shapes.equal(length, self._root.shape[-1]) or self._shapes.less(
            _LONGEST_REDUCED, length
        ):
            raise Irregular
        return self._step(
            ops.REDUCE, node.dtype, self._value(source, _replaced(index, dim, self._run)), attr=kind
        )


def _broadcast(arg: Node, index: Index) -> Index:
    trailing = zip(arg.shape, index[len(index) - arg.ndim :], strict=True)
    return tuple(Position(0) if size == 1 else position for size, position in trailing)


def _replaced(index: Index, dim: int, position: Position) -> Index:
    return (*index[:dim], position, *index[dim + 1 :])


def _offset(buffer: Buffer, index: Index) -> Size:
    return sizes.total(position.base * stride for position, stride in zip(index, buffer.strides, strict=True))
