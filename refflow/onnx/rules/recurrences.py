"""Recurrent layers. The primitives take inputs that are projected already, and ONNX's do not."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.onnx.errors import InexpressibleError
from refflow.onnx.program import Wire, concat
from refflow.onnx.rules.table import LastStep, Site, rule
from refflow.ops.nn import rnn_scans


def _scan(
    kind: str,
    gates: Sequence[int],
    projected: Wire,
    state: Sequence[Wire],
    weight: Wire,
    bias: Wire | None,
    **options: Any,
) -> list[Wire]:
    """Every step's output, then the last state. `gates` lists ours in the order of ONNX's."""
    program, (total, width) = projected.program, weight.shape
    identity = projected, program.constant(np.eye(total, dtype=weight.dtype)), None
    x, input_weight, input_bias = projected.notes.get("linear", identity)

    def reordered(given: Wire | None) -> Wire:
        rows = given or program.full((total,), 0, weight.dtype)
        parts = [rows.slice({0: range(gate * width, (gate + 1) * width)}) for gate in gates]
        return concat(parts, 0).reshape([1, *rows.shape])

    weights = reordered(input_weight), reordered(weight)
    biases = concat([reordered(input_bias), reordered(bias)], 1)
    first = [part.reshape([1, *part.shape]) for part in state]
    dtypes = [x.dtype] * (1 + len(state))
    found: list[Wire] = x.several(
        kind, dtypes, *weights, biases, None, *first, hidden_size=width, **options
    )
    found[0].shaped([x.shape[0], 1, x.shape[1], width])
    return found


def _gates(site: Site) -> Wire:
    return site.program.failure("ONNX does not yield a recurrence's gates", site.dtype)


@rule(rnn_scans.rnn_scan)
def _rnn_scan(site: Site, x: Wire, h: Wire, weight: Wire, *, relu: bool) -> Wire:
    return _scan("RNN", [0], x, [h], weight, None, activations=["Relu" if relu else "Tanh"])[0]


@rule(rnn_scans.gru_scan)
def _gru_scan(site: Site, x: Wire, h: Wire, weight: Wire, bias: Wire | None) -> tuple[Wire, Wire]:
    return _scan("GRU", [1, 0, 2], x, [h], weight, bias, linear_before_reset=1)[0], _gates(site)


@rule(rnn_scans.lstm_scan)
def _lstm_scan(
    site: Site, x: Wire, h: Wire, c: Wire, weight: Wire, projection: Wire | None
) -> tuple[Wire, LastStep, Wire]:
    if projection is not None:
        raise InexpressibleError("ONNX's LSTM has no proj_size")
    outputs, _, cell = _scan("LSTM", [0, 3, 1, 2], x, [h, c], weight, None)
    return outputs, LastStep(cell), _gates(site)
