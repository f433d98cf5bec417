"""Holds Python's cycle collector back while fuselet imports or compiles.

The many small objects of a compile soon set off a full collection, and that walks everything that torch has
imported: it takes several times as long as the compile.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_MANY_MODULES = 16
# Python 3.12 starts with a few hundred objects frozen. A program that freezes its own has far more.
_FROZEN_BY_PYTHON = 1000

_is_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """Only the call that turned the collector off turns it on again, so pauses may nest or overlap."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    modules = len(sys.modules)
    try:
        _is_paused = True
        gc.disable()
        yield
        if len(sys.modules) - modules >= _MANY_MODULES:
            _skip_young_generations()
    finally:
        gc.enable()
        _is_paused = False


def end_inherited_pause() -> None:
    """For the child of a fork, which lacks the thread that would have ended it."""
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False


def _skip_young_generations() -> None:
    """What imports make lives on, so the collector need not walk it twice on its way to the oldest."""
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()
