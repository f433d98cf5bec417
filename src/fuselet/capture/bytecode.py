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
_PADDING = frozenset({"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP"})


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
    tests_types: bool
    """Whether it asks for the exact type of something that may be a number."""
    tries: tuple[range, ...]
    """The offsets that an `except` clause covers."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    instructions = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    chains: dict[tuple[str, ...], None] = {}
    attributes: set[str] = set()
    optional: set[str] = set()
    imports: list[tuple[int, str]] = []
    computes_names = tests_types = False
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
            elif name == "type":
                tests_types |= instructions[position + 1].argval not in ("self", "cls")
    if ("AttributeError",) in chains:
        optional |= attributes
    named = frozenset(attributes | optional)
    tries = tuple(_tries(code, instructions))
    return Names(
        tuple(chains), named, frozenset(optional), tuple(imports), computes_names, tests_types, tries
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
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", default)`."""
    rest = instructions[_past_attributes(instructions, callee + 1) :][:4]
    if len(rest) < 3 or rest[0].opname != "LOAD_CONST" or not isinstance(rest[0].argval, str):
        return None
    is_whole = rest[1].opname.startswith("CALL") or (
        rest[1].opname.startswith("LOAD") and rest[2].opname.startswith(("CALL", "LOAD_ATTR"))
    )
    return rest[0].argval if is_whole else None
