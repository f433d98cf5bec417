"""`explain`: what one call of a function becomes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fuselet import collector, compiler, config
from fuselet.api.fuse import INTERCEPTED, unfused
from fuselet.capture.history import History
from fuselet.capture.tape import Launches, Log
from fuselet.capture.tracer import Tracer
from fuselet.capture.values.real import DISABLED
from fuselet.compiler import Listing
from fuselet.runtime.modes import ThreadModes


@dataclass(frozen=True, repr=False)
class Report:
    name: str
    kernels: list[Listing] = field(default_factory=list)
    """One for each launch of the forward pass, with its `.name`, `.source` (LLVM IR) and `.assembly`."""
    torch_calls: list[str] = field(default_factory=list)
    """The names of the functions that torch computes."""
    fallback: str | None = None
    """Why later calls run the function's Python again, if they do."""
    reasons: list[str] = field(default_factory=list)
    """Why each of `torch_calls` is left to torch."""
    backward_kernels: list[Listing] = field(default_factory=list)
    steps: list[tuple[str, str, str]] = field(default_factory=list)
    """In the order that they run: "kernel", "torch" or "backward"; its name; and the user's source lines."""

    def __repr__(self) -> str:
        counts = f"{_counted(self.kernels, 'kernel')}, {_counted(self.torch_calls, 'torch call')}"
        rows = [*self.steps, ("fallback", self.fallback, "")] if self.fallback else self.steps
        lines = (f"  {kind:<10}{what}" + (f"  ({where})" if where else "") for kind, what, where in rows)
        return "\n".join([f"{self.name}: {counts}", *lines])


def explain(fn: Callable[..., Any], *, target: str | None = None) -> Callable[..., Report]:
    """`explain(fn)(*args, **kwargs)` runs `fn` once, and reports its kernels and what it leaves to torch.

    `target`, such as "sm_90" or "avx2", lists the code for that machine in place of the tensors' own.
    """
    if not callable(fn):
        raise TypeError(f"explain: fn is a {type(fn).__name__} but must be callable")
    if target is not None:
        compiler.target_for(target)
    plain = unfused(fn)
    name = getattr(plain, "__qualname__", type(plain).__name__)

    def run(*args: Any, **kwargs: Any) -> Report:
        state = ThreadModes.current()
        if state.intercepted or config.is_disabled():
            plain(*args, **kwargs)
            return Report(name, fallback=INTERCEPTED if state.intercepted else DISABLED)
        with collector.paused():
            tracer = Tracer(state, History(), strict=False, recompute=True)
            tape, log = tracer.trace.tape, Log()
            tracer.obeys_strict, tape.log = False, log
            tracer.run(plain, args, kwargs)
            if not (reason := tracer.fallback or tape.unrepeatable):
                tracer.trace.materializer.settle(tracer.result_template)
            report = Report(
                name, fallback=f"{tracer.location}: {reason}" if reason and tracer.location else reason
            )
            _fill(report, log, target)
            tracer.close()
        return report

    return run


def _fill(report: Report, log: Log, target: str | None) -> None:
    def add(kind: str, kernels: list[Listing], region: Launches) -> None:
        for kernel in compiler.kernels(region.graph, region.hints, target or region.device):
            kernels.append(kernel)
            report.steps.append(
                (kind, ": ".join(filter(None, (kernel.name, kernel.description))), _span(region.lines))
            )

    for step in log.forward:
        if isinstance(step, Launches):
            add("kernel", report.kernels, step)
        else:
            report.torch_calls.append(step.name)
            report.reasons.append(step.why)
            report.steps.append(
                ("torch", f"{step.name}: {step.why}", _span([step.line] if step.line else []))
            )
    for listings in reversed(log.backward):
        for region in listings():
            add("backward", report.backward_kernels, region)


def _span(lines: Sequence[str]) -> str:
    """ "model.py:12-15" for "/src/model.py:12" and "/src/model.py:15"."""
    files: dict[str, set[int]] = {}
    for path, _, number in (line.rpartition(":") for line in lines):
        files.setdefault(os.path.basename(path), set()).add(int(number))
    return ", ".join(f"{name}:{min(n)}" + f"-{max(n)}" * (len(n) > 1) for name, n in files.items())


def _counted(items: list[Any], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"
