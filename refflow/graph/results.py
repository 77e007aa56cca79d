"""The tensors that a replay hands out, made from its inputs and its new storages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage
from refflow.core.tensor.tensor import wrap
from refflow.graph.nodes import Buffer, Value


class Result(NamedTuple):
    is_new: bool  # else it is a view of an input
    position: int  # among the graph's outputs, or its inputs
    offset: int
    meta: TensorMeta


def results_of(
    values: Sequence[Value], inputs: list[Buffer], outputs: list[Buffer]
) -> list[Result]:
    """Adds to `outputs` each buffer of the values that is no input."""
    given = {buffer: at for at, buffer in enumerate(inputs)}
    outputs += dict.fromkeys(x.buffer for x in values if x.buffer not in {*given, *outputs})
    made = {buffer: at for at, buffer in enumerate(outputs)}
    return [
        Result(buffer in made, made.get(buffer, given.get(buffer, 0)), offset, meta)
        for buffer, offset, meta in values
    ]


def tensors_of(
    results: Sequence[Result], inputs: Sequence[Tensor], storages: Sequence[Storage]
) -> list[Tensor]:
    return [
        wrap(storages[at], offset, meta) if is_new else _alias(inputs[at], offset, meta)
        for is_new, at, offset, meta in results
    ]


def _alias(x: Tensor, shift: int, meta: TensorMeta) -> Tensor:
    alias = x._alias()
    alias._offset, alias._meta = x._offset + shift, meta
    return alias
