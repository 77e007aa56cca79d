"""Tensors that a module trains."""

from __future__ import annotations

from refflow.core.tensor import Tensor


class Parameter(Tensor):
    """A leaf on the memory of `data`, which a module registers when it is set as an attribute."""

    def __init__(self, data: Tensor | None = None, requires_grad: bool = True) -> None:
        if data is not None and not isinstance(data, Tensor):
            raise TypeError(f"Parameter(): data must be a tensor, not {type(data).__name__}")
        self._become(Tensor() if data is None else data)
        self.requires_grad = requires_grad

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"
