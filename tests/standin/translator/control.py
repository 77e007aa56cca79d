"""Instructions that jump, and those in which threads wait for each other."""

from __future__ import annotations

from .instructions import chosen, rule
from .operands import Scope, identifier
from .ptx import Instruction, Unsupported, members

WAITING_OPCODES = {"bar", "barrier", "shfl", "vote", "mma", "ldmatrix"}
SHUFFLES = {mode: f"SHUFFLE_{mode.upper()}" for mode in ("up", "down", "bfly", "idx")}
VOTES = {
    "ballot": "standin_ballot({vote}, {mask})",
    "any": "standin_ballot({vote}, {mask}) != 0",
    "all": "standin_ballot(!{vote}, {mask}) == 0",
}


@rule("bra", modifiers="uni")
def branch(instruction: Instruction, scope: Scope) -> str:
    return f"goto {identifier(instruction.operands[0])};"


@rule("call", modifiers="uni")
def call(instruction: Instruction, scope: Scope) -> str:
    """`call (result), name, (arguments)`: the result and the arguments go by address."""
    name, *prototype = (operand for operand in instruction.operands if operand[0] != "(")
    if prototype:
        raise Unsupported(instruction.text)
    groups = [members(operand) for operand in instruction.operands if operand[0] == "("]
    arguments = ", ".join(identifier(variable) for group in groups for variable in group)
    return f"{scope.bits(name)}({arguments});"


@rule("ret")
def leave(instruction: Instruction, scope: Scope) -> str:
    return "return;"


@rule("trap")
def trap(instruction: Instruction, scope: Scope) -> str:
    return "standin_trap();"


@rule("bar", "barrier", modifiers="warp sync")
def barrier(instruction: Instruction, scope: Scope) -> str:
    if "warp" in instruction.modifiers:
        return f"standin_sync_warp({scope.bits(instruction.operands[0])});"
    if instruction.operands != ["0"]:
        raise Unsupported(instruction.text)
    return "standin_sync_block();"


@rule("shfl", modifiers=" ".join(["sync", *SHUFFLES]))
def shuffle(instruction: Instruction, scope: Scope) -> str:
    """The destination may be `value|in_range`."""
    destination, _, in_range = instruction.operands[0].partition("|")
    operands = ", ".join(map(scope.bits, instruction.operands[1:]))
    value = f"standin_shuffle({chosen(instruction, SHUFFLES)}, {operands}, &in_range)"
    code = f"u8 in_range; {scope.bits(destination.strip())} = {value};"
    return code + (f" {scope.bits(in_range.strip())} = in_range;" if in_range else "")


@rule("vote", modifiers=" ".join(["sync", *VOTES]))
def vote(instruction: Instruction, scope: Scope) -> str:
    destination, own_vote, mask = map(scope.bits, instruction.operands)
    return f"{destination} = {str(chosen(instruction, VOTES)).format(vote=own_vote, mask=mask)};"


@rule("mma", modifiers="sync aligned m16n8k16 row col")
def multiply_matrices(instruction: Instruction, scope: Scope) -> str:
    is_bfloat16 = instruction.types == ["f32", "bf16", "bf16", "f32"]
    if not is_bfloat16 and instruction.types != ["f32", "f16", "f16", "f32"]:
        raise Unsupported(instruction.text)
    results, *inputs = ([*map(scope.bits, members(group))] for group in instruction.operands)
    a, b, c = (", ".join(registers) for registers in inputs)
    code = f"u32 a[] = {{{a}}}, b[] = {{{b}}}, c[] = {{{c}}};"
    code += f" standin_mma(a, b, c, {int(is_bfloat16)});"
    return code + "".join(f" {result} = c[{i}];" for i, result in enumerate(results))
