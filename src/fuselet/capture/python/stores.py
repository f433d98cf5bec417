"""Finds what a user's code may store to while torch, and not the trace, is running it.

A replay checks its guards before it calls a custom function or operator, so what the fused function reads
afterwards must not be something that the call writes.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

from fuselet.capture.tape import GuardStep

_MUTATORS = frozenset("append extend insert pop popleft remove add discard update setdefault clear".split())


@contextlib.contextmanager
def watched(step: GuardStep) -> Iterator[None]:
    """Gives `step` the names that the Python which runs meanwhile stores to."""
    ran: set[CodeType] = set()

    def on_event(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and not str(frame.f_globals.get("__name__")).startswith(("torch.", "fuselet.")):
            ran.add(frame.f_code)

    outer: Any = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(outer if callable(outer) else None)
        if hasattr(outer, "enable"):
            outer.enable()  # cProfile's hook is in C, and cannot be set back from here.
        for names, containers in map(_stores, ran):
            step.names |= names
            step.containers |= containers


@functools.lru_cache(maxsize=1024)
def _stores(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """The attributes and variables that it assigns to, and the names of containers that it may change."""
    names, changes_items = set(), not _MUTATORS.isdisjoint(code.co_names)
    before: Any = None
    for each in dis.get_instructions(code):
        changes_items |= each.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
        is_of_context = before == "ctx" or (type(before) is tuple and before[-1:] == ("ctx",))
        if each.opname in ("STORE_GLOBAL", "STORE_DEREF") or (
            each.opname == "STORE_ATTR" and not is_of_context
        ):
            names.add(each.argval)
        before = each.argval
    if "setattr" in code.co_names:
        names.update(text for text in code.co_consts if type(text) is str)
    return frozenset(names), frozenset((*code.co_names, *code.co_freevars) if changes_items else ())
