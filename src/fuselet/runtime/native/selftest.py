"""Checks that native code reads torch's and CPython's structs as Python sees them."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from fuselet.ir.sizes import Symbol
from fuselet.runtime import private
from fuselet.runtime.instructions import MISSING
from fuselet.runtime.modes import ThreadModes
from fuselet.runtime.private import abi
from fuselet.runtime.program import ProgramBuilder
from fuselet.runtime.program_cache import ProgramCache


def run(bind: Callable[[ProgramCache], Callable[..., Any]]) -> None:
    """Raises if the launcher that `bind` makes is wrong."""
    allocate = private.allocator(torch.device("cpu"))
    # Whatever modes the caller is in, these are plain tensors, and saved-tensor hooks see nothing.
    with torch.inference_mode(False), torch.no_grad():
        example = allocate((5, 4), (4, 1), torch.float32)[2:, 1:]
        freed = allocate((3, 3), (3, 1), torch.float32)
        freed.untyped_storage().resize_(0)
        others = {
            "another dtype": allocate((3, 3), (3, 1), torch.int32),
            "a lazy negation": example._neg_view(),
            "another ndim": example[0],
            "requires_grad": example.detach().requires_grad_(),
            "a freed storage": freed,
            "a value that is no tensor": None,
        }
        symbols = [Symbol(name) for name in ("rows", "columns", "row_stride", "column_stride", "address")]
        sizes = [symbol.size for symbol in symbols]
        b = ProgramBuilder()
        b.check_state(ThreadModes.current())
        b.tensor(b.item(b.item(b.args, 0), 0), example, sizes[:2], sizes[2:4], sizes[4])
        table = ProgramCache(lambda args, kwargs: MISSING, 1)
        table.add(b.finish(b.list([b.box(size) for size in sizes])))
        launch = bind(table)

        if launch(([example],), {}) != [*example.shape, *example.stride(), example.data_ptr()]:
            raise RuntimeError("it misread a tensor")
        for difference, other in others.items():
            if launch(([other],), {}) is not MISSING:
                raise RuntimeError(f"it did not notice {difference}")
        modes: dict[str, Any] = {"grad mode": torch.enable_grad(), "a function mode": torch.device("cpu")}
        for name, mode in modes.items():
            with mode:
                if launch(([example],), {}) is not MISSING:
                    raise RuntimeError(f"it did not notice {name}")
        with torch.inference_mode():
            b = ProgramBuilder()
            b.check_state(ThreadModes.current())
            table.add(b.finish(b.constant(None)))
            if launch((), {}) is not None:
                raise RuntimeError("it misread the thread's dispatch keys")
        if launch((), {}) is not MISSING:
            raise RuntimeError("it did not notice inference mode")


def run_call_slot(address: int) -> None:
    class Echo:
        _fuselet_launcher = SimpleNamespace(call=lambda args, kwargs: (args, kwargs))

        def __call__(self, *args: object, **kwargs: object) -> object:
            return args, kwargs

    abi.redirect_calls(Echo, address)
    if (Echo()(), Echo()(1, two=2)) != (((), {}), ((1,), {"two": 2})):
        raise RuntimeError("it lost a call's arguments")
