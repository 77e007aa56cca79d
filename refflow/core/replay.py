"""From the steps that a body asked for, the function that runs them again."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from refflow.core.signatures import substitute
from refflow.core.tensor import Tensor

if TYPE_CHECKING:
    from refflow.core.plan import Instruction, Plan, Trace

_LARGEST_CONSTANT = 1 << 14  # elements


class Traced(NamedTuple):
    trace: Trace
    inputs: int  # how many; they are in the first registers
    returned: Any
    kept: list[int]  # the registers of the tensors in `returned`


def replayer(traced: Traced, variables: Sequence[int] = ()) -> Plan:
    """It takes the inputs, then a tensor for each register in `variables`, which are constants."""
    trace, inputs, returned, kept = traced
    registers = [None if at in variables else each for at, each in enumerate(trace.registers)]
    instructions = _without_constants(traced, registers)
    is_tensor = isinstance(returned, Tensor)
    if is_tensor and (
        direct := _direct(instructions, [*range(inputs), *variables], kept[0], registers)
    ):
        return direct

    program = []
    last_uses = {r: at for at, each in enumerate(instructions) for r in each.operands}
    for at, (step, operands, results, in_place) in enumerate(instructions):
        dead = [r for r in operands if last_uses[r] == at and r not in kept]
        where = slice(results[0], results[-1] + 1) if step.several else results[0]
        program.append(
            (getattr(step, "write" if in_place else "run"), _getter(operands), where, dead)
        )
    spare, finish = registers[inputs:], _finisher(returned, kept)
    # A result that is a view of an intermediate, as that of `matmul` can be, aliases nothing.
    roots = [trace.root(r) for r in kept]
    pairs = zip(kept, roots, strict=True)
    private_views = [r for r, root in pairs if inputs <= root != r and roots.count(root) == 1]

    def replay(*tensors: Tensor) -> Any:
        held: list[Any] = [*tensors, *spare]
        if variables:
            held = [*tensors[:inputs], *spare]
            for register, tensor in zip(variables, tensors[inputs:], strict=True):
                held[register] = tensor
        for run, operands, where, dead in program:
            held[where] = run(*operands(held))
            for register in dead:
                held[register] = None
        for register in private_views:
            held[register]._forget_base()
        return finish(held)

    return replay


def _getter(registers: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(registers) > 1:
        return itemgetter(*registers)
    return itemgetter(slice(registers[0], registers[0] + 1) if registers else slice(0))


def _finisher(returned: Any, kept: list[int]) -> Callable[[list[Any]], Any]:
    """Puts what is in the registers into the shape that the body returned."""
    if isinstance(returned, Tensor):
        return itemgetter(kept[0])
    if type(returned) is list and all(x is None or isinstance(x, Tensor) for x in returned):
        places = iter(kept)
        slots = [None if x is None else next(places) for x in returned]
        return lambda held: [None if slot is None else held[slot] for slot in slots]
    take = _getter(kept)
    if isinstance(returned, tuple) and all(isinstance(x, Tensor) for x in returned):
        make = getattr(returned, "_make", tuple)
        return lambda held: make(take(held))
    return lambda held: substitute(returned, iter(take(held)))


def _direct(
    instructions: Sequence[Instruction], given: list[int], result: int, registers: list[Any]
) -> Plan | None:
    """Most plans have one step or none, and need no registers."""
    if not instructions and given == [result]:
        return lambda x: x
    if (
        len(instructions) != 1
        or instructions[0].step.several
        or instructions[0].results != [result]
    ):
        return None
    step, operands, _, in_place = instructions[0]
    run: Plan = getattr(step, "write" if in_place else "run")
    constants = [r for r in dict.fromkeys(operands) if r not in given]
    spare = [registers[r] for r in constants]
    places = [[*given, *constants].index(r) for r in operands]
    if places == list(range(len(given))):
        return run
    if len(given) == 1 and places == [0, 1]:  # a tensor and a number
        return lambda x: run(x, spare[0])
    if len(given) == 2 and places == [0, 0, 1]:  # as in `x += y`
        return lambda x, y: run(x, x, y)
    take = _getter(places)
    return lambda *tensors: run(*take([*tensors, *spare]))


def _without_constants(traced: Traced, registers: list[Any]) -> list[Instruction]:
    """Runs, once and for all, the steps that depend on no input: tables of weights, and masks."""
    trace = traced.trace
    exposed = list(traced.kept)  # what is handed out or written to must be new in each call
    for step, operands, _, in_place in trace.instructions:
        exposed += [operands[0]] if in_place else [operands[at] for at in step.call.updated]
    fresh = set(map(trace.root, exposed))
    rest = []
    for instruction in trace.instructions:
        step, operands, results, in_place = instruction
        if (
            step.is_repeatable
            and not in_place
            and all(registers[r] is not None for r in operands)
            and not any(trace.root(r) in fresh for r in results)
            and all(layout.numel <= _LARGEST_CONSTANT for layout in step.call.results)
        ):
            made = step.run(*[registers[r] for r in operands])
            registers[results[0] : results[-1] + 1] = made if step.several else [made]
        else:
            rest.append(instruction)
    return rest
