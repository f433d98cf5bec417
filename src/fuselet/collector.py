"""Holds Python's cycle collector back while fuselet imports or compiles.

The many small objects of a compile soon set off a full collection, and that walks everything that torch has
imported: it takes several times as long as the compile.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def paused() -> Iterator[None]:
    """Only the call that turned the collector off turns it on again, so pauses may nest or overlap."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        gc.enable()
        _is_paused = False


def end_inherited_pause() -> None:
    """For the child of a fork, which lacks the thread that would have ended it."""
    global _is_paused
    if _is_paused:
        gc.enable()
        _is_paused = False
