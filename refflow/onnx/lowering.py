"""From one capture, a program that is right for inputs of that capture's sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from refflow.graph.ir import Value
from refflow.onnx.capture import Capture, Step
from refflow.onnx.errors import InexpressibleError, Origin
from refflow.onnx.memory import Memory
from refflow.onnx.program import FAILURE, Program, Wire
from refflow.onnx.rules import RULES
from refflow.onnx.rules.table import LastStep, Site


class _Failure(NamedTuple):
    origin: Origin
    reason: str


def lower(captured: Capture, names: Sequence[str], opset: int) -> Program:
    program = Program(opset)
    memory = Memory(program, captured.parameters)
    for name, value in zip(names, captured.inputs, strict=True):
        memory.hold(value, program.input(name, value.meta.dtype.numpy, value.meta.shape))
    for step in captured.steps:
        node = step.node
        if step.origin is None:
            memory.copies[node.results[0].buffer] = node.operands[0].buffer
            continue
        program.origin = step.origin
        try:
            _lower(step, memory)
        except InexpressibleError as reason:
            cause = _failure_in(node.operands, memory) or _Failure(step.origin, str(reason))
            for value in node.writes:
                _spoil(value, memory, cause)
    program.origin = Origin()
    try:
        program.outputs = [memory.read(value) for value in captured.outputs]
    except InexpressibleError as reason:
        own = _Failure(Origin(), f"in an output, {reason}")
        origin, text = _failure_in(captured.outputs, memory) or own
        raise origin.error(text) from None
    program.prune()
    return program


def _lower(step: Step, memory: Memory) -> None:
    node, program = step.node, memory.program
    rule = RULES.get(node.primitive)
    if rule is None:
        if not all(value in step.known for value in node.results) or not node.is_pure:
            raise InexpressibleError(f"its primitive `{node.primitive.name}` has no form in ONNX")
        for value in node.results:
            memory.write(value, program.constant(step.known[value]))
        return
    if any(value.meta.dtype.is_complex for value in node.values):
        raise InexpressibleError("ONNX has no arithmetic on complex numbers")
    operands = [memory.read(value) for value in node.operands]
    for wire, value in zip(operands, node.operands, strict=True):
        wire.known = step.known.get(value)
    site = Site(program, node.call.results)
    made = rule(site, *node.call.group(operands), **node.call.attributes)
    results = made if isinstance(made, tuple) else (made,)
    for value, result in zip(node.writes, results, strict=True):
        if isinstance(result, LastStep):
            memory.hold(_last_step(value), result.wire)
        else:
            memory.write(value, _fitted(result, value))


def _fitted(result: Wire, value: Value) -> Wire:
    """A rule may leave the dtype wide. If it states a shape, that may lack or gain dims of 1."""
    result = result.cast(value.meta.dtype.numpy)
    return result if result._shape is None else result.reshape(value.meta.shape)


def _last_step(series: Value) -> Value:
    meta = series.meta
    offset = (meta.shape[0] - 1) * meta.strides[0] * meta.dtype.itemsize
    last = meta.restrided([1, *meta.shape[1:]], meta.strides)
    return Value(series.buffer, series.offset + offset, last)


def _spoil(value: Value, memory: Memory, cause: _Failure) -> None:
    """Whatever reads any part of this buffer from now on depends on a failure."""
    dtype = value.meta.dtype
    whole = value.meta.restrided([value.buffer.nbytes // dtype.itemsize], [1])
    memory.program.origin = cause.origin
    memory.hold(Value(value.buffer, 0, whole), memory.program.failure(cause.reason, dtype.numpy))


def _failure_in(values: Sequence[Value], memory: Memory) -> _Failure | None:
    """What cannot be read, as a complex tensor cannot, may come from an op that has failed."""
    for value in values:
        if (held := memory.held.get(value.buffer)) and held.wire.source.kind == FAILURE:
            return _Failure(held.wire.source.origin, held.wire.source.attributes["reason"])
    return None
