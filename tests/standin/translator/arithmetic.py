"""Instructions that compute a register from registers.

In the tables, `a` to `d` are the source operands and `W` is their width in bits.
"""

from __future__ import annotations

from .instructions import chosen, rule
from .operands import FLOATS, Scope, integer_type, value_type
from .ptx import Instruction, Unsupported, members, width

FLOAT_FORMULAS = {
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "div": "a / b",
    "fma": "W == 32 ? fmaf(a, b, c) : fma(a, b, c)",
    "neg": "-a",
    "abs": "fabs(a)",
    "min": "standin_min(a, b)",
    "max": "standin_max(a, b)",
    "copysign": "copysign(b, a)",
    "rcp": "1 / a",
    "sqrt": "sqrt(a)",
    "rsqrt": "1 / sqrt(a)",
    "ex2": "exp2(a)",
    "lg2": "log2(a)",
    "sin": "sin(a)",
    "cos": "cos(a)",
    "tanh": "tanh(a)",
}
INTEGER_FORMULAS = {
    "add": "a + b",
    "sub": "a - b",
    "neg": "-a",
    "abs": "a < 0 ? -a : a",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    # A GPU traps neither on a zero divisor nor on the lowest integer divided by -1.
    "div": "b == 0 ? -1 : b < 0 && b == -1 ? -a : a / b",
    "rem": "b == 0 ? a : b < 0 && b == -1 ? 0 : a % b",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "popc": "__builtin_popcountll(a)",
    "clz": "a ? __builtin_clzll(a) - (64 - W) : W",
    "brev": "standin_reverse_bits(a, W)",
    "bfi": "standin_insert_bits(a, b, c, d)",
    "prmt": "standin_permute_bytes(a, b, c)",
}
COMPARISONS = {
    "eq": "a == b",
    "ne": "a < b || a > b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    # These are true when an operand is NaN.
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "nan": "a != a || b != b",
    "num": "a == a && b == b",
}
DIRECTED_ROUNDINGS = {"rz": "FE_TOWARDZERO", "rm": "FE_DOWNWARD", "rp": "FE_UPWARD"}
ROUNDINGS_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}
FLOAT_MODIFIERS = "rn rz rm rp ftz sat approx full"


def sources(instruction: Instruction, scope: Scope) -> str:
    """Declare `W`, and the source operands as `a`, `b` and so on."""
    type = instruction.types[-1]
    # `volatile` keeps the C compiler from computing before the rounding mode is set.
    qualifier = "volatile" if chosen(instruction, DIRECTED_ROUNDINGS) else "const"
    code = f"enum {{ W = {width(type)} }};"
    for index, operand in enumerate(instruction.operands[1:]):
        value = scope.read(operand, type)
        if "ftz" in instruction.modifiers and type == "f32":
            value = f"flush_subnormal({value})"
        code += f" {qualifier} {value_type(type)} {'abcd'[index]} = {value};"
    return code


def float_result(instruction: Instruction, scope: Scope, formula: str) -> str:
    """Compute `formula` from the sources, and round, clamp and flush it as the modifiers say."""
    type, destination = instruction.types[0], scope.bits(instruction.operands[0])
    if "sat" in instruction.modifiers:
        formula = f"standin_min(standin_max({formula}, 0), 1)"
    if "ftz" in instruction.modifiers and type == "f32":
        formula = f"flush_subnormal({formula})"
    result = f"bits_{type}({formula})"
    if mode := chosen(instruction, DIRECTED_ROUNDINGS):
        rounded = f"fesetround({mode}); volatile u64 result = {result}; fesetround(FE_TONEAREST);"
        return f"{sources(instruction, scope)} {rounded} {destination} = result;"
    return f"{sources(instruction, scope)} {destination} = {result};"


@rule(*FLOAT_FORMULAS, *INTEGER_FORMULAS, modifiers=FLOAT_MODIFIERS)
def by_formula(instruction: Instruction, scope: Scope) -> str:
    type = instruction.types[0]
    if type in FLOATS:
        return float_result(instruction, scope, FLOAT_FORMULAS[instruction.opcode])
    if instruction.modifiers:
        raise Unsupported(instruction.text)
    result = scope.write(instruction.operands[0], type, INTEGER_FORMULAS[instruction.opcode])
    return f"{sources(instruction, scope)} {result}"


@rule("add", "sub", "addc", "subc", modifiers=f"cc {FLOAT_MODIFIERS}")
def add_with_carry(instruction: Instruction, scope: Scope) -> str:
    """`.cc` sets the carry flag, and an opcode that ends in `c` uses it."""
    opcode = instruction.opcode
    if opcode in INTEGER_FORMULAS and "cc" not in instruction.modifiers:
        return by_formula(instruction, scope)
    unsigned = f"u{width(instruction.types[0])}"
    sign = "+" if opcode.startswith("add") else "-"
    return carried(instruction, scope, f"(u128)({unsigned})a {sign} ({unsigned})b", sign)


@rule("mul", "mad", "madc", modifiers=f"lo hi wide cc {FLOAT_MODIFIERS}")
def multiply(instruction: Instruction, scope: Scope) -> str:
    """An integer product is twice as wide as its factors: keep a half of it, or all."""
    type, modifiers = instruction.types[0], instruction.modifiers
    if type in FLOATS and instruction.opcode == "mul":
        return by_formula(instruction, scope)
    if type in FLOATS or "sat" in modifiers:
        raise Unsupported(instruction.text)
    kept = f"u{width(type) * (2 if 'wide' in modifiers else 1)}"
    product = f"({type[0]}128)a * b >> W" if "hi" in modifiers else f"({kept})a * (u64)b"
    total = f"({kept})({product})"
    if instruction.opcode != "mul":
        total = f"(u128){total} + ({kept}){scope.bits(instruction.operands[3])}"
    return carried(instruction, scope, total, "+")


def carried(instruction: Instruction, scope: Scope, total: str, sign: str) -> str:
    if instruction.opcode.endswith("c"):
        total += f" {sign} carry"
    code = f"{sources(instruction, scope)} {scope.bits(instruction.operands[0])} ="
    if "cc" in instruction.modifiers:
        return f"u128 total; {code} total = {total}; carry = total >> W & 1;"
    return f"{code} {total};"


@rule("shl", "shr")
def shift(instruction: Instruction, scope: Scope) -> str:
    """Unlike C's, a shift by the whole width or more is defined."""
    (type,), (destination, source, amount) = instruction.types, instruction.operands
    a, n, bits = scope.read(source, type), scope.read(amount, "u32"), width(type)
    if instruction.opcode == "shl":
        value = f"{n} < {bits} ? (u64){a} << {n} : 0"
    else:
        value = f"{n} < {bits} ? {a} >> {n} : -({a} < 0)"
    return scope.write(destination, type, value)


@rule("shf", modifiers="l r wrap clamp")
def funnel_shift(instruction: Instruction, scope: Scope) -> str:
    amount = "c % 32" if "wrap" in instruction.modifiers else "(c < 32 ? c : 32)"
    both = "((u64)b << 32 | a)"
    value = f"{both} << {amount} >> 32" if "l" in instruction.modifiers else f"{both} >> {amount}"
    return f"{sources(instruction, scope)} {scope.write(instruction.operands[0], 'b32', value)}"


@rule("bfe")
def extract_bits(instruction: Instruction, scope: Scope) -> str:
    (type,) = instruction.types
    value = f"standin_extract_bits(a, b, c, W, {int(type[0] == 's')})"
    return f"{sources(instruction, scope)} {scope.write(instruction.operands[0], type, value)}"


@rule("setp", modifiers=" ".join(["ftz", *COMPARISONS]))
def compare(instruction: Instruction, scope: Scope) -> str:
    destination = scope.bits(instruction.operands[0])
    return f"{sources(instruction, scope)} {destination} = {chosen(instruction, COMPARISONS)};"


@rule("selp")
def select(instruction: Instruction, scope: Scope) -> str:
    destination, a, b, condition = map(scope.bits, instruction.operands)
    return f"{destination} = {condition} ? {a} : {b};"


@rule("cvt", modifiers=" ".join(["rn ftz sat", *DIRECTED_ROUNDINGS, *ROUNDINGS_TO_WHOLE]))
def convert(instruction: Instruction, scope: Scope) -> str:
    target, source = instruction.types
    if target.endswith("x2"):  # The first source becomes the upper half.
        halves = f"(u32)bits_{target[:-2]}(a) << 16 | bits_{target[:-2]}(b)"
        code = f"{scope.bits(instruction.operands[0])} = {halves};"
        if mode := chosen(instruction, DIRECTED_ROUNDINGS):
            code = f"fesetround({mode}); {code} fesetround(FE_TONEAREST);"
        return f"{sources(instruction, scope)} {code}"
    to_whole = chosen(instruction, ROUNDINGS_TO_WHOLE)
    value = f"{to_whole}(a)" if to_whole else "a"
    if target in FLOATS:
        return float_result(instruction, scope, value)
    if to_whole:
        bits = width(target)
        if_nan = 2 ** (bits - 1) if bits == 64 or source == "f64" else 0
        value = f"standin_to_integer({value}, {bits}, {int(target[0] == 's')}, {if_nan}ull)"
    elif "sat" in instruction.modifiers:
        raise Unsupported(instruction.text)
    result = scope.write(instruction.operands[0], target, f"({integer_type(target)}){value}")
    return f"{sources(instruction, scope)} {result}"


@rule("mov")
def move(instruction: Instruction, scope: Scope) -> str:
    """Also packs `{low, high}` into one register, and unpacks it."""
    (type,) = instruction.types
    destinations, parts = map(members, instruction.operands)
    if type == "pred":
        return scope.write(destinations[0], type, scope.bits(parts[0]))
    step = width(type) // len(parts)
    packed = " | ".join(f"(u64)(u{step}){scope.bits(x)} << {i * step}" for i, x in enumerate(parts))
    step = width(type) // len(destinations)
    code = f"const u64 packed = {packed};"
    for i, destination in enumerate(destinations):
        if destination != "_":
            code += f" {scope.bits(destination)} = packed >> {i * step};"
    return code
