"""Dropout. With the same seed it drops the same elements as PyTorch on the CPU."""

from __future__ import annotations

import math
from collections.abc import Callable

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Effect, Rounding, copy, primitive
from refflow.core.messages import warn
from refflow.core.random import Generator, generator_for
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.creation.factories import empty_like
from refflow.ops.nn.seeded_dropout import draw_seed, may_use_seed, seeded_dropout
from refflow.ops.random.uniform_and_normal import in_memory_order
from refflow.ops.rules.operands import constant
from refflow.ops.rules.result_meta import contiguous_like, dense_like

_SELU_FLOOR = -1.7580993408473766  # The limit of `selu` at -inf.


def _check(p: float, error: type[Exception] = RuntimeError) -> None:
    if not 0 <= p <= 1:
        raise error(f"the probability p must be between 0 and 1, not {p}")


def draw_keep_mask(meta: TensorMeta, p: float) -> Tensor:
    """Draws a mask that is 0 with probability `p`, and otherwise 1."""
    return _dropout_mask(meta, meta=meta, p=p, generator=generator_for(meta, None))


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _dropout_mask(*, meta: TensorMeta, p: float, generator: Generator) -> Array:
    """Draws the same values as `bernoulli_(1 - p)`. A GPU may use its own generator."""
    return in_memory_order(generator.uniform(meta.numel, double=True) < 1 - p, meta)


def _dropped(
    x: Tensor, p: float, train: bool, *, channels: bool = False, alpha: bool = False
) -> Tensor:
    _check(p)
    if p == 0 or not train or not x.numel():
        return x
    if p == 1:
        return x * x.new_zeros(())
    if channels and x.ndim < 2:
        raise RuntimeError(f"input needs a batch and channels, but has shape {tuple(x.shape)}")
    if not x.dtype.is_inexact:
        raise RuntimeError(f"input must hold floats, not {x.dtype.name}")
    if not channels and not alpha and may_use_seed(x):
        return seeded_dropout(x, draw_seed(x), p)
    mask = draw_keep_mask(
        contiguous_like(x, x.shape[:2] + (1,) * (x.ndim - 2)) if channels else dense_like(x), p
    )
    if not alpha:
        return x * (mask / (1 - p))
    scale = 1 / math.sqrt((_SELU_FLOOR**2 * p + 1) * (1 - p))
    return x * (mask * scale) + (1 - mask - p) * (_SELU_FLOOR * scale)


def _functional(
    function: Callable[..., Tensor], x: Tensor, p: float, training: bool, inplace: bool
) -> Tensor:
    _check(p, ValueError)
    y = function(x, p, training)
    if not inplace:
        return y
    return x.copy_(y) if training and p else x


@op("nn.functional.dropout")
def functional_dropout(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Zeroes each element with probability `p`, and divides the others by `1 - p`.

    Outside training it returns `input` itself. No random numbers are drawn then, or if `p` is 0 or
    1.

    >>> F.dropout(refflow.ones(100), p=0.5).unique()
    tensor([0., 2.])
    """
    return _functional(dropout, input, p, training, inplace)


@op("nn.functional.")
def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Applies dropout to whole channels of (batch, channels, length). The batch is optional."""
    _check(p, ValueError)
    if input.ndim not in (2, 3):
        raise RuntimeError(f"input must have 2 or 3 dims, not shape {tuple(input.shape)}")
    return _functional(
        feature_dropout if input.ndim == 3 else _unbatched, input, p, training, inplace
    )


@op("nn.functional.")
def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Applies dropout to whole channels. The first dim is a batch, even in a 3-d input."""
    if input.ndim != 4:
        warn(
            f"dropout2d(): shape {tuple(input.shape)} is no batch of images; "
            "its dims 0 and 1 are taken for the batch and the channels"
        )
    return _functional(feature_dropout, input, p, training, inplace)


@op("nn.functional.")
def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Applies dropout to whole channels. The first dim is a batch only in a 5-d input."""
    if input.ndim not in (4, 5):
        warn(f"dropout3d(): shape {tuple(input.shape)} is neither a volume nor a batch of them")
    return _functional(
        feature_dropout if input.ndim == 5 else _unbatched, input, p, training, inplace
    )


def _unbatched(x: Tensor, p: float, train: bool) -> Tensor:
    return feature_dropout(x.unsqueeze(0), p, train).squeeze(0)


@op("nn.functional.alpha_dropout")
def functional_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Applies the dropout that suits `selu`: dropped elements become its lowest value.

    All elements are then scaled and shifted, so that a mean of 0 and a variance of 1 are kept.
    """
    return _functional(alpha_dropout, input, p, training, inplace)


@op("nn.functional.feature_alpha_dropout")
def functional_feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Applies `alpha_dropout` to whole channels."""
    return _functional(feature_alpha_dropout, input, p, training, inplace)


@op()
def native_dropout(input: Tensor, p: float, train: bool | None) -> tuple[Tensor, Tensor]:
    """Applies dropout, and also returns the mask of kept elements. `train=None` means true."""
    _check(p)
    if not input.numel():
        return input, empty_like(input)
    if train is False:
        return input.clone(), copy(dense_like(input, dtypes.bool), constant(True, dtypes.bool))
    mask = draw_keep_mask(dense_like(input, dtypes.bool), p)
    return (input * mask).mul_(1 / (1 - p) if p < 1 else 0.0), mask


@op()
def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Applies `nn.functional.dropout`. This form has no default arguments."""
    return _dropped(input, p, train)


@op()
def dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """Computes `dropout` in place."""
    return dropout(input, p, train)


@op()
def feature_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Applies dropout to whole channels, which lie along dim 1."""
    return _dropped(input, p, train, channels=True)


@op()
def feature_dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """Computes `feature_dropout` in place."""
    return feature_dropout(input, p, train)


@op()
def alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Applies `nn.functional.alpha_dropout`. This form has no default arguments."""
    return _dropped(input, p, train, alpha=True)


@op()
def alpha_dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """Computes `alpha_dropout` in place."""
    return alpha_dropout(input, p, train)


@op()
def feature_alpha_dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """Applies `nn.functional.feature_alpha_dropout`. This form has no default arguments."""
    return _dropped(input, p, train, channels=True, alpha=True)


@op()
def feature_alpha_dropout_(input: Tensor, p: float, train: bool) -> Tensor:
    """Computes `feature_alpha_dropout` in place."""
    return feature_alpha_dropout(input, p, train)
