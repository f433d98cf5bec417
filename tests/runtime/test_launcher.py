import gc
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fuselet
from checks import with_python_calls
from fuselet.runtime import native
from fuselet.runtime.info import describe
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.native import selftest
from fuselet.runtime.program import MISSING, ProgramBuilder
from fuselet.targets.cpu.loading import CpuLoader


def only(value, then=lambda value: value):
    """A program that takes `value` alone, and gives `then(value)`."""
    b = ProgramBuilder()
    argument = b.item(b.args, 0)
    b.check_equals(argument, value)
    return b.finish(b.tuple([b.call(b.constant(then), [argument]), b.constant([value])]))


def call(launcher, value):
    result = launcher.call((value,), {})
    return result if result is MISSING else result[0]


def test_a_miss_gets_the_arguments(engine):
    assert Launcher(lambda args, kwargs: (args, kwargs)).call((1,), {"a": 2}) == ((1,), {"a": 2})


def test_the_least_recently_used_program_is_dropped(launcher):
    for value in range(4):
        launcher.add(only(value))
    assert [call(launcher, value) for value in (0, 2)] == [0, 2]
    launcher.add(only(4))
    launcher.add(only(5))
    assert [call(launcher, value) for value in range(6)] == [0, MISSING, 2, MISSING, 4, 5]
    launcher.remove(launcher.programs[0])
    assert [call(launcher, value) for value in (4, 5)] == [4, MISSING]


def test_a_program_outlives_its_removal_while_it_runs(launcher):
    launcher.add(only(1, lambda value: (launcher.clear(), gc.collect(0))))
    launcher.add(only(2))
    assert launcher.call((1,), {})[1] == [1]
    assert launcher.programs == ()


def test_calls_nest_until_python_refuses(launcher):
    launcher.add(only(1, lambda value: call(launcher, 2) + 1))
    launcher.add(only(2))
    launcher.add(only(3, lambda value: call(launcher, 3)))
    assert call(launcher, 1) == 3
    with pytest.raises(RecursionError):
        call(launcher, 3)


def test_threads_add_and_call_at_once(launcher):
    def work(seed):
        for step in range(300):
            value = (seed + step) % 7
            while (result := call(launcher, value)) is MISSING:
                launcher.add(only(value))
            assert result == value

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert len(launcher.programs) == 4


def test_a_launcher_in_a_cycle_is_collected(engine):
    def make():
        launcher = Launcher(lambda args, kwargs: launcher)
        launcher.add(only(1, lambda value: launcher))
        return weakref.ref(launcher)

    reference = make()
    gc.collect()
    assert reference() is None


@pytest.fixture
def fresh_process(monkeypatch):
    monkeypatch.delenv("FUSELET_LAUNCHER", raising=False)
    monkeypatch.setattr(native, "binder", None)
    monkeypatch.setattr(native, "refusal", None)
    monkeypatch.setattr(native, "_code", None)
    return Launcher(lambda args, kwargs: MISSING)


def is_native(launcher):
    return isinstance(launcher.call, types.BuiltinFunctionType)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, lambda: torch.device("meta")])
def test_the_first_program_makes_calls_native(fresh_process, mode):
    with mode():
        fresh_process.add(only(1))
        assert is_native(fresh_process)
        assert call(fresh_process, 1) == 1
    assert describe()["launcher"] == "native"


@pytest.mark.parametrize("has_threads", [True, False])
def test_it_is_compiled_once_and_on_another_thread(fresh_process, monkeypatch, tmp_path, has_threads):
    threads, compile_ = [], CpuLoader.compile

    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(
        CpuLoader, "compile", lambda *a: threads.append(threading.get_ident()) or compile_(*a)
    )
    monkeypatch.setenv("FUSELET_CACHE_DIR", str(tmp_path / "early"))
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    native.prepare()
    monkeypatch.setenv("FUSELET_CACHE_DIR", str(tmp_path / "late"))
    fresh_process.add(only(1))
    assert is_native(fresh_process)
    assert [thread != threading.get_ident() for thread in threads] == [has_threads] * 2
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["late"] * 2


def test_a_failed_self_test_warns_once_and_stays_in_python(fresh_process, monkeypatch):
    monkeypatch.setattr(selftest, "run", lambda bind: 1 / 0)
    with pytest.warns(RuntimeWarning, match="self-test failed: division by zero") as caught:
        fresh_process.add(only(2)), fresh_process.add(only(1))
        assert [call(fresh_process, 1) for _ in range(6)] == [1] * 6
    assert len(caught) == 1
    assert not is_native(fresh_process)
    assert describe()["launcher"].startswith("Python (its self-test failed")


@pytest.mark.parametrize("field", ["impl_keys", "included_default", "scalar_type"])
def test_the_self_test_notices_a_wrong_layout(fresh_process, monkeypatch, field):
    from fuselet.runtime.private import abi

    layout = abi.probe()
    monkeypatch.setattr(abi, "probe", lambda: layout._replace(**{field: getattr(layout, field) - 1}))
    with pytest.warns(RuntimeWarning, match="self-test failed"):
        assert native.load() is None


def test_the_setting_keeps_calls_in_python(fresh_process, monkeypatch):
    monkeypatch.setenv("FUSELET_LAUNCHER", "python")
    fresh_process.add(only(1))
    assert [call(fresh_process, 1) for _ in range(6)] == [1] * 6
    assert not is_native(fresh_process)


def with_a_graph_break(x, scale=2):
    y = x * scale
    return y + 1 if y.sum() > 0 else y


def test_a_native_call_enters_no_python_but_dynamo_still_sees_the_body():
    if not native.load():
        pytest.skip(native.refusal)
    fused, x = fuselet.fuse(lambda x, scale=2: x * scale, strict=True), torch.ones(3)
    fused(x), fused(x, scale=3)
    results, calls = with_python_calls(lambda: (fused(x), fused(x, scale=4)))
    assert (calls, [y.tolist() for y in results]) == ([], [[2] * 3, [4] * 3])

    broken, graphs, before = fuselet.fuse(with_a_graph_break, strict=True), [], fuselet.stats()
    compiled = torch.compile(lambda x: broken(x) - 1, backend=lambda graph, _: graphs.append(graph) or graph)
    assert compiled(x).tolist() == [2] * 3
    assert "mul" in str(graphs[0].graph)
    assert fuselet.stats() == before
