"""An error model that gives every step random errors of the size that a correct kernel makes.

Each step errs in its own dtype. A step on 16-bit floats computes in float32 and rounds its result
once. Beyond that, a kernel with 16-bit inputs or results may round three kinds of value to 16 bits:

- a computed operand of a matrix product, such as attention's probabilities;
- the partial results of a sum, as in split-K, if the kernel's results have 16 bits or fewer;
- on the same condition, the terms of a final addition, such as RoPE's products with its tables.

A kernel may never round an accumulator, an index or an angle to 16 bits.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from refflow.core.dispatch import reference
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Rounding
from refflow.core.dispatch.properties import Effect
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matmul import _matmul
from refflow.ops.nn.linear import _linear
from refflow.ops.nn.normalization.batch_norm import _batch_statistics
from refflow.ops.pointwise.logarithms import _log2
from refflow.ops.reductions.sums import _mean
from refflow.oracle.bounds import rounding
from refflow.oracle.bounds.dataflow import ADDITIONS, PRODUCTS, SCALINGS, is_narrow
from refflow.oracle.bounds.exact import BLOCK, ErrorModel, Step
from refflow.oracle.bounds.rounding import Arithmetic, Profile, is_inexact
from refflow.oracle.bounds.worst_case import scramble_undefined

ROUNDING_NOISE = 0.215
"""The root mean square of the relative error of one rounding, in units of the dtype's eps."""

_FUNCTION_NOISE = 3  # The relative error, in eps, of a function such as `exp`.
_JUMP = 4  # A decision may go either way within this many times the noise of its operand.
_EXPONENT_BITS = 0x7FF << 52


@dataclass
class Precision:
    """The assumptions about precision that all trials of one case share."""

    profile: Profile
    working: dtypes.dtype | None  # The 16-bit dtype of the inputs or results, if there is one.
    has_narrow_inputs: bool
    has_narrow_results: bool
    final_additions: set[int]
    _terms: dict[Hashable, float] = field(default_factory=dict)

    @property
    def partial_noise(self) -> float:
        """The relative noise of a partial result that may be stored in 16 bits, or else 0."""
        if self.working is None or not self.has_narrow_results:
            return 0.0
        return ROUNDING_NOISE * dtypes.finfo(self.working).eps

    def noise_of(self, step: Step) -> float:
        """Returns the relative noise of a step's arithmetic, before its result is stored."""
        call, profile = step.call, self.profile
        model = Arithmetic(call.results[0].dtype, profile=profile)
        eps = model.sides * dtypes.finfo(dtypes.accumulator(model.stored)).eps
        if call.primitive in ADDITIONS or call.primitive in SCALINGS:
            return eps
        if call.primitive.rounding is Rounding.POINTWISE:
            return _FUNCTION_NOISE * eps
        if profile.narrow_accumulator and self.working is not None:
            eps = ROUNDING_NOISE * 3 * dtypes.finfo(self.working).eps
        terms = self._count_terms(step)
        noise = eps * (1 + (terms if profile.any_order else math.sqrt(terms)) / 4)
        if call.primitive.rounding is Rounding.REDUCTION:
            return noise + 2 * eps
        if call.primitive in PRODUCTS and model.stored is not dtypes.float64:
            if self.has_narrow_inputs:  # Tensor cores truncate, so their errors add up linearly.
                noise += terms * dtypes.finfo(dtypes.float32).eps / 32
            if profile.tf32 and model.stored.to_real() is dtypes.float32:
                noise += rounding.TF32_EPS / 2
        if profile.winograd and call.primitive in rounding.CONVOLUTIONS:
            noise *= rounding.WINOGRAD_GROWTH
        return noise

    def _count_terms(self, step: Step) -> float:
        call, inputs = step.call, step.inputs
        if call.primitive in (_matmul, _linear):
            return float(inputs[0].shape[-1])
        if call.primitive.rounding is Rounding.REDUCTION:
            return rounding.terms_of_reduction(call)
        if (key := call.key()) not in self._terms:
            ones = [np.ones(x.shape) if is_inexact(x) else x for x in inputs]
            self._terms[key] = float(np.abs(step.evaluate(ones)[0]).max(initial=1))
        return self._terms[key]


class Noise(ErrorModel):
    """One random trial. Trial 0 rounds to the nearest, and the others to a shifted grid."""

    def __init__(self, precision: Precision, trial: int) -> None:
        self._precision, self._trial = precision, trial
        self._random = np.random.default_rng([trial, 1])

    def compute(self, step: Step) -> list[Array]:
        call = step.call
        if call.primitive.rounding is Rounding.SOLVE or call.primitive.effect is Effect.RANDOM:
            outputs = self._within_bounds(step)
        else:
            noise = self._precision.noise_of(step)
            outputs = step.evaluate(self._operands(step, noise))
            if any(is_inexact(y) and np.isnan(y.sum()) for y in outputs):
                # The noise may have pushed an operand out of the function's domain.
                pairs = zip(outputs, step.evaluate(step.inputs), strict=True)
                outputs = [np.where(np.isnan(y), plain, y) for y, plain in pairs]
            plain, outputs = outputs[0], [self._jittered(y, noise) for y in outputs]
            if step.number in self._precision.final_additions:
                outputs[0] = outputs[0] + self._noise_of_terms(step, noise)
            outputs[0] = _unless_exact(call, plain, outputs[0])
            if call.primitive is _log2:
                # A power of two has an exact logarithm. `Drift` covers kernels that miss it.
                exact = step.evaluate(step.inputs)[0]
                outputs[0] = np.where(exact == np.rint(exact), exact, outputs[0])
        metas = [*call.results, *(call.inputs[at] for at in call.mutated)]
        return [
            self.cast(y, meta.dtype) if is_narrow(meta.dtype) else y
            for y, meta in zip(outputs, metas, strict=True)
        ]

    def _within_bounds(self, step: Step) -> list[Array]:
        outputs = step.evaluate(step.inputs)
        model = Arithmetic(dtypes.accumulator(step.call.results[0].dtype))
        bounds = rounding.bounds(step.call, step.evaluate, step.inputs, outputs, model)
        return [
            y + bound * rounding.signs(self._random, y.shape) if is_inexact(y) else y
            for y, bound in zip(outputs, bounds, strict=True)
        ]

    def _operands(self, step: Step, noise: float) -> list[Array]:
        """Returns the operands with the errors that stand for the step's internal roundings."""
        call, precision, inputs = step.call, self._precision, list(step.inputs)
        floats = [at for at, x in enumerate(inputs) if is_inexact(x)]
        if call.primitive in ADDITIONS or call.primitive in SCALINGS or not floats:
            return inputs
        if call.primitive.rounding is Rounding.POINTWISE:
            return [self._jittered(x, noise / _FUNCTION_NOISE) if x.ndim else x for x in inputs]
        if call.primitive.rounding is Rounding.REDUCTION and call.primitive is not _mean:
            size, inner = inputs[floats[0]].size // max(rounding.terms_of_reduction(call), 2), noise
            stored = call.inputs[floats[0]].dtype
            eps = dtypes.finfo(dtypes.accumulator(stored)).eps
            if is_narrow(stored) or call.primitive is _batch_statistics:
                inner += precision.partial_noise  # A kernel may store its statistics in 16 bits.

            def after_step(y: Array) -> Array:  # Only the steps that reduce get noise of their own.
                return self._jittered(y, inner) if y.size <= size else y

            for at in floats:
                inputs[at] = rounding.with_each_step(
                    self._jittered(inputs[at], 2 * eps), after_step
                )
            return inputs
        if call.primitive in PRODUCTS and precision.working is not None:
            given = [meta.dtype for meta in call.inputs]
            cut = [at for at in floats[:2] if step.is_computed[at] and not is_narrow(given[at])]
            for at in cut:
                inputs[at] = self.cast(inputs[at], precision.working)
            if any((inputs[at] != step.inputs[at]).any() for at in cut):
                return inputs
        # Relative noise on the terms gives each sum an error in proportion to √Σterms².
        for at in floats[:1] if call.primitive in PRODUCTS else floats:
            inputs[at] = self._jittered(inputs[at], noise + precision.partial_noise)
        return inputs

    def _noise_of_terms(self, step: Step, noise: float) -> Array:
        """Returns the error of an addition whose computed terms were rounded before it.

        A kernel may compute a term by another formula, as flash attention does for the row sums of
        its backward pass. So each term counts as no smaller than the root mean square of its row.
        """
        shape = step.call.results[0].shape
        power = np.zeros(shape)
        for x, is_computed in zip(step.inputs, step.is_computed, strict=True):
            if is_computed:
                square = np.square(np.abs(np.where(np.isfinite(x), x, 0)))
                power += np.maximum(square, square.mean(-1, keepdims=True)) if x.ndim else square
        scale = 4 * noise + self._precision.partial_noise
        size = np.sqrt(np.where(np.isfinite(power), power, 0))
        return np.asarray(self._jittered(size, scale, mean=0))

    def _jittered(self, x: Array, noise: float, mean: float = 1) -> Array:
        """Multiplies each element by a normal random number with the deviation `noise`."""
        if not is_inexact(x):
            return x
        flat, normals = np.asarray(x).reshape(-1), _normals()
        if flat.size <= BLOCK:
            start = self._random.integers(BLOCK)
            return (flat * (mean + noise * normals[start : start + flat.size])).reshape(x.shape)
        result, factors = np.empty_like(flat), mean + noise * normals
        for at in range(0, flat.size, BLOCK):
            part, start = flat[at : at + BLOCK], self._random.integers(BLOCK)
            np.multiply(part, factors[start : start + part.size], out=result[at : at + BLOCK])
        return result.reshape(x.shape)

    def cast(self, values: Array, dtype: dtypes.dtype) -> Array:
        """Rounds to the dtype's grid, shifted at random. Equal values thus get equal errors."""
        if values.dtype.kind == "c":
            return np.asarray(self.cast(values.real, dtype) + 1j * self.cast(values.imag, dtype))
        if values.dtype != np.float64:
            return values
        limits, shift = dtypes.finfo(dtype), self._random.random() if self._trial else 0.0
        flat = np.ascontiguousarray(values).reshape(-1)
        result = np.empty_like(flat)
        for at in range(0, flat.size, BLOCK):
            part = flat[at : at + BLOCK]
            binade = (part.view(np.int64) & _EXPONENT_BITS).view(np.float64)
            ulp = np.maximum(binade, limits.tiny) * limits.eps
            steps = np.abs(part) / ulp
            # Representable values are unchanged. So are NaN and infinity, for which this is false.
            is_between = steps > np.floor(steps)
            moved = np.clip(np.rint(steps + shift) - shift, 0, 2 * steps) * ulp
            result[at : at + BLOCK] = np.where(is_between, np.copysign(moved, part), part)
        return result.reshape(values.shape)


class Drift(ErrorModel):
    """Shifts all rounded values slightly in one direction, to flip decisions that are close."""

    def __init__(self, precision: Precision, direction: int) -> None:
        self._precision, self._direction = precision, direction

    def compute(self, step: Step) -> list[Array]:
        outputs, call = step.evaluate(step.inputs), step.call
        if call.primitive.rounding is Rounding.SOLVE or call.primitive.effect is Effect.RANDOM:
            return outputs
        size = np.abs(np.where(np.isfinite(outputs[0]), outputs[0], 0))
        if call.primitive.rounding is Rounding.SUM and size.ndim and size.size:
            size = size + size.mean(-1, keepdims=True) * (size > 0)  # The terms may have cancelled.
        if is_inexact(outputs[0]):
            share = self._direction * _JUMP * self._precision.noise_of(step)
            outputs[0] = _unless_exact(call, outputs[0], outputs[0] + share * size)
        return outputs

    def decide(self, step: Step, results: Sequence[Tensor], operands: Sequence[Tensor]) -> None:
        primitive, working = step.call.primitive, self._precision.working
        if primitive.rounding is not Rounding.DECISION or not any(step.is_computed):
            super().decide(step, results, operands)
        else:
            inputs = [reference.read(operand, primitive) for operand in operands]
            at = step.is_computed.index(True)
            eps = dtypes.finfo(operands[at].dtype).eps
            if working is not None and results[0].dtype.is_inexact:  # The value is quantized.
                eps = max(eps, dtypes.finfo(working).eps / 2)
            moved = inputs[at] + self._direction * eps * np.abs(inputs[at])
            inputs[at] = np.where(np.isfinite(inputs[at]), moved, inputs[at])
            arrays.write(results[0], reference.evaluate(step.call, inputs)[0])
        if primitive.rounding is Rounding.SELECTION:
            scramble_undefined(results[0], operands, upwards=self._direction > 0)


def _unless_exact(call: Call, plain: Array, moved: Array) -> Array:
    """Returns `moved`, but without noise where a sum or product is exact in float32.

    Arithmetic that computes an index is usually exact in this way.
    """
    if plain.dtype != np.float64 or not (call.primitive in ADDITIONS or call.primitive in SCALINGS):
        return moved
    moved = np.asarray(moved)
    if moved.shape == plain.shape:
        np.copyto(moved, plain, where=plain.astype(np.float32) == plain)
    return moved


@cache
def _normals() -> Array:
    """Returns a table of normal numbers. Taking slices of it is far cheaper than drawing."""
    return np.random.default_rng(0).standard_normal(2 * BLOCK)
