"""The loops over time of one recurrent layer in one direction, forwards and backwards.

`x` is (time, batch, gates * width), and holds the inputs after their projection and biases. Work
that does not depend on the previous step is done by ops, outside these loops.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from refflow.core.dispatch.primitive import Primitive, Rounding, primitive
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matmul import rows
from refflow.ops.rules.result_meta import contiguous_like
from refflow.ops.shape.joining import cat, stack

# Each backward loop is written once, for both arrays and tensors. On arrays it is a primitive's
# body. Under `create_graph` it runs on tensors, so that it can be differentiated again.
_IN_OPS = SimpleNamespace(
    concatenate=cat,
    stack=stack,
    split=lambda x, count, dim: x.tensor_split(count, dim),
    tanh=lambda x: x.tanh(),
    where=lambda condition, x, other: x.where(condition, other),
)


def _run_backward(
    loop: Callable[..., Any],
    kernel: Primitive,
    shapes: Sequence[Any],
    *operands: Any,
    **options: Any,
) -> Any:
    if is_grad_enabled():
        return loop(_IN_OPS, *operands, **options)
    return kernel.several(
        [contiguous_like(operands[0], shape) for shape in shapes], *operands, **options
    )


def _reversed_steps(*series: Any) -> list[Any]:
    return list(zip(*series, strict=True))[::-1]


def _stacked(lib: Any, steps: Sequence[Sequence[Any]]) -> tuple[Any, ...]:
    return tuple(lib.stack(series) for series in zip(*steps, strict=True))


def _weight_gradient(grad: Tensor, first: Tensor, hs: Tensor) -> Tensor:
    """Sums the weight's gradient over time.

    At each step the weight multiplied the previous state.
    """
    return rows(grad).mT @ rows(cat([first[None], hs[:-1]]))


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


# Elman's network


def _rnn_gradients(grad: Tensor, h: Tensor, weight: Tensor, result: Tensor, relu: bool) -> Any:
    slopes = result.sign().masked_fill(result.isnan(), 1) if relu else 1 - result * result
    (dx,) = _run_backward(
        _rnn_backward_loop, rnn_scan_backward, [grad.shape], grad, slopes, weight, relu=relu
    )
    return dx, dx[0] @ weight, _weight_gradient(dx, h, result)


@primitive(Rounding.REDUCTION, gradients=_rnn_gradients)
def rnn_scan(x: Array, h: Array, weight: Array, *, relu: bool) -> Array:
    hs = []
    for x_t in x:
        total = x_t + h @ weight.T
        hs.append(h := np.maximum(total, 0) if relu else np.tanh(total))
    return np.stack(hs)


def _rnn_backward_loop(
    lib: Any, grad: Any, slopes: Any, weight: Any, relu: bool
) -> tuple[Any, ...]:
    dh, steps = 0, []
    for from_output, slope in _reversed_steps(grad, slopes):
        dh = dh + from_output
        dx = (lib.where(slope != 0, dh, 0) if relu else dh) * slope
        dh = dx @ weight
        steps.append((dx,))
    return _stacked(lib, steps[::-1])


@primitive(Rounding.REDUCTION)
def rnn_scan_backward(grad: Array, slopes: Array, weight: Array, *, relu: bool) -> Any:
    return _rnn_backward_loop(np, grad, slopes, weight, relu)[0]


# The gated recurrent unit


def _gru_gradients(
    grads: list[Tensor], h: Tensor, weight: Tensor, results: list[Tensor]
) -> tuple[Tensor, ...]:
    shape = (*results[0].shape[:2], weight.shape[0])
    shapes = [shape, shape, h.shape]
    dx, dw, dh = _run_backward(
        _gru_backward_loop, gru_scan_backward, shapes, *grads, *results, h, weight
    )
    return dx, dh, _weight_gradient(dw, h, results[0]), dw


@primitive(Rounding.REDUCTION, gradients=_gru_gradients)
def gru_scan(x: Array, h: Array, weight: Array, bias: Array | None) -> tuple[Array, ...]:
    """Returns each step's state, and side by side its gates `r`, `z`, `n` and the state's term
    `h_n`.
    """
    steps = []
    for x_t in x:
        x_r, x_z, x_n = np.split(x_t, 3, -1)
        h_r, h_z, h_n = np.split(h @ weight.T + (0 if bias is None else bias), 3, -1)
        r, z = _sigmoid(x_r + h_r), _sigmoid(x_z + h_z)
        n = np.tanh(x_n + r * h_n)
        h = (1 - z) * n + z * h
        steps.append((h, np.concatenate([r, z, n, h_n], -1)))
    return _stacked(np, steps)


def _gru_backward_loop(
    lib: Any, grad_hs: Any, grad_gates: Any, hs: Any, gates: Any, h: Any, weight: Any
) -> tuple[Any, ...]:
    """Returns the gradients of `x`, of `h @ weight.T + bias`, and of the first `h`."""
    dh, steps = 0, []
    for from_h, from_gates, now, before in _reversed_steps(
        grad_hs, grad_gates, gates, [h, *hs][:-1]
    ):
        r, z, n, h_n = lib.split(now, 4, -1)
        from_r, from_z, from_n, from_h_n = lib.split(from_gates, 4, -1)
        dh = dh + from_h
        dn = (from_n + dh * (1 - z)) * (1 - n * n)
        dz = (from_z + dh * (before - n)) * z * (1 - z)
        dr = (from_r + dn * h_n) * r * (1 - r)
        projected = lib.concatenate([dr, dz, from_h_n + dn * r], -1)
        dh = dh * z + projected @ weight
        steps.append((lib.concatenate([dr, dz, dn], -1), projected))
    return *_stacked(lib, steps[::-1]), dh


@primitive(Rounding.REDUCTION)
def gru_scan_backward(
    grad_hs: Array, grad_gates: Array, hs: Array, gates: Array, h: Array, weight: Array
) -> tuple[Array, ...]:
    return _gru_backward_loop(np, grad_hs, grad_gates, hs, gates, h, weight)


# Long short-term memory


def _lstm_gradients(
    grads: list[Tensor],
    h: Tensor,
    c: Tensor,
    weight: Tensor,
    projection: Tensor | None,
    results: list[Tensor],
) -> tuple[Tensor | None, ...]:
    hs, cs, gates = results
    operands = (*grads, cs, gates, c, weight, projection)
    dx, dc = _run_backward(
        _lstm_backward_loop, lstm_scan_backward, [gates.shape, c.shape], *operands
    )
    grad_projection = None
    if projection is not None:
        dhs = grads[0] + cat([dx[1:] @ weight, h.new_zeros((1, *h.shape))])
        grad_projection = rows(dhs).mT @ rows(gates.tensor_split(4, -1)[3] * cs.tanh())
    return dx, dx[0] @ weight, dc, _weight_gradient(dx, h, hs), grad_projection


@primitive(Rounding.REDUCTION, gradients=_lstm_gradients)
def lstm_scan(
    x: Array, h: Array, c: Array, weight: Array, projection: Array | None
) -> tuple[Array, ...]:
    """Returns each step's `h`, its `c`, and its gates `i`, `f`, `g` and `o` side by side."""
    steps = []
    for x_t in x:
        i, f, g, o = np.split(x_t + h @ weight.T, 4, -1)
        i, f, g, o = _sigmoid(i), _sigmoid(f), np.tanh(g), _sigmoid(o)
        c = f * c + i * g
        h = o * np.tanh(c)
        h = h if projection is None else h @ projection.T
        steps.append((h, c, np.concatenate([i, f, g, o], -1)))
    return _stacked(np, steps)


def _lstm_backward_loop(lib: Any, *operands: Any) -> tuple[Any, ...]:
    """Returns the gradients of `x` and the first `c`, from the operands of `lstm_scan_backward`."""
    *series, cs, gates, first, weight, projection = operands
    dh, dc, steps = 0, 0, []
    for from_h, from_c, from_gates, now, c, before in _reversed_steps(
        *series, gates, cs, [first, *cs][:-1]
    ):
        i, f, g, o = lib.split(now, 4, -1)
        squashed = lib.tanh(c)
        dh = dh + from_h if projection is None else (dh + from_h) @ projection
        dc = dc + from_c + dh * o * (1 - squashed * squashed)
        of_gates = from_gates + lib.concatenate([dc * g, dc * before, dc * i, dh * squashed], -1)
        dx = of_gates * lib.concatenate([i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o)], -1)
        dh, dc = dx @ weight, dc * f
        steps.append((dx,))
    return *_stacked(lib, steps[::-1]), dc


@primitive(Rounding.REDUCTION)
def lstm_scan_backward(
    grad_hs: Array,
    grad_cs: Array,
    grad_gates: Array,
    cs: Array,
    gates: Array,
    c: Array,
    weight: Array,
    projection: Array | None,
) -> tuple[Array, ...]:
    return _lstm_backward_loop(np, grad_hs, grad_cs, grad_gates, cs, gates, c, weight, projection)
