"""Rounding to whole numbers. Integer tensors are copied unchanged, and the gradient is 0."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import Out, op
from refflow.core.dispatch.primitive import Primitive, Rounding, copy, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.pointwise.division import flat_gradient
from refflow.ops.rules.operands import FLOATS, INTEGERS, require, widened
from refflow.ops.rules.result_meta import elementwise


def _round_with(rounding: Primitive, input: Tensor) -> Tensor:
    require(input.dtype, INTEGERS + FLOATS)
    return (rounding if input.is_floating_point() else copy)(elementwise(input), input)


@op(method=True, inplace=True, out=Out.EXACT, aliases=["floor_"])
def floor(input: Tensor) -> Tensor:
    """Rounds towards -inf.

    >>> refflow.tensor([-1.5, 1.5]).floor()
    tensor([-2.,  1.])
    """
    return _round_with(_floor, input)


@primitive(Rounding.DECISION, x=flat_gradient)
def _floor(x: Array) -> Array:
    return np.floor(x)


@op(method=True, inplace=True, out=Out.EXACT, aliases=["ceil_"])
def ceil(input: Tensor) -> Tensor:
    """Rounds towards +inf.

    >>> refflow.tensor([-1.5, 1.5]).ceil()
    tensor([-1.,  2.])
    """
    return _round_with(_ceil, input)


@primitive(Rounding.DECISION, x=flat_gradient)
def _ceil(x: Array) -> Array:
    return np.ceil(x)


@op(method=True, inplace=True, out=Out.EXACT, aliases=["trunc_", "fix", "fix_"])
def trunc(input: Tensor) -> Tensor:
    """Rounds towards 0."""
    return _round_with(_trunc, input)


@primitive(Rounding.DECISION, x=flat_gradient)
def _trunc(x: Array) -> Array:
    return np.trunc(x)


@op(method=True, inplace=True, out=Out.EXACT, aliases=["round_", "special.round"])
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds to the nearest whole number, with ties going to the even one.

    With `decimals`, the input is scaled by a power of ten in its own dtype, rounded, and scaled
    back.

    >>> refflow.tensor([0.5, 1.5, 2.5, 2.6]).round()
    tensor([0., 2., 2., 3.])
    """
    if not decimals:
        return _round_with(_round, input)
    require(input.dtype, FLOATS)
    scale = float(f"1e{abs(decimals)}")
    x = widened(input)
    return (round(x * scale) / scale if decimals > 0 else round(x / scale) * scale).to(input.dtype)


@primitive(Rounding.DECISION, x=flat_gradient)
def _round(x: Array) -> Array:
    return np.rint(x)


@op(method=True, inplace=True, out=Out.EXACT, aliases=["frac_"])
def frac(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Computes the fractional part `input - trunc(input)` of floats. The gradient is 1."""
    require(input.dtype, FLOATS)
    return _frac(elementwise(input, out=out), input)


@primitive(Rounding.DECISION, x=lambda grad: grad)
def _frac(x: Array) -> Array:
    return x - np.trunc(x)
