"""What a code object may read, from its bytecode."""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_ATTRIBUTE_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR"})
_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_CALLS = frozenset({"CALL", "CALL_FUNCTION"})
_READERS_BY_NAME = frozenset({"__getattribute__", "__getattr__", "attrgetter", "methodcaller"})
_PADDING = frozenset({"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP"})

AN_ATTRIBUTE, ANYTHING = ".", "*"


class Names(NamedTuple):
    chains: tuple[tuple[str, ...], ...]
    """Globals, each with the attributes that are read straight from it: `("torch", "nn", "functional")`."""
    attributes: frozenset[str]
    """Attributes that may be read or written, on any object."""
    optional: frozenset[str]
    """Those whose absence the code can notice, or end."""
    imports: tuple[tuple[int, str], ...]
    """Modules that it imports, each with the number of leading dots."""
    computes_names: bool
    """Whether it gives `getattr` or `hasattr` a name that is not a literal."""
    typed: frozenset[str]
    """The parameters whose exact `type` it tests, with `AN_ATTRIBUTE` and `ANYTHING` for other operands."""
    identifies_self: bool
    """Whether it calls `id`, and only as `id(self)`."""
    tries: tuple[range, ...]
    """The offsets that an `except` clause covers."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    chains: dict[tuple[str, ...], None] = {}
    attributes: set[str] = set()
    optional: set[str] = set()
    imports: list[tuple[int, str]] = []
    typed: set[str] = set()
    identified: set[str] = set()
    computes_names = False
    for position, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        if opname in _ATTRIBUTE_LOADS or opname in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            attributes.add(name)
        elif opname in _ATTRIBUTE_STORES:
            optional.add(name)
        elif opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            chains[name,] = None
        elif opname == "IMPORT_NAME":
            imports.append((instructions[position - 2].argval, name))
        elif opname == "MATCH_CLASS":
            optional.update(instructions[position - 1].argval)
        elif opname in _GLOBAL_LOADS:
            after = _past_attributes(instructions, position)
            chains[(name, *(each.argval for each in instructions[position + 1 : after]))] = None
            if name in ("getattr", "hasattr"):
                wanted = _literal_second_argument(instructions, position)
                optional.update(filter(None, [wanted]))
                computes_names |= wanted is None
            elif name == "id":
                is_bare = instructions[position + 2].opname in _CALLS
                identified.add(instructions[position + 1].argval if is_bare else ANYTHING)
            elif name == "type":
                typed.update(_typed(code, instructions, position))
    if not _READERS_BY_NAME.isdisjoint(code.co_names):
        attributes.update(part for text in code.co_consts if type(text) is str for part in text.split("."))
    if ("AttributeError",) in chains:
        optional |= attributes
    named = frozenset(attributes | optional)
    tries = tuple(_tries(code, instructions))
    return Names(
        tuple(chains),
        named,
        frozenset(optional),
        tuple(imports),
        computes_names,
        frozenset(typed),
        identified == {"self"},
        tries,
    )


def _tries(code: CodeType, instructions: list[dis.Instruction]) -> Iterator[range]:
    """Those of `with` and `finally` are left out, since they pass the error on."""
    if sys.version_info < (3, 11):
        blocks = [
            (each.offset, each.argval, each.argval) for each in instructions if each.opname == "SETUP_FINALLY"
        ]
    else:
        blocks = [entry[:3] for entry in dis.Bytecode(code).exception_entries]  # type: ignore[attr-defined]
    for start, end, handler in blocks:
        opnames = [each.opname for each in instructions if each.offset >= handler][:12]
        is_bare = "POP_TOP" in opnames[: 1 + (opnames[0] == "PUSH_EXC_INFO")]
        if is_bare or any(opname.endswith("EXC_MATCH") for opname in opnames):
            yield range(start, end)


def _past_attributes(instructions: list[dis.Instruction], position: int) -> int:
    position += 1
    while position < len(instructions) and instructions[position].opname in _ATTRIBUTE_LOADS:
        position += 1
    return position


def _literal_second_argument(instructions: list[dis.Instruction], callee: int) -> str | None:
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", c.d)`."""
    at = _past_attributes(instructions, callee + 1)
    if at + 1 >= len(instructions) or not instructions[callee + 1].opname.startswith("LOAD"):
        return None
    literal, following = instructions[at], instructions[at + 1]
    has_default = following.opname.startswith("LOAD") and following.opname not in _ATTRIBUTE_LOADS
    call = instructions[_past_attributes(instructions, at + 1)] if has_default else following
    is_whole = call.opname in _CALLS and call.arg == 2 + has_default
    return (
        literal.argval
        if is_whole and literal.opname == "LOAD_CONST" and type(literal.argval) is str
        else None
    )


def _typed(code: CodeType, instructions: list[dis.Instruction], callee: int) -> list[str]:
    """What the `type` at `callee` is applied to, unless the answer only goes into a message."""
    operand, at = instructions[callee + 1], _past_attributes(instructions, callee + 1)
    if not operand.opname.startswith("LOAD") or operand.opname in _ATTRIBUTE_LOADS:
        return []
    if instructions[at].opname not in _CALLS or instructions[at].arg != 1:
        return [ANYTHING]
    if instructions[at + 1].argval == "__name__" or instructions[at + 1].opname.startswith("FORMAT"):
        return []
    if at > callee + 2 or operand.opname in _GLOBAL_LOADS:
        return [AN_ATTRIBUTE, *[ANYTHING] * (instructions[at - 1].argval in ("shape", "data", "T"))]
    name, parameters = operand.argval, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    stores = (each.argval for each in instructions if each.opname.startswith("STORE"))
    is_reassigned = any(name == stored or (type(stored) is tuple and name in stored) for stored in stores)
    return [name if name in parameters and not is_reassigned else ANYTHING]
