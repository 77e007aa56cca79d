"""Recurrent networks: single steps, and stacks of layers over padded or packed sequences."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.function_modes import exportable
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.nn.dropout import dropout as drop
from refflow.ops.nn.images import table
from refflow.ops.nn.linear import linear
from refflow.ops.nn.rnn_scans import gru_scan, lstm_scan, rnn_scan
from refflow.ops.rules.operands import FLOATS, require, same_dtype
from refflow.ops.rules.result_meta import contiguous_like, dense_like
from refflow.ops.shape.joining import cat, stack

GATES = {"RNN_TANH": 1, "RNN_RELU": 1, "GRU": 3, "LSTM": 4}


class _Layer(NamedTuple):
    """One layer in one direction."""

    mode: str
    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None = None
    b_hh: Tensor | None = None
    w_hr: Tensor | None = None

    def check(self, x: Tensor, batch: int, state: Sequence[Tensor]) -> None:
        states = dict(zip(("hidden state", "cell state"), state, strict=False))
        if len(state) != (count := 1 + (self.mode == "LSTM")):
            raise RuntimeError(f"hx must be {count} hidden states, not {len(state)}")
        given = dict(zip(self._fields[1:], self[1:], strict=True)) | states
        same_dtype(input=x, **given)
        require(x.dtype, FLOATS)
        out = self.w_hh.size(1)
        width = out if self.w_hr is None else self.w_hr.size(1)
        if (features := x.shape[-1]) != self.w_ih.size(1):
            raise RuntimeError(
                f"input has {features} features, but input_size is {self.w_ih.size(1)}"
            )
        total = GATES[self.mode] * width
        shapes = [(total, features), (total, out), (total,), (total,), (out, width)]
        shapes += [(batch, out), (batch, width)]
        for (name, tensor), shape in zip(given.items(), shapes, strict=False):
            if tensor is not None and tensor.shape != shape:
                raise RuntimeError(f"{name} must have shape {shape}, not {tuple(tensor.shape)}")

    def projected(self, x: Tensor) -> Tensor:
        """Projects the inputs and adds the biases. Only a GRU must keep its two biases apart."""
        if self.mode == "GRU" or self.b_hh is None:
            return linear(x, self.w_ih, self.b_ih)
        return linear(x, self.w_ih, self.b_hh if self.b_ih is None else self.b_ih + self.b_hh)

    def scan(self, x: Tensor, state: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the value of each part of the state after every step."""
        results = [contiguous_like(x, (x.shape[0], *part.shape)) for part in state]
        gates = contiguous_like(x, (*x.shape[:2], 4 * state[-1].shape[1]))
        if self.mode == "LSTM":
            return lstm_scan.several([*results, gates], x, *state, self.w_hh, self.w_hr)[:2]
        if self.mode == "GRU":
            return gru_scan.several([*results, gates], x, *state, self.w_hh, self.b_hh)[:1]
        return rnn_scan.several(results, x, *state, self.w_hh, relu=self.mode == "RNN_RELU")

    def step(self, x: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        if x.ndim != 2:
            raise RuntimeError(f"input must be (batch, features), not {tuple(x.shape)}")
        self.check(x, x.shape[0], state)
        meta = dense_like(state[0]) if self.mode == "GRU" else contiguous_like(x, state[0].shape)
        return [copy(meta, part[0]) for part in self.scan(self.projected(x[None]), state)]

    def run(self, x: Tensor, state: Sequence[Tensor], reverse: bool) -> list[Tensor]:
        """Returns the outputs, followed by the last state."""
        self.check(x, x.shape[1], state)
        series = self.scan(self.projected(x.flip(0) if reverse else x), state)
        return [series[0].flip(0) if reverse else series[0], *(part[-1] for part in series)]

    def run_packed(
        self, x: Tensor, state: Sequence[Tensor], reverse: bool, sizes: Array
    ) -> list[Tensor]:
        """Pads packed sequences so that all start at step 0, and ignores the steps past
        their ends.
        """
        steps, batch = len(sizes), int(sizes[0])
        self.check(x, batch, state)
        time, sequence = packed_places(sizes)
        ends = np.bincount(sequence) - 1
        places = table((ends[sequence] - time if reverse else time) * batch + sequence, x)
        last = table(ends * batch + np.arange(batch), x)
        # Only a ReLU's state could overflow in the padding.
        blank = -math.inf if self.mode == "RNN_RELU" else 0
        padded = x.new_full((steps * batch, self.w_ih.shape[0]), blank)
        padded = padded.index_copy(0, places, self.projected(x)).unflatten(0, (steps, batch))
        series = [part.flatten(0, 1) for part in self.scan(padded, state)]
        if series[0].requires_grad and not _are_finite(self.w_hh, *series):
            # The steps beyond a sequence's end would put NaN into the gradients.
            return self.run_unpadded(x, state, reverse, sizes)
        return [series[0].index_select(0, places), *(s.index_select(0, last) for s in series)]

    def run_unpadded(
        self, x: Tensor, state: Sequence[Tensor], reverse: bool, sizes: Array
    ) -> list[Tensor]:
        """Runs packed sequences with one scan for each range of steps that have the same batch
        size.
        """
        if reverse:
            time, sequence = packed_places(sizes)
            starts, ends = sizes.cumsum() - sizes, np.bincount(sequence) - 1
            mirrored = table(starts[ends[sequence] - time] + sequence, x)
            y, *last = self.run_unpadded(x.index_select(0, mirrored), state, False, sizes)
            return [y.index_select(0, mirrored), *last]
        shapes = [(len(list(same)), batch) for batch, same in itertools.groupby(sizes.tolist())]
        stretches = self.projected(x).split([math.prod(shape) for shape in shapes])
        outputs, finished = [], []
        for shape, stretch in zip(shapes, stretches, strict=True):
            finished.append([part[shape[1] :] for part in state])
            series = self.scan(stretch.unflatten(0, shape), [part[: shape[1]] for part in state])
            outputs.append(series[0].flatten(0, 1))
            state = [part[-1] for part in series]
        return [cat(outputs), *(cat(parts) for parts in zip(state, *finished[::-1], strict=True))]


def _are_finite(*tensors: Tensor) -> bool:
    return tensors[0].is_meta or math.isfinite(sum(each.detach().sum() for each in tensors))


def packed_places(sizes: Array) -> tuple[Array, Array]:
    """Returns the step and the sequence of each row of packed data, from the batch sizes."""
    time, sequence = np.nonzero(np.arange(sizes[0]) < sizes[:, None])
    return time, sequence


def packed_sizes(data: Tensor, batch_sizes: Tensor) -> Array:
    """Checks that `batch_sizes` describes `data`, and returns it as an array."""
    sizes = np.array(batch_sizes.tolist())
    is_list = sizes.ndim == 1 and sizes.size and sizes.dtype.kind == "i"
    if not is_list or sizes[-1] < 1 or (np.diff(sizes) > 0).any() or sizes.sum() != data.size(0):
        raise RuntimeError(
            "batch_sizes must be positive integers that never rise and add up to the "
            f"{data.size(0)} rows of data, not {sizes.tolist()}"
        )
    return sizes


@exportable
def run_packed(
    layer: _Layer, x: Tensor, state: Sequence[Tensor], reverse: bool, batch_sizes: Tensor
) -> list[Tensor]:
    """Runs one layer in one direction over packed data."""
    return layer.run_packed(x, state, reverse, packed_sizes(x, batch_sizes))


def _layers(mode: str, params: Sequence[Tensor], count: int, has_biases: bool) -> list[_Layer]:
    names = ["w_ih", "w_hh", *["b_ih", "b_hh"] * has_biases]
    if mode == "LSTM" and len(params) == count * (len(names) + 1):
        names.append("w_hr")
    if count < 1 or len(params) != count * len(names):
        raise RuntimeError(f"{count} layers and directions cannot have {len(params)} params")
    weights = iter(params)
    return [_Layer(mode, **{name: next(weights) for name in names}) for _ in range(count)]


@exportable
def packed_batch_size(batch_sizes: Tensor) -> int:
    """Returns the number of sequences in a packed batch."""
    return int(batch_sizes[0])


def _packed(
    mode: str,
    data: Tensor,
    batch_sizes: Tensor | None,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """Runs all layers and directions.

    Without `batch_sizes`, the data is (time, batch, features).
    """
    if data.ndim != (ndim := 3 if batch_sizes is None else 2):
        raise RuntimeError(f"input must have {ndim} dims, not shape {tuple(data.shape)}")
    if not data.shape[0]:
        raise RuntimeError("the sequence length must be larger than 0")
    directions = (False, True) if bidirectional else (False,)
    layers = _layers(mode, params, num_layers * len(directions), has_biases)
    state = [hx] if isinstance(hx, Tensor) else list(hx)
    if any(part.shape[:1] != (len(layers),) for part in state):
        shapes = [tuple(part.shape) for part in state]
        raise RuntimeError(f"hx must hold {len(layers)} hidden states in dim 0, but is {shapes}")
    work = zip(layers, zip(*state, strict=True), strict=True)
    x, finals = data, []
    for depth in range(num_layers):
        x = drop(x, dropout, train) if depth and dropout else x
        found = [
            layer.run(x, first, reverse)
            if batch_sizes is None
            else run_packed(layer, x, first, reverse, batch_sizes)
            for reverse, (layer, first) in zip(directions, work, strict=False)
        ]
        x = cat([output for output, *_ in found], -1)
        finals += [final for _, *final in found]
    return x, *(stack(parts) for parts in zip(*finals, strict=True))


def _padded(
    mode: str,
    input: Tensor,
    hx: Any,
    params: Sequence[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    x = input.transpose(0, 1) if batch_first else input
    y, *last = _packed(
        mode, x, None, hx, params, has_biases, num_layers, dropout, train, bidirectional
    )
    return y.transpose(0, 1) if batch_first else y, *last


def _padded_or_packed(mode: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, ...]:
    is_packed = "batch_sizes" in kwargs
    if len(args) > 1 and isinstance(args[1], Tensor):
        is_packed = not args[1].dtype.is_inexact
    return (_packed if is_packed else _padded)(mode, *args, **kwargs)


@op()
def rnn_tanh(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Runs layers of `rnn_tanh_cell` over a sequence, and returns the outputs and last states.

    Takes `(input, hx, params, has_biases, num_layers, dropout, train, bidirectional, batch_first)`,
    or for a packed sequence `(data, batch_sizes, hx, ...)` without `batch_first`. `params` lists
    the cell's weights for each layer and direction. Dropout acts between layers.
    """
    return _padded_or_packed("RNN_TANH", args, kwargs)


@op()
def rnn_relu(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Runs layers of `rnn_relu_cell` over a sequence. The arguments are those of `rnn_tanh`."""
    return _padded_or_packed("RNN_RELU", args, kwargs)


@op()
def gru(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Runs layers of `gru_cell` over a sequence. The arguments are those of `rnn_tanh`."""
    return _padded_or_packed("GRU", args, kwargs)


@op()
def lstm(*args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Runs layers of `lstm_cell` over a sequence. The arguments are those of `rnn_tanh`.

    `hx` is the pair `(h, c)`, and both are returned. If `params` has one more weight for each layer
    and direction, it projects `h` to fewer features.
    """
    return _padded_or_packed("LSTM", args, kwargs)


@op()
def rnn_tanh_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    """Computes `tanh(linear(input, w_ih, b_ih) + linear(hx, w_hh, b_hh))`."""
    return _Layer("RNN_TANH", w_ih, w_hh, b_ih, b_hh).step(input, [hx])[0]


@op()
def rnn_relu_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    """Computes `relu(linear(input, w_ih, b_ih) + linear(hx, w_hh, b_hh))`."""
    return _Layer("RNN_RELU", w_ih, w_hh, b_ih, b_hh).step(input, [hx])[0]


@op()
def gru_cell(
    input: Tensor,
    hx: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    """Computes one step of a gated recurrent unit: `(1 - z) * n + z * hx`.

    The rows of the weights hold the reset gate `r`, the update gate `z` and the candidate `n`. `r`
    scales the state's term in `n` after its projection and its bias.
    """
    return _Layer("GRU", w_ih, w_hh, b_ih, b_hh).step(input, [hx])[0]


@op()
def lstm_cell(
    input: Tensor,
    hx: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Computes one LSTM step: `c = f * c + i * g` and `h = o * tanh(c)`.

    The rows of the weights hold the gates i, f, g and o.
    """
    h, c = _Layer("LSTM", w_ih, w_hh, b_ih, b_hh).step(input, hx)
    return h, c
