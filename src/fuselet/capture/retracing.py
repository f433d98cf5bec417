"""Tells why a function is traced again and again, from what two of its traces have assumed."""

from __future__ import annotations

import collections
from collections.abc import Mapping

import torch

from fuselet.capture.trace import Trace

Assumptions = dict[str, object]
"""By the phrase that says what has changed."""


def assumptions(trace: Trace, guards_by_line: Mapping[str, list[str]]) -> Assumptions:
    """The likeliest causes come first. It holds none of the user's objects."""
    found: dict[str, list[object]] = collections.defaultdict(list)
    for test, source, expected in trace.guards.checks:
        if test in ("equals", "keys", "length"):
            found[f"{source} keeps changing"].append(repr(expected))
        elif test in ("is", "type") and not issubclass(type(source.value), torch.Tensor):
            found[f"{source} keeps changing"].append(id(expected))
    for known, source in trace.tensors.entries.items():
        found[f"the type or the dims of {source} keep changing"] += [known.kind, len(known.example[0])]
    for line, guards in guards_by_line.items():
        found[f"{line} needs the very value of a size or a number that keeps changing"] += guards
    return dict(found)


def cause(before: Assumptions, after: Assumptions) -> str:
    changed = (phrase for phrase, value in after.items() if before.get(phrase, value) != value)
    return next(changed, "the strides of its tensors, or torch's modes, keep changing")
