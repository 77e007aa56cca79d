"""PTX operands as C expressions.

A register is an unsigned C variable that holds bits. The instruction says what they mean.
"""

from __future__ import annotations

import re

from .ptx import Unsupported, width

FLOATS = ("f16", "bf16", "f32", "f64")
SPECIAL_REGISTERS = {"%laneid": "(thread->index % WARP_SIZE)", "WARP_SZ": "WARP_SIZE"}
SPECIAL_REGISTERS.update(
    (f"%{name}.{axis}", f"thread->{name}[{index}]")
    for name in ("tid", "ntid", "ctaid", "nctaid")
    for index, axis in enumerate("xyz")
)


def identifier(name: str) -> str:
    """A PTX name, made legal in C and distinct from the names that the translation uses."""
    return "ptx_" + name.replace("%", "r_").replace("$", "s_")


def integer_type(type: str) -> str:
    """The C integer with a PTX type's size and sign."""
    return ("s" if type[0] == "s" else "u") + str(max(width(type), 8))


def value_type(type: str) -> str:
    """The C type to compute in. 16-bit floats are widened, and rounded when they are stored."""
    if type in FLOATS:
        return "f32" if type == "f32" else "f64"
    return integer_type(type)


class Scope:
    """The names that are in sight, each with its C expression."""

    def __init__(self, outer: Scope | None = None) -> None:
        self.names: dict[str, str] = dict(outer.names if outer else SPECIAL_REGISTERS)

    def bits(self, operand: str) -> str:
        """A register or a constant, or the address of a variable."""
        if operand in self.names:
            return self.names[operand]
        if operand.startswith("!"):
            return "!" + self.bits(operand[1:])
        if re.fullmatch(r"0[fFdD][0-9a-fA-F]+", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        raise Unsupported(f"the operand {operand}")

    def read(self, operand: str, type: str) -> str:
        if type in FLOATS:
            return f"as_{type}({self.bits(operand)})"
        if type == "pred":
            return f"({self.bits(operand)} & 1)"
        return f"({integer_type(type)}){self.bits(operand)}"

    def write(self, operand: str, type: str, value: str) -> str:
        if type in FLOATS:
            value = f"bits_{type}({value})"
        elif type == "pred":
            value = f"({value}) & 1"
        return f"{self.bits(operand)} = {value};"
