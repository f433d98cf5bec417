"""What a code object may read, from its bytecode."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import NamedTuple

_ATTRIBUTE_LOADS = frozenset({"LOAD_ATTR", "LOAD_METHOD"})
_ATTRIBUTE_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR"})
_GLOBAL_LOADS = frozenset({"LOAD_GLOBAL", "LOAD_NAME"})
_CALLS = frozenset({"CALL", "CALL_FUNCTION"})
_READERS_BY_NAME = frozenset({"__getattribute__", "__getattr__", "attrgetter", "methodcaller"})
_WRITERS_BY_NAME = frozenset({"__setattr__", "__delattr__"})
_PADDING = frozenset({"EXTENDED_ARG", "PUSH_NULL", "PRECALL", "NOP"})

AN_ATTRIBUTE, ANY_NUMBER, ANYTHING = ".", "#", "*"

Chain = tuple[str, ...]


class Names(NamedTuple):
    chains: dict[Chain, bool]
    """Globals with the attributes read straight from them, `("torch", "relu")`; whether each is called."""
    attributes: frozenset[str]
    """Attributes that may be read or written, on any object."""
    optional: frozenset[str]
    """Those whose absence the code can notice, or end."""
    direct: tuple[tuple[str, frozenset[str], frozenset[str]], ...]
    """The same two sets for each parameter, as in `self.weight`. They concern its object alone."""
    imports: tuple[tuple[int, str], ...]
    """Modules that it imports, each with the number of leading dots."""
    computes_names: bool
    """Whether it gives `getattr` or `hasattr` a name that is not a literal."""
    passes_getattr: bool
    """Whether it uses one of them as a value, as `reduce(getattr, names, x)` does."""
    typed: frozenset[str]
    """The parameters whose exact `type` it tests, with `AN_ATTRIBUTE` and the like for other operands."""
    identified: dict[int, str]
    """The variable in each `id(variable)`, by the offset of the call."""
    tests_identity: bool
    """Whether it has an `is` with no constant on its right."""
    tries: tuple[range, ...]
    """The offsets at which it may catch an error."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    listing = list(dis.get_instructions(code))
    instructions = [each for each in listing if each.opname not in _PADDING]
    uses = _Uses(code, listing)
    chains: dict[Chain, bool] = {}
    imports: list[tuple[int, str]] = []
    typed: set[str] = set()
    identified: dict[int, str] = {}
    computes_names = passes_getattr = False
    for position, instruction in enumerate(instructions):
        opname, name, before = instruction.opname, instruction.argval, instructions[position - 1]
        if opname in _ATTRIBUTE_LOADS or opname in _ATTRIBUTE_STORES:
            uses.add(name, uses.parameter(before, instruction), optional=opname in _ATTRIBUTE_STORES)
            if name == "__class__" and before.argval != "self" and _is_compared(instructions, position):
                typed.add(ANYTHING)
        elif opname in ("LOAD_SUPER_ATTR", "IMPORT_FROM"):
            uses.add(name)
        elif opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            chains.setdefault((name,), False)
        elif opname == "IMPORT_NAME":
            imports.append((instructions[position - 2].argval, name))
        elif opname == "MATCH_CLASS":
            for each in before.argval:
                uses.add(each, optional=True)
        elif opname in _GLOBAL_LOADS:
            links = instructions[position : _past_attributes(instructions, position)]
            chain = tuple(each.argval for each in links)
            chains[chain] = chains.get(chain, False) or _is_called(links, listing)
            if name in ("getattr", "hasattr"):
                if wanted := _literal_second_argument(instructions, position):
                    owner, literal = instructions[position + 1 : position + 3]
                    uses.add(wanted, uses.parameter(owner, literal, wanted), optional=True)
                computes_names |= wanted is None
                passes_getattr |= wanted is None and not _is_called(links, listing)
            elif name == "id":
                operand, call = instructions[position + 1 : position + 3]
                if operand.opname in ("LOAD_FAST", "LOAD_DEREF") and call.opname in _CALLS:
                    identified[call.offset] = operand.argval
            elif name == "type":
                typed.update(_typed(uses.parameters, instructions, position))
    writes = not _WRITERS_BY_NAME.isdisjoint(code.co_names)
    if writes or not _READERS_BY_NAME.isdisjoint(code.co_names):
        for part in (part for text in code.co_consts if type(text) is str for part in text.split(".")):
            uses.add(part, optional=writes)
    found = uses.by_owner(all_optional=("AttributeError",) in chains)
    suppresses = any(chain[-1] == "suppress" for chain in chains)
    return Names(
        chains,
        *found.pop(ANYTHING),
        tuple((parameter, *sets) for parameter, sets in found.items()),
        tuple(imports),
        computes_names,
        passes_getattr,
        frozenset(typed),
        identified,
        any(b.opname == "IS_OP" and a.opname != "LOAD_CONST" for a, b in itertools.pairwise(instructions)),
        (range(len(code.co_code)),) if suppresses else tuple(_tries(code, instructions)),
    )


class _Uses:
    """The attributes that some code names, by the parameter that they are read from, or `ANYTHING`."""

    def __init__(self, code: CodeType, listing: list[dis.Instruction]) -> None:
        self.parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
        """Those that keep their first value."""
        self.parameters -= _assigned(code, listing)
        self._targets = {each.offset for each in listing if each.is_jump_target}
        self._names: dict[str, dict[str, bool]] = {ANYTHING: {}}

    def parameter(self, load: dis.Instruction, user: dis.Instruction, literal: str | None = None) -> str:
        """The parameter that `load` always gives to `user`, which may be the `literal` for a `getattr`."""
        name = load.argval[-1] if type(load.argval) is tuple and "FAST" in load.opname else load.argval
        is_load = load.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and name in self.parameters
        is_next = self._targets.isdisjoint(range(load.offset + 1, user.offset + 1))
        return name if is_load and is_next and (literal is None or user.opname == "LOAD_CONST") else ANYTHING

    def add(self, name: str, owner: str = ANYTHING, optional: bool = False) -> None:
        names = self._names.setdefault(owner, {})
        names[name] = optional or names.get(name, False)

    def by_owner(self, *, all_optional: bool) -> dict[str, tuple[frozenset[str], frozenset[str]]]:
        return {
            owner: (frozenset(names), frozenset(name for name in names if all_optional or names[name]))
            for owner, names in self._names.items()
        }


def _assigned(code: CodeType, listing: Iterable[dis.Instruction]) -> set[str]:
    """The variables that it assigns to, or that the functions inside it do through `nonlocal`."""
    names: set[str] = set()
    for each in listing:
        if each.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")):
            names.update(each.argval if type(each.argval) is tuple else [each.argval])
    for inner in code.co_consts:
        if isinstance(inner, CodeType) and inner.co_freevars:
            names |= _assigned(inner, dis.get_instructions(inner)).intersection(inner.co_freevars)
    return names


def _is_called(links: list[dis.Instruction], listing: list[dis.Instruction]) -> bool:
    after = bisect.bisect(listing, links[-1].offset, key=lambda each: each.offset)
    following = listing[after]
    if sys.version_info < (3, 11) and len(links) == 1:
        return _is_callee(listing[after:])
    is_marked = any("NULL" in each.argrepr or each.opname == "LOAD_METHOD" for each in (links[0], links[-1]))
    return is_marked or (sys.version_info >= (3, 13) and following.opname == "PUSH_NULL")


def _is_callee(following: list[dis.Instruction]) -> bool:
    """Python 3.10 does not mark a global that it will call, so this follows the stack above it."""
    depth = 1
    for each in following:
        depth += dis.stack_effect(each.opcode, each.arg)
        if depth <= 1 or each.opcode in (*dis.hasjrel, *dis.hasjabs):
            return depth >= 1 and (each.opname.startswith("CALL_FUNCTION") or "JUMP" in each.opname)
    return False


def _is_compared(instructions: list[dis.Instruction], position: int) -> bool:
    after_other = _past_attributes(instructions, position + 1)
    following = instructions[position + 1], *instructions[after_other : after_other + 1]
    return any(each.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP") for each in following)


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


def _typed(parameters: set[str], instructions: list[dis.Instruction], callee: int) -> list[str]:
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
    return [operand.argval if operand.argval in parameters else ANYTHING]
