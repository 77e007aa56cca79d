"""`Variable`, the deprecated wrapper that old PyTorch scripts still use."""

from __future__ import annotations

from typing import Any

from refflow.core.messages import warn
from refflow.core.tensor import Tensor


class _AnyTensor(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, Tensor)


class Variable(metaclass=_AnyTensor):
    """Returns a leaf that shares the memory of `data`. Every tensor counts as an instance."""

    def __new__(cls, data: Tensor, requires_grad: bool = False, volatile: bool = False) -> Any:
        if not isinstance(data, Tensor):
            raise TypeError(f"Variable(): data must be a tensor, not {type(data).__name__}")
        if volatile:
            warn("Variable(): volatile has no effect; use no_grad()")
        return data.detach().requires_grad_(requires_grad)
