"""A parsed module as one C file: a function for each of its functions, and a table of kernels."""

from __future__ import annotations

from . import arithmetic, memory  # noqa: F401 (they fill the table of instructions)
from .control import WAITING_OPCODES
from .instructions import translate_instruction
from .operands import Scope, identifier, integer_type
from .ptx import Block, Function, Instruction, Label, Module, Registers, Unsupported, Variable

ALIGNMENT = 16  # enough for the widest access


def translate(module: Module) -> str:
    scope = Scope()
    helpers = [function for function in module.functions if not function.is_kernel]
    shared_bytes = place_shared(module.variables, scope, 0)
    lines = ['#include "device.h"']
    lines += [declare(variable, scope, "static") for variable in module.variables]
    for helper in helpers:
        scope.names[helper.name] = identifier(helper.name)
        lines.append(signature(helper) + ";")

    table = []
    for function in module.functions:
        own = Scope(scope)
        variables = [item for item in function.body.walk() if isinstance(item, Variable)]
        own_shared_bytes = place_shared(variables, own, shared_bytes)
        if function.is_kernel:
            name = identifier(function.name)
            waits = int(any(map(may_wait, [function, *helpers])))
            size = function.parameters[0].size if len(function.parameters) == 1 else 0
            numbers = f"{own_shared_bytes}, {waits}, {size}"
            table.append(f'{{"{function.name}", bind_{name}, {name}, {numbers}}},')
        elif own_shared_bytes > shared_bytes:
            raise Unsupported(f"shared memory declared inside {function.name}, which is no kernel")
        lines += translate_function(function, own)
    return "\n".join([*lines, "const Kernel standin_kernels[] = {", *table, "{0}};"])


def may_wait(function: Function) -> bool:
    instructions = (item for item in function.body.walk() if isinstance(item, Instruction))
    return any(instruction.opcode in WAITING_OPCODES for instruction in instructions)


def place_shared(variables: list[Variable], scope: Scope, offset: int) -> int:
    """Give offsets to the shared variables, and return where they end. The dynamic ones follow."""
    for variable in variables:
        if variable.space == "shared" and variable.count:
            scope.names[variable.name] = f"{offset}ull"
            offset += -(-variable.size // ALIGNMENT) * ALIGNMENT
        elif variable.space == "shared":
            scope.names[variable.name] = "standin_kernel->static_shared_bytes"
    return offset


def declare(variable: Variable, scope: Scope, storage_class: str = "") -> str:
    if variable.space == "shared":
        return ""
    name = address_by_name(variable, scope)
    array = f"_Alignas({ALIGNMENT}) {integer_type(variable.type)} {name}[{variable.count}]"
    values = f" = {{{', '.join(map(scope.bits, variable.values))}}}" if variable.values else ""
    return f"{storage_class} {array}{values};"


def address_by_name(variable: Variable, scope: Scope) -> str:
    """Make the variable's name stand for its address, as it does in PTX. Returns its name in C."""
    name = identifier(variable.name)
    scope.names[variable.name] = f"(DIRECT + (u64){name})"
    return name


def signature(function: Function) -> str:
    """A kernel finds its parameters in static variables. Other functions are given pointers."""
    parameters = [] if function.is_kernel else function.parameters
    pointers = ", ".join(f"void *{identifier(parameter.name)}" for parameter in parameters)
    return f"static void {identifier(function.name)}({pointers or 'void'})"


def translate_function(function: Function, scope: Scope) -> list[str]:
    lines = []
    if function.is_kernel:
        lines += [declare(parameter, scope, "static") for parameter in function.parameters]
        lines.append(f"static void bind_{identifier(function.name)}(void **arguments) {{")
        for index, parameter in enumerate(function.parameters):
            name = identifier(parameter.name)
            lines.append(f"__builtin_memcpy({name}, arguments[{index}], {parameter.size});")
        lines.append("}")
    else:
        for parameter in function.parameters:
            address_by_name(parameter, scope)
    lines += [signature(function) + " {", "const Thread *thread = standin_thread;", "u8 carry = 0;"]
    return [*lines, *translate_block(function.body, scope), "}"]


def translate_block(block: Block, outer: Scope) -> list[str]:
    scope = Scope(outer)
    labels = [identifier(item.name) for item in block.statements if isinstance(item, Label)]
    lines = ["{", *(f"__label__ {label};" for label in labels)]
    for statement in block.statements:
        if isinstance(statement, Instruction):
            lines.append(translate_instruction(statement, scope))
        elif isinstance(statement, Label):
            lines.append(f"{identifier(statement.name)}:;")
        elif isinstance(statement, Registers):
            scope.names.update((name, identifier(name)) for name in statement.names)
            bits = integer_type(statement.type).replace("s", "u")
            lines.append(f"{bits} {', '.join(map(identifier, statement.names))};")
        elif isinstance(statement, Variable):
            lines.append(declare(statement, scope))
        else:
            lines += translate_block(statement, scope)
    return [*lines, "}"]
