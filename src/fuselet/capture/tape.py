"""The record of a trace: the steps that a later call repeats, and the objects that pass between them."""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from fuselet.ir.graph import Graph, Node, in_order
from fuselet.ir.shapes import Shapes
from fuselet.ir.sizes import Symbol
from fuselet.records import NamedTuple
from fuselet.runtime.region import Region


class Slot:
    """An object that each replay fetches or computes anew."""


class Construct(NamedTuple):
    """In a template: the result of `function(*args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]


class Modes(NamedTuple):
    """The settings that a function may change for part of its body."""

    inference: bool
    grad: bool
    cpu_autocast: torch.dtype | None
    cuda_autocast: torch.dtype | None

    @property
    def tracks(self) -> bool:
        """Whether autograd records what ops do."""
        return self.grad and not self.inference

    @staticmethod
    def current() -> Modes:
        cpu, cuda = (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
            for device in ("cpu", "cuda")
        )
        return Modes(torch.is_inference_mode_enabled(), torch.is_grad_enabled(), cpu, cuda)

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        now = Modes.current()
        if now == self:
            return function(*args, **kwargs)
        with contextlib.ExitStack() as stack:
            if now.inference != self.inference:
                stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, old, new in zip(("cpu", "cuda"), now[2:], self[2:], strict=True):
                if old != new:
                    stack.enter_context(torch.autocast(device, new, enabled=new is not None))
            return function(*args, **kwargs)


class Effect(enum.IntEnum):
    """What running a step twice would do."""

    NONE = 0
    HIDDEN = 1
    """Draw other random numbers, or run a user's code again."""
    WRITE = 2


class CallStep:
    """`args` and `kwargs` are templates: trees of slots, numbers and constants.

    `result` is a tree of slots to fill, of constants to check, and of `...` for what does not matter.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any] | None = None,
        result: Any = ...,
        modes: Modes | None = None,
        effect: Effect = Effect.NONE,
        computes: bool = True,
    ) -> None:
        self.function, self.args, self.kwargs, self.result = function, args, kwargs or {}, result
        self.modes, self.effect = modes, effect
        self.computes = computes
        """False if it only makes views or counts versions, which an executable need not do."""


class RegionStep:
    def __init__(
        self, region: Region, operands: Sequence[Slot], result: Sequence[Slot], effect: Effect = Effect.NONE
    ) -> None:
        self.region, self.operands, self.result, self.effect = region, operands, result, effect


class CheckStep(RegionStep):
    """A region that writes, to the address `flag`, whether the call must raise an error."""

    def __init__(self, region: Region, operands: Sequence[Slot], flag: Symbol, error: Exception) -> None:
        super().__init__(region, operands, ())
        self.flag, self._error = flag, (type(error), str(error))

    def raise_error(self, *_: object) -> NoReturn:
        kind, message = self._error
        raise kind(message)


class RecheckStep:
    """The object in one slot gets another, because a call may have changed its layout or its memory."""

    def __init__(self, old: Slot, new: Slot) -> None:
        self.old, self.new = old, new
        self.effect = Effect.NONE


class GuardStep:
    """Checks that `callee`, which runs a user's Python, has not changed what the function reads after it."""

    def __init__(self, callee: str) -> None:
        self.callee = callee
        self.names: set[str] = set()
        self.containers: set[str] = set()
        """The variables and attributes that its code stores to, and those whose items it may change."""
        self.sources: dict[Any, None] = {}
        self.checks: list[Any] = []
        self.effect = Effect.NONE


Step = CallStep | RegionStep | RecheckStep | GuardStep


class Launches(NamedTuple):
    """A region with its symbols' values, and the lines of the user's code that it computes."""

    graph: Graph
    hints: dict[Symbol, int]
    device: torch.device
    lines: Sequence[str] = ()


class TorchCall(NamedTuple):
    name: str
    why: str
    line: str | None


class Log:
    """What `explain` asks a trace to keep."""

    def __init__(self) -> None:
        self.forward: list[Launches | TorchCall] = []
        self.backward: list[Callable[[], list[Launches]]] = []
        self.lines: dict[Node, str] = {}

    def lines_of(self, roots: Sequence[Node]) -> list[str]:
        return [self.lines[node] for node in in_order(roots) if node in self.lines]


class Tape:
    def __init__(self) -> None:
        self.shapes = Shapes()
        self.modes = Modes.current()
        self.steps: list[Step] = []
        self.effect, self.regions = Effect.NONE, 0
        self.unrepeatable: str | None = None
        """Why a later call cannot simply replay the steps."""
        self.log: Log | None = None
        self.draws_seeds = self.is_random = False
        """Whether its kernels use random numbers; and whether they or its torch calls do."""
        self.name = ""
        """What the profiler calls the function."""

    def add(self, step: Step) -> None:
        self.steps.append(step)
        self.effect = max(self.effect, step.effect)

    @property
    def only_launches(self) -> bool:
        return not any(type(x) is GuardStep or (type(x) is CallStep and x.computes) for x in self.steps)

    def forbid_replay(self, reason: str) -> None:
        self.unrepeatable = self.unrepeatable or reason
