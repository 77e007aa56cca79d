"""Finds the primitives that an op would call on whole tensors, before any rank computes.

An op's body knows nothing of pieces. It runs on tracers, which have a whole layout and no memory,
under a primitive mode that writes each call down. A body that needs more than layouts gives up
before anything has been sent, drawn or written, and `gathering.py` then runs it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from refflow.core.call import Call
from refflow.core.history import NOWHERE
from refflow.core.layout import Layout
from refflow.core.primitive import Kind
from refflow.core.primitive_modes import TransformMode
from refflow.core.storage import Storage
from refflow.core.tensor import Tensor
from refflow.core.tensor_base import blank, wrap
from refflow.core.trees import replace_tensors, tensors_in


class _NeedsValues(BaseException):
    """A body has reached for more of a tensor than its layout."""


def _give_up(*args: object) -> NoReturn:
    raise _NeedsValues


class Tracer(Tensor):
    """Stands for a whole tensor. `register` is its number in the trace."""

    register: int

    # Whatever reads values, addresses or history comes down to one of these.
    item = _numbers = numpy = data_ptr = storage_offset = _give_up  # type: ignore[assignment]
    _set_requires_grad = _attach = _give_up  # type: ignore[assignment]
    data = grad = grad_fn = _version = property(_give_up, _give_up)


class _NoMemory(Storage):
    host_bytes = to_host = adopt = _give_up  # type: ignore[assignment]


class Instruction(NamedTuple):
    call: Call
    operands: list[int]
    results: list[int]
    target: int | None  # the register that is written to, if any


class Trace(TransformMode):
    """The calls that a body has made, over numbered registers. The inputs come first."""

    def __init__(self) -> None:
        self.constants: dict[int, Tensor] = {}  # the tensors that the body made from Python data
        self.instructions: list[Instruction] = []
        self.inputs = self.registers = 0
        self.returned: Any = None
        self.outputs: list[int] = []  # the registers of the tensors in `returned`

    def tracer(self, layout: Layout, requires_grad: bool = False) -> Tracer:
        made: Tracer = blank(Tracer)
        made._become(wrap(_NoMemory(0), 0, layout))
        made._edge = NOWHERE if requires_grad else None
        made.register, self.registers = self.registers, self.registers + 1
        return made

    def register_of(self, tensor: Tensor) -> int:
        if isinstance(tensor, Tracer):
            return tensor.register
        self.constants[self.registers] = tensor
        self.registers += 1
        return self.registers - 1

    def bind(self, call: Call, operands: Sequence[Tensor], out: Tensor | None) -> Sequence[Tensor]:
        sources = [self.register_of(operand) for operand in operands]
        if out is not None:
            self.instructions.append(Instruction(call, sources, [], self.register_of(out)))
            return [out]
        is_recorded = any(x.requires_grad for x in operands) and bool(
            call.primitive.rules.functions
        )
        results = [self.tracer(x, is_recorded and x.dtype.is_inexact) for x in call.results]
        self.instructions.append(Instruction(call, sources, [x.register for x in results], None))
        return results

    def root(self, register: int) -> int:
        """The register of the tensor whose memory is seen through this one."""
        for call, operands, results, _ in reversed(self.instructions):
            if register in results and call.primitive.kind is Kind.VIEW:
                register = operands[0]
        return register


def trace(
    body: Callable[..., Any], args: Any, kwargs: Any, wholes: Sequence[tuple[Layout, bool]]
) -> Trace | None:
    """`wholes` has the layout and `requires_grad` of each tensor among the arguments.

    Returns None if the body depends on more than that, or changes an argument's layout.
    """
    found = Trace()
    inputs = [found.tracer(*whole) for whole in wholes]
    found.inputs = len(inputs)
    args, kwargs = replace_tensors((args, kwargs), inputs)
    try:
        with found:
            found.returned = body(*args, **kwargs)
    except _NeedsValues:
        return None
    outputs = tensors_in(found.returned)
    is_unchanged = all(x._layout is whole[0] for x, whole in zip(inputs, wholes, strict=True))
    if not is_unchanged or not all(isinstance(output, Tracer) for output in outputs):
        return None
    found.outputs = [output.register for output in outputs]
    return found
