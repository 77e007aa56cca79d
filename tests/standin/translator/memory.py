"""Instructions that touch memory."""

from __future__ import annotations

from .instructions import chosen, rule
from .operands import Scope, identifier, integer_type, value_type
from .ptx import Instruction, Unsupported, members, width

SPACES = "param local shared global const"
# `a` is the value in memory; `b` and `c` are the operands.
ATOMIC_FORMULAS = {
    "add": "a + b",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "exch": "b",
    "cas": "a == b ? c : a",
}


def pointer(instruction: Instruction, scope: Scope, operand: str, count: int, access: str) -> str:
    """Declare `p`, which points at `count` elements at the address `[base+offset]`."""
    (type,) = instruction.types
    base, _, offset = (part.strip() for part in operand.strip("[]").partition("+"))
    offset = scope.bits(offset or "0")
    if "param" in instruction.modifiers and not base.startswith("%"):
        place = f"(void *)((u8 *){identifier(base)} + {offset})"  # ptxas has checked this one
    else:
        address = f"{scope.bits(base)} + {offset}"
        if "shared" in instruction.modifiers:
            address = f"SHARED + (u32)({address})"
        place = f"standin_access({address}, {count * width(type) // 8}, {access})"
    return f"{integer_type(type)} *p = {place};"


@rule("ld", modifiers=f"{SPACES} nc volatile v2 v4")
def load(instruction: Instruction, scope: Scope) -> str:
    registers = members(instruction.operands[0])
    code = pointer(instruction, scope, instruction.operands[1], len(registers), "READ")
    return code + "".join(f" {scope.bits(name)} = p[{i}];" for i, name in enumerate(registers))


@rule("st", modifiers=f"{SPACES} volatile v2 v4")
def store(instruction: Instruction, scope: Scope) -> str:
    values = members(instruction.operands[1])
    code = pointer(instruction, scope, instruction.operands[0], len(values), "WRITE")
    return code + "".join(f" p[{i}] = {scope.bits(value)};" for i, value in enumerate(values))


@rule("atom", "red", modifiers=" ".join(["global shared", *ATOMIC_FORMULAS]))
def atomic(instruction: Instruction, scope: Scope) -> str:
    """One thread runs at a time, so this is a plain update. `red` is `atom` without a result."""
    (type,) = instruction.types
    has_result = instruction.opcode == "atom"
    address, *operands = instruction.operands[has_result:]
    scope = Scope(scope)
    scope.names["memory"] = "*p"
    code = pointer(instruction, scope, address, 1, "ATOMIC") + " const u64 old = *p;"
    for index, operand in enumerate(["memory", *operands]):
        code += f" const {value_type(type)} {'abc'[index]} = {scope.read(operand, type)};"
    code += " " + scope.write("memory", type, str(chosen(instruction, ATOMIC_FORMULAS)))
    return code + (f" {scope.bits(instruction.operands[0])} = old;" if has_result else "")


@rule("cvta", modifiers=f"to {SPACES}")
def convert_address(instruction: Instruction, scope: Scope) -> str:
    """Only shared memory has addresses of its own: offsets that fit 32 bits."""
    destination, source = map(scope.bits, instruction.operands)
    if "shared" in instruction.modifiers:
        source += " - SHARED" if "to" in instruction.modifiers else " + SHARED"
    return f"{destination} = {source};"


@rule("membar", "fence", modifiers="cta gl gpu sys sc acq_rel")
def fence(instruction: Instruction, scope: Scope) -> str:
    """Nothing is reordered here."""
    return ""


def shared_address(scope: Scope, operand: str) -> str:
    return f"SHARED + (u32)({address_of(scope, operand)})"


def address_of(scope: Scope, operand: str) -> str:
    base, _, offset = (part.strip() for part in operand.strip("[]").partition("+"))
    return f"{scope.bits(base)} + {scope.bits(offset or '0')}"


@rule("ldmatrix", modifiers="sync aligned m8n8 x1 x2 x4 trans shared")
def load_matrices(instruction: Instruction, scope: Scope) -> str:
    registers, row = members(instruction.operands[0]), instruction.operands[1]
    if "shared" not in instruction.modifiers:
        raise Unsupported(instruction.text)
    how = f"{len(registers)}, {int('trans' in instruction.modifiers)}"
    code = f"u32 found[4]; standin_load_matrices({shared_address(scope, row)}, {how}, found);"
    return code + "".join(f" {scope.bits(name)} = found[{i}];" for i, name in enumerate(registers))


@rule("cp", modifiers="async ca cg shared global commit_group wait_group")
def copy_async(instruction: Instruction, scope: Scope) -> str:
    """The last operand of a copy, if there are four, says how much is read. The rest is zeros."""
    if "commit_group" in instruction.modifiers:
        return "standin_commit_copies();"
    if "wait_group" in instruction.modifiers:
        return f"standin_wait_copies({scope.bits(instruction.operands[0])});"
    to, source, *sizes = instruction.operands
    ends = f"{shared_address(scope, to)}, {address_of(scope, source)}"
    return f"standin_copy_async({ends}, {scope.bits(sizes[0])}, {scope.bits(sizes[-1])});"
