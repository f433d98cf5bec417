"""Holds Python's cycle collector back while fuselet imports or compiles.

The many small objects of a compile soon set off a full collection, and that walks everything that torch has
imported: it takes several times as long as the compile.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """Only the call that turned the collector off turns it on again, so pauses may nest or overlap."""
    if not gc.isenabled():
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
