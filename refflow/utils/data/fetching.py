"""Fetches and collates the samples for a sampler's keys, in the main process or in a worker."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from refflow.core.tensor import Tensor
from refflow.core.tensor.tensor import from_array
from refflow.utils.data.collation import collate_tensors, default_collate, default_collate_fn_map
from refflow.utils.data.dataset import Subset, TensorDataset, samples_at


@dataclass(frozen=True)
class WorkerInfo:
    """A worker's number, how many there are, its seed, and its own copy of the dataset."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Returns the `WorkerInfo` of this process, or None if it is not a worker."""
    return worker_info


@dataclass
class Fetcher:
    """Fetches one batch per call, and raises `StopIteration` at the end of an iterable dataset."""

    dataset: Any
    is_iterable: bool
    collate: Callable[[Any], Any]
    is_batched: bool
    drop_last: bool
    _stream: Iterator[Any] | None = None

    def restart(self) -> None:
        _keep_freed_memory()
        if self.is_iterable:
            self._stream = iter(self.dataset)

    def fetch(self, keys: Any) -> Any:
        if self._stream is not None:
            if not self.is_batched:
                return self.collate(next(self._stream))
            samples = list(itertools.islice(self._stream, len(keys)))
            if len(samples) < len(keys):
                self._stream = iter(())  # Some iterators restart when they are used again.
                if self.drop_last or not samples:
                    raise StopIteration
            return self.collate(samples)
        if not self.is_batched:
            return self.collate(self.dataset[keys])
        is_plain = self.collate is default_collate and type(keys) is list
        is_plain = is_plain and default_collate_fn_map.get(Tensor) is collate_tensors
        if is_plain and (batch := _gathered(self.dataset, keys)):
            return batch
        return self.collate(samples_at(self.dataset, keys))


def _keep_freed_memory() -> None:
    """Stops glibc from returning each batch's memory to the system and faulting it in again.

    glibc keeps twice the largest block that it has seen freed, if that was under 32 MiB. The block
    allocated here is never touched, so it costs nothing.
    """
    np.empty(31 << 20, np.uint8)


def _gathered(dataset: Any, keys: Any) -> list[Tensor] | None:
    """Fetches a batch of a plain `TensorDataset` with one op per tensor. Otherwise returns None."""
    while type(dataset) is Subset:
        dataset, keys = dataset.dataset, [dataset.indices[key] for key in keys]
    if type(dataset) is not TensorDataset or not all(type(key) is int for key in keys):
        return None
    if not all(type(x) is Tensor and (x.ndim < 5 or x.is_contiguous()) for x in dataset.tensors):
        return None
    rows = from_array(np.array(keys, np.int64))
    return [x[rows].contiguous() for x in dataset.tensors]
