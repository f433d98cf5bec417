"""What is known of the code that a trace does not follow: functions in C, and some Python of torch's.

Whatever is not listed here is foreign: it may have an effect, or give another value each time.
"""

from __future__ import annotations

import enum
import re
import types
from typing import Any

import torch

from fuselet.capture.python import objects
from fuselet.runtime.instructions import MISSING


class Purity(enum.Enum):
    FOLLOWED = enum.auto()
    """Python that runs as an instrumented copy."""
    TENSOR_OP = enum.auto()
    """It hands the call to the function mode before it reads anything but its arguments."""
    PURE = enum.auto()
    """Its result follows from its arguments' values, or from modes that the launcher checks."""
    SETTING = enum.auto()
    """It gives one of torch's settings, so a replay calls it again."""
    MODE = enum.auto()
    """A method of one of torch's context managers, whose effect a replay repeats around each step."""
    BOOKKEEPING = enum.auto()
    """It notes something for another tool, about an object that a replay does not make."""
    OWN = enum.auto()
    """It is fuselet's, and comes back to the trace for whatever it calls."""
    UNSEEN = enum.auto()
    """It is torch's, and may change what later ops do, or use a tensor behind the mode's back."""
    FOREIGN = enum.auto()


_OPS = (f"fuselet.ops.{name}" for name in "adapted_in_place overlap".split())
_BY_MODULE = {
    **dict.fromkeys(
        "torch._tensor torch._ops torch.functional torch.nn.functional".split(), Purity.TENSOR_OP
    ),
    **dict.fromkeys((*_OPS, "fuselet.capture.primitives"), Purity.TENSOR_OP),
    **dict.fromkeys(("re", "fuselet.config"), Purity.PURE),
    **dict.fromkeys(("fuselet", "fuselet.api.fuse", "fuselet.api.foreach"), Purity.OWN),
    "fuselet.capture.python.hooks": Purity.OWN,
    **dict.fromkeys(("torch._compile", "torch.random", "torch.utils.checkpoint"), Purity.UNSEEN),
    **dict.fromkeys("importlib linecache random threading traceback warnings".split(), Purity.FOREIGN),
}
_BY_NAME = {
    "fuselet.capture.blas": {"most_rows": Purity.PURE},
    "json": {"dumps": Purity.PURE},
    "torch._dynamo.mutation_guard": {"tag": Purity.BOOKKEEPING},
    "torch._jit_internal": {"fn": Purity.TENSOR_OP, "is_scripting": Purity.PURE},
    "torch.amp.autocast_mode": {"is_autocast_available": Purity.PURE},
    "torch.autograd": dict.fromkeys(("grad", "backward"), Purity.TENSOR_OP),
    "torch.compiler": dict.fromkeys(("is_compiling", "is_dynamo_compiling", "is_exporting"), Purity.PURE),
    "torch.cuda": {
        **dict.fromkeys(("is_available", "device_count"), Purity.PURE),
        **dict.fromkeys(("current_device", "get_device_capability", "is_bf16_supported"), Purity.SETTING),
    },
    "torch.jit._trace": {"is_tracing": Purity.PURE},
    "torch.overrides": {"handle_torch_function": Purity.TENSOR_OP},
    "fuselet.api.fuse": {"fused_method": Purity.FOLLOWED},
}
_MANAGERS = (
    *(torch.no_grad, torch.enable_grad, torch.set_grad_enabled, torch.inference_mode),
    *(torch.autocast, torch.autograd.profiler.record_function),
)
_MODE_CODE = {
    id(vars(manager)[name].__code__)
    for manager in _MANAGERS
    for name in ("__init__", "__enter__", "__exit__")
    if name in vars(manager)
}

_PURE_MODULES = ("math", "cmath")
_PURE_NAMES = {
    "builtins": frozenset("ascii bin chr divmod hex oct ord pow".split()),
    "sys": frozenset("exc_info getfilesystemencoding intern".split()),
    "numpy": frozenset(
        "all any arange array asanyarray asarray astype clip cumprod cumsum item linspace max mean min ones "
        "prod reduce round sum tolist zeros".split()
    ),
    "torch": frozenset(
        "is_grad_enabled is_inference_mode_enabled is_autocast_enabled is_autocast_cpu_enabled "
        "get_default_dtype _get_tracing_state _is_tracing _set_grad_enabled _log_api_usage_once "
        "_are_functorch_transforms_active _has_torch_function _has_torch_function_unary "
        "_has_torch_function_variadic".split()
    ),
}
_PURE_CLASSES = (str, bytes, int, float, complex, range, re.Pattern, re.Match, slice)
_COMPARING = ("__eq__", "__ne__", "__repr__", "__str__")
_COMPARED_BY_PARTS = (type, types.SimpleNamespace, types.MethodType, *objects.BOUND_C_METHODS, BaseException)
_PURE_CLASSES_OF_TORCH = (torch.device, torch.dtype, torch.finfo, torch.iinfo)
_SETTING = (
    r"_get_(deterministic_algorithms\w*|float32_matmul_precision|\w+_sdp_enabled|warnAlways|"
    r"(cudnn|cublas|mkldnn)_(enabled|benchmark|deterministic|allow_tf32))|"
    r"get_num_(interop_)?threads|is_anomaly_enabled|_cuda_(getDevice|isCurrentStreamCapturing)|get_autocast_(.pu_)?dtype"
)
_SEEDERS = ("manual_seed", "seed", "set_state", "get_state")
# These cannot be given a proxy: newer torch refuses to retype what `__torch_dispatch__` returns.
_SUBCLASSERS = ("as_subclass", "_make_subclass")
_TENSOR_MODULES = ("torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft")


def of_python(function: types.FunctionType) -> Purity:
    code, namespace = function.__code__, function.__globals__
    if id(code) in _MODE_CODE:
        return Purity.MODE
    module = str(namespace.get("__name__"))
    verdict = _BY_NAME.get(module, {}).get(code.co_name) or _BY_MODULE.get(module, Purity.FOLLOWED)
    is_as_shipped = verdict is Purity.FOLLOWED or code.co_filename == namespace.get("__file__")
    return verdict if is_as_shipped or verdict is Purity.FOREIGN else Purity.FOLLOWED


def runs_python(member: Any) -> bool:
    """Whether C code that calls this special method would run Python that the trace must follow."""
    if member is MISSING or member is None or type(member) in objects.C_METHODS:
        return False
    if type(member) is not types.FunctionType:
        return True
    return member is not enum.Enum.__hash__ and of_python(member) is not Purity.TENSOR_OP


def of_c(function: Any, owner: Any) -> Purity:
    """`owner` is the class that defines a method or that is being called, and otherwise None."""
    name = function.__name__
    module = str(getattr(owner or function, "__module__", None) or type(function).__module__)
    package = module.partition(".")[0]
    if package == "torch":
        return _of_torch(function, name, owner, module)
    if owner is None:
        is_ufunc = type(function).__name__ == "ufunc" and package == "numpy"
        is_pure = module in _PURE_MODULES or name in _PURE_NAMES.get(package, ()) or is_ufunc
    elif package == "numpy":
        is_pure = name in _PURE_NAMES[package] or name.startswith("__") or objects.is_value(owner)
    elif package == "decimal":
        is_pure = name in ("Decimal", "__float__", "__int__")  # Its arithmetic has a context.
    else:
        is_pure = owner in _PURE_CLASSES or objects.is_stateless(owner)
        is_pure |= name in _COMPARING and issubclass(owner, _COMPARED_BY_PARTS)
    return Purity.PURE if is_pure else Purity.FOREIGN


def _of_torch(function: Any, name: str, owner: Any, module: str) -> Purity:
    if name in _SUBCLASSERS:
        return Purity.UNSEEN
    if owner in _PURE_CLASSES_OF_TORCH or (owner and objects.is_stateless(owner)):
        return Purity.PURE
    if owner is not None and function is not owner and issubclass(torch.Tensor, owner):
        return Purity.TENSOR_OP
    if name in _PURE_NAMES["torch"]:
        return Purity.PURE
    if module in _TENSOR_MODULES or function.__qualname__.startswith("_VariableFunctionsClass."):
        return Purity.TENSOR_OP
    if re.fullmatch(_SETTING, name):
        return Purity.SETTING
    return Purity.FOREIGN if name in _SEEDERS or function is owner else Purity.UNSEEN
