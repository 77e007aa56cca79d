"""Variances and standard deviations."""

from __future__ import annotations

import builtins
import math

import numpy as np

from refflow.core.dispatch.arguments import Ints
from refflow.core.dispatch.function_modes import exportable
from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Primitive, Rounding, primitive
from refflow.core.messages import warn
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.ops.reductions.sums import average, reduce, require_inexact, unsqueeze_reduced
from refflow.ops.rules.dims import reduced_dims, reduced_numel


@op(method=True, out=True)
def var(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Computes the variance over `dim`: `Σ |x - mean|² / (n - correction)`.

    `correction` is 1 by default, and the result is real.

    >>> refflow.tensor([1.0, 2.0, 3.0]).var()
    tensor(1.)
    """
    return _dispersion(_var, input, dim, unbiased, keepdim, correction)


@op(method=True, out=True)
def std(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """Computes the standard deviation, the square root of `var`.

    Where it is 0, the gradient is 0.

    >>> refflow.tensor([1.0, 3.0]).std(correction=0)
    tensor(1.)
    """
    return _dispersion(_std, input, dim, unbiased, keepdim, correction)


def _dispersion(
    measure: Primitive,
    input: Tensor,
    dim: bool | Ints | None,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
) -> Tensor:
    if isinstance(dim, bool):  # This is the old spelling `x.var(False)`.
        dim, unbiased = None, dim
    if correction is None:
        correction = float(unbiased is not False)
    elif unbiased is not None:
        raise TypeError("takes unbiased or correction, not both")
    count = reduced_numel(input.shape, reduced_dims(dim, input))
    freedom = _degrees_of_freedom(input, count, correction)
    return reduce(
        measure, require_inexact(input), dim, keepdim, input.dtype.to_real(), freedom=freedom
    )


@exportable
def _degrees_of_freedom(x: Tensor, count: int, correction: float) -> float:
    freedom = builtins.max(count - correction, 0.0)
    if not freedom and x.numel():
        warn(f"a variance with correction={correction:g} has no degrees of freedom left")
    return freedom


def _var_gradient(grad: Tensor, x: Tensor, dims: Shape, freedom: float) -> Tensor:
    deviation = x - x.mean(dims, keepdim=True)
    if not freedom:  # The variance is 0/0 or 1/0.
        return (deviation * math.inf).abs().to(x.dtype)
    return unsqueeze_reduced(grad, x._desc, dims) * deviation * (2 / freedom)


def _std_gradient(grad: Tensor, x: Tensor, result: Tensor, dims: Shape, freedom: float) -> Tensor:
    return _var_gradient((grad / (2 * result)).where(result != 0, 0), x, dims, freedom)


@primitive(Rounding.REDUCTION, x=_var_gradient)
def _var(x: Array, *, dims: Shape, freedom: float) -> Array:
    return (np.abs(x - average(x, dims)) ** 2).sum(dims) / np.float64(freedom)


@primitive(Rounding.REDUCTION, x=_std_gradient)
def _std(x: Array, *, dims: Shape, freedom: float) -> Array:
    return np.sqrt(_var.body(x, dims=dims, freedom=freedom))


@op(one_node=True)
def var_mean(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns both `var` and `mean`."""
    variance = input.var(dim, unbiased, keepdim, correction=correction)
    return variance, input.mean(None if isinstance(dim, bool) else dim, keepdim)


@op(one_node=True)
def std_mean(
    input: Tensor,
    dim: bool | Ints | None = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns both `std` and `mean`."""
    deviation = input.std(dim, unbiased, keepdim, correction=correction)
    return deviation, input.mean(None if isinstance(dim, bool) else dim, keepdim)
