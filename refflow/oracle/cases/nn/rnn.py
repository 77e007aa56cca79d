"""Cases for recurrent networks and their cells."""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Case, Input, call
from refflow.oracle.cases.inputs import Draw, index
from refflow.oracle.cases.rules import Cases, cases, invalid, varied, with_gradients

_DTYPES = ("float32", "float64")
_FEATURES, _WIDTH = 2, 3


def _weights(
    draw: Draw, op: str, features: int, bias: bool = True, out: int = _WIDTH
) -> list[Input]:
    rows = _WIDTH * {"lstm": 4, "gru": 3}.get(op.partition("_")[0], 1)
    biases = [draw(rows), draw(rows)] if bias else []
    projection = [draw(out, _WIDTH)] if out != _WIDTH else []
    return [draw(rows, features), draw(rows, out), *biases, *projection]


def _state(draw: Draw, op: str, *shape: int, out: int = _WIDTH) -> Any:
    h = draw(*shape, out)
    return [h, draw(*shape, _WIDTH)] if op.startswith("lstm") else h


@cases("rnn_tanh_cell rnn_relu_cell gru_cell lstm_cell")
def _cell(draw: Draw, op: str) -> Cases:
    def of(draw: Draw, batch: int = 2, bias: bool = True) -> Case:
        weights = _weights(draw, op, _FEATURES, bias)
        return call(draw(batch, _FEATURES), _state(draw, op, batch), *weights)

    yield from varied(draw, of, _DTYPES)
    yield from with_gradients("options", draw, lambda d: [of(d, bias=False), of(d, 1), of(d, 0)])
    x, state, *weights = of(draw).args
    yield from invalid(
        call(draw(2, 5), state, *weights),
        call(x, _state(draw, op, 4), *weights),
        call(draw.but("float64")(2, _FEATURES), state, *weights),
    )


@cases("rnn_tanh rnn_relu gru lstm")
def _sequence(draw: Draw, op: str) -> Cases:
    def of(
        draw: Draw,
        layers: int = 1,
        ways: int = 1,
        form: str = "",
        bias: bool = True,
        out: int = _WIDTH,
    ) -> Case:
        widths = [_FEATURES] * ways + [out * ways] * ways * (layers - 1)
        params = [each for width in widths for each in _weights(draw, op, width, bias, out)]
        rest = (
            _state(draw, op, layers * ways, 2, out=out),
            params,
            bias,
            layers,
            0.0,
            True,
            ways > 1,
        )
        if form == "packed":
            return call(draw(4, _FEATURES), index(2, 1, 1), *rest)
        shape = (2, 3) if form == "batch first" else (3, 2)
        return call(draw(*shape, _FEATURES), *rest, form == "batch first")

    def options(d: Draw) -> list[Case]:
        projected = [of(d, 2, 2, out=2), of(d, form="packed", out=2)] if op == "lstm" else []
        forms = [of(d, 1, 2, form) for form in ("", "batch first", "packed")]
        return [of(d, bias=False), of(d, 2), *forms, *projected]

    yield from varied(draw, of, _DTYPES)
    yield from with_gradients("options", draw, options)
    yield from invalid(call(draw(0, 2, _FEATURES), *of(draw.but("float32")).args[1:]))
