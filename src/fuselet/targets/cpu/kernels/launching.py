"""Kernels that take a tree of arguments, and give each thread an even share of the work."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

from fuselet.codegen import arguments
from fuselet.codegen.builder import Module, Value
from fuselet.ir.dtypes import int64
from fuselet.ir.sizes import Size
from fuselet.loops.plan import Kernel, Launch
from fuselet.records import NamedTuple
from fuselet.targets.cpu.kernels.entry_point import thread_and_count


class Worker(NamedTuple):
    number: Value
    threads: Value

    def share(self, work: Value) -> tuple[Value, Value]:
        size = (work + self.threads - 1) // self.threads
        start = (size * self.number).min(work)
        return start, (start + size).min(work)


def launch(
    name: str, body: Callable[[Worker, Any], None], args: Any, most_threads: Size, features: frozenset[str]
) -> Launch:
    form, params = arguments.split(args)

    def emit() -> Module:
        fn = Module(features).function(name)
        words, slots = fn.pointer_parameter(int64, "noalias"), itertools.count(1)
        values = arguments.replace(form, lambda _: (words + next(slots)).load())
        body(Worker(*thread_and_count(fn, words)), values)
        fn.finish()
        return fn.module

    return Launch(Kernel(name, (form, sorted(features)), emit), params, most_threads)
