"""Ways to fetch a Python object again, and checks of what comes back."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

from fuselet.capture.tape import Slot
from fuselet.runtime.private import custom_functions
from fuselet.runtime.program import MISSING

MOST_READS = 100_000

_READ_ONLY = frozenset("__func__ __self__ __closure__ __globals__ func args keywords fget fset".split())
_UNNAMED = ("__self__", "_parameters", "_buffers", "_modules")


class Source(Slot):
    """`kind` is a root ("args", "kwargs", "constant"), or the `ProgramBuilder` method that reads `key`.

    Or it is "result", of calling the parent; or "view", the tuple of what `key(parent)` iterates over.
    """

    def __init__(self, kind: str, parent: Source | None, key: Any, value: Any) -> None:
        self.kind, self.parent, self.key, self.value = kind, parent, key, value
        self.children: dict[tuple[str, Any], Source] = {}
        self.name: str | None = None
        self.is_pinned = False
        self.depth: int = parent.depth + 1 if parent else 0
        self.is_fixed: bool = (
            (parent.is_fixed and self._is_read_only(parent)) if parent else kind == "constant"
        )
        """Whether it is the same object on every call."""

    def _is_read_only(self, parent: Source) -> bool:
        if self.kind == "item":
            return type(parent.value) is tuple
        return self.kind == "attribute" and self.key in _READ_ONLY

    def lineage(self) -> Iterator[Source]:
        """From this one to its root."""
        source: Source | None = self
        while source:
            yield source
            source = source.parent

    @property
    def path(self) -> tuple[Any, ...]:
        """The same for the same read in another trace."""
        *steps, root = self.lineage()
        return (id(root.value) if root.kind == "constant" else root.kind, *(step.key for step in steps))

    def read_again(self) -> Any:
        assert self.parent is not None
        return _read(self.kind, self.parent.value, self.key)

    def holds(self, expected: Any) -> bool:
        now = self.read_again()
        if self.kind == "view":
            return len(now) == len(expected) and all(map(operator.is_, now, expected))
        return now is expected or (self.kind == "result" and type(now) in (int, str) and now == expected)

    def __str__(self) -> str:
        text = ""
        for source in reversed(list(self.lineage())):
            parent, key = source.parent, source.key
            if source.name or parent is None:
                text = source.name or ("" if source.kind == "constant" else source.kind)
            elif source.kind in ("instance_dict", "view", "result") or key in _UNNAMED:
                text = text or "self"
            elif source.kind == "item" or (source.kind == "lookup" and text and not _holds_names(parent)):
                text = f"{text}[{key!r}]"
            else:
                text = f"{text}.{key}".lstrip(".")
        return text


def _holds_names(mapping: Source) -> bool:
    return mapping.kind == "instance_dict" or mapping.key in _UNNAMED


class Sources:
    """Those of one trace, each made once. `pending` has the ones whose values are still to be guarded."""

    def __init__(self) -> None:
        self.fetched: list[Source] = []
        self.pending: list[Source] = []
        self._constants: dict[int, Source] = {}

    @property
    def is_exhausted(self) -> bool:
        return len(self.fetched) >= MOST_READS

    def constant(self, value: object) -> Source:
        if id(value) not in self._constants:
            self._constants[id(value)] = Source("constant", None, None, value)
        return self._constants[id(value)]

    def child(self, parent: Source, kind: str, key: object) -> Source:
        if (kind, key) not in parent.children:
            parent.children[kind, key] = Source(kind, parent, key, _read(kind, parent.value, key))
            self.fetched.append(parent.children[kind, key])
        return parent.children[kind, key]

    def reach(self, parent: Source, kind: str, key: object) -> Source:
        self.pending.append(self.child(parent, kind, key))
        return self.pending[-1]

    def forget(self) -> None:
        for source in (*self.fetched, *self._constants.values()):
            source.value = None


class Check(NamedTuple):
    """`test` is "is", "equals", "type", "length", "keys", "contents", or "same" as another source.

    "identity" is "is" for an object that the program must not keep alive.
    """

    test: str
    source: Source
    expected: Any

    def has_changed(self) -> bool:
        value = self.source.value
        match self.test:
            case "length":
                return bool(len(value) != self.expected)
            case "keys":
                return bool(tuple(value) != self.expected)
            case "contents":
                return bool(value != self.expected)
        return False


def _read(kind: str, owner: Any, key: Any) -> Any:
    try:
        match kind:
            case "item":
                sequence: Any = tuple if isinstance(owner, tuple) else list
                return sequence.__getitem__(owner, key)
            case "lookup":
                return dict.get(owner, key, MISSING)
            case "instance_dict":
                return object.__getattribute__(owner, "__dict__")
            case "context_value":
                return owner.get(MISSING)
            case "result":
                return owner()
            case "view":
                return tuple(key(owner))
            case "class_attribute":
                members = (vars(base)[key] for base in owner.__mro__ if key in vars(base))
                return custom_functions.as_usual(next(members, MISSING))
        return getattr(owner, key)
    except (AttributeError, IndexError, ValueError):
        return MISSING
