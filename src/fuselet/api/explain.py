"""`explain`: what one call of a function becomes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from fuselet import collector, compiler, config
from fuselet.api.fuse import INTERCEPTED, unfused
from fuselet.capture.history import History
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

    def __repr__(self) -> str:
        lines = [
            f"{self.name}: {_counted(self.kernels, 'kernel')}, {_counted(self.torch_calls, 'torch call')}"
        ]
        lines += [f"  kernel    {kernel.name}" for kernel in self.kernels]
        lines += [
            f"  torch     {name}: {why}" for name, why in zip(self.torch_calls, self.reasons, strict=True)
        ]
        return "\n".join([*lines, f"  fallback  {self.fallback}"] if self.fallback else lines)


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
            tracer.obeys_strict, tracer.trace.tape.graphs = False, []
            tracer.run(plain, args, kwargs)
            tape = tracer.trace.tape
            kernels = [
                k
                for graph, hints, device in tape.graphs or ()
                for k in compiler.kernels(graph, hints, target or device)
            ]
            tracer.close()
        reason = tracer.fallback or tape.unrepeatable
        fallback = f"{tracer.location}: {reason}" if reason and tracer.location else reason
        names, reasons = ([call[part] for call in tape.torch_calls] for part in range(2))
        return Report(name, kernels, names, fallback, reasons)

    return run


def _counted(items: list[Any], noun: str) -> str:
    return f"{len(items)} {noun}{'' if len(items) == 1 else 's'}"
