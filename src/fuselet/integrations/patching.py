"""`patch` and `unpatch`: chooses what becomes of each of a model's modules."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn
from torch.nn.utils import parametrize

from fuselet.integrations import helpers, layers, losses, peft
from fuselet.integrations.alignment import align_weights
from fuselet.integrations.decoding import methods as decoding
from fuselet.integrations.helpers import Helped
from fuselet.integrations.layers import Replacement
from fuselet.integrations.methods import Patch, has_foreign_forward, patch_of
from fuselet.integrations.report import Entry, PatchReport, Status, line_of, located
from fuselet.integrations.trial import NOTHING_TO_FUSE, Candidate
from fuselet.runtime.private import modules

_MOST_PARAMETERS = 5

# The rest of torch's own modules are each one op, which already runs at memory speed or is no op to fuse.
_WORTH_FUSING = (nn.Sequential, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.GELU, nn.SiLU, nn.Mish, nn.GLU)

_patchers: weakref.WeakKeyDictionary[nn.Module, _Patcher] = weakref.WeakKeyDictionary()


def patch(model: nn.Module, *, keep_logits: bool = True) -> PatchReport:
    """Makes this one instance use fuselet's kernels. The report fills in as the model is first called.

    Without `keep_logits`, a language model that trains on `labels` never holds its logits, and gives None.
    """
    _check("patch", model)
    align_weights(model)
    patcher = _patchers.setdefault(model, _Patcher())
    patcher.keeps_logits = bool(keep_logits)
    patcher.install(model)
    return PatchReport(type(model).__name__, lambda: list(patcher.entries(model)))


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`."""
    _check("unpatch", model)
    for module in model.modules():
        layers.route_hooks(module, on=False)
        if patch_of(module) or not modules.override_of(module):
            modules.reset_forward(module)


def _check(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: model is a {type(model).__name__} but must be a torch.nn.Module")


def _parts(module: nn.Module) -> list[nn.Module]:
    """The children that count towards how much of the model a module is."""
    if peft.is_adapter_layer(module):
        return []
    return [child for name, child in module.named_children() if name != "parametrizations"]


class _Patcher:
    """Modules of one kind share a candidate, so that a model's layers are traced once between them."""

    def __init__(self) -> None:
        self._candidates: dict[Hashable, Candidate] = {}
        self._helped: dict[Callable[..., Any], Helped | None] = {}
        self._patches: dict[tuple[Callable[..., Any], Callable[..., Any]], Patch] = {}
        self._with_loss = functools.cache(losses.with_fused_loss)
        self._with_steps = functools.cache(decoding.with_steps)
        self.keeps_logits = True

    def install(self, root: nn.Module) -> None:
        for _, module, route, _ in self._walk(root):
            layers.route_hooks(module, on=True)
            forward = route.forward if route else None
            if self._fuses_loss(module):
                forward = self._with_loss(forward or type(module).forward, self.keeps_logits)
            if self._decodes(module):
                forward = self._with_steps(forward or type(module).forward)
            if forward:
                key = forward, type(module).forward
                if key not in self._patches:
                    self._patches[key] = Patch(*key, self._reinstall, decoding.attributes)
                modules.set_forward(module, self._patches[key])
            elif patch_of(module):
                modules.reset_forward(module)

    def _fuses_loss(self, module: nn.Module) -> bool:
        return losses.has_loss(module) and not _why_untouched(module)

    def _decodes(self, module: nn.Module) -> bool:
        return decoding.decodes(module) and not _why_untouched(module)

    def _reinstall(self, module: nn.Module) -> Callable[..., Any]:
        """Gives the function behind the module's new `forward`."""
        if patch_of(module):  # Or else it has been unpatched, or someone has wrapped its `forward`.
            self.install(module)
        return found.target if (found := patch_of(module)) else modules.call_class_forward

    def entries(self, root: nn.Module) -> Iterator[Entry]:
        for name, module, route, status in self._walk(root):
            kind = parametrize.type_before_parametrizations(module).__name__
            if route and route.note:
                yield _entry(name, kind, status, route.note, module.forward)
            if (
                route
                and (helped := self._helped.get(modules.class_forward(module)))
                and helped.forward is route.forward
            ):
                for helper, candidate in helped.candidates.items():
                    if candidate.is_decided and candidate.refusal != NOTHING_TO_FUSE:
                        yield _entry(
                            f"{name}:{helper}", f"{helper} in {kind}", *_verdict(candidate), candidate.plain
                        )
            if self._fuses_loss(module):
                note = "its own code" if self.keeps_logits else "with the head, in chunks of rows"
                yield Entry(f"{name}:loss_function", f"loss of {kind}", Status.FUSED, note)
            if (state := decoding.decoding_of(module)) and state.note:
                verdict = Status.FUSED if state.is_engaged else Status.LEFT
                yield Entry(f"{name}:generate", f"decoding step of {kind}", verdict, state.note)
            for hook in layers.weight_norm_hooks(module):
                yield Entry(
                    f"{name}:{hook.name}", f"weight norm of {kind}", Status.ROUTED, "weight norm kernels"
                )

    def _walk(self, root: nn.Module) -> Iterator[tuple[str, nn.Module, Replacement | None, Status]]:
        seen: set[nn.Module] = set()
        pending: list[tuple[str, nn.Module, Status | None]] = [("", root, None)]
        while pending:
            name, module, cover = pending.pop()
            if module in seen:
                continue
            seen.add(module)
            route, status = self._decide(module, cover)
            yield name, module, route, status
            cover = status if status in (Status.FUSED, Status.WAITING) else cover
            children = list(module.named_children())
            if peft.is_adapter_layer(module):
                children = [("base_layer", module.get_submodule("base_layer"))]
            pending += [(f"{name}.{key}".lstrip("."), child, cover) for key, child in reversed(children)]

    def _decide(self, module: nn.Module, cover: Status | None) -> tuple[Replacement | None, Status]:
        """`cover` is the status of a parent that is traced as a whole, this module with it."""
        forward, parts = modules.class_forward(module), _parts(module)
        if why := _why_untouched(module):
            return Replacement(None, why), Status.LEFT
        if not isinstance(forward, types.FunctionType) or forward is nn.Module.forward:
            return None, Status.LEFT
        if route := peft.route(module) if peft.is_adapter_layer(module) else layers.route(module):
            return route, Status.ROUTED if route.forward else Status.LEFT
        if forward.__module__.startswith(("torch.", "fuselet.")) and not isinstance(module, _WORTH_FUSING):
            return Replacement(None, "" if parts or cover else "torch's own kernel serves it"), Status.LEFT
        if cover:
            return Replacement(None, "with its parent"), cover
        if any(map(_parts, parts)):
            note = ""
        elif not helpers.takes_few_arguments(forward, _MOST_PARAMETERS):
            note = "it takes a cache or other options, so only what it calls is fused"
        else:
            candidate = self._candidate((forward, *map(type, parts)), forward, self._reinstall)
            status, note = _verdict(candidate)
            if candidate.chosen is not forward:
                return Replacement(candidate.chosen, note), status
            if note == NOTHING_TO_FUSE:
                return Replacement(None, note), Status.LEFT
        return Replacement(self._with_helpers(forward), note), Status.LEFT

    def _candidate(self, key: Hashable, fn: Callable[..., Any], on_verdict: Any = None) -> Candidate:
        if key not in self._candidates:
            self._candidates[key] = Candidate(fn, on_verdict)
        return self._candidates[key]

    def _with_helpers(self, forward: Callable[..., Any]) -> Callable[..., Any] | None:
        if forward not in self._helped:
            self._helped[forward] = helpers.with_helpers(forward, lambda fn: self._candidate(fn, fn))
        helped = self._helped[forward]
        return None if helped is None else helped.forward


def _entry(name: str, kind: str, status: Status, note: str, function: Callable[..., Any]) -> Entry:
    return Entry(
        name, kind, status, located(note, lambda: line_of(function)) if status is Status.LEFT else note
    )


def _why_untouched(module: nn.Module) -> str | None:
    if has_foreign_forward(module) or (modules.override_of(module) and not patch_of(module)):
        return "it has a forward of its own, as offloading and `fuse` give"
    if hasattr(type(module), "__copy__"):
        return "its class has a `__copy__`, whose copies would share the patch"
    return None


def _verdict(candidate: Candidate) -> tuple[Status, str]:
    if not candidate.is_decided:
        return Status.WAITING, "its first call will tell"
    return (Status.LEFT, candidate.refusal) if candidate.refusal else (Status.FUSED, "its own code")
