"""A sampler that divides a dataset among the processes of a job."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator, Sized
from typing import Any

from refflow.core.random import Generator
from refflow.utils.data.sampler import Key, Sampler, batch_count, permutation


def _from_environment(argument: str, variable: str) -> int:
    value = os.environ.get(variable, "")
    if not value.isdecimal():
        raise ValueError(f"DistributedSampler(): give {argument}, or set {variable} to a number")
    return int(value)


class DistributedSampler(Sampler[Key]):
    """Yields every `num_replicas`-th index of an order that all ranks share. Call `set_epoch`.

    Every rank gets the same number of indices. The order is padded by wrapping around, or truncated
    with `drop_last`. `num_replicas` and `rank` default to the variables WORLD_SIZE and RANK.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
    ) -> None:
        if num_replicas is None:
            num_replicas = _from_environment("num_replicas", "WORLD_SIZE")
        if rank is None:
            rank = _from_environment("rank", "RANK")
        if not 0 <= rank < num_replicas:
            raise ValueError(f"DistributedSampler(): there is no rank {rank} among {num_replicas}")
        self.dataset, self.num_replicas, self.rank = dataset, num_replicas, rank
        self.shuffle, self.seed, self.drop_last, self.epoch = shuffle, seed, drop_last, 0
        self.num_samples = batch_count(len(dataset), num_replicas, drop_last)
        self.total_size = self.num_samples * num_replicas

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch. The order depends only on `seed + epoch`."""
        self.epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        size, generator = len(self.dataset), Generator().manual_seed(self.seed + self.epoch)
        endless = itertools.cycle(permutation(size, generator) if self.shuffle else range(size))
        return iter(list(itertools.islice(endless, self.rank, self.total_size, self.num_replicas)))

    def __len__(self) -> int:
        return self.num_samples
