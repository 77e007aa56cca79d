"""Parsing PTX into functions, variables and instructions."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple


class Unsupported(Exception):
    """The stand-in does not know what this means, and never guesses."""


class Variable(NamedTuple):
    space: str  # param, local, shared, global or const
    type: str
    name: str
    count: int  # 0 for dynamic shared memory
    values: list[str]

    @property
    def size(self) -> int:
        return self.count * width(self.type) // 8


class Registers(NamedTuple):
    type: str
    names: list[str]


class Label(NamedTuple):
    name: str


class Instruction(NamedTuple):
    """`@!p add.rn.f32 d, a, b` has guard `!p`, opcode `add`, modifier `rn` and type `f32`."""

    text: str
    guard: str | None
    opcode: str
    modifiers: list[str]
    types: list[str]
    operands: list[str]


class Block(NamedTuple):
    statements: list[Variable | Registers | Label | Instruction | Block]

    def walk(self) -> Iterator[Variable | Registers | Label | Instruction]:
        for statement in self.statements:
            if isinstance(statement, Block):
                yield from statement.walk()
            else:
                yield statement


class Function(NamedTuple):
    name: str
    is_kernel: bool
    parameters: list[Variable]  # a result, if there is one, comes first
    body: Block


class Module(NamedTuple):
    variables: list[Variable]
    functions: list[Function]


IGNORED = re.compile(
    r"""//.*
    | ^\s*\.(version|target|address_size|loc|file|maxntid|minnctapersm|maxnreg)\b.*
    | \.section[^}]*\}
    | \.pragma[^;]*;""",
    re.MULTILINE | re.VERBOSE,
)
PIECE = re.compile(
    r"""(\.\w+\s+)? \.(?P<kind>entry|func) \s* (\((?P<result>[^)]*)\))? \s* (?P<name>[\w$]+) \s*
        (\((?P<parameters>[^)]*)\))? \s* (?P<ending>[{;])
    | (?P<brace>[{}])
    | (?P<label>[\w$]+):(?!:)
    | (?P<statement>[^\s;][^;]*);""",
    re.VERBOSE,
)
VARIABLE = re.compile(
    r"""(\.(extern|visible|weak)\s+)? \.(?P<space>param|local|shared|global|const) \s+
    (\.align\s+\d+\s+)? \.(?P<type>\w+) \s+ (\.ptr\s+(\.\w+\s+)*\d+\s+)? (?P<name>[\w$]+)
    (\[(?P<count>\d*)\])? (\s*=\s*(?P<values>.*))?""",
    re.DOTALL | re.VERBOSE,
)
REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
INSTRUCTION = re.compile(r"(?:@(\S+)\s+)?([a-z][\w.:]*)\s*(.*)", re.DOTALL)
TYPE = re.compile(r"pred|b?f16(x2)?|f32|f64|[bsu](8|16|32|64)")


def width(type: str) -> int:
    """A type's size in bits."""
    if not TYPE.fullmatch(type):
        raise Unsupported(f"the type .{type}")
    return 1 if type == "pred" else 32 if "x2" in type else int(type.lstrip("bfsu"))


def split(operands: str) -> list[str]:
    """Split at the commas that are not inside braces or parentheses."""
    parts = re.findall(r"\s*\{[^}]*\}|\s*\([^)]*\)|[^,]+", operands.strip())
    return [part.strip() for part in parts]


def members(operand: str) -> list[str]:
    """The parts of `{a, b}` or `(a, b)`. A plain operand is its own only part."""
    return split(operand.strip("{()}"))


def parse(ptx: str) -> Module:
    if not re.search(r"^\.target sm_90a?\b", ptx, re.MULTILINE):
        raise Unsupported("a cubin for another architecture than sm_90")
    module = Module([], [])
    pieces = PIECE.finditer(IGNORED.sub("", ptx))
    for piece in pieces:
        if piece["statement"]:
            module.variables.append(parse_variable(piece["statement"]))
        elif piece["ending"] == "{":
            declared = split(piece["result"] or "") + split(piece["parameters"] or "")
            parameters = [parse_variable(text) for text in declared]
            is_kernel = piece["kind"] == "entry"
            body = parse_block(pieces)
            module.functions.append(Function(piece["name"], is_kernel, parameters, body))
    return module


def parse_block(pieces: Iterator[re.Match[str]]) -> Block:
    """Take pieces up to the brace that closes the block."""
    block = Block([])
    for piece in pieces:
        if piece["brace"] == "}":
            break
        if piece["brace"]:
            block.statements.append(parse_block(pieces))
        elif piece["label"]:
            block.statements.append(Label(piece["label"]))
        else:
            block.statements.append(parse_statement(piece["statement"].strip()))
    return block


def parse_statement(text: str) -> Variable | Registers | Instruction:
    if match := INSTRUCTION.fullmatch(text):
        guard, name, operands = match.groups()
        opcode, *suffixes = name.split(".")
        types = [suffix for suffix in suffixes if TYPE.fullmatch(suffix)]
        modifiers = [suffix for suffix in suffixes if suffix not in types]
        return Instruction(" ".join(text.split()), guard, opcode, modifiers, types, split(operands))
    if match := REGISTERS.fullmatch(text):
        names = []
        for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", match[2]):
            names += [f"{name}{i}" for i in range(int(count))] if count else [name]
        return Registers(match[1], names)
    return parse_variable(text)


def parse_variable(text: str) -> Variable:
    match = VARIABLE.fullmatch(text.strip())
    if not match:
        raise Unsupported(text)
    count = 1 if match["count"] is None else int(match["count"] or 0)
    values = members(match["values"] or "")
    return Variable(match["space"], match["type"], match["name"], count, values)
