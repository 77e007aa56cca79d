"""Records the primitives that an op calls for logical tensors, before any rank computes.

An op's body knows nothing about shards. It runs here on tracers, which have the logical layout but
no memory, under a primitive mode that records each call. If the body needs more than layouts,
tracing stops before anything has been sent, drawn or written, and `fallback.py` runs the op.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from refflow.core.autograd.view_history import NOWHERE
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive_modes import TransformMode
from refflow.core.tensor import Tensor
from refflow.core.tensor.base import new_uninitialised, wrap
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage
from refflow.core.trees import replace_tensors, tensors_in


class _NeedsValues(BaseException):
    """The body has asked a tracer for more than its layout."""


def _needs_values(*args: object) -> NoReturn:
    raise _NeedsValues


class Tracer(Tensor):
    """Stands for a logical tensor. `register` is its number in the trace."""

    register: int

    # Every access to values, addresses or autograd history goes through one of these.
    item = _numbers = numpy = data_ptr = storage_offset = _needs_values  # type: ignore[assignment]
    _set_requires_grad = _attach = _needs_values  # type: ignore[assignment]
    data = grad = grad_fn = _version = property(_needs_values, _needs_values)


class _NoMemory(Storage):
    host_bytes = to_host = adopt = _needs_values  # type: ignore[assignment]


class Instruction(NamedTuple):
    call: Call
    operands: list[int]
    results: list[int]
    target: int | None  # The register that is written to in place, if any.


class Trace(TransformMode):
    """The primitive calls that a body has made, on numbered registers. The inputs come first."""

    def __init__(self) -> None:
        self.constants: dict[int, Tensor] = {}  # Tensors that the body made from Python data.
        self.instructions: list[Instruction] = []
        self.inputs = self.registers = 0
        self.returned: Any = None
        self.outputs: list[int] = []  # The registers of the tensors in `returned`.

    def tracer(self, meta: TensorMeta, requires_grad: bool = False) -> Tracer:
        tracer: Tracer = new_uninitialised(Tracer)
        tracer._become(wrap(_NoMemory(0), 0, meta))
        tracer._edge = NOWHERE if requires_grad else None
        tracer.register, self.registers = self.registers, self.registers + 1
        return tracer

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
        """Returns the register of the tensor that owns the memory which this register views."""
        for call, operands, results, _ in reversed(self.instructions):
            if register in results and call.primitive.is_view:
                register = operands[0]
        return register


def trace(
    body: Callable[..., Any], args: Any, kwargs: Any, logical: Sequence[tuple[TensorMeta, bool]]
) -> Trace | None:
    """Traces `body`. `logical` has the layout and `requires_grad` of each tensor argument.

    Returns None if the body depends on more than that, or if it changes the layout of an argument.
    """
    recorded = Trace()
    inputs = [recorded.tracer(*each) for each in logical]
    recorded.inputs = len(inputs)
    args, kwargs = replace_tensors((args, kwargs), inputs)
    try:
        with recorded:
            recorded.returned = body(*args, **kwargs)
    except _NeedsValues:
        return None
    outputs = tensors_in(recorded.returned)
    is_unchanged = all(x._desc is each[0] for x, each in zip(inputs, logical, strict=True))
    if not is_unchanged or not all(isinstance(output, Tracer) for output in outputs):
        return None
    recorded.outputs = [output.register for output in outputs]
    return recorded
