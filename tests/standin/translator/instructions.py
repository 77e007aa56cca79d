"""The table of instructions, which the three files of rules fill."""

from __future__ import annotations

from collections.abc import Callable

from .operands import Scope
from .ptx import Instruction, Unsupported

Rule = Callable[[Instruction, Scope], str]

# For each opcode: the function that writes its C, and the modifiers that this understands.
RULES: dict[str, tuple[Rule, set[str]]] = {}


def rule(*opcodes: str, modifiers: str = "") -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for opcode in opcodes:
            RULES[opcode] = function, set(modifiers.split())
        return function

    return register


def chosen(instruction: Instruction, table: dict[str, str]) -> str | None:
    """The entry of `table` that one of the instruction's modifiers names."""
    return next((table[name] for name in instruction.modifiers if name in table), None)


def translate_instruction(instruction: Instruction, scope: Scope) -> str:
    function, modifiers = RULES.get(instruction.opcode, (None, set()))
    if function is None or not modifiers.issuperset(instruction.modifiers):
        raise Unsupported(instruction.text)
    guard = f"if ({scope.bits(instruction.guard)}) " if instruction.guard else ""
    return f"{guard}{{ {function(instruction, scope)} }}"
