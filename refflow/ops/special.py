"""Special functions of real numbers. Integers and bools become floats."""

from __future__ import annotations

import math

from refflow.core.op import op
from refflow.core.primitive import Kind, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.deferred import scipy
from refflow.ops.rules.layouts import (
    elementwise,
)
from refflow.ops.rules.operands import (
    REALS,
    as_floating,
)

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0


@op(method=True, inplace=True, out=True, aliases=["special.erf"])
def erf(input: Tensor) -> Tensor:
    """The error function: the integral of `2/√π · exp(-t²)` from 0."""
    x = as_floating(input, REALS)
    return _erf(elementwise(x), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad * _ERF_SLOPE * (-x * x).exp())
def _erf(x: Array) -> Array:
    return scipy.special.erf(x)


@op(method=True, inplace=True, out=True, aliases=["special.erfc"])
def erfc(input: Tensor) -> Tensor:
    """`1 - erf(input)`, which keeps its digits far into the upper tail."""
    x = as_floating(input, REALS)
    return _erfc(elementwise(x), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad * -_ERF_SLOPE * (-x * x).exp())
def _erfc(x: Array) -> Array:
    return scipy.special.erfc(x)


@op(method=True, inplace=True, out=True, aliases=["special.erfinv"])
def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`: infinite at ±1, NaN beyond."""
    x = as_floating(input, REALS)
    return _erfinv(elementwise(x), x)


@primitive(Kind.POINTWISE, x=lambda grad, x: grad * (x.erfinv() ** 2).exp() / _ERF_SLOPE)
def _erfinv(x: Array) -> Array:
    return scipy.special.erfinv(x)
