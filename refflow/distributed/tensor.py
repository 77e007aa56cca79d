"""PyTorch's names for the three kinds of sbp. `to_global` accepts them; there is no `DTensor`."""

from __future__ import annotations

from refflow import sbp


def Shard(dim: int) -> sbp.sbp:
    return sbp.split(dim)


def Replicate() -> sbp.sbp:
    return sbp.broadcast


def Partial() -> sbp.sbp:
    return sbp.partial_sum
