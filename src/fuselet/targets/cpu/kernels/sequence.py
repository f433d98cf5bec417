"""A kernel that runs other kernels in turn, so that they share one parallel region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from fuselet.codegen.builder import Module, Variable
from fuselet.ir.dtypes import int64, uint8
from fuselet.loops.plan import Kernel
from fuselet.targets.cpu.kernels.entry_point import thread_and_count

_Word = TypeVar("_Word")

_NAME = "fused_sequence"
_BLOCKS, _ENTRY, _COUNT, _PARAMS = range(4)
_CHECK, END = -1, -2


def launch_words(blocks: _Word, entry: int, params: Sequence[_Word]) -> list[_Word | int]:
    """The sequence's parameters are those of its launches and checks, and then `END`."""
    return [blocks, entry, len(params) + 1, 1, *params]


def check_words(flag: int, failed: int) -> list[int]:
    """If the byte at `flag` is set, the sequence sets the word at `failed`, and ends."""
    return [_CHECK, flag, 2, 1, failed]


def _emit() -> Module:
    fn = Module().function(_NAME)
    params = fn.pointer_parameter(int64)
    thread, threads = thread_and_count(fn, params)
    position, was_shared = Variable((params + 1).address()), Variable(fn.constant(0))
    with fn.repeat(lambda: position.value.as_pointer(int64).load().ne(END), position, was_shared):
        words = position.value.as_pointer(int64)
        blocks, entry, count = ((words + slot).load() for slot in (_BLOCKS, _ENTRY, _COUNT))
        own, is_shared = words + _PARAMS, (threads > 1) & ((blocks > 1) | blocks.eq(_CHECK))
        with fn.when(thread.eq(0)):
            own.store(is_shared.select(threads, 1))
        # Kernels that the first thread runs alone need no barrier between them.
        with fn.when(is_shared | was_shared.value.ne(0)):
            fn.call_void("GOMP_barrier", [])
        was_shared.value = is_shared.cast(int64)
        has_failed = fn.variable(fn.constant(0))
        with fn.when(blocks.eq(_CHECK)):
            has_failed.value = entry.as_pointer(uint8).load().cast(int64)
            with fn.when(has_failed.value.ne(0) & thread.eq(0), rarely=True):
                (own + 1).load().as_pointer(int64).store(1)
        with fn.when((blocks > 0) & (is_shared | thread.eq(0))):
            fn.call_void(entry.as_pointer(int64), [own])
        end = fn.table("end", [END], int64).address()
        position.value = has_failed.value.ne(0).select(end, (own + count).address())
    fn.finish()
    return fn.module


SEQUENCE = Kernel(_NAME, (), _emit)
