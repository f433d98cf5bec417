"""Every test that takes `launcher` or `build` runs on the Python interpreter and on the native launcher."""

import pytest

from fuselet.runtime import native
from fuselet.runtime.launcher import Launcher
from fuselet.runtime.program import MISSING, ProgramBuilder


@pytest.fixture(params=["python", "native"])
def engine(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(native, "binder", None)
        monkeypatch.setattr(native, "refusal", "the test asks for Python")
    elif native.load() is None:
        if "FUSELET_LAUNCHER" in native.refusal:
            pytest.skip(native.refusal)
        pytest.fail(native.refusal)
    return request.param


@pytest.fixture
def launcher(engine):
    return Launcher(lambda args, kwargs: MISSING, limit=4)


@pytest.fixture
def build(engine):
    """Turns `body(builder, *handles of the arguments)` into a function, which gives MISSING on a miss."""

    def make(body):
        b = ProgramBuilder()
        result = body(b, *(b.item(b.args, index) for index in range(body.__code__.co_argcount - 1)))
        launcher = Launcher(lambda args, kwargs: MISSING)
        launcher.add(b.finish(b.constant(True) if result is None else result))
        return lambda *args, **kwargs: launcher.call(args, kwargs)

    return make
