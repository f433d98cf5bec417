"""Rewrites a code object so that everything it does with an object goes through `hooks`.

The copy keeps the original's variables, line numbers and stack layout. An instruction that this module does
not know makes the whole code object unfit, so a new CPython can cost speed but not a guard.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from types import CodeType
from typing import Any

from bytecode import Bytecode, Compare, Instr, Label
from bytecode.instr import UNSET, FreeVar

from fuselet.capture.python import hooks

Step = tuple[str, Any] | Label

_VERSION = sys.version_info[:2]
_EXTRA_STACK = 4

# These move values, jump, or build containers, and never look inside an object.
_INERT = frozenset(
    """NOP RESUME NOT_TAKEN POP_TOP POP_ITER END_FOR END_SEND COPY SWAP DUP_TOP DUP_TOP_TWO ROT_TWO ROT_THREE
    ROT_FOUR ROT_N LOAD_CONST LOAD_SMALL_INT LOAD_COMMON_CONSTANT LOAD_ASSERTION_ERROR LOAD_FAST
    LOAD_FAST_CHECK LOAD_FAST_AND_CLEAR LOAD_FAST_LOAD_FAST STORE_FAST STORE_FAST_LOAD_FAST
    STORE_FAST_STORE_FAST DELETE_FAST LOAD_CLOSURE MAKE_CELL COPY_FREE_VARS MAKE_FUNCTION
    SET_FUNCTION_ATTRIBUTE BUILD_TUPLE BUILD_LIST BUILD_SLICE BUILD_STRING BUILD_CONST_KEY_MAP LIST_APPEND
    LIST_TO_TUPLE RETURN_VALUE RETURN_CONST RETURN_GENERATOR GEN_START YIELD_VALUE YIELD_FROM SEND
    CLEANUP_THROW FOR_ITER JUMP_FORWARD JUMP_BACKWARD JUMP_BACKWARD_NO_INTERRUPT JUMP_ABSOLUTE
    POP_JUMP_IF_NONE POP_JUMP_IF_NOT_NONE POP_JUMP_FORWARD_IF_NONE POP_JUMP_FORWARD_IF_NOT_NONE
    POP_JUMP_BACKWARD_IF_NONE POP_JUMP_BACKWARD_IF_NOT_NONE SETUP_FINALLY POP_BLOCK POP_EXCEPT PUSH_EXC_INFO
    CHECK_EXC_MATCH JUMP_IF_NOT_EXC_MATCH RERAISE WITH_EXCEPT_START COPY_DICT_WITHOUT_KEYS""".split()
)
_INERT_INTRINSICS = ("INTRINSIC_LIST_TO_TUPLE", "INTRINSIC_STOPITERATION_ERROR")

# In the order of BINARY_OP's argument, by the names of Python 3.10's instructions.
_BINARY = {
    **{"ADD": "add", "AND": "and", "FLOOR_DIVIDE": "floordiv", "LSHIFT": "lshift"},
    **{"MATRIX_MULTIPLY": "matmul", "MULTIPLY": "mul", "MODULO": "mod", "OR": "or", "POWER": "pow"},
    **{"RSHIFT": "rshift", "SUBTRACT": "sub", "TRUE_DIVIDE": "truediv", "XOR": "xor"},
}
_OPERATORS = {
    **{f"BINARY_{opname}": getattr(operator, f"__{name}__") for opname, name in _BINARY.items()},
    **{f"INPLACE_{opname}": getattr(operator, f"__i{name}__") for opname, name in _BINARY.items()},
    "BINARY_SUBSCR": operator.getitem,
}
_UNARY = {
    "UNARY_POSITIVE": operator.pos,
    "UNARY_NEGATIVE": operator.neg,
    "UNARY_INVERT": operator.invert,
    "UNARY_NOT": operator.not_,
    "TO_BOOL": bool,
    "FORMAT_SIMPLE": format,
}
_CONVERSIONS = (None, str, repr, ascii)

# The instruction stays, and takes what the hook makes of the top of the stack.
_PREPARED: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("GET_ITER", "GET_YIELD_FROM_ITER", "UNPACK_SEQUENCE", "UNPACK_EX"), hooks.iterable),
    **dict.fromkeys(("DICT_UPDATE", "DICT_MERGE"), hooks.mapping),
    **dict.fromkeys(("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL"), hooks.Managed),
    "LIST_EXTEND": hooks.iterable,
    "SET_UPDATE": partial(hooks.apply, set),
    "SET_ADD": hooks.key,
    "MATCH_MAPPING": partial(hooks.match_kind, Mapping),
    "MATCH_SEQUENCE": partial(hooks.match_kind, Sequence),
}


class _Unknown(Exception):
    pass


def instrumented(code: CodeType) -> CodeType | None:
    """None if it has an instruction that cannot be followed, as classes and coroutines do."""
    return _instrumented(code, code.co_filename)


@functools.lru_cache(maxsize=4096)
def _instrumented(code: CodeType, filename: str) -> CodeType | None:
    """Code objects that differ only in their files are equal, so the file is part of the key."""
    listing = Bytecode.from_code(code, conserve_exception_block_stackdepth=True)
    original, previous = list(listing), None
    del listing[:]
    for each in original:
        if not isinstance(each, Instr) or each.name in _INERT:
            listing.append(each)
        elif each.name == "PRECALL":
            continue
        elif each.name != "KW_NAMES":
            try:
                steps = list(_rewrite(each, previous))
            except _Unknown:
                return None
            listing.extend(s if isinstance(s, Label) else Instr(*s, location=each.location) for s in steps)
        previous = each
    return listing.to_code(stacksize=code.co_stacksize + _EXTRA_STACK, compute_exception_stack_depths=False)


def _rewrite(instruction: Instr, previous: Any) -> Iterator[Step]:
    name: str = instruction.name
    arg: Any = instruction.arg
    before = previous.name if isinstance(previous, Instr) else None
    if name in _PREPARED:
        yield from (*_hook(_PREPARED[name]), (name, arg))
    elif name in _OPERATORS or name == "BINARY_OP":
        yield from _applied(_OPERATORS.get(name) or [*_OPERATORS.values()][arg], 2)
    elif name in _UNARY:
        yield from _applied(_UNARY[name])
    elif name.startswith("POP_JUMP"):
        # From Python 3.13 on, the compiler has converted it already.
        if _VERSION < (3, 13) and before not in ("IS_OP", "CONTAINS_OP", "CHECK_EXC_MATCH"):
            yield from _applied(bool)
        yield name, arg
    elif name.startswith("LOAD_FAST_BORROW"):
        yield name.replace("_BORROW", ""), arg  # A hook may outlive the variable's reference.
    elif name.startswith("CALL") and "INTRINSIC" not in name:
        yield from _call(name, arg, previous.arg if before == "KW_NAMES" else ())
    elif _needs_no_guard(name, arg, previous):
        yield name, arg
    else:
        yield from _other(name, arg)


def _needs_no_guard(name: str, arg: Any, previous: Any) -> bool:
    """Whether it is `x is None` or the like, or uses a cell that the frame has made itself."""
    if name == "IS_OP":
        return getattr(previous, "name", None) == "LOAD_CONST" and type(previous.arg) in (type(None), bool)
    return name.endswith("_DEREF") and not isinstance(arg, FreeVar)


def _call(name: str, count: int, names: tuple[str, ...]) -> Iterator[Step]:
    callee = 1 if _VERSION < (3, 11) and name != "CALL_METHOD" else 2
    if name == "CALL_FUNCTION_EX":
        yield "BUILD_TUPLE", callee + 1 + (count & 1 if _VERSION < (3, 14) else 1)
        yield from _hook(hooks.prepare_unpacked_call)
    elif name.endswith("_KW"):
        yield from (("BUILD_TUPLE", callee + count + 1), *_hook(hooks.prepare_named_call))
    else:
        yield from (("BUILD_TUPLE", callee + count), *_hook(hooks.prepare_call, names))
    if _VERSION < (3, 11):
        yield "CALL_FUNCTION", 0
    else:
        yield "PUSH_NULL", UNSET
        yield from [("SWAP", 2)] * (_VERSION < (3, 13))
        yield from _call_instructions(0)


def _other(name: str, arg: Any) -> Iterator[Step]:
    # Where the flag is set, the instruction also pushes an empty slot for a call.
    is_callee, word = (arg[0], arg[-1]) if type(arg) is tuple else (name == "LOAD_METHOD", arg)
    match name:
        case "PUSH_NULL":
            is_callee = True
        case "LOAD_GLOBAL":
            if is_callee and _VERSION < (3, 13):  # The slot goes below, where attribute loads leave it alone.
                yield "LOAD_CONST", hooks.NULL
                is_callee = False
            yield from (("LOAD_CONST", word), *_hook(hooks.load_global))
        case "STORE_GLOBAL":
            yield from (*_hook(hooks.store_global, word), _POP)
        case "DELETE_GLOBAL":
            yield from (("LOAD_CONST", word), *_hook(hooks.store_global), _POP)
        case "LOAD_DEREF":
            yield from (_cell(arg), *_hook(hooks.load_cell, arg.name))
        case "STORE_DEREF":
            yield from (_cell(arg), *_hook(hooks.store_attribute, "cell_contents", operands=2), _POP)
        case "DELETE_DEREF":
            yield from (_cell(arg), *_hook(hooks.delete_attribute, "cell_contents"), _POP)
        case "LOAD_ATTR" | "LOAD_METHOD":
            yield from _hook(hooks.load_attribute, word)
        case "LOAD_SUPER_ATTR":
            yield from _hook(hooks.load_from_super, word, operands=3)
        case "STORE_ATTR":
            yield from (*_hook(hooks.store_attribute, word, operands=2), _POP)
        case "DELETE_ATTR":
            yield from (*_hook(hooks.delete_attribute, word), _POP)
        case "STORE_SUBSCR":
            yield from (*_hook(hooks.store_item, operands=3), _POP)
        case "DELETE_SUBSCR":
            yield from (*_applied(operator.delitem, 2), _POP)
        case "BINARY_SLICE":
            yield from _hook(hooks.load_slice, operands=3)
        case "STORE_SLICE":
            yield from (*_hook(hooks.store_slice, operands=4), _POP)
        case "COMPARE_OP":
            comparison, _, cast = Compare(arg).name.partition("_")
            yield from _applied(getattr(operator, comparison.lower()), 2)
            yield from _applied(bool) if cast else ()
        case "IS_OP":
            yield from _applied(operator.is_not if arg else operator.is_, 2)
        case "CONTAINS_OP":
            yield from _hook(hooks.contains, arg, operands=2)
        case "JUMP_IF_FALSE_OR_POP" | "JUMP_IF_TRUE_OR_POP":
            jump = f"POP_JUMP{'_FORWARD' * (_VERSION > (3, 10))}_IF_{name.split('_')[2]}"
            yield from (_copy(1), *_applied(bool), (jump, arg), _POP)
        case "BUILD_SET":
            yield from (("BUILD_TUPLE", arg), *_applied(set))
        case "BUILD_MAP":
            yield from (("BUILD_TUPLE", 2 * arg), *_hook(hooks.build_dict)) if arg else [(name, arg)]
        case "MAP_ADD":
            yield from (_SWAP, *_hook(hooks.key), _SWAP, (name, arg))
        case "FORMAT_VALUE":
            yield from _hook(hooks.format_value, _CONVERSIONS[arg & 3], operands=1 + (arg >> 2))
        case "FORMAT_WITH_SPEC":
            yield from _applied(format, 2)
        case "CONVERT_VALUE":
            yield from _applied(_CONVERSIONS[arg])
        case "RAISE_VARARGS":
            swap = [_SWAP] * (arg == 2)
            yield from (*swap, *_hook(hooks.exception), *swap) if arg else ()
            yield name, arg
        case "IMPORT_NAME":
            yield from _hook(hooks.import_module, word, operands=2)
        case "IMPORT_FROM":
            yield from (_copy(1), *_hook(hooks.import_from, word))
        case "GET_LEN":
            yield from (_copy(1), *_applied(len))
        case "MATCH_CLASS":
            yield from (*_hook(hooks.match_class, arg, operands=3), *_match_flag())
        case "MATCH_KEYS":
            yield from [("DUP_TOP_TWO", UNSET)] if _VERSION < (3, 11) else [_copy(2)] * 2
            yield from (*_hook(hooks.match_keys, operands=2), *_match_flag())
        case "CALL_INTRINSIC_1" if arg.name == "INTRINSIC_UNARY_POSITIVE":
            yield from _applied(operator.pos)
        case "CALL_INTRINSIC_1" if arg.name in _INERT_INTRINSICS:
            yield name, arg
        case _:
            raise _Unknown
    if is_callee:
        yield "LOAD_CONST", hooks.NULL


_POP: Step = "POP_TOP", UNSET
_SWAP: Step = ("ROT_TWO", UNSET) if _VERSION < (3, 11) else ("SWAP", 2)


def _copy(depth: int) -> Step:
    return ("DUP_TOP", UNSET) if _VERSION < (3, 11) else ("COPY", depth)


def _cell(variable: FreeVar) -> Step:
    return "LOAD_CLOSURE" if _VERSION < (3, 13) else "LOAD_FAST", variable


def _match_flag() -> list[Step]:
    """Python 3.10 also pushes whether a pattern has matched."""
    return [_copy(1), ("LOAD_CONST", None), ("IS_OP", 1)] * (_VERSION < (3, 11))


def _applied(function: Any, operands: int = 1) -> list[Step]:
    return _hook(hooks.apply, function, operands=operands)


def _hook(function: Callable[..., Any], *constants: Any, operands: int = 1) -> list[Step]:
    """Replaces the top `operands` of the stack with `function(*constants, *operands)`."""
    load: Step = "LOAD_CONST", partial(function, *constants)
    if _VERSION < (3, 11):
        return [load, ("ROT_N", operands + 1), ("CALL_FUNCTION", operands)]
    # The first operand takes the slot of a method's `self`.
    return [
        load,
        *(("SWAP", depth) for depth in range(operands + 1, 1, -1)),
        *_call_instructions(operands - 1),
    ]


def _call_instructions(count: int) -> list[Step]:
    return [("PRECALL", count), ("CALL", count)] if _VERSION == (3, 11) else [("CALL", count)]
