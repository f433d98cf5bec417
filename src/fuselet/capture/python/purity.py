"""What is known of the code that a trace does not read: trusted Python, and functions written in C."""

from __future__ import annotations

import collections
import contextvars
import enum
import functools
import inspect
import math
import re
import types
from collections.abc import Callable
from typing import Any

import torch

from fuselet.capture.python import objects
from fuselet.runtime.private import modules

# Frames of these modules only pass a call on to the function mode, or use torch's settings.
_TRUSTED_MODULES = frozenset(
    "torch torch._tensor torch._jit_internal torch._VF torch._ops torch.functional torch.nn.functional "
    "torch.nn._reduction torch.overrides torch.compiler torch.autograd torch.autograd.grad_mode "
    "torch.amp.autocast_mode torch.cuda torch.jit._trace torch.utils._device abc typing enum "
    "fuselet.ops.weight_norm".split()
)
_RANGE = torch.autograd.profiler.record_function
_TRUSTED_CODE = frozenset(
    function.__code__
    for function in (torch.nn.Module.__getattr__, _RANGE.__init__, _RANGE.__enter__, _RANGE.__exit__)
)
# These ops hand the whole call to the function mode before they read anything.
_OPS_SEEN_WHOLE = tuple(f"fuselet.ops.{name}" for name in "adapted dispatch embedding lora matmul".split())
_OWN_MODULES = ("fuselet.capture", "fuselet.runtime", "fuselet.ir", "fuselet.config", *_OPS_SEEN_WHOLE)
# What an import gives is guarded through `sys.modules`.
_IMPORT_MODULES = ("importlib", "_frozen_importlib")

_PURE_OWNERS = (
    *(str, bytes, int, float, complex, tuple, list, dict, set, frozenset, slice, range),
    *(collections.deque, re.Pattern, contextvars.ContextVar),
)
_PURE_CLASSES = (*_PURE_OWNERS, object, type, collections.OrderedDict)
_PURE_MODULES = frozenset({"math", "cmath", "_operator", "_functools", "itertools", "_abc", "_bisect"})
_PURE_BUILTINS = frozenset(
    "abs all any bin callable chr divmod format getattr hasattr hex isinstance issubclass iter len max "
    "min next ord pow repr round sorted sum".split()
)
# A function that can reach an array from outside is not replayed, so these work on its own.
_PURE_IN_NUMPY = frozenset("array asarray asanyarray arange reduce item tolist astype sum prod mean".split())
_TYPE_TESTS = ("__instancecheck__", "__subclasscheck__")
_CHECKED_BY_LAUNCHER = frozenset(
    "is_grad_enabled is_inference_mode_enabled is_autocast_enabled is_autocast_cpu_enabled "
    "get_default_dtype "
    "_get_tracing_state _is_tracing _has_torch_function _has_torch_function_unary _set_grad_enabled "
    "_has_torch_function_variadic _log_api_usage_once _are_functorch_transforms_active".split()
)
_PURE_BY_PACKAGE = {"builtins": _PURE_BUILTINS, "torch": _CHECKED_BY_LAUNCHER, "numpy": _PURE_IN_NUMPY}
_GETTER = re.compile(
    r"_get_(deterministic_algorithms\w*|float32_matmul_precision|\w+_sdp_enabled|"
    r"(cudnn|cublas|mkldnn)_(enabled|benchmark|deterministic|allow_tf32))|"
    r"get_num_(interop_)?threads|is_anomaly_enabled|_cuda_getDevice|_get_warnAlways|get_autocast_(.pu_)?dtype"
)
# The launcher checks these only where autocast is on.
_AUTOCAST_DTYPES = tuple(functools.partial(torch.get_autocast_dtype, kind) for kind in ("cpu", "cuda"))
_SETTER = re.compile(r"_?set_(?!grad_enabled|autocast)\w+|_cuda_(set\w+|exchangeDevice|synchronize)")
_FIELD = re.compile(r"\{[^{}:]*\.")
_SEEDERS = ("manual_seed", "seed", "set_state", "get_state")
# These cannot be given a proxy: newer torch refuses to retype what `__torch_dispatch__` returns.
_SUBCLASSERS = ("as_subclass", "_make_subclass")
_TENSOR_MODULES = frozenset({"torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft"})
_TOLERANT_MODULES = frozenset(
    "builtins collections functools itertools operator types typing numpy _warnings".split()
)
_TOLERANT_CLASSES = (torch.Size, torch.device, torch.finfo, torch.iinfo, torch.autograd.Function)


class Builtin(enum.Enum):
    PURE = enum.auto()
    SETTING = enum.auto()
    """It gives one of torch's settings."""
    TENSOR_OP = enum.auto()
    """The function mode should be given the call next."""
    UNSEEN = enum.auto()
    """It is torch's, and may change what later ops do, or use a tensor behind the mode's back."""
    FOREIGN = enum.auto()
    """It may have an effect, or give another value each time."""


def is_trusted(module: str, code: types.CodeType) -> bool:
    return module in _TRUSTED_MODULES or code in _TRUSTED_CODE


def is_ignored(module: str, code: types.CodeType) -> bool:
    """Whether neither its frames nor those that they call are the traced function's business."""
    is_own = module == "fuselet" or module.startswith((*_OWN_MODULES, *_IMPORT_MODULES))
    # A signature follows from the function's code, which has a guard.
    return (is_own and module != modules.__name__) or code is inspect.signature.__code__


def classify(function: Any, *, by_trusted_code: bool = False) -> Builtin:
    name, owner = function.__name__, getattr(function, "__self__", None)
    module = owner.__name__ if isinstance(owner, types.ModuleType) else function.__module__
    package = (module or type(owner).__module__).partition(".")[0]
    if package == "torch" and _GETTER.fullmatch(name):
        return Builtin.SETTING
    if by_trusted_code:
        is_setter = (
            package == "torch" and _SETTER.fullmatch(name) and not issubclass(type(owner), torch.Tensor)
        )
        return Builtin.UNSEEN if is_setter else Builtin.PURE
    if (
        name in _PURE_BY_PACKAGE.get(package, ())
        or name in _TYPE_TESTS
        or module in _PURE_MODULES
        or isinstance(owner, _PURE_OWNERS)
        or (isinstance(owner, type) and owner in _PURE_CLASSES)
    ):
        return Builtin.PURE
    is_op = module in _TENSOR_MODULES or function.__qualname__.startswith("_VariableFunctionsClass.")
    if is_op or isinstance(owner, torch.Tensor):
        return Builtin.UNSEEN if name in _SUBCLASSERS else Builtin.TENSOR_OP
    is_torchs = package == "torch" or name in _SUBCLASSERS
    return Builtin.UNSEEN if is_torchs and name not in _SEEDERS else Builtin.FOREIGN


def getters(setting: Callable[..., Any]) -> tuple[Callable[[], Any], ...]:
    """Functions of no argument that tell all that a `Builtin.SETTING` may give."""
    return _AUTOCAST_DTYPES if setting.__name__.startswith("get_autocast") else (setting,)


def may_run_unwatched(function: Any) -> bool:
    """The profiling hook does not report a builtin that other C calls."""
    is_builtin = type(function) is types.BuiltinFunctionType
    return not is_builtin or classify(function) in (Builtin.PURE, Builtin.TENSOR_OP)


def formats_attributes(function: Any) -> bool:
    """Whether it is the `format` of a string such as "{0.name}"."""
    template = getattr(function, "__self__", None)
    return type(template) is str and function.__name__.startswith("format") and bool(_FIELD.search(template))


def is_plain_builtin(name: str, value: Any) -> bool:
    """Whether it is part of the language, like `len` and `range`, and has no state to guard."""
    is_known = isinstance(value, type) or (
        type(value) is types.BuiltinFunctionType and name in _PURE_BUILTINS
    )
    return is_known and value.__module__ == "builtins"


def wants_plain_numbers(callee: Any) -> bool:
    """Whether it is C that may refuse symbolic ones, such as `time.sleep`, `Decimal` or `torch.Tensor`."""
    if type(callee) is types.BuiltinFunctionType:
        is_foreign = callee.__module__ not in _TOLERANT_MODULES and classify(callee) is Builtin.FOREIGN
        return is_foreign or callee is math.ldexp
    if not isinstance(callee, type) or issubclass(callee, _TOLERANT_CLASSES):
        return False
    return not all(b.__module__ in _TOLERANT_MODULES or objects.is_python_class(b) for b in callee.__mro__)
