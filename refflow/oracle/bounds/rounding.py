"""Bounds the error of one primitive's result, according to the primitive's `Rounding`.

Everything here is derived from the primitive's own body, evaluated in float64.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Rounding
from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.nn import convolution, rnn_scans
from refflow.ops.reductions import sums

POINTWISE_ULPS = 5
"""The factor `c` in the bound `c · (ulp(t) + |f′(x)| · ulp(x))`, where `t` is the true `f(x)`.

Good math libraries need a factor of up to 4.1.
"""

_NUDGE = 2.0**-26  # This is small enough to measure a slope, and large enough for float64.
_TRIALS = 6

CONVOLUTIONS = {
    convolution._convolution,
    convolution._convolution_input,
    convolution._convolution_weight,
}
_RECURRENCES = {
    rnn_scans.rnn_scan,
    rnn_scans.rnn_scan_backward,
    rnn_scans.gru_scan,
    rnn_scans.gru_scan_backward,
    rnn_scans.lstm_scan,
    rnn_scans.lstm_scan_backward,
}

Body = Callable[[Sequence[Array]], list[Array]]
"""Takes a call's flat operands, and returns its results and the operands that it updates."""


class Profile(NamedTuple):
    """The shortcuts that a target declares. Each widens only the bounds that it touches."""

    flush_to_zero: bool = False  # Subnormal inputs and results may count as 0.
    tf32: bool = False  # The factors of a float32 product may keep only 10 bits of their fraction.
    narrow_accumulator: bool = False  # Sums of 16-bit floats may be held in 16 bits.
    # A convolution's error at one output may depend on the terms of nearby outputs.
    winograd: bool = False
    any_order: bool = False  # All the rounding errors of a long sum may fall the same way.


IEEE = Profile()
"""The profile without shortcuts: direct algorithms that add up in at least float32."""

TF32_EPS = 2.0**-10
WINOGRAD_GROWTH = 8  # The transforms of F(4×4, 3×3) magnify the error of a sum by this factor.


class Arithmetic(NamedTuple):
    """The arithmetic that an implementation is assumed to use."""

    stored: dtypes.dtype
    any_order: bool = False  # Whether a sum's errors may all fall the same way.
    profile: Profile = IEEE

    @property
    def eps(self) -> float:
        return dtypes.finfo(self.stored).eps

    @property
    def accumulator(self) -> dtypes.finfo:
        is_narrow = self.profile.narrow_accumulator
        return dtypes.finfo(self.stored if is_narrow else dtypes.accumulator(self.stored))

    @property
    def sides(self) -> int:
        """The factor on each bound: 2 in float64, where the truth errs as much, and otherwise 1."""
        return 2 if self.stored.to_real() is dtypes.float64 else 1

    def ulp(self, values: Array) -> Array:
        """Returns the spacing of floats at these values, or 0 for 0, NaN and infinity."""
        size = np.abs(values)
        _, exponent = np.frexp(np.maximum(size, dtypes.finfo(self.stored).tiny))
        return np.where(np.isfinite(size) & (size != 0), np.ldexp(self.eps, exponent - 1), 0.0)

    def underflow(self, values: Array) -> Array:
        """Returns the absolute error that underflow may cause, which is the smallest normal."""
        return np.where(values != 0, self.accumulator.tiny, 0.0)

    def of_sum(self, terms: Any) -> Array:
        """Returns the error of a sum of `terms` terms, relative to the sum of their magnitudes."""
        u = self.accumulator.eps / 2
        terms = terms * (4 if self.stored.is_complex else 1)  # A complex product is four real ones.
        likely: Array = 2 * np.sqrt(terms) * u
        if not self.any_order:
            return likely
        worst = np.maximum(likely, terms * u / np.maximum(1 - terms * u, u))
        return np.asarray(worst + self.eps)  # A few partial sums may have been stored.


def bounds(
    call: Call, body: Body, inputs: Sequence[Array], truths: Sequence[Array], model: Arithmetic
) -> list[Array]:
    """Returns the largest error allowed in each element of each result of a primitive."""
    match call.primitive.rounding:
        # This is an optimizer's step, which has several results.
        case Rounding.POINTWISE if call.mutated:
            found = _reduces(call, body, inputs, truths, model)
        case Rounding.POINTWISE:
            found = [pointwise(lambda xs: body(xs)[0], inputs, truths[0], model)]
        case Rounding.SUM:
            found = _sums(call, body, inputs, truths, model)
        case Rounding.REDUCTION:
            found = _reduces(call, body, inputs, truths, model)
        case Rounding.SOLVE:
            found = _solves(body, inputs, truths, model)
        case _:  # The error of a random draw scales with the distribution's width.
            found = [POINTWISE_ULPS * model.ulp(np.abs(t).max()) for t in truths]
    pairs = zip(found, truths, strict=True)
    return [np.where(np.isfinite(truth), model.sides * bound, 0.0) for bound, truth in pairs]


def pointwise(
    function: Callable[[Sequence[Array]], Array],
    inputs: Sequence[Array],
    truth: Array,
    model: Arithmetic,
) -> Array:
    """Returns a few ulp of the result, plus the effect of moving each input by a few ulp."""
    bound = POINTWISE_ULPS * model.ulp(truth) + model.underflow(truth)
    for position, x in _inexact(inputs):
        step = POINTWISE_ULPS * model.ulp(x) * np.sign(x)
        moved = [[*inputs[:position], x + each, *inputs[position + 1 :]] for each in (step, -step)]
        bound = bound + np.maximum(*(_change(function(each), truth) for each in moved))
    return bound


def _sums(
    call: Call, body: Body, inputs: Sequence[Array], truths: Sequence[Array], model: Arithmetic
) -> list[Array]:
    """Bounds the error of a sum.

    The body is linear, so running it on absolute values gives Σ|terms|, and running it on ones
    counts the terms.
    """
    magnitudes = body([np.abs(x) if is_inexact(x) else x for x in inputs])
    counts = body([np.ones(x.shape) if is_inexact(x) else x for x in inputs])
    are_whole = _are_whole(inputs)
    found = []
    for truth, magnitude, count in zip(truths, magnitudes, counts, strict=True):
        error = model.of_sum(count) * magnitude + count * model.underflow(magnitude)
        # Small whole numbers add up exactly in any order, so even one lost term is detected.
        error = np.where(are_whole & (magnitude <= 1 / model.accumulator.eps), 0.0, error)
        error = error + _of_shortcuts(call, magnitude, count, model)
        may_overflow = magnitude > model.accumulator.max
        found.append(np.where(may_overflow, np.inf, model.ulp(truth) + error))
    return found


def _are_whole(inputs: Sequence[Array]) -> bool:
    return all((x == np.rint(x)).all() for _, x in _inexact(inputs))


def _of_shortcuts(call: Call, magnitude: Array, count: Array, model: Arithmetic) -> Array:
    """Returns the error that the target's profile adds to a sum."""
    error = np.zeros(magnitude.shape)
    factors = sum(meta.dtype.is_inexact for meta in call.inputs)
    if model.profile.tf32 and factors > 1 and model.stored.to_real() is dtypes.float32:
        error = error + 2 * TF32_EPS * magnitude
    if model.profile.winograd and call.primitive in CONVOLUTIONS:
        image = tuple(range(-len(call.attributes["window"].kernel), 0))
        # Winograd's algorithm mixes the terms of a tile, so errors and NaN spread across it.
        nearby = magnitude.max(image, keepdims=True)
        spread = WINOGRAD_GROWTH * model.of_sum(count.max()) * nearby
        error = error + np.where(np.isnan(spread), np.inf, spread)
    return error


def _reduces(
    call: Call, body: Body, inputs: Sequence[Array], truths: Sequence[Array], model: Arithmetic
) -> list[Array]:
    """Bounds a reduction like a sum, with its sensitivity to errors in place of Σ|terms|.

    The trials perturb the inputs away from zero, upwards, or at random. Each step of the formula
    is also perturbed, because `log(1 + tiny)` loses digits that no change of its input explains.
    """
    random = np.random.default_rng(0)

    def at_random(x: Array) -> Array:
        return x * (1 + _NUDGE * signs(random, x.shape))

    def nudged(x: Array, trial: int) -> Array:
        direction = signs(random, x.shape) if trial > 1 else np.sign(x.real) if trial else 1
        return with_each_step(x * (1 + _NUDGE * direction), at_random)

    slopes = _slopes(body, inputs, truths, nudged)
    # Whole numbers give the same sum in any order.
    if call.primitive is sums._mean and _are_whole(inputs):
        model = model._replace(any_order=False)
    share = model.eps + model.of_sum(terms_of_reduction(call))
    return [
        POINTWISE_ULPS * model.ulp(truth) + model.underflow(truth) + share * slope
        for truth, slope in zip(truths, slopes, strict=True)
    ]


def terms_of_reduction(call: Call) -> int:
    """Returns the number of terms in the longest sum inside a primitive."""
    if "dims" in call.attributes:
        return max(math.prod(call.inputs[0].shape[dim] for dim in call.attributes["dims"]), 1)
    if call.primitive.rounding is Rounding.POINTWISE:
        return 1
    if call.primitive in _RECURRENCES:  # Each step is a matrix product.
        return max(call.inputs[call.owners.index("weight")].shape)
    return max(max(meta.numel for meta in call.inputs) // max(call.results[0].numel, 1), 1)


def _solves(
    body: Body, inputs: Sequence[Array], truths: Sequence[Array], model: Arithmetic
) -> list[Array]:
    """Bounds a solver by its backward error, relative to the matrix's largest entry.

    The solution is itself computed by sums, so its bound is at least the error of those sums.
    """
    random = np.random.default_rng(0)

    def largest(x: Array) -> Array:
        return np.asarray(np.abs(x).max(tuple(range(x.ndim))[-2:], keepdims=True, initial=0))

    def nudged(x: Array, trial: int) -> Array:
        return np.asarray(x + _NUDGE * largest(x) * random.standard_normal(x.shape))

    slopes = _slopes(body, inputs, truths, nudged)
    share = model.eps + model.of_sum(max(inputs[0].shape[-2:]))
    # Elements that no perturbation moves, such as the zeros beside a triangle, are exact.
    return [
        model.ulp(truth)
        + model.underflow(truth)
        + share * largest(np.maximum(slope, np.abs(truth))) * (slope > 0)
        for truth, slope in zip(truths, slopes, strict=True)
    ]


def _slopes(
    body: Body,
    inputs: Sequence[Array],
    truths: Sequence[Array],
    nudged: Callable[[Array, int], Array],
) -> list[Array]:
    """Returns each result's largest change per unit of perturbation of the inputs."""
    slopes = [np.zeros(truth.shape) for truth in truths]
    for trial in range(_TRIALS):
        moved = body([nudged(x, trial) if is_inexact(x) else x for x in inputs])
        for slope, result, truth in zip(slopes, moved, truths, strict=True):
            np.maximum(slope, _change(result, truth) / _NUDGE, out=slope)
    return slopes


def _change(moved: Array, truth: Array) -> Array:
    """Returns the absolute change, or 0 where the step has left the function's domain."""
    change = np.abs(np.asarray(moved) - truth)
    return np.where(np.isfinite(change), change, 0.0)


def with_each_step(x: Array, change: Callable[[Array], Array]) -> Array:
    """Returns a view of `x` that applies `change` to each float result that NumPy derives."""
    stepped = np.asarray(x).view(_Stepped)
    stepped.change = change
    return stepped


class _Stepped(np.ndarray[Any, Any]):
    change: Callable[[Array], Array]

    def __array_finalize__(self, parent: Any) -> None:
        self.change = getattr(parent, "change", np.asarray)

    def __array_wrap__(self, array: Any, context: Any = None, scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return with_each_step(self.change(plain) if is_inexact(plain) else plain, self.change)


def signs(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Returns random signs with sizes from ½ to 1, since equal sizes would often cancel."""
    drawn = random.uniform(-0.5, 0.5, shape)
    return np.asarray(drawn + np.copysign(0.5, drawn))


def is_inexact(x: Array) -> bool:
    return x.dtype.kind in "fc"


def _inexact(inputs: Sequence[Array]) -> Iterator[tuple[int, Array]]:
    return ((position, x) for position, x in enumerate(inputs) if is_inexact(x))
