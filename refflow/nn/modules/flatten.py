"""Layers that merge and split dims."""

from __future__ import annotations

from collections.abc import Sequence

from refflow.core.tensor import Tensor
from refflow.nn.modules.module import Module


class Flatten(Module):
    """Flattens a range of dims, which by default is all but the batch dim."""

    _shown = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)


class Unflatten(Module):
    """Splits one dim into several."""

    _shown = ("dim", "unflattened_size")

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        sizes = unflattened_size
        if not isinstance(sizes, tuple | list) or not all(
            isinstance(x, int) for x in (dim, *sizes)
        ):
            raise TypeError(
                f"Unflatten(): needs an int and a tuple of ints, not {dim!r}, {sizes!r}"
            )
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)
