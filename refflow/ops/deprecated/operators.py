"""The division operators of Python 2, which PyTorch still has."""

from __future__ import annotations

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import Number
from refflow.ops.pointwise.division import _div, div
from refflow.ops.rules.operands import as_floating, promoted
from refflow.ops.rules.result_meta import elementwise


@op("Tensor.")
def __div__(self: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `self / other`, under Python 2's name for the operator."""
    return div(self, other)


@op("Tensor.")
def __rdiv__(self: Tensor, other: Tensor | Number) -> Tensor:
    """Computes `other / self`, under Python 2's name. An integer `self` becomes a float first."""
    y, x = promoted(as_floating(self), other)
    return _div(elementwise(y, x), x, y)
