"""The inputs of one case. Both libraries get the same values, drawn from the case's seed."""

import math
import zlib
from typing import Any, NamedTuple

import numpy as np

DTYPES = ("float32", "float64", "bfloat16", "int64", "uint8", "complex64")
# The range of each size, as powers of two of the number of elements.
SIZES = {"tiny": (4, 7), "everyday": (15.5, 19), "large": (21, 22.5)}


class Case(NamedTuple):
    op: str
    dtype: str
    size: str
    is_contiguous: bool
    has_backward: bool
    seed: int

    def __str__(self) -> str:
        layout = "" if self.is_contiguous else " strided"
        return f"{self.op} {self.dtype} {self.size}{layout}{' +backward' * self.has_backward}"


class Inputs:
    """Makes tensors with about `count` elements, whose sizes are rarely round numbers."""

    def __init__(self, torch: Any, case: Case) -> None:
        self.torch, self.case, self.dtype = torch, case, getattr(torch, case.dtype)
        self.random = np.random.default_rng([case.seed, zlib.crc32(str(case).encode())])
        self.count = 2 ** self.random.uniform(*SIZES[case.size])
        self.columns = max(2, round(self.count ** self.random.uniform(0.4, 0.6)))
        self.rows = max(2, round(self.count / self.columns))
        self.leaves: list[Any] = []

    def pick(self, *choices: Any) -> Any:
        return choices[self.random.integers(len(choices))]

    def tensor(self, values: Any, is_constant: bool = False) -> Any:
        """Casts values to the case's dtype and lays them out as it asks."""
        x = self.torch.from_numpy(np.ascontiguousarray(values)).to(self.dtype, copy=True)
        if not self.case.is_contiguous and x.ndim > 1:
            order = (0, 2, 3, 1) if x.ndim == 4 else (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
            x = x.permute(order).contiguous().permute(np.argsort(order).tolist())
        if self.case.has_backward and not is_constant:
            self.leaves.append(x.requires_grad_())
        return x

    def values(self, *shape: int) -> Any:
        """Numbers in (0.1, 0.9), where most functions are defined, or small positive integers."""
        if "int" in self.case.dtype:
            return self.random.integers(1, 60, shape, np.uint8)
        real = self.random.random(shape, np.float32) * 0.8 + 0.1
        return real + 1j * np.roll(real, 1) if "complex" in self.case.dtype else real

    def x(self, *shape: int) -> Any:
        """An operand, which is by default a matrix."""
        return self.tensor(self.values(*shape or (self.rows, self.columns)))

    def constant(self, *shape: int) -> Any:
        return self.tensor(self.values(*shape or (self.rows, self.columns)), is_constant=True)

    def vector(self) -> Any:
        return self.x(self.rows * self.columns)

    def dim(self) -> int:
        return int(self.pick(0, 1, 1))

    def index(self, bound: int, *shape: int) -> Any:
        return self.torch.tensor(self.random.integers(bound, size=shape))

    def mask(self, *shape: int) -> Any:
        return self.torch.tensor(self.random.random(shape or (self.rows, self.columns)) < 0.3)

    def image_shape(self, rank: int = 2) -> tuple[int, ...]:
        channels = 4 if self.case.size == "tiny" else 4 * int(self.random.integers(2, 17))
        batch = self.pick(1, 2, 4, 8)
        side = max(4, round((self.count / channels / batch) ** (1 / rank)))
        return batch, channels, *[side] * rank

    def image(self, rank: int = 2) -> Any:
        return self.x(*self.image_shape(rank))

    def square_shape(self) -> tuple[int, ...]:
        """One matrix, or a batch of small ones. Factorisations cost more, so they are smaller."""
        count = min(self.count, self.count**0.85 * 2)
        order = min(self.pick(3, 4, 8, 32, 10**6, 10**6), max(2, math.isqrt(int(count))))
        batch = round(count / order**2)
        return (batch, order, order) if batch > 1 else (order, order)

    def definite(self) -> Any:
        """Well-conditioned Hermitian matrices."""
        a = self.values(*self.square_shape())
        return self.tensor(a + a.conj().swapaxes(-1, -2) + 2 * a.shape[-1] * np.eye(a.shape[-1]))
