"""How a global tensor is distributed along a placement's axis: split, broadcast or partial sum."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, repr=False)
class sbp:
    kind: str
    dim: int | None = None  # of a split

    def __call__(self) -> Self:
        """`broadcast` and `partial_sum` may be written with brackets, as `split` is."""
        return self

    def __repr__(self) -> str:
        return f"refflow.sbp.{self.kind}" + ("" if self.dim is None else f"(dim={self.dim})")


def split(dim: int) -> sbp:
    """Each rank holds a slice along `dim`.

    With n elements on k ranks, the first `n % k` ranks get one element more than the others.
    """
    if isinstance(dim, bool) or not hasattr(dim, "__index__"):
        raise TypeError(f"split(): dim must be an int, not {dim!r}")
    return sbp("split", operator.index(dim))


broadcast = sbp("broadcast")
"""Each rank holds the full tensor."""

partial_sum = sbp("partial_sum")
"""Each rank holds a tensor of the full shape, and the logical value is their sum."""

__all__ = ["broadcast", "partial_sum", "sbp", "split"]
