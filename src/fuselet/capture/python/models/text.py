"""Models of `str` and of the ways to format a string."""

from __future__ import annotations

import operator
import re
import string
from typing import Any

from fuselet.capture.python import hooks
from fuselet.capture.python.models import arguments, containers
from fuselet.capture.python.models.registry import by_method, in_c, models
from fuselet.capture.python.recorder import Opaque, Recorder, type_of

_REACHING_FIELD = re.compile(r"\{[^{}:]*[.\[]")


@models(str)
def _str(r: Recorder, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and r.guards.member(type_of(args[0]), "__str__") is object.__str__:
        return r.call(repr, *args)
    return by_method(str, "__str__", arguments.TEXT, r, *args, **kwargs)


@models(format)
def _format(r: Recorder, value: Any, spec: str = "") -> Any:
    if spec == "" and r.guards.member(type_of(value), "__format__") is object.__format__:
        return r.call(str, value)
    return by_method(format, "__format__", arguments.TEXT, r, value, spec)


class _Formatter(string.Formatter):
    def get_field(self, field_name: str, args: Any, kwargs: Any) -> Any:
        first, *steps = re.findall(r"^[^.\[]*|\.[^.\[]*|\[[^\]]*\]", field_name)
        value = args[int(first)] if first.isdecimal() else kwargs[first]
        for step in steps:
            word = step[1:].removesuffix("]")
            get = getattr if step[0] == "." else operator.getitem
            value = hooks.apply(get, value, int(word) if step[0] == "[" and word.isdecimal() else word)
        return value, first

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return hooks.apply({"s": str, "r": repr, "a": ascii}[conversion], value) if conversion else value

    def format_field(self, value: Any, format_spec: str) -> Any:
        return hooks.apply(format, value, format_spec)


@models(str.format)
def _format_fields(r: Recorder, template: str, /, *args: Any, **kwargs: Any) -> str:
    if re.search(r"\{[.\[]", template):
        raise Opaque("reads the attributes of its arguments")
    if _REACHING_FIELD.search(template):
        return _Formatter().vformat(template, args, kwargs)
    return in_c(r, str.format, arguments.TEXT, template, *args, **kwargs)  # type: ignore[no-any-return]


@models(str.format_map)
def _format_map(r: Recorder, template: str, names: Any) -> str:
    if type(names) is not dict:
        raise Opaque(f"reads a {type(names).__name__}")
    return str(_format_fields(r, template, **containers.spread(r, names)))
