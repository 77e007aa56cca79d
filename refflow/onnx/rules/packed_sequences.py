"""Packed sequences, whose lengths the file takes from an input.

The number of rows and of steps depends on the lengths' values, so each is a size of its own. The
variable of `batch_sizes` carries the sorted lengths as a note, for the functions that unpack.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from refflow.core.tensor import Tensor
from refflow.nn.utils import rnn as packing
from refflow.onnx.errors import InexpressibleError
from refflow.onnx.program import INT32, INT64, Var
from refflow.onnx.rules.recurrences import recurrence
from refflow.onnx.rules.table import op_rule
from refflow.ops.creation.from_data import as_tensor
from refflow.ops.nn import rnn

if TYPE_CHECKING:
    from refflow.onnx.tracer import Tracer


def _measured(tracer: Tracer, var: Var, name: str, value: int) -> Any:
    """Creates a size that the file reads from dim 0 of a variable."""
    size = tracer.sizes.new_size(f"{name}_{len(tracer.sizes.symbols)}", value)
    tracer.program.sizes.define(size, var, 0)
    return size


class _Layout:
    """Where the rows of packed data lie in a padded (steps, batch) grid."""

    def __init__(self, tracer: Tracer, lengths: Var, steps: int, rows: int) -> None:
        self.lengths, self.batch = lengths, lengths.shape[0]
        longest = lengths.reduce("ReduceMax", [0], keep=False)
        times = longest.like(0).apply("Range", longest, 1)
        self.steps = _measured(tracer, times, "steps", steps)
        is_filled = times.shaped([self.steps]).reshape([self.steps, 1]) < lengths
        self.is_filled = is_filled.shaped([self.steps, self.batch])
        (found,) = self.is_filled.reshape([self.steps * self.batch]).several("NonZero", [INT64])
        self.places = found.apply("Reshape", [-1])
        self.rows = _measured(tracer, self.places, "rows", rows)
        self.places.shaped([self.rows])

    def pack(self, padded: Var) -> Var:
        """Takes a tensor of shape (steps or more, batch, ...)."""
        steps, _, *features = padded.shape
        rows = padded.reshape([steps * self.batch, *features])
        return rows.apply("Gather", self.places).shaped([self.rows, *features])

    def pad(self, data: Var, steps: Any, value: float) -> Var:
        features = data.shape[1:]
        grid = data.program.full((steps * self.batch, *features), value, data.dtype)
        filled = grid.apply("ScatterND", self.places.reshape([self.rows, 1]), data)
        return filled.shaped(grid.shape).reshape([steps, self.batch, *features])


def _layout_of(tracer: Tracer, batch_sizes: Tensor) -> _Layout | None:
    with tracer.suspended():
        return tracer.memory.read(batch_sizes).notes.get("packed")


@op_rule(packing.pack_padded_sequence)
def _pack(
    tracer: Tracer,
    input: Tensor,
    lengths: Any,
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> Any:
    lengths = as_tensor(lengths).long()
    plain = tracer.run_plainly(
        packing.pack_padded_sequence, input, lengths, batch_first, enforce_sorted
    )
    x, order = input.transpose(0, 1) if batch_first else input, None
    assert x.shape[1] == lengths.shape[0]
    if not enforce_sorted:
        lengths, order = lengths.sort(descending=True, stable=True)
        x = x.index_select(1, order)
    with tracer.suspended():
        counts = tracer.memory.read(lengths)
        layout = _Layout(tracer, counts, len(plain.batch_sizes), len(plain.data))
        sizes = layout.is_filled.cast(INT64).reduce("ReduceSum", [1], keep=False)
        sizes.notes["packed"] = layout
        data = tracer.adopt(plain.data, layout.pack(tracer.memory.read(x)))
        batch_sizes = tracer.adopt(plain.batch_sizes, sizes)
    return packing.PackedSequence(data, batch_sizes, order)


@op_rule(packing.pad_packed_sequence)
def _pad(
    tracer: Tracer,
    sequence: packing.PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: Any = None,
) -> Any:
    data, batch_sizes, _, order = sequence
    if (layout := _layout_of(tracer, batch_sizes)) is None:
        return NotImplemented
    in_order = packing.PackedSequence(data, batch_sizes)
    padded, lengths = tracer.run_plainly(
        packing.pad_packed_sequence, in_order, False, padding_value, total_length
    )
    with tracer.suspended():
        steps = layout.steps if total_length is None else total_length
        padded = tracer.adopt(padded, layout.pad(tracer.memory.read(data), steps, padding_value))
        lengths = tracer.adopt(lengths, layout.lengths)
    if order is not None:
        padded, lengths = padded.index_select(1, order), lengths[order]
    return padded.transpose(0, 1) if batch_first else padded, lengths


@op_rule(rnn.packed_batch_size)
def _batch_size(tracer: Tracer, batch_sizes: Tensor) -> Any:
    layout = _layout_of(tracer, batch_sizes)
    return NotImplemented if layout is None else layout.batch


@op_rule(rnn.run_packed)
def _run_packed(
    tracer: Tracer,
    layer: rnn._Layer,
    x: Tensor,
    state: Sequence[Tensor],
    reverse: bool,
    batch_sizes: Tensor,
) -> Any:
    if (layout := _layout_of(tracer, batch_sizes)) is None:
        return NotImplemented
    plain = tracer.run_plainly(rnn.run_packed, layer, x, state, reverse, batch_sizes)
    with tracer.suspended():
        data, *first = map(tracer.memory.read, (x, *state))
        weights: list[Any] = [x if x is None else tracer.memory.read(x) for x in layer[1:]]
        padded, lengths = layout.pad(data, layout.steps, 0), layout.lengths.cast(INT32)
        try:
            outputs, *last = recurrence(layer.mode, padded, first, weights, lengths, reverse)
            variables = [layout.pack(outputs), *last]
        except InexpressibleError as reason:
            shapes = [(layout.rows, plain[0].shape[1]), *(each.shape for each in first)]
            variables = [
                tracer.program.failure(str(reason), data.dtype).shaped(each) for each in shapes
            ]
        return list(map(tracer.adopt, plain, variables))
