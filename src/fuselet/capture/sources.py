"""Ways to fetch a Python object again, and checks of what comes back."""

from __future__ import annotations

from typing import Any, NamedTuple

from fuselet.capture.tape import Slot
from fuselet.runtime.private import custom_functions
from fuselet.runtime.program import MISSING

_READ_ONLY = (
    "__func__",
    "__self__",
    "__closure__",
    "__globals__",
    "func",
    "args",
    "keywords",
    "fget",
    "fset",
)


class Source(Slot):
    """`kind` is a root ("args", "kwargs", "constant"), or the `ProgramBuilder` method that reads `key`."""

    def __init__(self, kind: str, parent: Source | None, key: Any, value: Any) -> None:
        self.kind, self.parent, self.key, self.value = kind, parent, key, value
        self.children: dict[tuple[str, Any], Source] = {}
        self.name: str | None = None
        self.is_pinned = False

    @staticmethod
    def fetch(kind: str, parent: Source, key: Any) -> Source:
        return Source(kind, parent, key, _read(kind, parent.value, key))

    @property
    def is_fixed(self) -> bool:
        """Whether it is the same object on every call."""
        if self.parent is None:
            return self.kind == "constant"
        is_read_only = self.kind == "attribute" and self.key in _READ_ONLY
        return (
            is_read_only or (self.kind == "item" and type(self.parent.value) is tuple)
        ) and self.parent.is_fixed

    @property
    def path(self) -> tuple[Any, ...]:
        """The same for the same read in another trace."""
        if self.parent is None:
            return (id(self.value) if self.kind == "constant" else self.kind,)
        return (*self.parent.path, self.key)

    def has_changed(self) -> bool:
        assert self.parent is not None
        return _read(self.kind, self.parent.value, self.key) is not self.value

    def __str__(self) -> str:
        if self.name or self.parent is None:
            return self.name or ("" if self.kind == "constant" else self.kind)
        owner = str(self.parent)
        if self.kind == "instance_dict" or self.key in ("__self__", "_parameters", "_buffers", "_modules"):
            return owner or "self"
        if self.kind == "item" or (self.kind == "lookup" and owner and self.parent.kind != "instance_dict"):
            return f"{owner}[{self.key!r}]"
        return f"{owner}.{self.key}".lstrip(".")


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
                return (tuple if isinstance(owner, tuple) else list).__getitem__(owner, key)  # type: ignore[call-overload, index]
            case "lookup":
                return dict.get(owner, key, MISSING)
            case "instance_dict":
                return object.__getattribute__(owner, "__dict__")
            case "context_value":
                return owner.get(MISSING)
            case "class_attribute":
                members = (vars(base)[key] for base in owner.__mro__ if key in vars(base))
                return custom_functions.as_usual(next(members, MISSING))
        return getattr(owner, key)
    except (AttributeError, IndexError, ValueError):
        return MISSING
