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


def test_a_pause_moves_no_object_to_another_generation(monkeypatch):
    thresholds, frozen = gc.get_threshold(), gc.get_freeze_count()
    gc.set_threshold(0)
    try:
        young = []
        import_many_modules(monkeypatch)
        assert any(each is young for each in gc.get_objects(0)) and gc.get_freeze_count() == frozen
    finally:
        gc.set_threshold(*thresholds)
