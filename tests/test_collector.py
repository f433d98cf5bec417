"""Pauses leave Python's cycle collector as the program had it."""

import gc
import sys
import types
import weakref

from fuselet import collector


def import_many_modules(monkeypatch):
    with collector.paused():
        assert not gc.isenabled()
        for number in range(100):
            monkeypatch.setitem(sys.modules, f"imported_{number}", types.ModuleType("imported"))


def test_garbage_from_before_a_pause_is_still_collected(monkeypatch):
    cycle = types.ModuleType("cycle")
    cycle.itself, reference = cycle, weakref.ref(cycle)
    del cycle
    import_many_modules(monkeypatch)
    gc.collect()
    assert gc.isenabled() and reference() is None


def test_what_the_program_froze_stays_frozen(monkeypatch):
    kept = [[] for _ in range(5000)]
    gc.freeze()
    try:
        import_many_modules(monkeypatch)
        assert gc.get_freeze_count() > len(kept)
    finally:
        gc.unfreeze()
