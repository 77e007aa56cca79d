"""Uniform, normal and integer random tensors. A seed gives the values of PyTorch on the CPU.

Elements are drawn in the order in which they lie in memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Unpack

import numpy as np

from refflow.core.dispatch.arguments import Ints, Options
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Effect, Rounding, primitive, uninitialised
from refflow.core.interop import arrays
from refflow.core.random import Generator, generator_for
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, memory_format
from refflow.core.tensor.storage import Array
from refflow.ops.creation.options import create, create_like
from refflow.ops.pointwise.complex_numbers import view_as_real
from refflow.ops.rules.dims import parse_varargs
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, REALS, overflows, require
from refflow.ops.rules.result_meta import dense_like, destination

NORMAL_BLOCK = 16  # Normal values are made this many at a time.


def in_memory_order(flat: Array, meta: TensorMeta) -> Array:
    """Arranges values that were drawn in memory order into the shape of `meta`."""
    if meta.is_row_major:
        return flat.reshape(meta.shape)
    outermost_first = meta.memory_order[::-1]
    return flat.reshape([meta.shape[dim] for dim in outermost_first]).transpose(
        np.argsort(outermost_first)
    )


def _real_draws(meta: TensorMeta, draw: Callable[[TensorMeta], Tensor]) -> Tensor:
    """Fills a tensor with `draw`, and takes two real draws for each complex number."""
    require(meta.dtype, FLOATS + COMPLEX, "a tensor")
    if not meta.dtype.is_complex:
        return draw(meta)
    result = uninitialised(meta)
    parts = view_as_real(result)
    parts.copy_(draw(parts._desc))
    return result


def _uniform_in(
    low: float, high: float, generator: Generator | None, out: Tensor | None = None
) -> Callable[[TensorMeta], Tensor]:
    def draw(meta: TensorMeta) -> Tensor:
        largest = dtypes.FLOAT_LIMITS[meta.dtype][2]
        if not (-largest <= low <= high <= largest and high - low <= largest):
            raise RuntimeError(f"[{low}, {high}) is not a range of {meta.dtype.name}")
        source = generator_for(meta, generator)
        return _uniform(destination(meta, out), meta=meta, low=low, high=high, generator=source)

    return lambda meta: _real_draws(meta, draw)


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _uniform(*, meta: TensorMeta, low: float, high: float, generator: Generator) -> Array:
    start, end = np.array([low, high], dtypes.accumulator(meta.dtype).numpy)
    fractions = generator.uniform(meta.numel, double=meta.dtype is dtypes.float64)
    values = arrays.cast(fractions * (end - start) + start, meta.dtype)
    first, beyond = arrays.cast(np.array([low, high]), meta.dtype)
    return in_memory_order(np.where(values == beyond, first, values), meta)


@op(out=True)
def rand(*size: Ints, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Draws uniform random numbers in [0, 1).

    >>> refflow.rand(3, generator=refflow.Generator().manual_seed(0))
    tensor([0.4963, 0.7682, 0.0885])
    """
    return create(options, parse_varargs(size), _uniform_in(0.0, 1.0, generator))


@op()
def rand_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    memory_format: memory_format | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws uniform numbers in [0, 1), with the shape, dtype and memory order of `input`."""
    return create_like(options, input, _uniform_in(0.0, 1.0, generator), memory_format)


@op("Tensor.")
def uniform_(
    self: Tensor,
    from_: float = 0.0,
    to: float = 1.0,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Fills this tensor uniformly from [from, to)."""
    return _uniform_in(from_, to, generator, out)(dense_like(self))


def normal_with(
    mean: float,
    std: float,
    generator: Generator | None,
    has_gaps: bool = False,
    out: Tensor | None = None,
) -> Callable[[TensorMeta], Tensor]:
    if not std >= 0:
        raise RuntimeError(f"std must not be negative, but is {std}")

    def fill(whole: TensorMeta) -> Tensor:
        # Each part of a complex number has half the variance.
        spread = std / math.sqrt(2) if whole.dtype.is_complex else std
        source = generator_for(whole, generator)

        def draw(meta: TensorMeta) -> Tensor:
            in_blocks = meta.numel >= NORMAL_BLOCK and meta.is_contiguous and not has_gaps
            return _normal(
                destination(meta, out),
                meta=meta,
                mean=mean,
                std=spread,
                in_blocks=in_blocks,
                generator=source,
            )

        return _real_draws(whole, draw)

    return fill


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _normal(
    *, meta: TensorMeta, mean: float, std: float, in_blocks: bool, generator: Generator
) -> Array:
    """Uses the Box-Muller transform, which turns two uniform draws into two independent normals."""
    count = meta.numel
    standard = (
        _in_blocks(count, meta.dtype, generator) if in_blocks else _in_pairs(count, generator)
    )
    return in_memory_order(standard * std + mean, meta)


def _box_muller(radius_from: Array, angle_from: Array, axis: int) -> Array:
    radius, angle = np.sqrt(-2 * np.log1p(-radius_from)), 2 * np.pi * angle_from
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis).ravel()


def _in_pairs(count: int, generator: Generator) -> Array:
    """Draws normals pair by pair. The generator keeps an unused second value for the next call."""
    spare = [] if generator.spare_normal is None else [generator.spare_normal]
    pairs = (count - len(spare) + 1) // 2
    angle, radius = generator.uniform(2 * pairs, double=True).reshape(-1, 2).T
    values = np.concatenate([spare, _box_muller(radius, angle, axis=1)])
    generator.spare_normal = values[count] if len(values) > count else None
    return values[:count]


def normal_blocks(fractions: Array) -> Array:
    """Turns whole blocks of uniform draws into standard normals."""
    halves = fractions.reshape(-1, 2, NORMAL_BLOCK // 2)
    return _box_muller(halves[:, 0], halves[:, 1], axis=1)


def _in_blocks(count: int, dtype: dtypes.dtype, generator: Generator) -> Array:
    """Draws normals in blocks whose two halves pair up. A partial last block is redrawn whole."""

    def blocks(draws: int) -> Array:
        fractions = generator.uniform(draws, double=dtype is dtypes.float64)
        return normal_blocks(fractions[: draws - draws % NORMAL_BLOCK])

    values = blocks(count if dtype.itemsize > 2 else count - count % NORMAL_BLOCK)
    return (
        np.concatenate([values[: count - NORMAL_BLOCK], blocks(NORMAL_BLOCK)])
        if count % NORMAL_BLOCK
        else values
    )


@op(out=True)
def randn(*size: Ints, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Draws from the standard normal distribution, with mean 0 and variance 1.

    >>> refflow.randn(3, generator=refflow.Generator().manual_seed(0))
    tensor([ 1.5410, -0.2934, -2.1788])
    """
    return create(options, parse_varargs(size), normal_with(0.0, 1.0, generator))


@op()
def randn_like(
    input: Tensor,
    *,
    generator: Generator | None = None,
    memory_format: memory_format | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws standard normal numbers, with the shape, dtype and memory order of `input`."""
    return create_like(options, input, normal_with(0.0, 1.0, generator), memory_format)


@op("Tensor.")
def normal_(
    self: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    *,
    generator: Generator | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Fills this tensor from a normal distribution."""
    return normal_with(mean, std, generator, not self.is_contiguous(), out)(dense_like(self))


@op(out=True)
def randint(
    low: int | None = None,
    high: Ints | None = None,
    size: Sequence[int] | None = None,
    *,
    generator: Generator | None = None,
    **options: Unpack[Options],
) -> Tensor:
    """Draws uniform integers in [low, high), int64 by default. `low` is 0 if it is left out.

    >>> refflow.randint(10, (4,), generator=refflow.Generator().manual_seed(0))
    tensor([4, 9, 3, 0])
    """
    if size is None and isinstance(high, Sequence):
        high, size = None, high
    if high is None:
        low, high = 0, low
    if size is None or not isinstance(high, int):
        raise TypeError("needs an int as high and a sequence as size")
    return create(options, size, integers_in(low or 0, high, generator), dtypes.int64)


def integers_in(
    low: int, high: int, generator: Generator | None, bits: int | None = None
) -> Callable[[TensorMeta], Tensor]:
    """Returns a function that draws words of `bits` bits, modulo the range.

    A wide range needs 64-bit words to keep the bias small.
    """
    if low >= high:
        raise RuntimeError(f"low {low} must be less than high {high}")
    word = bits or (64 if high - low >= 2**28 else 32)

    def draw(meta: TensorMeta) -> Tensor:
        dtype, source = meta.dtype, generator_for(meta, generator)
        require(dtype, REALS, "a tensor")
        too_wide = overflows(low, dtype) or overflows(high - 1, dtype)
        if too_wide or (low < 0 and not dtype.is_signed) or (dtype is dtypes.bool and high > 2):
            raise RuntimeError(f"[{low}, {high}) is out of bounds for {dtype.name}")
        return _integers(meta, meta=meta, low=low, high=high, bits=word, generator=source)

    return draw


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _integers(*, meta: TensorMeta, low: int, high: int, bits: int, generator: Generator) -> Array:
    words = generator.words(meta.numel, bits)
    above_low = words % np.uint64(high - low) if high - low < 2**64 else words
    return in_memory_order(above_low.astype(np.int64) + low, meta)


@op(out=True)
def randperm(n: int, *, generator: Generator | None = None, **options: Unpack[Options]) -> Tensor:
    """Returns a random permutation of the integers from 0 to `n - 1`.

    >>> refflow.randperm(4, generator=refflow.Generator().manual_seed(0))
    tensor([0, 1, 3, 2])
    """

    def draw(meta: TensorMeta) -> Tensor:
        require(meta.dtype, INTEGERS + FLOATS, "a tensor")
        exact = 2 / dtypes.finfo(meta.dtype).eps if meta.dtype.is_inexact else math.inf
        if n and (n - 1 > exact or overflows(n - 1, meta.dtype)):
            raise RuntimeError(f"n {n} is too large for {meta.dtype.name}")
        return _permutation(meta, n=n, generator=generator_for(meta, generator))

    return create(options, [n], draw, dtypes.int64)


@primitive(Rounding.EXACT, effect=Effect.RANDOM)
def _permutation(*, n: int, generator: Generator) -> Array:
    """Runs the Fisher-Yates shuffle.

    Each swap depends on earlier ones, so it cannot be vectorised.
    """
    order = list(range(n))
    for i, word in enumerate(generator.words(n - 1).tolist()):
        j = i + word % (n - i)
        order[i], order[j] = order[j], order[i]
    return np.array(order)
