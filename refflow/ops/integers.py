"""Ops that only integers have: shifts and common divisors."""

from __future__ import annotations

import numpy as np

from refflow.core.dtypes import Number
from refflow.core.op import op
from refflow.core.primitive import Kind, primitive
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.ops.rules.layouts import elementwise
from refflow.ops.rules.operands import INTEGERS, promoted


@op(method=True, inplace=True, out=True, operator="lshift")
def bitwise_left_shift(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input << other`. A shift that is negative, or the dtype's width or more, gives 0."""
    x, y = promoted(input, other, accept=INTEGERS)
    return _left_shift(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES)
def _left_shift(x: Array, y: Array) -> Array:
    return x << y


@op(method=True, inplace=True, out=True, operator="rshift")
def bitwise_right_shift(
    input: Tensor | Number, other: Tensor | Number, *, out: Tensor | None = None
) -> Tensor:
    """`input >> other`. A shift that is negative or too wide leaves only the sign: 0 or -1."""
    x, y = promoted(input, other, accept=INTEGERS)
    return _right_shift(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES)
def _right_shift(x: Array, y: Array) -> Array:
    return x >> y


@op(method=True, inplace=True, out=True, aliases=["gcd_"])
def gcd(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The greatest common divisor of the magnitudes. That of 0 and 0 is 0."""
    x, y = promoted(input, other, accept=INTEGERS)
    return _gcd(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES)
def _gcd(x: Array, y: Array) -> Array:
    return np.gcd(x, y)


@op(method=True, inplace=True, out=True, aliases=["lcm_"])
def lcm(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The least common multiple of the magnitudes, or 0 if either is. A large one wraps around."""
    x, y = promoted(input, other, accept=INTEGERS)
    return _lcm(elementwise(x, y, out=out), x, y)


@primitive(Kind.COMPARES)
def _lcm(x: Array, y: Array) -> Array:
    # C multiplies narrow integers in 32 bits, so that they wrap only after the sign is dropped.
    wide = x.astype(np.promote_types(x.dtype, np.int32))
    divisor = np.gcd(wide, y)
    return np.abs(wide // np.where(divisor == 0, 1, divisor) * y)
