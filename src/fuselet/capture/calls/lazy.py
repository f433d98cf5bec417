"""Traces a call that has a rule. Nothing runs: the function gets proxies for the results."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from fuselet.capture import rules, trees
from fuselet.capture.python.objects import as_python_number
from fuselet.capture.tape import CallStep, Effect, Modes
from fuselet.capture.tensors.views import ViewCall
from fuselet.capture.trace import Trace
from fuselet.capture.values import proxy, strides
from fuselet.capture.values.real import AliasSet, memory_of
from fuselet.capture.values.strides import TensorLayout
from fuselet.capture.values.traced import NeedsFlush, Traced
from fuselet.errors import Unsupported, require
from fuselet.ir import graph, ops
from fuselet.ir.graph import Node
from fuselet.runtime import private
from fuselet.runtime.private.assertions import assert_on_device

# Compile time grows faster than a region does, and a GPU kernel takes only so many parameters.
MOST_CALLS_IN_A_REGION = 256
# Each write to part of a value that is not computed yet nests another `cat` around it.
_MOST_PARTIAL_WRITES = 8

# Odd, so that each random op of a call gets another key from the call's one seed.
_KEY_STEP = 0x1E3779B97F4A7C15

_PRODUCTS = ("linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "einsum")
_KEEP_NUMPY_TYPES = ("tensor", "as_tensor")
_SAVE_THEIR_INPUT = ("layer_norm", "group_norm", "gelu", "silu", "mish", "softplus", "pow", "square")
_PLAIN_TRAINING = Modes(inference=False, grad=True, cpu_autocast=None, cuda_autocast=None)


class LazyCalls:
    """The `RuleContext` of the rules."""

    def __init__(self, trace: Trace, default_device: torch.device) -> None:
        self._trace, self.shapes, self.default_device = trace, trace.tape.shapes, default_device
        self._seeds: dict[torch.device, Node] = {}
        self._keys = self._calls = 0
        self._is_looping = False
        self.line: str | None = None
        """Of the call that is being made, if there is a log."""
        self._wanted: list[torch.Tensor] = []

    def call(
        self,
        rule: rules.Rule,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Raises `Unsupported` if torch must run it."""
        if rule.name in _KEEP_NUMPY_TYPES and kwargs.get("dtype") is None:
            kinds = (leaf.__class__ for leaf in trees.leaves((args, kwargs)))
            require(all(kind.__module__ != "numpy" for kind in kinds), "a NumPy number brings its own dtype")
        if rule.name == "new" and len(args) == 2 and type(args[1]) is torch.Size and args[1]:
            args = args[0], *args[1]  # A rule would get a tuple, which to `new` is data.
        self._calls += 1
        if self._calls == MOST_CALLS_IN_A_REGION:
            self._end_region()
        storages, writes = self._trace.storages, self._trace.storages.partial_writes
        result = self._apply_in_turn(rule, func, args, kwargs)
        if rule.name in _PRODUCTS:
            self._calls = 0  # A product ends its kernel, so no kernel grows past it.
        self._make_tracked_write()
        if storages.partial_writes > writes and self._is_due(storages.partial_writes):
            self._end_region()
        return result

    def _is_due(self, writes: int) -> bool:
        """A loop that writes `out[t]` has its regions end after a write, so that they are all one kernel."""
        self._is_looping |= writes >= _MOST_PARTIAL_WRITES
        return self._is_looping and (
            writes >= _MOST_PARTIAL_WRITES or self._calls >= MOST_CALLS_IN_A_REGION // 2
        )

    def _end_region(self) -> None:
        trace, self._calls = self._trace, 0
        trace.materializer.flush(x for x in trace.proxies.alive() if not proxy.traced(x).storage.is_real)
        if self._is_looping:
            trace.storages.partial_writes = 0

    def forget_seeds(self) -> None:
        """Code that the trace cannot see into may have seeded the generators."""
        self._seeds.clear()
        self._keys = 0

    def current_gpu(self) -> int:
        return int(self._trace.guards.result(private.current_device))

    def seed(self, device: torch.device) -> Node:
        if device not in self._seeds:
            trace, drawn = self._trace, _draw_seed(device)
            memory = trace.tensors.add_computed(drawn, AliasSet(private=True), (), ())
            trace.tape.add(CallStep(_draw_seed, [device], {}, memory.known, effect=Effect.HIDDEN))
            trace.tape.draws_seeds = trace.tape.is_random = True
            self._seeds[device] = memory.read(self.shapes)
        self._keys += 1
        return self._seeds[device] + graph.scalar(self._keys * _KEY_STEP % 2**63)

    def raise_if(self, condition: Node, error: Exception) -> None:
        trace = self._trace
        if 0 in condition.shape:
            return
        if trace.materializer.resolve and any(x.op is ops.DEFERRED for x in graph.in_order([condition])):
            raise NeedsFlush
        gpus = (x.device for x in trace.storages.operands if x.device.type != "cpu")
        anywhere = condition.reduce("maximum", range(condition.ndim)).reshape(())
        if gpu := next(gpus, None):
            (holds,) = trace.regions.run([(~anywhere, ())], [], gpu)
            assert_on_device(holds.tensor, str(error))
            trace.tape.add(CallStep(assert_on_device, [holds.known, str(error)]))
            return
        require(not trace.regions.check(anywhere, error), str(error))

    def compute(self, tensor: Traced) -> None:
        holders = [x for x in self._trace.proxies.alive() if proxy.traced(x).storage is tensor.storage]
        if holders and not tensor.storage.is_real:
            self._wanted += holders
            raise NeedsFlush

    def _make_tracked_write(self) -> None:
        """A write that autograd tracks cannot wait, since later reads must go through its node."""
        trace = self._trace
        for write in trace.storages.pending:
            if write.node.needs_grad and write.memory.known.kind.requires_grad:
                trace.materializer.flush(())
            elif write.node.needs_grad:
                # The tensor and all its views start to need a gradient, so each must be described anew.
                trace.materializer.flush()
                write.memory.known.aliases.private = False
                trace.tensors.epoch += 1

    def _apply_in_turn(self, *call: Any) -> Any:
        """Tries again after the pending writes and what the rule asked for, then with all values computed."""
        for everything in (False, True):
            with contextlib.suppress(NeedsFlush):
                return self._apply(*call)
            wanted, self._wanted = self._wanted, []
            self._trace.materializer.flush(None if everything else [*wanted, *self._sibling_products()])
        try:
            return self._apply(*call)
        except NeedsFlush:
            raise Unsupported("its tensors may overlap") from None

    def _sibling_products(self) -> list[torch.Tensor]:
        """What is made from the same x as a pending write, as q is beside k and v. They share a launch."""
        shared = _product_inputs(write.node for write in self._trace.storages.pending)
        alive = self._trace.proxies.alive() if shared else ()
        return [x for x in alive if not shared.isdisjoint(_product_inputs([proxy.traced(x).storage.value]))]

    def _apply(
        self, rule: rules.Rule, func: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        trace, modes = self._trace, Modes.current()
        operands: dict[int, Traced] = {}
        objects: dict[Traced, torch.Tensor] = {}
        seen: list[Traced] = []

        def convert(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return trace.numbers.unwrap(as_python_number(leaf))
            if id(leaf) not in operands:
                seen.append(value := trace.storages.traced(leaf))
                operands[id(leaf)] = value.detach() if value.requires_grad and not modes.tracks else value
                objects[operands[id(leaf)]] = leaf
            return operands[id(leaf)]

        args, kwargs = trees.map_leaves(convert, (args, kwargs))
        trace.storages.operands = seen
        try:
            result = rules.apply(rule, func, args, kwargs, self)
        except (Unsupported, NeedsFlush):
            raise
        except (
            TypeError,
            ValueError,
            IndexError,
            KeyError,
            AttributeError,
            AssertionError,
            ArithmeticError,
        ) as error:
            # Arguments that the rule does not expect are torch's to accept or refuse.
            raise Unsupported(f"unusual arguments ({error})") from error
        finally:
            trace.storages.operands = ()
        for value in _saved_by_eager(rule.name, args) if modes == _PLAIN_TRAINING else ():
            if value.storage.is_real:
                memory_of(value.storage).known.is_saved_by_eager = True

        results = [leaf for leaf in trees.leaves(result) if isinstance(leaf, Traced)]
        if trace.tape.log and self.line:
            for node in (*(x.storage.value for x in results), *(x.node for x in trace.storages.pending)):
                if node.op is not ops.INPUT:
                    trace.tape.log.lines.setdefault(node, self.line)
        are_views = all(x not in objects and x.storage is seen[0].storage for x in results) if seen else False
        if len(seen) == 1 and are_views and results:
            layouts = [(x.shape, x.strides) for x in results]
            origin = ViewCall(
                func, args, dict(kwargs), modes, seen[0], layouts, not isinstance(result, Traced)
            )
            for position, view in enumerate(results):
                view.origin = origin, position
        return trees.map_leaves(lambda x: self._hand_over(x, objects) if isinstance(x, Traced) else x, result)

    def _hand_over(self, value: Traced, objects: dict[Traced, torch.Tensor]) -> torch.Tensor:
        if value not in objects:
            held = value
            if value.storage.keeper is None and value.views:
                # The rule viewed a value of its own, which the function never sees.
                require(
                    strides.is_dense(self.shapes, TensorLayout(value.shape, value.strides)),
                    "a result with gaps",
                )
                held = Traced.fresh(value.node, value.strides, value.device)
            held.storage.keeper = self._trace.storages
            objects[value] = self._trace.proxies.make(held)
        return objects[value]


def _product_inputs(roots: Iterable[Node]) -> set[Node]:
    """The x of each last product before `roots`."""
    found = set()
    for node in graph.in_order(roots, lambda node: node.op is ops.PRODUCT):
        if node.op is ops.PRODUCT:
            while node.op is ops.PRODUCT or node.op.is_view or node.op is ops.CAST:
                node = node.args[0]
            found.add(node)
    return found


def _saved_by_eager(name: str, args: Sequence[Any]) -> list[Traced]:
    """Some of the operands that eager's backward would keep."""
    if name in _SAVE_THEIR_INPUT:
        return [x for x in args[:1] if isinstance(x, Traced) and x.requires_grad]
    if name in ("mul", "__mul__") and len(args) == 2 and all(isinstance(x, Traced) for x in args):
        return [x for x, other in (args, args[::-1]) if other.requires_grad]
    return []


def _draw_seed(device: torch.device) -> torch.Tensor:
    return torch.randint(2**63 - 1, (), device=device)
