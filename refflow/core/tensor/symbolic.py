"""The base class of the numbers that stand for dynamic sizes while a model is exported."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from refflow.core.tensor.dtypes import dtype
    from refflow.core.tensor.tensor import Tensor


class SymbolicNumber:
    """A number that remembers how it was computed. `refflow/onnx/sizes/` implements it.

    Ops accept one wherever they accept a Python number of its kind, and it may be part of a shape.
    Strides are never symbolic: they are computed from the sizes of the example inputs.
    """

    __slots__ = ()
    value: Any  # Its value for the example inputs, as a plain bool, int or float.

    def as_tensor(self, dtype: dtype) -> Tensor:
        """Returns it as a 0-d tensor."""
        raise NotImplementedError


def example_value(number: Any) -> Any:
    """Returns the `value` of a symbolic number, and anything else as it is."""
    return number.value if isinstance(number, SymbolicNumber) else number
