"""Covariance and correlation. Each row is a variable, and each column an observation."""

from __future__ import annotations

from refflow.core.dispatch.op import op
from refflow.core.messages import warn
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import Category
from refflow.ops.pointwise.complex_numbers import real, view_as_complex, view_as_real
from refflow.ops.rules.operands import as_floating
from refflow.ops.rules.transforms import any_true


@op(method=True, in_float32=True)
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Computes the covariance matrix of the rows of `input`.

        Σ w (x - mean) (x - mean)ᴴ / (Σ w - correction · Σ w·aweights / Σ w)

    `w` is the product of `fweights`, which says how often each observation occurs, and `aweights`,
    which says how much it matters. The result for one variable is 0-d.
    """
    if input.ndim > 2 or input.dtype is dtypes.bool:
        raise RuntimeError(
            f"input must be numbers in at most 2 dims, not {input.dtype.name} {tuple(input.shape)}"
        )
    x = as_floating(input if input.ndim == 2 else input.reshape(1, input.numel()))
    weights = x.new_ones(x.shape[1], dtype=x.dtype.to_real())
    if fweights is not None:
        weights = weights * _checked(fweights, "fweights", Category.INTEGER, x.shape[1])
    if aweights is not None:
        weights = weights * _checked(aweights, "aweights", Category.FLOATING, x.shape[1])
    total = weights.sum()
    if (fweights is not None or aweights is not None) and not x.is_meta and total == 0:
        raise RuntimeError("the weights sum to zero")
    if fweights is aweights is None and x.shape[1] <= correction:
        warn(f"cov(): {x.shape[1]} observations leave no degrees of freedom with {correction=}")
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    deviations = x - (x * weights).sum(1, keepdim=True) / total
    return (deviations @ (deviations * weights).mH / (total - lost).clamp(min=0)).squeeze()


def _checked(weights: Tensor, name: str, category: Category, observations: int) -> Tensor:
    if weights.ndim > 1 or weights.numel() != observations or weights.dtype.category != category:
        raise RuntimeError(
            f"{name} must be one {category.name.lower()} number for each of {observations} "
            f"observations, not {weights.dtype.name} {tuple(weights.shape)}"
        )
    if any_true(weights < 0):
        raise RuntimeError(f"{name} must not be negative")
    return weights


@op(method=True, in_float32=True)
def corrcoef(input: Tensor) -> Tensor:
    """Computes the Pearson correlation of the rows, clamped to [-1, 1].

    A constant row gives NaN.
    """
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    deviations = real(covariance.diagonal()).sqrt()
    ratio = covariance / deviations.unsqueeze(1) / deviations
    if ratio.dtype.is_complex:
        return view_as_complex(view_as_real(ratio).clamp(-1, 1))
    return ratio.clamp(-1, 1)
