"""Logarithms, and the functions that are built on them."""

from __future__ import annotations

import math

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.lazy_imports import scipy
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import Number
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import (
    COMPLEX,
    FLOATS,
    REALS,
    as_floating,
    constant,
    promoted,
    promoted_floating,
)
from refflow.ops.rules.result_meta import elementwise


@op(method=True, inplace=True, out=True, aliases=["log_"])
def log(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the natural logarithm. It is -inf at 0, and NaN for a negative real number.

    >>> refflow.tensor([1.0, 10.0, 0.0]).log()
    tensor([0.0000, 2.3026,   -inf])
    """
    x = as_floating(input)
    return _log(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad / x.conj())
def _log(x: Array) -> Array:
    return np.log(x)


@op(method=True, inplace=True, out=True, aliases=["log2_"])
def log2(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the logarithm to base 2.

    >>> refflow.tensor([1, 8]).log2()
    tensor([0., 3.])
    """
    x = as_floating(input)
    return _log2(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad / (x.conj() * math.log(2)))
def _log2(x: Array) -> Array:
    return np.log2(x)


@op(method=True, inplace=True, out=True, aliases=["log1p_", "special.log1p"])
def log1p(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `log(1 + input)`, and stays accurate near 0.

    >>> refflow.tensor([1e-10]).log1p()
    tensor([1.0000e-10])
    """
    x = as_floating(input)
    return _log1p(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad / (x + 1).conj())
def _log1p(x: Array) -> Array:
    # For complex numbers NumPy adds the 1 first, which loses accuracy.
    return scipy.special.log1p(x) if x.dtype.kind == "c" else np.log1p(x)


@op(method=True, inplace=True, out=True, aliases=["log10_"])
def log10(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the logarithm to base 10.

    >>> refflow.tensor([1, 1000]).log10()
    tensor([0., 3.])
    """
    x = as_floating(input)
    return _log10(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: grad / (x.conj() * math.log(10)))
def _log10(x: Array) -> Array:
    return np.log10(x)


@op(method=True, out=True)
def logaddexp(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `log(exp(input) + exp(other))` without overflow in the exponentials."""
    x, y = promoted(input, other, accept=FLOATS + COMPLEX)
    return _logaddexp(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, y: grad * (x - y).sigmoid().conj(),
    y=lambda grad, x, y: grad * (y - x).sigmoid().conj(),
)
def _logaddexp(x: Array, y: Array) -> Array:
    if x.dtype.kind != "c":
        return np.logaddexp(x, y)
    high, low = np.where(x.real < y.real, y, x), np.where(x.real < y.real, x, y)
    shifted = high + scipy.special.log1p(np.exp(low - high))
    is_zero = np.isneginf(low.real) & ~np.isnan(high)  # exp(low) is 0 at any angle.
    return np.where(is_zero, high, shifted)


@op(method=True, out=True)
def logaddexp2(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `log2(2 ** input + 2 ** other)` for real numbers, without overflow in the powers."""
    x, y = promoted(input, other, accept=FLOATS)
    return _logaddexp2(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, y: grad * ((x - y) * math.log(2)).sigmoid(),
    y=lambda grad, x, y: grad * ((y - x) * math.log(2)).sigmoid(),
)
def _logaddexp2(x: Array, y: Array) -> Array:
    return np.logaddexp2(x, y)


@op(method=True, inplace=True, out=True, aliases=["xlogy_", "special.xlogy"])
def xlogy(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Computes `input * log(other)`, but 0 wherever `input` is 0 and `other` is not NaN."""
    x, y = promoted_floating(input, other, accept=REALS)
    return _xlogy(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, y: xlogy(grad, y.where((x != 0) | ~(y <= 0), 1)),
    y=lambda grad, x, y: grad * x / y,
)
def _xlogy(x: Array, y: Array) -> Array:
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log(y))


@op("special.", out=True)
def xlog1py(input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None) -> Tensor:
    """Computes `input * log1p(other)`, but 0 wherever `input` is 0 and `other` is not NaN."""
    x, y = promoted_floating(input, other, accept=REALS)
    return _xlog1py(elementwise(x, y, out=out), x, y)


@primitive(
    Rounding.POINTWISE,
    x=lambda grad, x, y: xlog1py(grad, y.where((x != 0) | ~(y <= -1), 0)),
    y=lambda grad, x, y: grad * x / (y + 1),
)
def _xlog1py(x: Array, y: Array) -> Array:
    return np.where((x == 0) & ~np.isnan(y), 0, x * np.log1p(y))


@op("special.", out=True)
def entr(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes `-x · log(x)`, one term of an entropy. It is 0 at 0, and -inf for negative `x`."""
    x = as_floating(input, REALS)
    return _entr(elementwise(x, out=out), x)


@primitive(Rounding.POINTWISE, x=lambda grad, x: -grad * (1 + x.log()))
def _entr(x: Array) -> Array:
    return scipy.special.entr(x)


@op(method=True, inplace=True, out=True, aliases=["logit_", "special.logit"])
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """Computes `log(p / (1 - p))`, the inverse of `sigmoid`.

    With `eps`, `p` is first clamped to [eps, 1 - eps].
    """
    p = as_floating(input, REALS)
    meta = elementwise(p)
    if eps is not None and eps >= 0:
        p = constant(eps, p.dtype).where(p < eps, p.clamp(max=1 - eps))
    return _logit(meta, p)


@primitive(
    Rounding.POINTWISE,
    p=lambda grad, p: (grad / (p * (1 - p))).where((p >= 0) & (p <= 1), math.nan),
)
def _logit(p: Array) -> Array:
    return scipy.special.logit(p)
