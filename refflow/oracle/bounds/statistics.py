"""Tests of a result's error against the noise of correct kernels: by element, by norm and by bias.

Rounding noise has a predictable size and no direction. A few noisy runs of the reference give its
size. Each run is also tested against the others as if it were the result, which shows how far a
correct result can stray by chance. The limits are a fixed multiple of that.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.tensor import dtypes
from refflow.core.tensor.storage import Array
from refflow.oracle.bounds.noise import ROUNDING_NOISE
from refflow.oracle.bounds.rounding import Arithmetic

MARGIN = 2.5
"""A result's error may be this many times the largest error among the noisy runs."""

_LEAST_FOR_PARTS, _LEAST_FOR_ELEMENTS = 3.7, 10.0  # The lowest limits, in standard deviations.
_MARGIN_OF_PARTS = 3.0
# In 8 bits, the result's own rounding dominates the error, and its size is known.
_MARGIN_IN_8_BITS = 1.5
_BIAS_SIGMAS = 6.0
# A rounded constant or a truncating cast may scale the whole result. The error of scale may be this
# many times the relative noise.
_SYSTEMATIC_NOISE = 4.0
_MOST_SYSTEMATIC = 0.00625  # It may never exceed this, the effect of two truncations to bfloat16.
# A part has lost its digits to cancellation if its energy (its sum of squares) is less than this
# many times the energy of its noise.
_FEW_DIGITS = 16
_TILE = 16
# Elements are grouped into octaves (factors of 2 in magnitude), from 2⁻⁸ of their RMS upwards.
_OCTAVES_BELOW, _OCTAVES = 8, 24
_FEWEST_IN_OCTAVE = 64
_MARGIN_OF_OCTAVES = 1.5

WHOLE, ELEMENT, BIAS, OCTAVE = "whole", "element", "bias", "octave"


class Partition(NamedTuple):
    """A way to divide a result into parts, each of which has the norm of its error tested."""

    name: str
    dims: tuple[int, ...]  # The dims that a part extends along.
    length: int = 0  # How far it extends along each of them, or 0 for all the way.

    def sums(self, x: Array) -> Array:
        if not self.length:
            return np.asarray(x.sum(self.dims, keepdims=True))
        for dim in reversed(self.dims):
            x = np.add.reduceat(x, np.arange(0, x.shape[dim], self.length), dim)
        return x

    def spread(self, parts: Array, shape: tuple[int, ...]) -> Array:
        """Gives each element the value of its part."""
        for dim in self.dims if self.length else ():
            parts = parts.take(np.arange(shape[dim]) // self.length, dim)
        return np.broadcast_to(parts, shape)


def partitions(shape: tuple[int, ...]) -> Iterator[Partition]:
    dims = tuple(dim for dim, size in enumerate(shape) if size > 1)
    yield Partition(WHOLE, dims)
    lines = {"row": dims[-1:], "column": dims[-2:-1]} if len(dims) > 1 else {}
    for dim in dims if len(dims) > 2 else ():
        lines[f"slice along dim {dim}"] = tuple(each for each in dims if each != dim)
    for name, along in lines.items():
        if math.prod(shape[dim] for dim in along) >= _TILE:  # The norm of fewer varies too much.
            yield Partition(name, along)
    if math.prod(shape[dim] for dim in dims[-2:]) > 2 * _TILE**2:
        yield Partition("tile", dims[-2:], _TILE if len(dims) > 1 else _TILE**2)


class Excess(NamedTuple):
    """The test that comes nearest to failing, or that fails by the most."""

    ratio: float  # The statistic divided by its limit. Above 1, the test fails.
    test: str
    where: Array  # The elements that fail, or those of the parts that stand out.
    bias: float  # The relative error of scale.

    def describe(self, label: str) -> str:
        times = f"{self.ratio:.3g} times what rounding explains"
        if self.test in (BIAS, OCTAVE):
            subject = f"{label} is" if self.test == BIAS else f"{label}'s elements of one size are"
            side = "large" if self.bias > 0 else "small"
            return f"{subject} on average {100 * abs(self.bias):.3g}% too {side}, which is {times}"
        part = label if self.test == WHOLE else f"the worst {self.test} of {label}"
        return f"the error of {part} is {times}"


class Limits(NamedTuple):
    """The largest errors that a result may have. Errors are in multiples of `unit`."""

    unit: float
    elements: Array  # For each element, the largest error.
    norms: Mapping[str, Array]  # For each partition, the largest L2 norm of each part's error.
    systematic: float  # The relative error of scale that is removed before norms are taken.
    bias: float  # The largest relative error of scale.
    octaves: Array | None = None  # The largest error of scale for each octave of magnitude.

    def test(self, expected: Array, error: Array) -> Excess:
        """Tests `error`, which must be finite. `expected` is the truth."""
        truth, error = _scaled(expected, self.unit), error / self.unit
        bias = _slope(error, truth)
        elements = _ratio(np.abs(error), self.elements)
        found = [(float(elements.max()), ELEMENT, elements, None)]
        energy = _energy(error - min(max(bias, -self.systematic), self.systematic) * truth)
        plain = _energy(error)
        for partition in partitions(error.shape):
            if (limit := self.norms.get(partition.name)) is not None:
                norm = np.sqrt(np.minimum(partition.sums(energy), partition.sums(plain)))
                ratios = _ratio(norm, limit)
                found.append((float(ratios.max()), partition.name, ratios, partition))  # type: ignore[arg-type]
        ratio, name, ratios, worst = max(found, key=lambda each: each[0])
        if self.bias and abs(bias) / self.bias > ratio:
            return Excess(abs(bias) / self.bias, BIAS, np.broadcast_to(True, error.shape), bias)
        if self.octaves is not None:
            octave = _octaves(truth)
            slopes = _slopes(error, truth, octave)
            at = int(np.argmax(shares := _ratio(np.abs(slopes), self.octaves)))
            if shares[at] > ratio:
                return Excess(float(shares[at]), OCTAVE, octave == at, float(slopes[at]))
        # Parts that come near the worst one are marked too, so that the fault's whole extent shows.
        failed = ratios > (min(1, ratio / 2) if worst else 1)
        return Excess(ratio, name, worst.spread(failed, error.shape) if worst else failed, bias)


def limits(expected: Array, dtype: dtypes.dtype, deviations: Sequence[Array]) -> Limits:
    """Derives the limits from the deviations of the noisy runs from the truth, `expected`.

    An element that is not finite in one of the runs has no limit of its own.
    """
    largest = [np.abs(x[np.isfinite(x)]).max(initial=0) for x in (expected, deviations[0])]
    unit = float(max(largest)) or 1.0
    truth, runs = _scaled(expected, unit), [_scaled(each, unit) for each in deviations]
    signal, energies = _energy(truth), [_energy(each) for each in runs]
    floor = _least_variance(expected, signal, dtype, unit)
    total = sum(energies[1:], energies[0])
    variance = np.maximum(total / len(runs), floor)
    relative = math.sqrt(variance.sum() / signal.sum()) if signal.any() else 0.0

    pooled = np.maximum(np.maximum(_pooled(variance), floor), min(relative, 1) ** 2 * signal)
    elements = _limit(energies, pooled, _LEAST_FOR_ELEMENTS)
    for each in deviations:
        np.copyto(elements, np.inf, where=~np.isfinite(each) & np.isfinite(expected))

    norms = {}
    for partition in partitions(expected.shape):
        sums, signals = [partition.sums(each) for each in energies], partition.sums(signal)
        # A norm that a few elements dominate varies more than one that many share.
        chance = 1 + 2 * _ratio(np.sqrt(partition.sums(variance**2)), partition.sums(variance))
        margin, least = MARGIN, np.maximum(_LEAST_FOR_PARTS, _MARGIN_OF_PARTS * chance)
        if partition.name == WHOLE:
            margin = MARGIN if dtype.itemsize > 1 else _MARGIN_IN_8_BITS
            least = margin * chance
        usual = _usual_energy(partition.sums(total) / len(runs), signals)
        lowest = np.maximum(partition.sums(floor), usual)
        norms[partition.name] = _limit(sums, lowest, least, margin)

    systematic = min(_SYSTEMATIC_NOISE * relative, _MOST_SYSTEMATIC)
    chance = _BIAS_SIGMAS * float(_ratio(np.sqrt((signal * variance).sum()), signal.sum()))
    seen = max(abs(_slope(each, truth)) for each in runs)
    bias = max(systematic + chance + 4 * relative**2, 3 * seen)
    octaves = None
    if dtype.itemsize <= 2 and truth.size >= _FEWEST_IN_OCTAVE:
        octaves = _octave_limits(truth, variance, runs, systematic)
    return Limits(unit, elements, norms, systematic, bias if signal.any() else 0.0, octaves)


def _octave_limits(
    truth: Array, variance: Array, runs: Sequence[Array], systematic: float
) -> Array:
    """Returns limits on the bias of each octave.

    In a result of 16 bits or fewer, the rounding of the largest elements would otherwise hide a
    fault in the smaller ones.
    """
    octave, signal = _octaves(truth), _energy(truth)
    power = _totals(signal, octave)
    noise = np.sqrt(_ratio(_totals(variance, octave), power))
    chance = _BIAS_SIGMAS * _ratio(np.sqrt(_totals(signal * variance, octave)), power)
    seen = np.abs([_slopes(each, truth, octave) for each in runs]).max(0)
    limit = np.maximum(systematic + _MARGIN_OF_OCTAVES * noise + chance, 3 * seen)
    counts = np.bincount(octave.ravel(), minlength=_OCTAVES)
    return np.where((counts >= _FEWEST_IN_OCTAVE) & (np.arange(_OCTAVES) > 0), limit, np.inf)


def _octaves(truth: Array) -> Array:
    """Numbers each element's octave. Number 0 is for those that are too small to be tested."""
    rms = math.sqrt(np.vdot(truth, truth).real / truth.size) or 1.0
    exponent = np.frexp(np.abs(truth) * (2**_OCTAVES_BELOW / rms))[1]
    return np.asarray(np.clip(exponent, 0, _OCTAVES - 1), np.uint8)


def _totals(x: Array, octave: Array) -> Array:
    return np.bincount(octave.ravel(), x.ravel(), _OCTAVES)


def _slopes(error: Array, truth: Array, octave: Array) -> Array:
    return _ratio(_totals((error * truth.conj()).real, octave), _totals(_energy(truth), octave))


def _limit(
    energies: Sequence[Array], floor: Array, least: Array | float, margin: float = MARGIN
) -> Array:
    """Returns the limit on each part's norm, from its squared norms in the noisy runs."""
    total, count = sum(energies[1:], energies[0]), len(energies)
    furthest = max(
        float(_ratio(each, np.maximum((total - each) / (count - 1), floor)).max())
        for each in energies
    )
    sigmas = np.maximum(least, margin * math.sqrt(furthest) if math.isfinite(furthest) else 0)
    return np.asarray(sigmas * np.sqrt(np.maximum(total / count, floor)))


def _usual_energy(noise: Array, signal: Array) -> Array:
    """Returns the noise that each part would have if it were like the other parts.

    That noise is in proportion to the part's energy. A part that cancellation has reduced to little
    more than noise gets the mean noise of all parts instead.
    """
    has_digits = signal > _FEW_DIGITS * noise
    share = np.median(noise[has_digits] / signal[has_digits]) if has_digits.any() else 0.0
    return np.asarray(np.where(has_digits | (noise == 0), share * signal, noise.mean()))


def _least_variance(expected: Array, signal: Array, dtype: dtypes.dtype, unit: float) -> Array:
    """Returns a lower limit on the variance of each element.

    It covers rounding the result to its dtype. Except in 8 bits, it also covers one more rounding,
    whose error is in proportion to the element.
    """
    model = Arithmetic(dtype)
    step = _scaled(model.ulp(expected) + model.underflow(expected), unit)
    others = (ROUNDING_NOISE * model.eps) ** 2 if dtype.itemsize > 1 else 0.0
    return np.asarray(np.square(step) / 12 + others * signal)


def _pooled(variance: Array) -> Array:
    """Estimates each element's variance from the less noisy means of its row and its column."""
    dims = tuple(dim for dim, size in enumerate(variance.shape) if size > 1)
    rows = variance.mean(dims[-1:], keepdims=True)
    if len(dims) < 2 or not rows.any():
        return np.asarray(rows)
    return np.asarray(rows * (variance.mean(dims[:-1], keepdims=True) / rows.mean()))


def _scaled(x: Array, unit: float) -> Array:
    return np.asarray(np.where(np.isfinite(x), x, 0) / unit)


def _energy(x: Array) -> Array:
    return np.asarray(np.square(np.abs(x) if x.dtype.kind == "c" else x))


def _slope(error: Array, truth: Array) -> float:
    power = np.vdot(truth, truth).real
    return float(np.vdot(truth, error).real / power) if power else 0.0


def _ratio(value: Any, limit: Any) -> Array:
    """Divides, with 0 / 0 taken as 0."""
    return np.asarray(np.where(value == 0, 0.0, np.divide(value, limit)))
