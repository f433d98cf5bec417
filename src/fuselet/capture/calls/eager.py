"""Prepares and records a call that torch itself runs, on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.calls import natures
from fuselet.capture.calls.natures import DIFFERENTIATIONS, Nature
from fuselet.capture.calls.predictions import Predictor
from fuselet.capture.symbolic import Symbolic
from fuselet.capture.tape import CallStep, Effect, Modes
from fuselet.capture.tensors.known import Family, why_foreign
from fuselet.capture.trace import Trace
from fuselet.capture.trees import tensors_in
from fuselet.runtime.lists.walking import require_memory
from fuselet.runtime.private import tensors as private

# Calls that ask autograd about a tensor: the first argument, or the `inputs`.
_HOOKS = ("register_hook", "retain_grad")
AUTOGRAD_NAMES = frozenset({*_HOOKS, *DIFFERENTIATIONS, "requires_grad_"})


class EagerCall:
    """Making one computes the tensors that it needs. Then call with `args` and `kwargs`, and `record`."""

    def __init__(self, trace: Trace, nature: Nature, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._trace, self._nature, self.name = trace, nature, nature.name
        self.tensors = tensors_in((args, kwargs))
        if nature.name in (*_HOOKS, *DIFFERENTIATIONS):
            trace.flusher.exposes_gradients = trace.history.exposes_gradients = True
        # Only a few calls are known well enough to let values wait that read the same memory.
        trace.flusher.flush(self.tensors if nature.is_fresh else None)
        self._check_gradient_targets(args, kwargs)
        self._operands = [trace.ledger.find(tensor) for tensor in self.tensors]
        for tensor, known in zip(self.tensors, self._operands, strict=True) if nature.computes else ():
            require_memory("fuse", "a tensor", tensor)
            if known in trace.ledger.entries:
                known.start(trace.tape.shapes)  # A replay then checks the storage too.
        self._versions = list(map(private.version, self.tensors))
        self._template = trace.ledger.template((tuple(args), dict(kwargs)))
        self.args, self.kwargs = trees.map_leaves(self._example, (tuple(args), dict(kwargs)))
        for tensor in natures.written(nature, args, kwargs):
            trace.regions.protect(trace.ledger.find(tensor).family)

    def rehearse(self, function: Callable[..., Any]) -> None:
        """Makes the call on copies."""
        args, kwargs = trees.map_leaves(_stand_in, (self.args, self.kwargs))
        function(*args, **kwargs)

    def makes_memory(self, result: Any) -> bool:
        """Whether the result is more than views of the arguments."""
        given = set(map(private.storage_identity, self.tensors))
        return any(private.storage_identity(tensor) not in given for tensor in tensors_in(result))

    def record(self, function: Callable[..., Any], result: Any) -> str | None:
        """Gives a reason if a replay could not go on from this result."""
        for leaf in trees.leaves(result):
            if not isinstance(leaf, torch.Tensor | None):
                for known in () if isinstance(leaf, bool | int | float) else self._operands:
                    self._trace.regions.protect(known.family)  # An array, say, through which to write.
                return f"{self._nature.name} gives Python a value, of type {type(leaf).__name__}"
            if leaf is not None and (reason := why_foreign(leaf)):
                return reason
        trace, nature = self._trace, self._nature
        has_written = self._versions != list(map(private.version, self.tensors))
        effect = Effect.WRITE if has_written else nature.effect
        args, kwargs = self._template
        step = CallStep(function, args, kwargs, modes=Modes.current(), effect=effect)
        trace.tape.add(step)
        if not nature.is_fresh:
            for known in self._operands:
                known.family.private = False
        trace.ledger.epoch += nature.is_opaque or has_written

        trace.tape.is_random |= nature.effect is Effect.HIDDEN and not nature.is_opaque
        # A wrong guess means starting over, which must neither write nor draw twice.
        can_restart = trace.tape.effect < Effect.WRITE and not trace.tape.is_random
        guesses = nature.is_opaque and can_restart and not trace.history.forbids_guesses
        predictor = (
            Predictor(trace.tape, trace.numbers, step, nature.name, guesses) if trace.tape.effect else None
        )
        if predictor and nature.name.endswith(("split", "chunk", "unbind")):
            predictor.pin()  # The number of results depends on sizes.
        step.result = self._slots(result, predictor)
        for tensor, old in zip(self.tensors, self._operands, strict=True):
            if trace.ledger.lookup(tensor) is old and (nature.reshapes or not old.describes(tensor)):
                new = trace.ledger.recheck(tensor, old)
                assert predictor is not None
                new.operands, new.predict, new.family = predictor.operands, predictor, Family(private=False)
        return None

    def _slots(self, result: Any, predictor: Predictor | None) -> Any:
        if isinstance(result, tuple | list):
            return tuple(self._slots(item, predictor) for item in result)
        if result is None:
            return None
        ledger = self._trace.ledger
        if known := ledger.lookup(result):
            if predictor and not self._nature.is_opaque:
                predictor.pin()  # Whether a call returns its operand may depend on the layout.
            return known
        known = ledger.add(result, Family(private=self._nature.is_fresh and self.makes_memory(result)))
        if predictor:
            known.operands, known.predict = predictor.operands, predictor
        return known

    def _example(self, leaf: Any) -> Any:
        numbers = self._trace.numbers
        return numbers.example(numbers.unwrap(leaf)) if isinstance(leaf, Symbolic) else leaf

    def _check_gradient_targets(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        name = self._nature.name
        if name not in (*_HOOKS, *DIFFERENTIATIONS):
            return
        targets = args[:1] if name in _HOOKS else (args[1:2], kwargs.get("inputs"))
        if any(x.requires_grad and self._trace.ledger.find(x).is_bypassed for x in tensors_in(targets)):
            raise RuntimeError(
                f"fuse: {name} asks about a value whose uses were already fused with it. Later calls of the "
                "function will keep such values apart; or move the question out of the fused function"
            )


def _stand_in(leaf: Any) -> Any:
    """A copy that torch takes or refuses as it would the original."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    copy = leaf.new_empty(0).set_(
        leaf.untyped_storage().clone(), leaf.storage_offset(), leaf.shape, leaf.stride()
    )
    return copy.requires_grad_(leaf.requires_grad) if leaf.is_leaf else copy.requires_grad_().clone()
