"""`typing.NamedTuple`, at a sixth of the cost to define one.

That compiles source for each annotation and for the constructor, which for the compiler's many records would
be a tenth of a first call. Here the records of one length share a base, and rename its fields.
A module that defines one needs `from __future__ import annotations`.
"""

from __future__ import annotations

import collections
import functools
from types import FunctionType
from typing import TYPE_CHECKING, Any


@functools.cache
def _base(length: int) -> Any:
    return collections.namedtuple("Record", [f"field{position}" for position in range(length)])


def _repr(self: Any) -> str:
    return f"{type(self).__name__}({', '.join(map('{}={!r}'.format, self._fields, self))})"


def _replace(self: Any, /, **changes: Any) -> Any:
    changed = self._make(map(changes.pop, self._fields, self))
    if changes:
        raise TypeError(f"{type(self).__name__} has no field {', '.join(changes)}")
    return changed


class _RecordType(type):
    def __new__(cls, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> Any:
        fields = tuple(body["__annotations__"])
        defaults = tuple(body[field] for field in fields if field in body)
        assert all(field in body for field in fields[len(fields) - len(defaults) :]), "defaults go last"
        base = _base(len(fields))
        code = base.__new__.__code__.replace(co_varnames=("_cls", *fields))
        new = FunctionType(code, base.__new__.__globals__, "__new__", defaults)
        new.__qualname__ = name
        getters = {field: getattr(base, numbered) for field, numbered in zip(fields, base._fields)}
        shared = {"__slots__": (), "__new__": new, "__repr__": _repr, "_replace": _replace}
        return type(name, (base,), shared | body | getters | {"_fields": fields, "__match_args__": fields})


if TYPE_CHECKING:
    from typing import NamedTuple as NamedTuple
else:
    NamedTuple = type.__new__(_RecordType, "NamedTuple", (), {})
