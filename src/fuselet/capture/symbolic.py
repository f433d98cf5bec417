"""The ints and floats that a traced function sees in place of its sizes and numeric arguments.

Arithmetic on them stays symbolic. Comparing or converting one answers from the example and adds a guard.
They are not subclasses of `int` and `float`, whose values C code such as `math.sqrt` would read unseen.
"""

from __future__ import annotations

import math
import numbers as abstract
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fuselet.capture import trees
from fuselet.ir import reals, sizes
from fuselet.ir.reals import Number, Real
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Polynomial, Size, Symbol
from fuselet.records import NamedTuple
from fuselet.runtime import private

# Past these, the launcher's 64-bit arithmetic would not be Python's, or an expression is a loop unrolled.
LARGEST_INT = 1 << 53
_DEEPEST = 64
_MOST_ATOMS = 1024
# No size that fits in memory overflows when it is multiplied by this.
_SMALL_FACTOR = 1 << 12
_COMPARISONS = ("lt", "le", "eq")


class Numbers:
    """The symbolic numbers of one trace. Once it is closed they are only their example values."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes, self.open = shapes, True
        self.kinds: dict[Symbol, type] = {}
        """For each symbol that stands for a subclass of float, that type. Arithmetic passes it on."""
        self._issued: list[weakref.ref[Symbolic]] = []

    @property
    def were_issued(self) -> bool:
        return bool(self._issued)

    def wrap(self, number: Number) -> Any:
        if isinstance(number, Polynomial):
            number = self.shapes.resolve(number)
        if not isinstance(number, Polynomial | Real):
            return number
        if not self.open:
            return self.pin(number)
        issued = (SymbolicFloat if isinstance(number, Real) else SymbolicInt)(self, number)
        self._issued.append(weakref.ref(issued))
        return issued

    def unwrap(self, value: Any) -> Any:
        """`value`'s expression if it is one of this trace's numbers; its value if it is another's."""
        if not isinstance(value, Symbolic):
            return value
        return value.number if value.numbers is self else value.pin()

    def value_of(self, number: Symbolic) -> Any:
        """With no guard, if it is this trace's."""
        return number.example() if number.numbers is self else number.pin()

    def example(self, number: Number) -> Any:
        value = reals.evaluate(number, self.shapes.hints)
        return self.kind_of(number)(value) if isinstance(number, Real) else value

    def kind_of(self, number: Real) -> type:
        return next((kind for symbol, kind in self.kinds.items() if symbol in number.symbols), float)

    def pin(self, number: Number) -> Any:
        if isinstance(number, Real):
            # By the bits of its symbols: equality of floats would not tell -0.0 from 0.0.
            for symbol in sorted(number.symbols, key=lambda symbol: symbol.order):
                self.shapes.pin(symbol.size)
        elif isinstance(number, Polynomial):
            self.shapes.pin(number)
        return self.example(number)

    def alive(self) -> list[Symbolic]:
        return [number for reference in self._issued if (number := reference()) is not None]


class _Node:
    """What torch's C++ asks of a `SymInt` that reaches it. Any question about the value pins it."""

    def __init__(self, numbers: Numbers, number: Number) -> None:
        self._numbers, self._number = numbers, number

    def _pin(self, *_: object) -> Any:
        return self._numbers.pin(self._number)

    int_ = guard_int = guard_float = maybe_as_int = constant_int = _pin

    def is_int(self) -> bool:
        return not self.is_float()

    def is_float(self) -> bool:
        return isinstance(self._number, Real)

    def is_nested_int(self) -> bool:
        return False

    is_bool = is_symbolic = is_constant = is_nested_int


class Origin(NamedTuple):
    """Of a number that was loaded as it is. `apply(function, *args)` has a replay make that call too."""

    value: Any
    source: Any
    apply: Callable[..., Any]


class Symbolic:
    def __init__(self, numbers: Numbers, number: Number) -> None:
        self.numbers, self.number = numbers, number
        self.node: Any = _Node(numbers, number)
        self.origin: Origin | None = None

    @property
    def is_narrow(self) -> bool:
        return self.origin is not None and is_narrow(type(self.origin.value))

    def example(self) -> Any:
        return self.origin.value if self.origin else self.numbers.example(self.number)

    def pin(self) -> Any:
        self.numbers.pin(self.number)
        return self.example()

    def __getattr__(self, name: str) -> Any:
        # With no tracer, as in another thread, torch would compute with a dummy value. With one, the hook
        # would have torch's parser take this number for the whole list in `expand(n, 4)`.
        if name == "__torch_function__" and not is_traced():
            return self._call_with_values
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.pin(), name)

    @classmethod
    def _call_with_values(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*concrete(args), **concrete(kwargs or {}))

    def __reduce_ex__(self, protocol: object) -> Any:
        return type(self.pin()), (self.pin(),)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        return sys.modules["numpy"].asarray(self.pin(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        """As an array it would take part in promotion, as a Python number does not."""
        return getattr(ufunc, method)(*concrete(inputs), **options)

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return recomputed(operator.neg, self) if self.is_narrow else _calculate("mul", self, -1)

    def __abs__(self) -> Any:
        return self if _calculate("lt", 0, self) else -self if _calculate("lt", self, 0) else abs(self.pin())

    def __bool__(self) -> bool:
        return not _calculate("eq", self, 0)


class KnowsSymbols(TorchFunctionMode):
    """A mode that takes the symbolic numbers out of each call before torch gets it."""


def is_traced() -> bool:
    modes = map(private.function_mode_at, range(private.function_mode_count()))
    return any(isinstance(mode, KnowsSymbols) for mode in modes)


def concrete(value: Any) -> Any:
    """`value` with every symbolic number in it pinned."""
    return trees.map_leaves(lambda leaf: leaf.pin() if isinstance(leaf, Symbolic) else leaf, value)


def is_narrow(kind: type) -> bool:
    """Whether it is a type of NumPy's whose arithmetic is not Python's."""
    return issubclass(kind, abstract.Real) and kind.__module__ == "numpy" and not issubclass(kind, float)


def recomputed(function: Callable[..., Any], *operands: Any) -> Any:
    """NumPy itself does the arithmetic of its narrow types, on every call."""
    first = next(x for x in operands if isinstance(x, Symbolic))
    origins = [x.origin if isinstance(x, Symbolic) and x.numbers is first.numbers else None for x in operands]
    given = [origin.source if origin else concrete(x) for x, origin in zip(operands, origins, strict=True)]
    is_plain = all(origin or isinstance(x, abstract.Real) for x, origin in zip(given, origins, strict=True))
    if (origin := next(filter(None, origins), None)) and first.numbers.open and is_plain and is_traced():
        return origin.apply(function, *given)
    return function(*concrete(operands))


def _calculate(op: str, left: Any, right: Any) -> Any:
    """`left <op> right`, of which one at least is symbolic."""
    if isinstance(left, torch.Tensor) or isinstance(right, torch.Tensor):
        return NotImplemented
    function = getattr(operator, "truediv" if op == "div" else op)
    if any(isinstance(x, Symbolic) and x.is_narrow for x in (left, right)):
        return recomputed(function, left, right)
    numbers = (left if isinstance(left, Symbolic) else right).numbers
    operands = [int(x) if type(x) is bool else numbers.unwrap(x) for x in (left, right)]
    result = None
    if numbers.open and all(type(x) in (int, float, Polynomial, Real) for x in operands):
        examples = list(map(numbers.example, operands))
        expected = function(*examples)  # Raises what Python raises.
        if all(type(x) is float or abs(x) < LARGEST_INT for x in (*examples, expected)):
            exact = all(type(x) is int for x in examples) and op != "div"
            a, b = operands
            if (exact and op in _COMPARISONS) or all(_stays_exact(numbers.shapes, x) for x in operands):
                result = (_on_ints if exact else _on_floats)(numbers.shapes, op, a, b, expected)
            if not _stays_exact(numbers.shapes, result):
                result = None
    return function(concrete(left), concrete(right)) if result is None else numbers.wrap(result)


def _stays_exact(shapes: Shapes, number: Any) -> bool:
    """Whether 64 bits hold each term of a whole number. It guards that they will on later calls too."""
    if not isinstance(number, Polynomial):
        return True
    terms = number.terms.items()
    is_of_sizes = all(symbol.lowest is not None for symbol in sizes.symbols(number))
    if is_of_sizes and all(len(atoms) <= 1 and abs(factor) <= _SMALL_FACTOR for atoms, factor in terms):
        return True
    if sum(max(abs(shapes.hint(sizes.term(*term))), abs(term[1])) for term in terms) >= LARGEST_INT:
        return False
    return shapes.at_least(LARGEST_INT, number) and shapes.at_least(number, -LARGEST_INT)


def _on_ints(shapes: Shapes, op: str, a: Any, b: Any, expected: Any) -> Any:
    match op:
        case "add" | "sub":
            return getattr(operator, op)(a, b)
        case "mul" if _bulk(a) * _bulk(b) <= _MOST_ATOMS:
            return a * b
        case "floordiv" | "mod" if _bulk(a) + _bulk(b) <= _MOST_ATOMS and shapes.at_least(b, 1):
            return getattr(operator, op)(shapes.resolve(a), shapes.resolve(b))
        case "pow" if isinstance(b, int) and 0 <= b <= 4 and _bulk(a) ** b <= _MOST_ATOMS:
            return math.prod([a] * b)
        case "eq":
            return shapes.equal(a, b)
        case "lt":
            return shapes.less(a, b)
        case "le":
            return shapes.at_least(b, a)
    return None


def _bulk(size: Size) -> int:
    """How many atoms it has when written out. A quotient counts for so many that their depth is bounded."""
    own = sum(map(len, sizes.terms_of(size)))
    inner = (_bulk(each.numerator) + _bulk(each.denominator) for each in sizes.quotients(size))
    return own + sum(count + _MOST_ATOMS // _DEEPEST for count in inner)


def _on_floats(shapes: Shapes, op: str, a: Any, b: Any, expected: Any) -> Any:
    if op not in reals.OPERATORS or isinstance(expected, complex):
        return None
    result = reals.real(op, reals.as_real(a), reals.as_real(b))
    if result.depth > _DEEPEST:
        return None
    return type(expected)(shapes.holds(result)) if op in _COMPARISONS else result


def _on_value(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, *args: Any) -> Any:
        if any(isinstance(arg, torch.Tensor) for arg in args):
            return NotImplemented
        return function(*concrete((*args, self) if reflected else (self, *args)))

    return method


def _not_equal(self: Symbolic, other: Any) -> Any:
    equal = _calculate("eq", self, other)
    return equal if equal is NotImplemented else not equal if isinstance(equal, bool) else ~equal


def _add_operators() -> None:
    methods: dict[str, Any] = {"ne": _not_equal}
    for op in ("add", "sub", "mul", "div", "floordiv", "mod", "pow", "lt", "le", "eq"):
        name = "truediv" if op == "div" else op
        mirror = {"lt": "gt", "le": "ge", "eq": "eq"}.get(op, f"r{name}")
        methods[mirror] = lambda self, other, op=op: _calculate(op, other, self)
        methods[name] = lambda self, other, op=op: _calculate(op, self, other)
    for name in ("and", "or", "xor", "lshift", "rshift", "divmod"):
        function = divmod if name == "divmod" else getattr(operator, f"__{name}__")
        methods[name], methods[f"r{name}"] = _on_value(function), _on_value(function, reflected=True)
    conversions = int, float, complex, str, repr, format, hash, round, math.floor, math.ceil, math.trunc
    methods |= {function.__name__: _on_value(function) for function in (*conversions, operator.invert)}
    for name, method in methods.items():
        setattr(Symbolic, f"__{name}__", method)


_add_operators()


class SymbolicInt(Symbolic, torch.SymInt):
    __class__ = property(lambda self: type(self.origin.value) if self.origin else int)

    def __index__(self) -> int:
        return int(self.pin())


class SymbolicFloat(Symbolic, torch.SymFloat):
    __class__ = property(
        lambda self: type(self.origin.value) if self.origin else self.numbers.kind_of(self.number)
    )

    def is_integer(self) -> bool:
        return bool(self.pin().is_integer())


# For `type(n).__name__`, which is common in messages.
SymbolicInt.__name__, SymbolicFloat.__name__ = "int", "float"
