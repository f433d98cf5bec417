"""The inline PTX and the intrinsics of sm_80, as plain LLVM IR for the emulator."""

import re

from fuselet.ir.dtypes import bool_, float16, float32, float64, int32, int64, uint16, uint32

_CALL = re.compile(r'call (\w+|\{[^}]*\}) asm (?:sideeffect )?"([^"]*)", "[^"]*"\((.*)\)(?: convergent)?')

# What the CPU's code generator calls for bfloat16 arithmetic.
ROUNDING = """
define bfloat @__truncsfbf2(float %x) {
  %bits = bitcast float %x to i32  %upper = lshr i32 %bits, 16  %odd = and i32 %upper, 1
  %half = add i32 %bits, 32767  %sum = add i32 %half, %odd  %kept = lshr i32 %sum, 16
  %nan = fcmp uno float %x, %x  %word = select i1 %nan, i32 32767, i32 %kept
  %short = trunc i32 %word to i16  %y = bitcast i16 %short to bfloat  ret bfloat %y
}"""


def _permute_bytes(fn, _):
    low, high, picks = (fn.parameter(uint32).cast(int64) for _ in range(3))
    found = [(high << 32 | low) >> (picks >> 4 * n & 7) * 8 & 255 for n in range(4)]
    return sum(byte << 8 * n for n, byte in enumerate(found)).cast(uint32)


INTRINSICS = {
    "prmt": _permute_bytes,
    "ex2.approx.ftz.f": lambda fn, _: fn.parameter(float32).intrinsic("exp2"),
    "rcp.approx.ftz.d": lambda fn, _: 1 / fn.parameter(float64),
    "rsqrt.approx.ftz.f": lambda fn, _: 1 / fn.parameter(float32).intrinsic("sqrt"),
    "ff2bf16x2.rn": """<2 x bfloat> @NAME(float %a, float %b) {
        %c = insertelement <2 x float> poison, float %b, i32 0
        %d = insertelement <2 x float> %c, float %a, i32 1
        %e = fptrunc <2 x float> %d to <2 x bfloat>  ret <2 x bfloat> %e }""",
}


def _load_if(fn, text, meet):
    word, count = uint16 if "b16" in text else uint32, text.count("mov.")
    condition, pointer = fn.parameter(bool_), fn.parameter(int64).as_pointer(word)
    loaded = fn.variable(fn.constant(0, word, count))
    with fn.when(condition):
        with fn.when((pointer.address() % (count * word.itemsize)).ne(0)):
            fn.call_void("llvm.trap", [])
        loaded.value = pointer.load(count)
    return loaded.value


def _multiply_fragments(fn, text, meet):
    """The layouts are those of "Matrix Fragments for mma.m16n8k16" in NVIDIA's PTX manual."""
    registers = [fn.parameter(uint32) for _ in range(6)]
    sums, halves = [fn.parameter(float32) for _ in range(4)], []
    for register in registers:
        offers, lane = meet(register.cast(int64))
        halves.append(copy := fn.stack_array(uint32, 32))
        copy.store(offers.load(32).cast(uint32))

    def quad(register, number):
        """The eight halves that a quad holds in one register."""
        raw = (halves[register] + number * 4).to(uint16).load(8)
        return (
            (raw.cast(uint32) << 16).bitcast(float32)
            if "bf16" in text
            else raw.bitcast(float16).cast(float32)
        )

    for number in range(4):
        row, column = lane // 4, lane % 4 * 2 + number % 2
        for far in range(2):
            terms = quad(number // 2 + 2 * far, row) * quad(4 + far, column)
            sums[number] += sum(map(terms.lane, range(8)))
    return fn.pack(sums)


def _and_or(fn, text, meet):
    return fn.parameter(int32) & fn.parameter(int32) | fn.parameter(int32)


_INSTRUCTIONS = {"ld.global": _load_if, "mma.sync": _multiply_fragments, "lop3": _and_or}


def without_ptx(text, module, meet):
    """Defines each instruction in `module`. `meet(fn, word)` gives the warp's words, and the lane."""
    names = {}

    def call(match):
        result, instruction, args = match.groups()
        if instruction not in names:
            name = names[instruction] = f"ptx{len(names)}"
            define = next(body for key, body in _INSTRUCTIONS.items() if key in instruction)
            fn = module.function(f"{name}_lanes", prefix="internal")
            fn.finish(found := define(fn, instruction, lambda word: meet(fn, word)))
            typed = ", ".join(f"{arg.split()[0]} %a{n}" for n, arg in enumerate(args.split(", ")))
            lines, last = [f"%v = call {found.type} @{name}_lanes({typed})"], "%v"
            for n in range(found.lanes if found.lanes > 1 else 0):
                lines.append(f"%e{n} = extractelement {found.type} %v, i32 {n}")
                kind = found.type.split()[-1][:-1]
                lines.append(f"%s{n} = insertvalue {result} {last if n else 'poison'}, {kind} %e{n}, {n}")
                last = f"%s{n}"
            body = "\n".join([*lines, f"ret {result} {last}"])
            module.globals[name] = f"define internal {result} @{name}({typed}) {{\n{body}\n}}"
        return f"call {result} @{names[instruction]}({args})"

    return _CALL.sub(call, text)
