"""Prepares and records a call that torch itself runs, on real tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fuselet.capture import trees
from fuselet.capture.calls import effects
from fuselet.capture.calls.effects import DIFFERENTIATIONS, Behaviour
from fuselet.capture.calls.shape_inference import ShapeInference
from fuselet.capture.symbolic import Symbolic
from fuselet.capture.tape import CallStep, Effect, Modes
from fuselet.capture.trace import Trace
from fuselet.capture.trees import tensors_in
from fuselet.capture.values.real import AliasSet, why_foreign
from fuselet.runtime.launching import require_memory
from fuselet.runtime.private import tensors as private

# Calls that ask autograd about a tensor: the first argument, or the `inputs`.
_HOOKS = ("register_hook", "retain_grad")


class EagerCall:
    """Making one computes the tensors that it needs. Then call with `args` and `kwargs`, and `record`."""

    def __init__(
        self, trace: Trace, behaviour: Behaviour, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self._trace, self._behaviour, self.name = trace, behaviour, behaviour.name
        self.tensors = tensors_in((args, kwargs))
        if behaviour.name in (*_HOOKS, *DIFFERENTIATIONS):
            trace.materializer.exposes_gradients = trace.history.exposes_gradients = True
        # Only a few calls are known well enough to let values wait that read the same memory.
        trace.materializer.flush(self.tensors if behaviour.is_fresh else None)
        self._operands = [trace.tensors.find(tensor) for tensor in self.tensors]
        for tensor, known in zip(self.tensors, self._operands, strict=True) if behaviour.computes else ():
            require_memory("fuse", "a tensor", tensor)
            if known in trace.tensors.entries:
                known.start(trace.tape.shapes)  # A replay then checks the storage too.
        self._versions = list(map(private.version, self.tensors))
        self._template = trace.tensors.template((tuple(args), dict(kwargs)))
        self.args, self.kwargs = trees.map_leaves(self._example, (tuple(args), dict(kwargs)))
        for tensor in effects.written(behaviour, args, kwargs):
            trace.regions.protect(trace.tensors.find(tensor).aliases)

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
                    self._trace.regions.protect(known.aliases)  # An array, say, through which to write.
                return f"{self._behaviour.name} gives Python a value, of type {type(leaf).__name__}"
            if leaf is not None and (reason := why_foreign(leaf)):
                return reason
        trace, behaviour = self._trace, self._behaviour
        has_written = self._versions != list(map(private.version, self.tensors))
        effect = Effect.WRITE if has_written else behaviour.effect
        args, kwargs = self._template
        step = CallStep(function, args, kwargs, modes=Modes.current(), effect=effect)
        trace.tape.add(step)
        if not behaviour.is_fresh:
            for known in self._operands:
                known.aliases.private = False
        trace.tensors.epoch += behaviour.is_opaque or has_written

        trace.tape.is_random |= behaviour.effect is Effect.HIDDEN and not behaviour.is_opaque
        # A wrong guess means starting over, which must neither write nor draw twice.
        can_restart = trace.tape.effect < Effect.WRITE and not trace.tape.is_random
        guesses = behaviour.is_opaque and can_restart and not trace.history.forbids_guesses
        inference = (
            ShapeInference(trace.tape, trace.numbers, step, behaviour.name, guesses)
            if trace.tape.effect
            else None
        )
        if inference and behaviour.name.endswith(("split", "chunk", "unbind")):
            inference.pin()  # The number of results depends on sizes.
        step.result = self._slots(result, inference)
        for tensor, old in zip(self.tensors, self._operands, strict=True):
            if trace.tensors.lookup(tensor) is old and (behaviour.reshapes or not old.describes(tensor)):
                new = trace.tensors.recheck(tensor, old)
                assert inference is not None
                new.operands, new.predict, new.aliases = (
                    inference.operands,
                    inference,
                    AliasSet(private=False),
                )
        return None

    def _slots(self, result: Any, inference: ShapeInference | None) -> Any:
        if isinstance(result, tuple | list):
            return tuple(self._slots(item, inference) for item in result)
        if result is None:
            return None
        tensors = self._trace.tensors
        if known := tensors.lookup(result):
            if inference and not self._behaviour.is_opaque:
                inference.pin()  # Whether a call returns its operand may depend on the layout.
            return known
        known = tensors.add(result, AliasSet(private=self._behaviour.is_fresh and self.makes_memory(result)))
        if inference:
            known.operands, known.predict = inference.operands, inference
        return known

    def _example(self, leaf: Any) -> Any:
        return self._trace.numbers.value_of(leaf) if isinstance(leaf, Symbolic) else leaf


def _stand_in(leaf: Any) -> Any:
    """A copy that torch takes or refuses as it would the original."""
    if not isinstance(leaf, torch.Tensor):
        return leaf
    copy = leaf.new_empty(0).set_(
        leaf.untyped_storage().clone(), leaf.storage_offset(), leaf.shape, leaf.stride()
    )
    return copy.requires_grad_(leaf.requires_grad) if leaf.is_leaf else copy.requires_grad_().clone()
