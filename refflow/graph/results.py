"""The tensors that a replay hands out, made from its inputs and its new storages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from refflow.core.layout import Layout
from refflow.core.storage import Storage
from refflow.core.tensor import Tensor, wrap
from refflow.graph.nodes import Buffer, Value


class Result(NamedTuple):
    is_new: bool  # else it is a view of an input
    position: int  # among the graph's outputs, or its inputs
    offset: int
    layout: Layout


def results_of(
    values: Sequence[Value], inputs: list[Buffer], outputs: list[Buffer]
) -> list[Result]:
    """Adds to `outputs` each buffer of the values that is no input."""
    given = {buffer: at for at, buffer in enumerate(inputs)}
    outputs += dict.fromkeys(x.buffer for x in values if x.buffer not in {*given, *outputs})
    made = {buffer: at for at, buffer in enumerate(outputs)}
    return [
        Result(buffer in made, made.get(buffer, given.get(buffer, 0)), offset, layout)
        for buffer, offset, layout in values
    ]


def tensors_of(
    results: Sequence[Result], inputs: Sequence[Tensor], storages: Sequence[Storage]
) -> list[Tensor]:
    return [
        wrap(storages[at], offset, layout) if is_new else _alias(inputs[at], offset, layout)
        for is_new, at, offset, layout in results
    ]


def _alias(x: Tensor, shift: int, layout: Layout) -> Tensor:
    alias = x._alias()
    alias._offset, alias._layout = x._offset + shift, layout
    return alias
