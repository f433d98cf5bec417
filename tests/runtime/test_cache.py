import ctypes
import errno
import os
import signal
import subprocess
import sys
import warnings

import pytest
import torch

from fuselet import counters
from fuselet.codegen.builder import Module
from fuselet.loops.plan import Kernel
from fuselet.runtime import cache, kernels


@pytest.fixture(autouse=True)
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSELET_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(kernels, "_entries", {})
    return tmp_path / "cache"


def test_an_entry_comes_back_under_its_own_key(directory):
    assert cache.read("a") is None
    assert not directory.exists()
    cache.write("a", b"code")
    assert (cache.read("a"), cache.read("b")) == (b"code", None)
    assert directory.stat().st_mode & 0o077 == 0


def test_another_version_of_the_source_has_other_entries(monkeypatch):
    cache.write("a", b"code")
    monkeypatch.setattr(cache, "_source_hash", lambda: b"newer")
    assert cache.read("a") is None


@pytest.mark.parametrize(
    "damage", [lambda e: b"", lambda e: e[:-1], lambda e: e[:-1] + b"?", lambda e: e + b"!"]
)
def test_a_damaged_entry_is_ignored_and_replaced(directory, damage):
    cache.write("a", b"code")
    (entry,) = directory.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cache.read("a") is None
    cache.write("a", b"code")
    assert cache.read("a") == b"code"


def test_an_entry_is_worthless_under_another_name(directory):
    cache.write("a", b"code")
    (directory / cache._name("a")).rename(directory / cache._name("b"))
    assert cache.read("b") is None


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo])
def test_something_else_in_an_entrys_place_is_ignored(directory, make):
    directory.mkdir(0o700)
    make(directory / cache._name("a"))
    descriptors = len(os.listdir("/proc/self/fd"))
    assert cache.read("a") is None
    cache.write("a", b"code")
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_a_directory_that_others_can_write_is_not_used(directory):
    cache.write("a", b"code")
    directory.chmod(0o777)
    with pytest.warns(RuntimeWarning, match="another user can write") as caught:
        assert cache.read("a") is None
        cache.write("b", b"code")
    assert (len(caught), cache.summary().entries) == (1, 1)


def test_an_entry_that_others_can_write_is_not_used(directory):
    cache.write("a", b"code")
    next(directory.iterdir()).chmod(0o666)
    assert cache.read("a") is None


def test_a_directory_that_cannot_be_made_is_no_error(directory):
    directory.write_text("a file")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cache.write("a", b"code")
    assert (cache.read("a"), cache.summary().entries, cache.clear()) == (None, 0, 0)


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_a_failed_write_leaves_nothing(directory, monkeypatch, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(os, "replace", fail)
    try:
        cache.write("a", b"code")
    except KeyboardInterrupt as raised:
        assert raised is error
    assert list(directory.iterdir()) == []


def test_a_read_only_file_system_still_gives_its_entries(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    def open_to_read(path, flags, *args, usual=os.open, **kwargs):
        return refuse() if flags & os.O_CREAT else usual(path, flags, *args, **kwargs)

    cache.write("a", b"code")
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", open_to_read)
        patch.setattr(os, "utime", refuse)
        patch.setattr(os, "unlink", refuse)
        cache.write("b", b"code")
        assert (cache.read("a"), cache.read("b"), cache.clear()) == (b"code", None, 0)


def test_the_size_is_capped_and_used_entries_stay(directory, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT_BYTES", 3500)
    monkeypatch.setattr(cache, "_WRITES_PER_TRIM", 1)
    for age, key in enumerate("abc"):
        cache.write(key, bytes(1000))
        os.utime(directory / cache._name(key), (age, age))
    cache.read("a")
    cache.write("d", bytes(1000))
    assert [key for key in "abcd" if cache.read(key)] == ["a", "c", "d"]


def test_clear_removes_only_entries(directory):
    cache.write("a", b"code")
    (directory / "notes.txt").write_text("mine")
    (directory / f"abandoned-{cache._name('b')}-part").write_bytes(b"half")
    assert cache.clear() == 2
    assert [path.name for path in directory.iterdir()] == ["notes.txt"]


def test_eight_processes_share_an_empty_cache(directory):
    script = """if True:
        from fuselet.runtime import cache
        for step in range(200):
            code = bytes([step % 5]) * 50_000
            assert cache.read(str(step % 5)) in (None, code)
            cache.write(str(step % 5), code)
            assert cache.read(str(step % 5)) == code
    """
    processes = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    assert cache.summary().entries == 5


def test_a_writer_that_is_killed_leaves_nothing_that_is_read(directory):
    script = """if True:
        import os, signal
        from fuselet.runtime import cache
        os.replace = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
        cache.write("key", b"code")
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert (len(list(directory.iterdir())), cache.read("key")) == (1, None)
    cache.write("key", b"code")
    assert cache.read("key") == b"code"
    assert (cache.clear(), list(directory.iterdir())) == (2, [])


def answer_kernel(emitted):
    def emit():
        emitted.append(True)
        module = Module()
        fn = module.function("answer")
        fn.finish(fn.constant(42))
        return module

    return Kernel("answer", (), emit)


def test_a_kernel_is_emitted_once_and_then_loaded(monkeypatch):
    emitted, machine, before = [], kernels.target_for(torch.device("cpu")), counters.stats()
    for _ in range(2):
        monkeypatch.setattr(kernels, "_entries", {})
        first, second = (kernels.entry_point(answer_kernel(emitted), machine) for _ in range(2))
        assert first == second
        assert ctypes.CFUNCTYPE(ctypes.c_int64)(first)() == 42
    after = counters.stats()
    assert (len(emitted), after.compiled - before.compiled, after.loaded - before.loaded) == (1, 1, 1)


def test_another_cpu_does_not_load_this_ones_code(monkeypatch):
    emitted, machine = [], kernels.target_for(torch.device("cpu"))
    kernels.build(answer_kernel(emitted), machine)
    monkeypatch.setattr(machine, "identity", machine.identity + " and more")
    kernels.build(answer_kernel(emitted), machine)
    assert len(emitted) == 2


def test_an_entry_that_does_not_load_is_compiled_again(monkeypatch):
    monkeypatch.setattr(cache, "read", lambda key: b"no object file")
    entry, compiled = kernels.build(answer_kernel([]), kernels.target_for(torch.device("cpu")))
    assert (ctypes.CFUNCTYPE(ctypes.c_int64)(entry)(), compiled) == (42, True)


def test_an_interrupted_compile_can_be_repeated():
    def interrupt():
        raise KeyboardInterrupt

    machine = kernels.target_for(torch.device("cpu"))
    with pytest.raises(KeyboardInterrupt):
        kernels.entry_point(Kernel("answer", (), interrupt), machine)
    assert ctypes.CFUNCTYPE(ctypes.c_int64)(kernels.entry_point(answer_kernel([]), machine))() == 42
