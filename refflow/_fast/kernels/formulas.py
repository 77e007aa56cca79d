"""Primitives that have no C kernel, but that are faster as ops which do than as NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Body, Primitive
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.tensor import from_array
from refflow.ops.linalg.matrices import identity
from refflow.ops.linalg.matrix_powers import _matrix_exp
from refflow.ops.reductions.variance import _std, _var

# For each primitive, a function that returns the formula for a call, or None if it has none.
FORMULAS: dict[Primitive, Callable[[Call], Body | None]] = {}


def _of_parts(call: Call) -> Body | None:
    """The variance of complex numbers is the sum of those of their two parts."""

    def formula(z: Tensor, *, dims: Shape, freedom: float) -> Tensor:
        meta = call.results[0]
        real, imag = (call.primitive(meta, x, dims=dims, freedom=freedom) for x in (z.real, z.imag))
        return real + imag if call.primitive is _var else real.hypot(imag)

    return formula if call.inputs[0].dtype.is_complex and call.attributes["freedom"] else None


FORMULAS[_var] = FORMULAS[_std] = _of_parts

_STRIDE = 4  # The series is summed as a polynomial in this power of the matrix.


def _scaling_and_squaring(a: Tensor) -> Tensor:
    """Sums the series of `exp(A / 2ˢ)` in double precision, and squares that `s` times.

    `s` comes from the norms of powers of `A`, as Al-Mohy and Higham advise, so that a matrix with a
    large norm and small eigenvalues is not scaled more than it needs.
    """
    terms = 20 if a.dtype.to_real() is dtypes.float64 else 16
    a = a.to(dtypes.widest(a.dtype))
    powers = [identity(a, a.shape[-1]), a]
    for _ in range(_STRIDE - 1):
        powers.append(powers[-1] @ a)
    third, fourth = (powers[k].abs().sum(-2, keepdim=True).amax(-1, keepdim=True) for k in (3, 4))
    halvings = (third.log2() / 3).maximum(fourth.log2() / 4).ceil().clamp(min=0)
    if not (most := float(halvings.amax())) <= 64:  # The matrix is huge or not finite.
        return _with_numpy(a)
    if most:
        powers = [power * (-k * halvings).exp2() if k else power for k, power in enumerate(powers)]
    total = None
    for first in range(terms - _STRIDE, -1, -_STRIDE):
        total = a.new_zeros(a.shape) if total is None else total @ powers[_STRIDE]
        for k in range(_STRIDE):
            total.add_(powers[k], alpha=1 / math.factorial(first + k))
    assert total is not None
    for done in range(int(most)):
        total = (total @ total).where(halvings > done, total)
    return total


def _with_numpy(a: Tensor) -> Tensor:
    return from_array(_matrix_exp.body(arrays.read(a)))


FORMULAS[_matrix_exp] = lambda call: _scaling_and_squaring
