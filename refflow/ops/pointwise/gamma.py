"""The log-gamma function and its derivatives, the incomplete gamma functions, and zeta."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import (
    FLOATS,
    REALS,
    as_floating,
    promoted,
    promoted_floating,
    require_wide,
    widened,
)
from refflow.ops.rules.result_meta import contiguous_like, elementwise


@op(method=True, inplace=True, out=True, aliases=["special.gammaln"])
def lgamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `log |Γ(input)|`. It is +inf at 0, at negative integers and at both infinities."""
    x = as_floating(input, REALS)
    return _lgamma(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * x.digamma())
def _lgamma(x: Array) -> Array:
    # SciPy is inaccurate near the roots 1 and 2, and overflows near the pole at 0.
    whole = np.rint(x)
    z = x - whole
    series = np.zeros_like(z)
    for k in range(24, 1, -1):
        series = -z * (scipy.special.zeta(k) / k + series)
    at_one = -z * (np.euler_gamma + series)  # This is lgamma(1 + z).
    nearby = [at_one - np.log(np.abs(z)), at_one, at_one + np.log1p(z)]
    regions = [(whole == n) & (np.abs(z) < 0.2) for n in (0, 1, 2)]
    return np.select([np.isinf(x), *regions], [np.inf, *nearby], scipy.special.gammaln(x))


@op(method=True, inplace=True, out=True, aliases=["special.digamma", "special.psi"])
def digamma(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the derivative of `lgamma`.

    It is -inf at 0, +inf at -0, and NaN at the other poles.
    """
    x = as_floating(input, REALS)
    return _digamma(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad * x.polygamma(1))
def _digamma(x: Array) -> Array:
    # The reflection formula is applied about the nearest pole. SciPy uses the pole towards 0, which
    # loses accuracy when π·x is rounded.
    offset = x - np.rint(x)
    reflected = scipy.special.digamma(1 - x) - np.pi / np.tan(np.pi * offset)
    return np.where((x < 0) & (offset != 0), reflected, scipy.special.digamma(x))


@op(out=True, aliases=["special.polygamma"])
def polygamma(n: int, input: Tensor) -> Tensor:
    """Computes the `n`-th derivative of `digamma`. At a pole the result is the limit from above."""
    if n < 0:
        raise RuntimeError(f"n must not be negative, but is {n}")
    x = as_floating(input, REALS)
    return _polygamma(elementwise(x), x, n=n) if n else digamma(x)


@primitive(Rounding.POINTWISE, x=lambda grad, x, n: grad * polygamma(n + 1, x))
def _polygamma(x: Array, *, n: int) -> Array:
    values = (-1) ** (n + 1) * scipy.special.gamma(n + 1) * _hurwitz(np.asarray(n + 1.0), x)
    return np.where(np.isneginf(x) & (n == 1), np.nan, values)  # For a higher n, -inf is a pole.


@op("Tensor.polygamma", inplace=True)
def polygamma_method(self: Tensor, n: int) -> Tensor:
    """Computes `polygamma(n, self)`."""
    return polygamma(n, self)


@op(method=True, inplace=True, out=True, aliases=["special.multigammaln"])
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """Computes the multivariate log-gamma function of dimension `p`.

    It is `p (p - 1) / 4 · log π + Σ lgamma(x - i / 2)` for i from 0 to p - 1.
    """
    if p < 1:
        raise RuntimeError(f"p must be at least 1, not {p}")
    if input.dtype is dtypes.bool:
        raise RuntimeError("input must be a number, not bool")
    x = as_floating(input, REALS)
    return _mvlgamma(contiguous_like(x, x.shape), x, p=p)


def _mvlgamma_gradient(grad: Tensor, x: Tensor, p: int) -> Tensor:
    x = widened(x)
    return grad * sum(digamma(x - i / 2) for i in range(p))


@primitive(Rounding.POINTWISE, x=_mvlgamma_gradient)
def _mvlgamma(x: Array, *, p: int) -> Array:
    constant = np.full(x.shape, p * (p - 1) / 4 * math.log(math.pi))
    return sum((_lgamma.body(x - i / 2) for i in range(p)), constant)


def _unimplemented_gradient(name: str) -> Callable[[], Tensor]:
    def gradient() -> Tensor:
        raise NotImplementedError(f"the derivative of {name} by input is not implemented")

    return gradient


def _gamma_density(a: Tensor, x: Tensor) -> Tensor:
    a, x = widened(a), widened(x)
    return ((a - 1) * x.log() - x - lgamma(a)).exp()


@op(method=True, inplace=True, out=True, aliases=["special.gammainc"])
def igamma(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the regularized lower incomplete gamma function P(`input`, `other`).

    It is `∫ t^(a - 1) exp(-t) dt / Γ(a)` from 0 to x. Only `other` has a gradient.
    """
    a, x = promoted(input, other, accept=FLOATS)
    return _igamma(elementwise(a, x, out=out), a, x)


@primitive(
    Rounding.POINTWISE,
    a=_unimplemented_gradient("igamma"),
    x=lambda grad, a, x: grad * _gamma_density(a, x),
)
def _igamma(a: Array, x: Array) -> Array:
    a, x = np.broadcast_arrays(a, x)
    values = np.array(scipy.special.gammainc(a, x))
    is_inaccurate = (a > 0) & (a < 1) & (x > 0) & (x <= 1.1)
    values[is_inaccurate] = _lower_series(a[is_inaccurate], x[is_inaccurate])
    is_far = _is_far_below(a, x)
    values[is_far] = _lower_tail(a[is_far], x[is_far])
    return values


def _is_far_below(a: Array, x: Array) -> Array:
    """Finds the points of a large `a` at which SciPy stops its series before it has converged."""
    return (a > 1e5) & (x > 0.8 * a) & (x < a - 4 * np.sqrt(a))


def _lower_tail(a: Array, x: Array) -> Array:
    """Evaluates the first three terms of Temme's expansion of P, for `x` within a fifth of `a`."""
    t = (x - a) / a
    eta = t * np.sqrt(sum(2 * (-t) ** k / (k + 2) for k in range(24)))  # η²/2 = t - log(1 + t)
    second = np.polyval([1 / 4860, -77 / 77760, 1 / 378, -1 / 288, -1 / 540], eta)
    series, z = 1 / t - 1 / eta + (second + 25 / 6048 / a) / a, eta * np.sqrt(a)
    return scipy.special.ndtr(z) - np.exp(-z * z / 2) / np.sqrt(2 * np.pi * a) * series


def _leading_term(a: Array, x: Array) -> Array:
    """Returns the common factor of the two expansions below.

    They replace SciPy's, which lose a digit or two when `a` is below 1.
    """
    return np.asarray(x**a * np.exp(-x) / scipy.special.gamma(a + 1))


def _lower_series(a: Array, x: Array) -> Array:
    total = np.ones_like(x)
    for k in range(20, 0, -1):
        total = 1 + total * x / (a + k)
    return _leading_term(a, x) * total


def _upper_fraction(a: Array, x: Array) -> Array:
    """Evaluates Legendre's continued fraction, with enough terms for `x` of at least ¼."""
    tail = np.zeros_like(x)
    for k in range(400, 0, -1):
        tail = (k - a) / (1 + k / (x + tail))
    return a * _leading_term(a, x) / (x + tail)


@op(method=True, inplace=True, out=True, aliases=["special.gammaincc"])
def igammac(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `1 - igamma(input, other)`, and stays accurate far into the upper tail."""
    a, x = promoted(input, other, accept=FLOATS)
    return _igammac(elementwise(a, x, out=out), a, x)


@primitive(
    Rounding.POINTWISE,
    a=_unimplemented_gradient("igammac"),
    x=lambda grad, a, x: -grad * _gamma_density(a, x),
)
def _igammac(a: Array, x: Array) -> Array:
    a, x = np.broadcast_arrays(a, x)
    values = np.array(scipy.special.gammaincc(a, x))
    is_inaccurate = (a > 0) & (a < 1) & (x >= 0.25) & (x < 30)
    values[is_inaccurate] = _upper_fraction(a[is_inaccurate], x[is_inaccurate])
    is_far = _is_far_below(a, x)
    values[is_far] = 1 - _lower_tail(a[is_far], x[is_far])
    return values


@op("special.", out=True)
def zeta(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Computes the Hurwitz zeta function `Σ (other + k) ** -input` for k = 0, 1, 2, ...

    Only `other` has a gradient.
    """
    s, q = promoted_floating(input, other)
    require_wide(s.dtype)
    return _zeta(elementwise(s, q, out=out), s, q)


@primitive(
    Rounding.POINTWISE,
    s=_unimplemented_gradient("zeta"),
    q=lambda grad, s, q: -grad * s * zeta(s + 1, q),
)
def _zeta(s: Array, q: Array) -> Array:
    return _hurwitz(s, q)


def _hurwitz(s: Array, q: Array) -> Array:
    """Computes zeta quickly for a negative `q`.

    SciPy would add the terms below 0 one by one, but mirrored about 0 they are the difference of
    two zeta values.
    """
    is_mirrored = (q < 0) & (q != np.floor(q)) & (s > 1) & (s == np.floor(s))

    def zeta(s: Array, q: Array) -> Array:
        # SciPy stops early if the first term is huge, although for `s` near 1 the rest adds up.
        is_small = (q > 0) & (q < 1e-3)
        values = np.where(is_small, q**-s, 0) + scipy.special.zeta(s, q + is_small)
        # SciPy's correction terms overflow for a huge `s`, where only the first term counts.
        return np.where(np.isnan(values) & (s > 1e9) & (q > 0), q**-s, values)

    below = zeta(s, np.ceil(q) - q) - zeta(s, 1 + np.abs(q))
    mirrored = zeta(s, q - np.floor(q)) + (-1.0) ** s * below
    return np.where(is_mirrored, mirrored, zeta(s, np.where(is_mirrored, 1, q)))
