"""Sampling from other distributions. A seed gives PyTorch's values unless the op says otherwise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from refflow.core.dispatch.arguments import Options, convert
from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Effect, Rounding, primitive
from refflow.core.random import Generator, generator_for
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, memory_format
from refflow.core.tensor.storage import Array
from refflow.ops.creation.factories import empty_like
from refflow.ops.creation.options import create, create_like
from refflow.ops.pointwise.division import flat_gradient
from refflow.ops.random.uniform_and_normal import in_memory_order, integers_in, normal_with
from refflow.ops.reductions.searching import searchsorted
from refflow.ops.rules.dims import broadcast_shapes
from refflow.ops.rules.operands import (
    FLOATS,
    INTEGERS,
    REALS,
    dtype_extremes,
    require,
    same_dtype,
    to_dtype,
    widened,
)
from refflow.ops.rules.result_meta import CONTIGUOUS, contiguous_like, dense_like, elementwise
from refflow.ops.rules.transforms import all_between, all_true


def _uniform_like(x: Tensor, generator: Generator | None, double: bool = True) -> Tensor:
    """Draws a uniform float64 or float32 in [0, 1) for each element of `x`."""
    meta = dense_like(x, dtypes.float64 if double else dtypes.float32)
    return _unit_draws(meta, meta=meta, double=double, generator=generator_for(meta, generator))


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _unit_draws(*, meta: TensorMeta, double: bool, generator: Generator) -> Array:
    return in_memory_order(generator.uniform(meta.numel, double), meta)


def _check(holds: bool | Tensor, name: str, wanted: str, value: object) -> None:
    if isinstance(holds, Tensor):
        holds = all_true(holds)
    if not holds:
        raise RuntimeError(f"{name} must be {wanted}, but got {value!r}")


@op(method=True, out=Out.ANY)
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: Generator | None = None
) -> Tensor:
    """Draws 1 with the probability in each element of `input`, or with `p`, and otherwise 0."""
    blank = empty_like(input, memory_format=CONTIGUOUS)
    return _bernoulli_like(blank, input if p is None else p, generator)


@op("Tensor.")
def bernoulli_(
    self: Tensor, p: Tensor | float = 0.5, *, generator: Generator | None = None
) -> Tensor:
    """Fills this tensor with 1 with probability `p`, and otherwise 0."""
    return _bernoulli_like(self, p, generator)


def _bernoulli_like(x: Tensor, p: Tensor | float, generator: Generator | None) -> Tensor:
    require(x.dtype, REALS)
    if isinstance(p, Tensor):
        require(p.dtype, FLOATS, "p")
        _check(all_between(p, 0, 1) or not x.numel(), "p", "in [0, 1]", p)
        p = widened(p) if p.shape == x.shape else widened(p).expand(x.shape)
    else:
        _check(0 <= p <= 1, "p", "in [0, 1]", p)
        p = to_dtype(p, dtypes.float64)
    return _bernoulli(dense_like(x), _uniform_like(x, generator, p.dtype is dtypes.float64), p)


@primitive(Rounding.DECISION, p=flat_gradient)
def _bernoulli(fraction: Array, p: Array) -> Array:
    return fraction < p


@op("Tensor.")
def exponential_(self: Tensor, lambd: float = 1, *, generator: Generator | None = None) -> Tensor:
    """Fills this tensor from the exponential distribution with the rate `lambd`."""
    _check(self.is_floating_point(), "the dtype", "floating point", self.dtype.name)
    _check(lambd > 0, "lambd", "positive", lambd)
    return _exponential_like(self, lambd, generator)


def _exponential_like(x: Tensor, rate: float, generator: Generator | None) -> Tensor:
    return _uniform_like(x, generator).neg_().log1p_().div_(-rate).to(x.dtype)


@op("Tensor.")
def geometric_(self: Tensor, p: float, *, generator: Generator | None = None) -> Tensor:
    """Fills this tensor with the number of trials up to the first success, of probability `p`."""
    require(self.dtype, INTEGERS + FLOATS)
    _check(0 < p < 1, "p", "in (0, 1)", p)
    return (_uniform_like(self, generator).log() / math.log1p(-p)).ceil().to(self.dtype)


@op("Tensor.")
def cauchy_(
    self: Tensor,
    median: float = 0,
    sigma: float = 1,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Fills this tensor from the Cauchy distribution, which has no mean."""
    _check(self.is_floating_point(), "the dtype", "floating point", self.dtype.name)
    _check(sigma > 0, "sigma", "positive", sigma)
    return (median + sigma * (math.pi * (_uniform_like(self, generator) - 0.5)).tan()).to(
        self.dtype
    )


@op("Tensor.")
def log_normal_(
    self: Tensor, mean: float = 1, std: float = 2, *, generator: Generator | None = None
) -> Tensor:
    """Fills this tensor with numbers whose logarithms are normal with this `mean` and `std`."""
    require(self.dtype, FLOATS)
    _check(std > 0, "std", "positive", std)
    logarithms = normal_with(mean, std, generator, has_gaps=True)(dense_like(self, dtypes.float64))
    return logarithms.exp().to(self.dtype)


@op(out=True)
def normal(
    mean: Tensor | float = 0.0,
    std: Tensor | float = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws from normal distributions.

    `mean` and `std` are tensors with a value for each draw, or numbers together with `size`. The
    gradient is 0.
    """
    given = [each for each in (mean, std) if isinstance(each, Tensor)]
    if bool(given) == (size is not None):
        raise TypeError("needs a tensor as mean or std, or else a size")
    if size is not None:
        assert not isinstance(mean, Tensor) and not isinstance(std, Tensor)
        return create(options, size, normal_with(mean, std, generator))
    _check(std >= 0, "std", "non-negative", std)
    noise = given[0].new_empty(broadcast_shapes(*(each.shape for each in given)))
    if isinstance(std, Tensor):
        drawn = noise.normal_(generator=generator) * std + mean
    else:
        drawn = noise.normal_(0, std, generator=generator) + mean
    return _zero_gradient(elementwise(noise), drawn)


@primitive(Rounding.SELECTION, x=flat_gradient)
def _zero_gradient(x: Array) -> Array:
    return x


@op()
def randint_like(
    input: Tensor,
    low: int | None = None,
    high: int | None = None,
    *,
    generator: Generator | None = None,
    memory_format: memory_format | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws integers as `randint` does, with the shape, dtype and memory order of `input`."""
    if high is None:
        low, high = 0, low
    if high is None:
        raise TypeError("the argument high is missing")
    return create_like(options, input, integers_in(low or 0, high, generator), memory_format)


@op("Tensor.")
def random_(
    self: Tensor, from_: int | None = None, to: Any = ..., *, generator: Generator | None = None
) -> Tensor:
    """Fills this tensor with uniform integers in [from, to). A single bound is `to`.

    If `to` is missing or None, they go up to the largest integer that the dtype can count to
    exactly.
    """
    require(self.dtype, REALS)
    is_float = self.is_floating_point()
    last = int(2 / dtypes.finfo(self.dtype).eps if is_float else dtype_extremes(self.dtype)[1].real)
    if to is ... and from_ is None:
        return integers_in(0, last + 1, generator, 64 if self.itemsize == 8 else 32)(
            dense_like(self)
        )
    low, high = (0, from_) if to is ... else (from_ or 0, convert("to", to, "int | None"))
    return integers_in(low, last + 1 if high is None else high, generator)(dense_like(self))


@op(method=True, out=Out.EXACT)
def multinomial(
    input: Tensor,
    num_samples: int,
    replacement: bool = False,
    *,
    generator: Generator | None = None,
) -> Tensor:
    """Draws category indices from each row, with probabilities proportional to its weights.

    >>> refflow.tensor([0.0, 1.0, 0.0]).multinomial(3, replacement=True)
    tensor([1, 1, 1])
    """
    if input.ndim not in (1, 2) or not input.is_floating_point() or not input.shape[-1]:
        raise RuntimeError(
            "input must be floating point, with 1 or 2 dims and some categories, "
            f"not {input.dtype.name} of shape {tuple(input.shape)}"
        )
    if num_samples < 1 or (num_samples > input.shape[-1] and not replacement):
        raise RuntimeError(
            f"cannot sample {num_samples} of {input.shape[-1]} categories with "
            f"replacement={replacement}"
        )
    weights = input.detach()
    largest = dtypes.finfo(weights.dtype).max
    _check(all_between(weights, 0, largest), "probabilities", "finite and not negative", input)
    _check(weights.amax(-1) > 0, "the sum of probabilities", "positive", input)
    # Each category draws an exponential waiting time at the rate of its weight, and the earliest
    # win.
    if num_samples == 1 or not replacement:
        speeds = weights / _exponential_like(weights, 1, generator)
        return speeds.argmax(-1, True) if num_samples == 1 else speeds.topk(num_samples).indices
    running = _running_sum(contiguous_like(weights, weights.shape), weights)
    draws = _uniform_like(weights.new_empty(*weights.shape[:-1], num_samples), generator)
    return searchsorted(running / running[..., -1:], draws)


@primitive(Rounding.EXACT)
def _running_sum(x: Array) -> Array:
    """Sums in the weights' own precision, since the rounding decides which category is drawn."""
    return x.cumsum(-1)


@op()
def poisson(input: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws from Poisson distributions with the rates in `input`.

    A seed does not give PyTorch's values.
    """
    require(input.dtype, FLOATS)
    _check(input >= 0, "the rate", "non-negative", input)
    return _poisson(
        contiguous_like(input, input.shape), input, generator=generator_for(input._desc, generator)
    )


def numpy_source(generator: Generator) -> np.random.Generator:
    """Returns a NumPy generator that is seeded from the stream of `generator`."""
    return np.random.default_rng(generator.words(4))


@primitive(Rounding.EXACT, effect=Effect.RANDOM, rate=flat_gradient)
def _poisson(rate: Array, *, generator: Generator) -> Array:
    return numpy_source(generator).poisson(rate)


@op()
def binomial(count: Tensor, prob: Tensor, generator: Generator | None = None) -> Tensor:
    """Draws the number of successes in `count` trials, each of probability `prob`.

    A seed does not give PyTorch's values.
    """
    same_dtype(count=count, prob=prob)
    require(count.dtype, FLOATS, "count")
    result = contiguous_like(count, broadcast_shapes(count.shape, prob.shape))
    return _binomial(result, count, prob, generator=generator_for(result, generator))


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _binomial(count: Array, prob: Array, *, generator: Generator) -> Array:
    trials = np.nan_to_num(count).clip(0).astype(np.int64)
    return numpy_source(generator).binomial(trials, np.nan_to_num(prob).clip(0, 1))
