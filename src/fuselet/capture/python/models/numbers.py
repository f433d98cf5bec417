"""Models of the operators, and of the builtins that convert or round a number."""

from __future__ import annotations

import math
import operator
from functools import partial
from typing import Any

from fuselet.capture.python.models import arguments, attributes, operators
from fuselet.capture.python.models.registry import by_method, in_c, models
from fuselet.capture.python.recorder import Recorder

for _name in (*operators.ARITHMETIC, *(f"i{n}" for n in operators.ARITHMETIC), *operators.COMPARISONS):
    models(getattr(operator, f"__{_name.strip('_')}__"))(partial(operators.binary, _name.strip("_")))
models(bool, operator.truth)(operators.truth)
models(operator.not_)(lambda r, value: not operators.truth(r, value))
models(operator.is_)(operators.identical)
models(operator.is_not)(lambda r, left, right: not operators.identical(r, left, right))


_function: Any
for _function in (abs, round, int, float, complex, math.floor, math.ceil, math.trunc):
    models(_function)(partial(by_method, _function, f"__{_function.__name__}__", arguments.VALUE))
for _function in (operator.neg, operator.pos, operator.invert, operator.abs, operator.index):
    models(_function)(partial(by_method, _function, f"__{_function.__name__}__", arguments.VALUE))
models(repr)(partial(by_method, repr, "__repr__", arguments.TEXT))
models(pow)(
    lambda r, *args: (
        operators.binary("pow", r, *args) if len(args) == 2 else in_c(r, pow, arguments.VALUE, *args)
    )
)


@models(object.__ne__)
def _not_equal(r: Recorder, left: Any, right: Any) -> Any:
    equal = r.call(attributes.special(r, left, "__eq__"), right)
    return equal if equal is NotImplemented else not operators.truth(r, equal)


models(object.__eq__)(lambda r, left, right: operators.identical(r, left, right) or NotImplemented)
models(*(vars(object)[f"__{name}__"] for name in ("lt", "le", "gt", "ge")))(
    lambda r, left, right: NotImplemented
)
models(type.__or__)(lambda r, left, right: type.__or__(left, right))
models(type.__ror__)(lambda r, left, right: type.__ror__(left, right))
