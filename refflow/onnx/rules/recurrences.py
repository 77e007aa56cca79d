"""Recurrent layers. The primitives take inputs that are already projected, and ONNX's do not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.onnx.errors import InexpressibleError
from refflow.onnx.program import Var, concat
from refflow.onnx.rules.pointwise import exp, tanh
from refflow.onnx.rules.table import Context, rule
from refflow.onnx.sizes.expressions import is_at_least, maximum
from refflow.ops.nn import rnn_scans

# For each mode: the operator, our gates in the order in which ONNX has them, and its attributes.
_OPERATORS: dict[str, tuple[str, list[int], dict[str, Any]]] = {
    "RNN_TANH": ("RNN", [0], {"activations": ["Tanh"]}),
    "RNN_RELU": ("RNN", [0], {"activations": ["Relu"]}),
    "GRU": ("GRU", [1, 0, 2], {"linear_before_reset": 1}),
    "LSTM": ("LSTM", [0, 3, 1, 2], {}),
}


def recurrence(
    mode: str,
    x: Var,
    state: Sequence[Var],
    parameters: Sequence[Any],
    lengths: Var | None = None,
    reverse: bool = False,
) -> list[Var]:
    """Returns the output of every step, and then each part of the last state."""
    w_ih, w_hh, b_ih, b_hh, w_hr = parameters
    if w_hr is not None:
        raise InexpressibleError("ONNX's LSTM has no proj_size")
    (kind, gates, options), (total, width) = _OPERATORS[mode], w_hh.shape

    def reordered(given: Var | None) -> Var:
        rows = given or x.program.full((total,), 0, w_hh.dtype)
        parts = [rows.slice({0: slice(gate * width, (gate + 1) * width)}) for gate in gates]
        return concat(parts, 0).reshape([1, *rows.shape])

    biases = concat([reordered(b_ih), reordered(b_hh)], 1)
    weights = reordered(_not_empty(w_ih)), reordered(w_hh), biases
    first = [_not_empty(part.reshape([1, *part.shape])) for part in state]
    options = options | {"hidden_size": width} | ({"direction": "reverse"} if reverse else {})
    padded, (steps, batch, _) = _not_empty(x), x.shape
    outputs, *last = padded.several(
        kind, [x.dtype] * (1 + len(state)), *weights, lengths, *first, **options
    )
    rows = padded.shape[1], width
    outputs = outputs.shaped([padded.shape[0], 1, *rows]).reshape([padded.shape[0], *rows])
    last = [part.shaped([1, *rows]).reshape(rows) for part in last]
    if padded is x:
        return [outputs, *last]
    outputs = outputs.slice({0: slice(steps), 1: slice(batch)}, [steps, batch, width])
    return [outputs, *(part.slice({0: slice(batch)}, [batch, width]) for part in last)]


def _not_empty(x: Var) -> Var:
    """Pads a dim that is empty with a zero, since ONNX Runtime would abort the process on it."""
    return x.pad([0] * x.ndim, [0 if is_at_least(n, 1) else maximum(1 - n, 0) for n in x.shape])


def _scan(
    mode: str,
    projected: Var,
    state: Sequence[Var],
    weight: Var,
    bias: Var | None = None,
    projection: Var | None = None,
) -> list[Var]:
    """Recovers the inputs from before their projection, if a `linear` made them."""
    identity = projected.program.constant(np.eye(weight.shape[0], dtype=weight.dtype))
    x, w_ih, b_ih = projected.notes.get("linear", (projected, identity, None))
    return recurrence(mode, x, state, (w_ih, weight, b_ih, bias, projection))


def _gates(ctx: Context) -> Var:
    return ctx.program.failure("ONNX does not yield a recurrence's gates", ctx.dtype)


@rule(rnn_scans.rnn_scan)
def _rnn_scan(ctx: Context, x: Var, h: Var, weight: Var, *, relu: bool) -> Var:
    return _scan("RNN_RELU" if relu else "RNN_TANH", x, [h], weight)[0]


@rule(rnn_scans.gru_scan)
def _gru_scan(ctx: Context, x: Var, h: Var, weight: Var, bias: Var | None) -> tuple[Var, Var]:
    return _scan("GRU", x, [h], weight, bias)[0], _gates(ctx)


@rule(rnn_scans.lstm_scan)
def _lstm_scan(
    ctx: Context, x: Var, h: Var, c: Var, weight: Var, projection: Var | None
) -> tuple[Var, Var, Var]:
    if x.shape[0] == 1 and projection is None:  # The operator's gates are inexact near 0.
        gates, width = (x + h @ weight.mT).shaped(x.shape), h.shape[-1]
        i, f, g, o = (gates.slice({2: slice(at * width, (at + 1) * width)}) for at in range(4))
        cell = c / (exp(-f) + 1) + tanh(g) / (exp(-i) + 1)
        return tanh(cell) / (exp(-o) + 1), cell, _gates(ctx)
    outputs, _, last_cell = _scan("LSTM", x, [h, c], weight, None, projection)
    cells = ctx.program.failure("ONNX's LSTM yields only its last step's cell state", ctx.dtype)
    cells.notes["last step"] = last_cell
    return outputs, cells, _gates(ctx)
