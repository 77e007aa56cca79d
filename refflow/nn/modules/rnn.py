"""Recurrent layers, and the cells that compute one time step of each."""

from __future__ import annotations

import math
import operator
import warnings
from collections.abc import Callable, Sequence
from itertools import product
from numbers import Real
from typing import Any

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import Shape
from refflow.nn import init
from refflow.nn.modules.module import Module
from refflow.nn.parameter import Parameter
from refflow.nn.utils.rnn import PackedSequence
from refflow.ops.creation.factories import empty
from refflow.ops.nn import rnn


def _draw_uniformly(module: Module, hidden_size: int) -> None:
    bound = 1 / math.sqrt(hidden_size or math.inf)
    for parameter in module.parameters():
        init.uniform_(parameter, -bound, bound)


def _describe(module: Any, **defaults: Any) -> str:
    changed = [name for name, usual in defaults.items() if getattr(module, name, usual) != usual]
    settings = (f"{name}={getattr(module, name)}" for name in changed)
    return ", ".join([str(module.input_size), str(module.hidden_size), *settings])


def _check_count(name: str, value: Any) -> None:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be greater than zero, not {value}")


class RNNBase(Module):
    """The base of the stacked recurrent layers. `mode` is RNN_TANH, RNN_RELU, GRU or LSTM.

    The input is (time, batch, features), the same without the batch dim, or a `PackedSequence`.
    `batch_first` swaps the first two dims of the input and the output. The state is always (layers
    * directions, batch, features), and is zero by default. `dropout` applies between layers.
    """

    mode: str
    input_size: int
    hidden_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    dropout: float
    bidirectional: bool
    proj_size: int
    _flat_weights_names: list[str]

    def __init__(
        self,
        mode: str,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        if (
            isinstance(dropout, bool)
            or not isinstance(dropout, Real)
            or not 0 <= float(dropout) <= 1
        ):
            raise ValueError(f"dropout must be a probability between 0 and 1, not {dropout!r}")
        if dropout and num_layers == 1:
            warnings.warn("dropout has no effect with num_layers=1", stacklevel=3)
        for name, flag in (("bias", bias), ("batch_first", batch_first)):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be a bool, not {type(flag).__name__}")
        _check_count("input_size", input_size)
        _check_count("hidden_size", hidden_size)
        _check_count("num_layers", operator.index(num_layers))
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be 0, or below hidden_size, not {proj_size}")
        if mode not in rnn.GATES:
            raise ValueError(f"mode must be one of {list(rnn.GATES)}, not {mode!r}")
        self.mode, self.input_size, self.hidden_size = mode, input_size, hidden_size
        self.num_layers, self.bias, self.batch_first = num_layers, bias, batch_first
        self.dropout, self.bidirectional, self.proj_size = float(dropout), bidirectional, proj_size

        rows, out = rnn.GATES[mode] * hidden_size, proj_size or hidden_size
        suffixes = ("", "_reverse") if bidirectional else ("",)
        self._all_weights: list[list[str]] = []
        for layer, suffix in product(range(num_layers), suffixes):
            features = out * len(suffixes) if layer else input_size
            shapes: dict[str, Shape] = {"weight_ih": (rows, features), "weight_hh": (rows, out)}
            shapes |= {"bias_ih": (rows,), "bias_hh": (rows,)} if bias else {}
            shapes |= {"weight_hr": (out, hidden_size)} if proj_size else {}
            self._all_weights.append([f"{kind}_l{layer}{suffix}" for kind in shapes])
            for name, shape in zip(self._all_weights[-1], shapes.values(), strict=True):
                setattr(self, name, Parameter(empty(shape, device=device, dtype=dtype)))
        self._flat_weights_names = [name for names in self._all_weights for name in names]
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws all parameters uniformly from `±1 / √hidden_size`."""
        _draw_uniformly(self, self.hidden_size)

    def flatten_parameters(self) -> None:
        """Does nothing, because no kernel here needs the weights in one buffer."""

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [[getattr(self, name) for name in names] for names in self._all_weights]

    @property
    def _flat_weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in self._flat_weights_names]

    def _torch_attributes(self) -> dict[str, Any]:
        """Returns the cached list of weights that PyTorch's class expects in a pickle."""
        known = vars(self) | self._parameters
        return {"_flat_weights": [known.get(name, empty(0)) for name in self._flat_weights_names]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({k: v for k, v in state.items() if k != "_flat_weights"})
        if "_flat_weights_names" not in state:  # It was pickled before PyTorch 1.4.
            self._flat_weights_names = [name for names in self._all_weights for name in names]

    def check_input(self, input: Tensor, batch_sizes: Tensor | None) -> None:
        if input.dtype != (dtype := self._flat_weights[0].dtype):
            raise ValueError(f"input has dtype {input.dtype}, but the weights have {dtype}")
        if input.ndim != (ndim := 3 if batch_sizes is None else 2):
            raise RuntimeError(f"input must have {ndim} dims, not {input.ndim}")
        if input.shape[-1] != self.input_size:
            raise RuntimeError(
                f"input has {input.shape[-1]} features, but input_size is {self.input_size}"
            )

    def get_expected_hidden_size(self, input: Tensor, batch_sizes: Tensor | None) -> Shape:
        batch = (
            input.shape[0 if self.batch_first else 1]
            if batch_sizes is None
            else rnn.packed_batch_size(batch_sizes)
        )
        return len(self._all_weights), batch, self.proj_size or self.hidden_size

    def check_hidden_size(
        self,
        hx: Tensor,
        expected_hidden_size: Shape,
        msg: str = "the hidden state must have shape {}, not {}",
    ) -> None:
        if hx.shape != expected_hidden_size:
            raise RuntimeError(msg.format(expected_hidden_size, tuple(hx.shape)))

    def _state_shapes(self, input: Tensor, batch_sizes: Tensor | None) -> list[Shape]:
        return [self.get_expected_hidden_size(input, batch_sizes)]

    def _each(self, function: Callable[[Tensor], Tensor], hx: Any) -> Any:
        return tuple(map(function, hx)) if self.mode == "LSTM" else function(hx)

    def check_forward_args(self, input: Tensor, hidden: Any, batch_sizes: Tensor | None) -> None:
        self.check_input(input, batch_sizes)
        parts = hidden if self.mode == "LSTM" else [hidden]
        for part, shape in zip(parts, self._state_shapes(input, batch_sizes), strict=False):
            self.check_hidden_size(part, shape)

    def permute_hidden(self, hx: Any, permutation: Tensor | None) -> Any:
        if permutation is None:
            return hx
        return self._each(lambda part: part.index_select(1, permutation), hx)

    def _run(self, input: Tensor | PackedSequence, hx: Any) -> tuple[Any, Any]:
        if isinstance(input, PackedSequence):
            hx = hx if hx is None else self.permute_hidden(hx, input.sorted_indices)
            data, hx = self._run_batch(input.data, input.batch_sizes, hx)
            return input._replace(data=data), self.permute_hidden(hx, input.unsorted_indices)
        if input.ndim not in (2, 3):
            raise ValueError(f"input must have 2 or 3 dims, not shape {tuple(input.shape)}")

        def batched(part: Tensor) -> Tensor:
            if part.ndim != input.ndim:
                raise RuntimeError(
                    f"the hidden state must have {input.ndim} dims, as input has, not {part.ndim}"
                )
            return part if part.ndim == 3 else part.unsqueeze(1)

        hx = hx if hx is None else self._each(batched, hx)
        if input.ndim == 3:
            return self._run_batch(input, None, hx)
        dim = 0 if self.batch_first else 1
        output, hx = self._run_batch(input.unsqueeze(dim), None, hx)
        return output.squeeze(dim), self._each(lambda part: part.squeeze(1), hx)

    def _run_batch(self, x: Tensor, batch_sizes: Tensor | None, hx: Any) -> tuple[Tensor, Any]:
        if hx is None:
            hx = self._state([x.new_zeros(shape) for shape in self._state_shapes(x, batch_sizes)])
        self.check_forward_args(x, hx, batch_sizes)
        function = getattr(rnn, self.mode.lower())
        settings = self.bias, self.num_layers, self.dropout, self.training, self.bidirectional
        if batch_sizes is None:
            output, *last = function(x, hx, self._flat_weights, *settings, self.batch_first)
        else:
            output, *last = function(x, batch_sizes, hx, self._flat_weights, *settings)
        return output, self._state(last)

    def _state(self, parts: Sequence[Tensor]) -> Any:
        return tuple(parts) if self.mode == "LSTM" else parts[0]

    def extra_repr(self) -> str:
        return _describe(
            self,
            proj_size=0,
            num_layers=1,
            bias=True,
            batch_first=False,
            dropout=0,
            bidirectional=False,
        )


def _refuse_projection(kwargs: dict[str, Any]) -> None:
    if "proj_size" in kwargs:
        raise ValueError("only an LSTM takes proj_size")


class RNN(RNNBase):
    """An Elman RNN. It takes the arguments of `RNNBase`, with `nonlinearity` after `num_layers`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse_projection(kwargs)
        nonlinearity = args[3] if len(args) > 3 else kwargs.pop("nonlinearity", "tanh")
        if nonlinearity not in ("tanh", "relu"):
            raise ValueError(f"nonlinearity must be 'tanh' or 'relu', not {nonlinearity!r}")
        super().__init__(f"RNN_{nonlinearity.upper()}", *args[:3], *args[4:], **kwargs)
        self.nonlinearity = nonlinearity

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        return self._run(input, hx)


class GRU(RNNBase):
    """Gated recurrent units. See `RNNBase` for the arguments, and `gru_cell` for one step."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _refuse_projection(kwargs)
        super().__init__("GRU", *args, **kwargs)

    def forward(
        self, input: Tensor | PackedSequence, hx: Tensor | None = None
    ) -> tuple[Any, Tensor]:
        return self._run(input, hx)


class LSTM(RNNBase):
    """A long short-term memory, whose state is `(h, c)`. `proj_size` projects `h` to that size."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("LSTM", *args, **kwargs)

    def get_expected_cell_size(self, input: Tensor, batch_sizes: Tensor | None) -> Shape:
        return *self.get_expected_hidden_size(input, batch_sizes)[:2], self.hidden_size

    def _state_shapes(self, input: Tensor, batch_sizes: Tensor | None) -> list[Shape]:
        cell = self.get_expected_cell_size(input, batch_sizes)
        return [*super()._state_shapes(input, batch_sizes), cell]

    def forward(
        self, input: Tensor | PackedSequence, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Any, tuple[Tensor, Tensor]]:
        return self._run(input, hx)


class RNNCellBase(Module):
    """Holds the weights of one time step. The input is (batch, features) or (features)."""

    bias_ih: Parameter | None
    bias_hh: Parameter | None

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        num_chunks: int,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__()
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias

        def made(*features: int) -> Parameter:
            return Parameter(
                empty((num_chunks * hidden_size, *features), device=device, dtype=dtype)
            )

        self.weight_ih, self.weight_hh = made(input_size), made(hidden_size)
        for name in ("bias_ih", "bias_hh"):
            self.register_parameter(name, made() if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws all parameters uniformly from `±1 / √hidden_size`."""
        _draw_uniformly(self, self.hidden_size)

    def _step(self, cell: Callable[..., Any], input: Tensor, state: Sequence[Tensor | None]) -> Any:
        for name, x in (("input", input), *(("the hidden state", part) for part in state)):
            if x is not None and x.ndim not in (1, 2):
                raise ValueError(f"{name} must have 1 or 2 dims, not shape {tuple(x.shape)}")
        shape = (*input.shape[:-1], self.hidden_size)
        operands = [input, *(input.new_zeros(shape) if part is None else part for part in state)]
        x, *hx = operands if input.ndim == 2 else [each.unsqueeze(0) for each in operands]
        weights = self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh
        found = cell(x, hx[0] if len(state) == 1 else hx, *weights)
        if input.ndim == 2:
            return found
        return found.squeeze(0) if len(state) == 1 else tuple(part.squeeze(0) for part in found)

    def extra_repr(self) -> str:
        return _describe(self, bias=True, nonlinearity="tanh")


class RNNCell(RNNCellBase):
    """Computes one time step of `RNN`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        nonlinearity: str = "tanh",
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 1, device, dtype)
        self.nonlinearity = nonlinearity

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Any:
        if self.nonlinearity not in ("tanh", "relu"):
            raise RuntimeError(f"nonlinearity must be 'tanh' or 'relu', not {self.nonlinearity!r}")
        return self._step(getattr(rnn, f"rnn_{self.nonlinearity}_cell"), input, [hx])


class GRUCell(RNNCellBase):
    """Computes one time step of `GRU`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 3, device, dtype)

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Any:
        return self._step(rnn.gru_cell, input, [hx])


class LSTMCell(RNNCellBase):
    """Computes one time step of `LSTM`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, 4, device, dtype)

    def forward(self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None) -> Any:
        return self._step(rnn.lstm_cell, input, (None, None) if hx is None else hx)
