"""Sobol sequences, which cover the unit cube more evenly than random points do."""

from __future__ import annotations

from typing import Self

import numpy as np

from refflow.core.lazy_imports import scipy
from refflow.core.random import Generator
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.creation.from_data import tensor
from refflow.ops.random.uniform_and_normal import randint

__all__ = ["SobolEngine"]


class SobolEngine:
    """Draws the points of a Sobol sequence. With the same `seed` they are those of PyTorch.

    Point `i` is the exclusive or of the direction numbers that the bits of its Gray code select.
    `scramble` multiplies those by a random triangular matrix of bits, and adds a random shift.
    """

    MAXBIT = 30
    MAXDIM = 21201

    def __init__(self, dimension: int, scramble: bool = False, seed: int | None = None) -> None:
        if not 1 <= dimension <= self.MAXDIM:
            raise ValueError(f"dimension must be from 1 to {self.MAXDIM}, not {dimension}")
        self.dimension, self.scramble, self.seed = dimension, scramble, seed
        self.num_generated = 0
        sobol = scipy.stats.qmc.Sobol(dimension, scramble=False, bits=self.MAXBIT)
        self._directions: Array = sobol._sv.astype(np.int64)  # One row for each dimension.
        self._shift: Array = np.zeros(dimension, np.int64)
        if scramble:
            self._scramble(None if seed is None else Generator().manual_seed(seed))

    def _scramble(self, generator: Generator | None) -> None:
        def random_bits(*shape: int) -> Array:
            return randint(2, (self.dimension, *shape), generator=generator, device="cpu").numpy()

        bits = self.MAXBIT
        self._shift = random_bits(bits) @ (1 << np.arange(bits))
        matrices = np.tril(random_bits(bits, bits), -1) + np.eye(bits, dtype=np.int64)
        places = np.arange(bits)[::-1]
        digits = self._directions[..., None] >> places & 1
        self._directions = (digits @ matrices.swapaxes(1, 2) % 2) @ (1 << places)

    def draw(
        self, n: int = 1, out: Tensor | None = None, dtype: dtypes.dtype | None = None
    ) -> Tensor:
        """Returns the next `n` points as the rows of a matrix."""
        start = self.num_generated
        if n < 0 or start + n > 1 << self.MAXBIT:
            raise ValueError(f"cannot draw {n} points after {start}, of 2**{self.MAXBIT} in all")
        selected = (start ^ start >> 1) >> np.arange(self.MAXBIT) & 1
        first = self._shift ^ np.bitwise_xor.reduce(self._directions * selected, axis=1)
        later = np.arange(start + 1, start + n)
        flipped = np.log2(later & -later).astype(np.int64)  # Each step flips one bit.
        points = np.bitwise_xor.accumulate(np.vstack([first, self._directions.T[flipped]]))[:n]
        self.num_generated += n
        result = tensor(points / (1 << self.MAXBIT), dtype=dtype or get_default_dtype())
        return result if out is None else out.resize_(result.shape).copy_(result)

    def draw_base2(
        self, m: int, out: Tensor | None = None, dtype: dtypes.dtype | None = None
    ) -> Tensor:
        """Draws `2**m` points. The number drawn so far must then be a power of 2."""
        total = self.num_generated + 2**m
        if total & (total - 1):
            raise ValueError(f"the points are balanced only for a power of 2, but would be {total}")
        return self.draw(2**m, out, dtype)

    def reset(self) -> Self:
        self.num_generated = 0
        return self

    def fast_forward(self, n: int) -> Self:
        """Skips `n` points."""
        self.num_generated += n
        return self

    def __repr__(self) -> str:
        settings = [f"dimension={self.dimension}"] + ["scramble=True"] * bool(self.scramble)
        settings += [] if self.seed is None else [f"seed={self.seed}"]
        return f"{type(self).__name__}({', '.join(settings)})"
