"""Orthogonal polynomials of degree `n` at `x`, by their recurrences. They have no gradients.

A degree is truncated to a whole number, and a negative one gives 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Primitive, Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import promoted_floating, require_wide
from refflow.ops.rules.result_meta import elementwise

_Step = Callable[[int, Array, Array], Array]
"""Computes P(k + 1) from k, P(k) and P(k - 1)."""

_HIGH_DEGREE = 256  # Above this degree, Chebyshev polynomials are computed by doubling.


def _evaluate(
    family: Primitive, x: Tensor | Number, n: Tensor | Number, **attributes: Any
) -> Tensor:
    points, degrees = promoted_floating(x, n)
    require_wide(points.dtype)
    whole = degrees.where((degrees > -1) & (degrees < 2.0**63), -1).trunc().long()
    return family(elementwise(points, degrees), points, whole, **attributes)


def _recurrence(n: Array, first: Array, step: _Step) -> Array:
    """Evaluates P(n) by its recurrence, where P(0) is 1 and P(1) is `first`."""
    previous, current = np.ones_like(first), first
    result = np.select([n < 0, n == 0], [0, previous], current)
    for k in range(1, n.max()):
        previous, current = current, step(k, current, previous)
        result = np.where(n > k, current, result)
        if np.isnan(result[np.broadcast_to(n > k, result.shape)]).all():
            break  # Every later step would give NaN again.
    return result


@primitive(Rounding.POINTWISE)
def _chebyshev(x: Array, n: Array, *, slope: int, offset: int, shifted: bool) -> Array:
    """Evaluates any of the four kinds.

    They differ only in P(1), which is `slope · x + offset`.
    """
    x = 2 * x - 1 if shifted else x
    start = slope * x + offset
    is_high = n > _HIGH_DEGREE
    low = _recurrence(np.where(is_high, 0, n), start, lambda k, p, q: 2 * x * p - q)
    t, u = _by_doubling(np.where(is_high, n, 0), x)
    return np.where(is_high, t + (start - x) * u, low)


def _by_doubling(n: Array, x: Array) -> tuple[Array, Array]:
    """Returns T(n) and U(n - 1), in one step per bit of `n`.

    They are the two parts of `(x + √(x² - 1)) ** n`.
    """
    t, u, square = np.ones_like(x), np.zeros_like(x), (x - 1) * (x + 1)
    for bit in reversed(range(int(n.max()).bit_length())):
        t, u = t * t + square * u * u, 2 * t * u
        is_set = n >> bit & 1
        t, u = np.where(is_set, x * t + square * u, t), np.where(is_set, t + x * u, u)
    return t, u


@op("special.", out=True)
def chebyshev_polynomial_t(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the Chebyshev polynomial of the first kind, `cos(nθ)` at `x = cos θ`."""
    return _evaluate(_chebyshev, x, n, slope=1, offset=0, shifted=False)


@op("special.", out=True)
def chebyshev_polynomial_u(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the Chebyshev polynomial of the second kind.

    At `x = cos θ` it is `sin((n + 1)θ) / sin θ`.
    """
    return _evaluate(_chebyshev, x, n, slope=2, offset=0, shifted=False)


@op("special.", out=True)
def chebyshev_polynomial_v(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the Chebyshev polynomial of the third kind.

    At `x = cos θ` it is `cos((n + ½)θ) / cos(θ / 2)`.
    """
    return _evaluate(_chebyshev, x, n, slope=2, offset=-1, shifted=False)


@op("special.", out=True)
def chebyshev_polynomial_w(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the Chebyshev polynomial of the fourth kind.

    At `x = cos θ` it is `sin((n + ½)θ) / sin(θ / 2)`.
    """
    return _evaluate(_chebyshev, x, n, slope=2, offset=1, shifted=False)


@op("special.", out=True)
def shifted_chebyshev_polynomial_t(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Computes `chebyshev_polynomial_t` of `2x - 1`."""
    return _evaluate(_chebyshev, x, n, slope=1, offset=0, shifted=True)


@op("special.", out=True)
def shifted_chebyshev_polynomial_u(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Computes `chebyshev_polynomial_u` of `2x - 1`."""
    return _evaluate(_chebyshev, x, n, slope=2, offset=0, shifted=True)


@op("special.", out=True)
def shifted_chebyshev_polynomial_v(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Computes `chebyshev_polynomial_v` of `2x - 1`."""
    return _evaluate(_chebyshev, x, n, slope=2, offset=-1, shifted=True)


@op("special.", out=True)
def shifted_chebyshev_polynomial_w(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Computes `chebyshev_polynomial_w` of `2x - 1`."""
    return _evaluate(_chebyshev, x, n, slope=2, offset=1, shifted=True)


@op("special.", out=True)
def hermite_polynomial_h(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the physicists' Hermite polynomial, whose weight function is `exp(-x²)`."""
    return _evaluate(_hermite, x, n)


@primitive(Rounding.POINTWISE)
def _hermite(x: Array, n: Array) -> Array:
    return _recurrence(n, 2 * x, lambda k, p, q: 2 * x * p - 2 * k * q)


@op("special.", out=True)
def hermite_polynomial_he(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the probabilists' Hermite polynomial, whose weight function is `exp(-x² / 2)`."""
    return _evaluate(_hermite_e, x, n)


@primitive(Rounding.POINTWISE)
def _hermite_e(x: Array, n: Array) -> Array:
    return _recurrence(n, x, lambda k, p, q: x * p - k * q)


@op("special.", out=True)
def laguerre_polynomial_l(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the Laguerre polynomial, whose weight function is `exp(-x)` for positive x."""
    return _evaluate(_laguerre, x, n)


@primitive(Rounding.POINTWISE)
def _laguerre(x: Array, n: Array) -> Array:
    # The step is written as a small change to P(k). The usual form would round away most of a small
    # x in 2k + 1 - x.
    return _recurrence(n, 1 - x, lambda k, p, q: p + (k * (p - q) - x * p) / (k + 1))


@op("special.", out=True)
def legendre_polynomial_p(x: Tensor | Number, n: Tensor | Number) -> Tensor:
    """Evaluates the Legendre polynomial, which is orthogonal on [-1, 1]."""
    return _evaluate(_legendre, x, n)


@primitive(Rounding.POINTWISE)
def _legendre(x: Array, n: Array) -> Array:
    return _recurrence(n, x, lambda k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))
