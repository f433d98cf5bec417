"""The launches for lists of one signature, worked out once. Each call only fills in addresses and numbers.

What changes from call to call is laid end to end in a *pool* of words: the addresses from the walk, the words
of each answer, the addresses of each output, and that of the scratch memory. Tables are gathered from it.
"""

from __future__ import annotations

import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from fuselet.loops.lists import ListPlan
from fuselet.records import NamedTuple
from fuselet.runtime import launching
from fuselet.runtime.instructions import HUGE_ALLOCATION
from fuselet.runtime.lists.launches import ListWork, Loaded, Queue
from fuselet.runtime.lists.walking import KEEP, Walker, Words
from fuselet.targets.list_table import WORD, TableHeader


@dataclass(frozen=True)
class Column:
    """The address of an item's entry in a list, that of an output, or one of its answer's `own` words."""

    source: Literal["list", "output", "own"]
    position: int


@dataclass(eq=False, frozen=True)
class Kernels:
    """A plan that is ready to run. `shared_reads` has the position and the bytes of each shared address."""

    queue: Queue
    plan: ListPlan
    stages: list[Loaded]
    columns: tuple[Column, ...]
    read: frozenset[int]
    written: frozenset[int]
    shared_reads: tuple[tuple[int, int], ...]


class Answer(NamedTuple):
    """What a trace's program gives for an item: the words that others may share, and those of its own."""

    kernels: Kernels
    shared: bytes
    own: bytes


class ItemLayout(NamedTuple):
    """An item's elements, the bytes that its entry of each list spans, and how to allocate its outputs.

    It is `dense` if its tensors all fill their memory in the same order.
    """

    length: int
    extents: tuple[int, ...]
    outputs: tuple[tuple[tuple[int, ...], tuple[int, ...], torch.dtype], ...]
    dense: bool


class _Launch(NamedTuple):
    stages: list[Loaded]
    template: Words
    indices: Words
    work: ListWork


class Batch:
    """Item `i` has `layouts[i]`, and takes the words of `answers[choices[i]]`.

    The `members` run as list kernels. The rest only count in the search for overlaps.
    """

    def __init__(
        self, walker: Walker, layouts: Sequence[ItemLayout], answers: Sequence[Answer], choices: Sequence[int]
    ) -> None:
        self.walker, self._count, self._lists = walker, len(layouts), len(layouts[0].extents)
        self._queue = answers[0].kernels.queue
        is_here = [answer.kernels.queue.device == self._queue.device for answer in answers]
        self.members = [i for i, layout in enumerate(layouts) if layout.dense and is_here[choices[i]]]
        sizes = ((len(answer.shared) + len(answer.own)) // WORD for answer in answers)
        *self._answer_starts, self._outputs_start = itertools.accumulate(
            sizes, initial=self._count * self._lists
        )
        self._outputs = [
            [*zip(*(layouts[i].outputs[position] for i in self.members))]
            for position in range(len(layouts[0].outputs) if self.members else 0)
        ]
        self._has_huge_outputs = self._queue.device.type == "cpu" and any(
            layout.length * WORD >= HUGE_ALLOCATION for layout in layouts
        )
        self._spans = array("q", itertools.chain(*self._find_spans(layouts, answers, choices)))

        # Answers of several traces, such as one for each rank, usually come to the same launch.
        leaders: dict[object, int] = {}
        self.leaders = [leaders.setdefault(_launch_key(answer), n) for n, answer in enumerate(answers)]
        groups: dict[int, list[int]] = {}
        for place, item in enumerate(self.members):
            groups.setdefault(self.leaders[choices[item]], []).append(place)
        self._scratch_words = 0
        self._launches: list[_Launch] = []
        for leader, places in groups.items():
            kernels = answers[leader].kernels
            room = self._queue.capacity(kernels.plan, len(places))
            for start in range(0, len(places) if kernels.stages else 0, room):
                self._add_launch(kernels, leader, places[start : start + room], layouts, choices)

    def _find_spans(
        self, layouts: Sequence[ItemLayout], answers: Sequence[Answer], choices: Sequence[int]
    ) -> Iterator[tuple[int, int, int, bool]]:
        if not any(answer.kernels.written for answer in answers):
            return
        for answer, start in zip(answers, self._answer_starts, strict=True):
            yield from ((0, start + word, size, False) for word, size in answer.kernels.shared_reads)
        used = [answer.kernels.read | answer.kernels.written for answer in answers]
        for item, (layout, choice) in enumerate(zip(layouts, choices, strict=True)):
            written = answers[choice].kernels.written
            for position in used[choice]:
                if size := layout.extents[position]:
                    yield 0, item * self._lists + position, size, position in written

    def _add_launch(
        self,
        kernels: Kernels,
        leader: int,
        places: list[int],
        layouts: Sequence[ItemLayout],
        choices: Sequence[int],
    ) -> None:
        """`places` are positions among the members."""
        plan, items = kernels.plan, [self.members[place] for place in places]
        lengths = [layouts[item].length for item in items]
        *firsts, pieces = itertools.accumulate((-(-length // plan.piece) for length in lengths), initial=0)
        self._scratch_words = max(self._scratch_words, len(items) * plan.saved + pieces * plan.partials)
        template = array("q", [*TableHeader(len(items), pieces, 0), *[0] * plan.shared, *firsts, *lengths])
        indices = array(
            "q", TableHeader(KEEP, KEEP, self._outputs_start + len(self._outputs) * len(self.members))
        )
        indices.extend(range(self._answer_starts[leader], self._answer_starts[leader] + plan.shared))
        indices.extend([KEEP] * (len(template) - len(indices)))
        for column in kernels.columns:
            source, position = column.source, column.position
            if source == "list":
                indices.extend([item * self._lists + position for item in items])
            elif source == "output":
                indices.extend([self._outputs_start + position * len(self.members) + at for at in places])
            else:
                indices.extend(
                    [self._answer_starts[choices[item]] + plan.shared + position for item in items]
                )
        template.extend([0] * ((self._queue.table_size or len(indices)) - len(template)))
        self._launches.append(
            _Launch(kernels.stages, template, indices, ListWork(len(items), pieces, sum(lengths)))
        )

    def pool(self, addresses: Words, answers: Sequence[Answer]) -> Words | None:
        """None if something that is written overlaps something else, so that the items' order matters."""
        pool = addresses[:]
        for answer in answers:
            pool.frombytes(answer.shared + answer.own)
        return pool if self.walker.are_apart(self._spans, pool) else None

    def run(self, pool: Words) -> list[list[torch.Tensor]]:
        """For each output, a tensor for each member."""
        outputs = [list(map(self._queue.allocator(), *arguments)) for arguments in self._outputs]
        for tensors in outputs:
            pool.extend(map(torch.Tensor.data_ptr, tensors))
            for x in tensors if self._has_huge_outputs and launching.MADV_HUGEPAGE else ():
                launching.advise_huge_pages(x.data_ptr(), x.nbytes)
        self._launch(pool)
        return outputs

    def run_stacked(self, pool: Words) -> list[torch.Tensor]:
        """For outputs of one element and one dtype: each as a vector with a place for every item."""
        allocate = self._queue.allocator()
        outputs = [allocate((self._count,), (1,), dtypes[0]) for _, _, dtypes in self._outputs]
        for x, offsets in zip(outputs, self._stacked_offsets):
            pool.extend(offsets)
            self.walker.shift(pool, len(pool) - len(offsets), x.data_ptr())
        self._launch(pool)
        return outputs

    @functools.cached_property
    def _stacked_offsets(self) -> list[Words]:
        return [array("q", [n * dtypes[0].itemsize for n in self.members]) for _, _, dtypes in self._outputs]

    def _launch(self, pool: Words) -> None:
        words = self._scratch_words
        scratch = self._queue.allocator()((words,), (1,), torch.int64) if words else None
        pool.append(0 if scratch is None else scratch.data_ptr())
        for stages, template, indices, work in self._launches:
            table = template[:]
            self.walker.gather(table, pool, indices)
            self._queue.run(stages, table, work)


def _launch_key(answer: Answer) -> object:
    # Loading gives equal kernels the same entry point.
    kernels = answer.kernels
    return tuple(loaded.entry for loaded in kernels.stages), kernels.columns, answer.shared
