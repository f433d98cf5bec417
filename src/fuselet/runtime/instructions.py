"""The launcher's instruction set, which `interpreter.py` and `native/` both run.

A program works on one frame of registers. Each holds an integer, the 64 bits of a float, or an object.
Object registers that an instruction fills own a reference; inputs and constants are borrowed.
"""

from __future__ import annotations

from array import array
from enum import IntEnum, auto
from typing import Any, Final

from fuselet.records import NamedTuple


class _Missing:
    def __repr__(self) -> str:
        return "MISSING"


MISSING: Final[Any] = _Missing()
"""What a lookup gives for something absent, and what a program gives when its guards fail."""

NO_KEYWORDS: Final[dict[str, Any]] = {}
"""Shared by every call that has none, so it must stay empty."""

INT_MIN, INT_MAX = -(2**63), 2**63 - 1


class Op(IntEnum):
    """Operands are registers, except for those in capitals. The first is the result, if there is one."""

    # Reading Python's state
    ITEM = 0  # result, tuple or list, INDEX
    LOOKUP = auto()  # result, dict, key
    ATTRIBUTE = auto()  # result, object, name
    OWN_ATTRIBUTE = auto()  # result, object, name: as `object.__getattribute__` finds it
    CLASS_ATTRIBUTE = auto()  # result, type, name
    UNBOX_INT = auto()  # result, object
    UNBOX_FLOAT = auto()  # result, object
    # Fills the sizes, the strides and the address from `first` on; READS is how many of these three.
    TENSOR = auto()  # first, object, type, dtype, KEYS, DEVICE, NDIM, REQUIRES_GRAD, ITEMSIZE, READS

    # Checks
    CHECK_TYPE = auto()  # object, type
    CHECK_IS = auto()  # object, object, WANTED
    CHECK_HOLDS = auto()  # *(HOLDER, owner, key, object): reads and CHECK_IS in one, with no references taken
    CHECK_EQUALS = auto()  # object, object
    CHECK_LENGTH = auto()  # object, LENGTH
    CHECK_RANGE = auto()  # integer, LOWEST, HIGHEST, WANTED
    CHECK_SAME = auto()  # integer, integer
    CHECK_APART = auto()  # *(start, stop, WRITTEN)
    CHECK_MODES = auto()  # INCLUDED_KEYS, EXCLUDED_KEYS, GRAD_ENABLED, FUNCTION_MODES, default dtype
    COMMIT = auto()  # handler, *its arguments

    # Arithmetic
    MULTIPLY_ADD = auto()  # result, a, b, c
    FLOOR_DIVIDE = auto()  # result, a, b
    TO_FLOAT = auto()  # result, integer
    REAL = auto()  # result, position in REAL_OPERATORS, a, b

    # Making objects
    BOX_INT = auto()  # result, integer
    BOX_FLOAT = auto()  # result, float
    TUPLE = auto()  # result, *items
    LIST = auto()  # result, *items
    DICT = auto()  # result, *(key, value)
    CALL = auto()  # result, callee, dict of keywords or None, *arguments
    RELEASE = auto()  # *objects
    RETURN = auto()  # *objects

    # Running kernels
    REGION = auto()  # table, INPUT_COUNT, *integers, *results
    # Fails if the region sets a byte, whose address it finds in `flag`. That is one of the integers.
    CHECK_REGION = auto()  # table, INPUT_COUNT, *integers, flag
    ALLOCATE = auto()  # result, its address, allocator, dtype, HUGE_PAGES, *sizes, *strides
    LAUNCH_CPU = auto()  # profiling, name, blocks, entry point, *parameters
    LAUNCH_CUDA = auto()  # profiling, name, blocks, function, threads, early, context, stream, *parameters


class Holder(IntEnum):
    """What CHECK_HOLDS reads: as LOOKUP does, as CLASS_ATTRIBUTE does, or a function's code."""

    DICT = 0
    CLASS = auto()
    FUNCTION = auto()


REAL_OPERATORS = ("add", "sub", "mul", "div", "pow", "lt", "le", "eq")
COMPARISONS = REAL_OPERATORS[5:]
HUGE_PAGE, HUGE_ALLOCATION = 2 << 20, 8 << 20

Instruction = tuple[Op, tuple[int, ...]]


class Program(NamedTuple):
    """`words` is the same program for the native launcher, which borrows the objects in `frame`."""

    words: bytes
    frame: list[Any]
    code: list[Instruction]
    guards: int
    """How many of the first instructions only read and check."""

    def bits(self) -> list[int]:
        words = memoryview(self.words).cast("q")
        return list(words[len(ProgramHeader) :][: words[ProgramHeader.REGISTERS]])

    def owners(self) -> list[int]:
        words = memoryview(self.words).cast("q")
        return list(words[len(ProgramHeader) + len(self.frame) :][: words[ProgramHeader.OWNERS]])

    def __repr__(self) -> str:
        return "\n".join(f"{op.name.lower()} {' '.join(map(str, operands))}" for op, operands in self.code)


class ProgramHeader(IntEnum):
    """`Program.words` starts with these. The first frame, the owning registers and the code follow.

    Each instruction is its opcode, its number of operands, and the operands.
    """

    REGISTERS = 0
    OWNERS = auto()
    SCRATCH = auto()


def assemble(
    frame: list[Any], bits: list[int], owners: list[int], code: list[Instruction], guards: int
) -> Program:
    """`bits` is `frame` with each object replaced by its address."""
    longest = max(len(operands) for _, operands in code)
    words = [len(bits), len(owners), longest, *bits, *owners]
    for op, operands in code:
        words += (op, len(operands))
        words += operands
    return Program(array("q", words).tobytes(), frame, code, guards)
