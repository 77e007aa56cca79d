"""`DataLoader`, and the iterator over one epoch of its batches."""

from __future__ import annotations

import itertools
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Generic, Self

from refflow.core.dispatch.backend import host_backend
from refflow.core.messages import warn
from refflow.core.random import Generator
from refflow.cuda import is_available
from refflow.utils.data.collation import default_collate, default_convert, pinned
from refflow.utils.data.dataset import Dataset, IterableDataset, Sample
from refflow.utils.data.fetching import Fetcher, get_worker_info
from refflow.utils.data.sampler import (
    BatchSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    batch_count,
    draw_seed,
)

if TYPE_CHECKING:
    from refflow.utils.data.pool import Pool

__all__ = ["DataLoader", "Dataset", "default_collate", "default_convert", "get_worker_info"]

# Other attributes are derived from these, and would not follow a change.
_FIXED = ("dataset", "batch_size", "sampler", "batch_sampler", "drop_last", "persistent_workers")


class _Endless(Sampler[Any]):
    """The sampler of an `IterableDataset`, which has no keys and decides its own length."""

    def __iter__(self) -> Iterator[Any]:
        return itertools.repeat(None)


def _refuse(is_wrong: object, reason: str) -> None:
    if is_wrong:
        raise ValueError(f"DataLoader(): {reason}")


class DataLoader(Generic[Sample]):
    """Iterates over a dataset in batches, with the same order and seeds as PyTorch's loader.

    - `batch_size=None` yields single samples. A `batch_sampler` yields the keys of each batch.
    - Each of `num_workers` processes prepares `prefetch_factor` batches ahead. Workers compute on
      the CPU with one thread, and reseed `random`, NumPy and refflow.
    - `timeout` limits the seconds to wait for a worker's batch. 0 means no limit.
    - `in_order=False` yields whichever batch is ready first.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        amounts = {
            "num_workers": num_workers,
            "timeout": timeout,
            "prefetch_factor": prefetch_factor,
        }
        for name, amount in amounts.items():
            _refuse((amount or 0) < 0, f"{name} cannot be negative, as {amount} is")
        if not num_workers:
            _refuse(prefetch_factor is not None, "prefetch_factor needs num_workers > 0")
            _refuse(persistent_workers, "persistent_workers needs num_workers > 0")
            _refuse(multiprocessing_context, "multiprocessing_context needs num_workers > 0")
        if num_workers > (cores := _usable_cores()):
            warn(f"DataLoader(): {num_workers} workers will compete for only {cores} cores")
        is_ordered = shuffle or sampler is not None
        if isinstance(dataset, IterableDataset):
            is_ordered = is_ordered or batch_sampler is not None
            _refuse(is_ordered, "an IterableDataset takes no shuffle, sampler or batch_sampler")
            sampler = _Endless()
        else:
            _refuse(shuffle and sampler is not None, "give either shuffle or a sampler")
        if batch_sampler is not None:
            _refuse(
                is_ordered or batch_size != 1 or drop_last,
                "a batch_sampler rules out batch_size, shuffle, sampler and drop_last",
            )
            batch_size = None
        _refuse(batch_size is None and drop_last, "drop_last needs a batch_size")
        if sampler is None and shuffle:
            sampler = RandomSampler(dataset, generator=generator)
        elif sampler is None:
            sampler = SequentialSampler(dataset)
        if batch_size is not None:
            batch_sampler = BatchSampler(sampler, batch_size, drop_last)
        if collate_fn is None:
            collate_fn = default_convert if batch_sampler is None else default_collate

        self.dataset, self.sampler, self.batch_sampler = dataset, sampler, batch_sampler
        self.batch_size, self.drop_last, self.collate_fn = batch_size, drop_last, collate_fn
        self.generator, self.in_order, self.timeout = generator, in_order, timeout
        self.pin_memory, self.pin_memory_device = pin_memory, pin_memory_device
        self.num_workers, self.worker_init_fn = num_workers, worker_init_fn
        self.prefetch_factor = 2 if num_workers and prefetch_factor is None else prefetch_factor
        self.persistent_workers = persistent_workers
        self.multiprocessing_context = multiprocessing_context
        self._pool: Pool | None = None

    _stated_length: int | None = None  # The length that an `IterableDataset` reported to `len`.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and "_pool" in vars(self):
            raise ValueError(f"a DataLoader's {name} cannot be changed; make another loader")
        super().__setattr__(name, _context(value) if name == "multiprocessing_context" else value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_pool": None}

    def _torch_attributes(self) -> dict[str, Any]:
        return {
            "_DataLoader__initialized": True,
            "_DataLoader__multiprocessing_context": self.multiprocessing_context,
            "_IterableDataset_len_called": None,
            "_dataset_kind": int(isinstance(self.dataset, IterableDataset)),
            "_iterator": None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        context = state.get("_DataLoader__multiprocessing_context")
        vars(self).update({"multiprocessing_context": context, "_pool": None} | state)
        vars(self).setdefault("in_order", True)

    @property
    def _index_sampler(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        """Returns the number of batches. For an `IterableDataset` with workers, it is
        an estimate.
        """
        stream: Any = self.dataset
        if isinstance(self.dataset, IterableDataset):
            self._stated_length = len(stream)
            return batch_count(self._stated_length, self.batch_size or 1, self.drop_last)
        return len(self._index_sampler)

    def __iter__(self) -> Iterator[Any]:
        if self._pool is not None and self._pool.close.alive:
            self._pool.start_epoch(iter(self._index_sampler))
            return _Epoch(self, self._pool.next_batch)
        keys = iter(self._index_sampler)
        seed = draw_seed(self.generator)  # PyTorch draws this seed even without workers.
        is_batched = self.batch_sampler is not None
        fetcher = Fetcher(self.dataset, self.collate_fn, is_batched, self.drop_last)
        if self.num_workers:
            return self._start_workers(fetcher, seed)
        if self.timeout:
            raise AssertionError("a DataLoader's timeout needs num_workers > 0")
        fetcher.restart()
        return _Epoch(self, lambda: fetcher.fetch(next(keys)))

    def _start_workers(self, fetcher: Fetcher, seed: int) -> _Epoch:
        from refflow.utils.data.pool import Pool
        from refflow.utils.data.worker import Job

        if self.prefetch_factor == 0:
            raise AssertionError("a DataLoader's prefetch_factor must be at least 1")
        job = Job(fetcher, self.worker_init_fn, self.num_workers, seed, host_backend().name)
        prefetch = self.prefetch_factor or 2
        pool = Pool(job, self.multiprocessing_context, prefetch, self.timeout, self.in_order)
        # PyTorch also restarts the sampler here, which matters for one that draws when it starts.
        pool.start_epoch(iter(self._index_sampler))
        if self.persistent_workers:
            self._pool = pool
        return _Epoch(self, pool.next_batch, None if self.persistent_workers else pool.close)


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _context(given: Any) -> Any:
    if given is None:
        return None
    import multiprocessing.context

    if isinstance(given, str):
        return multiprocessing.get_context(given)
    if not isinstance(given, multiprocessing.context.BaseContext):
        raise TypeError(f"multiprocessing_context must be a context or its name, not {given!r}")
    return given


class _Epoch:
    """The iterator of one epoch. It is not a generator, so it can continue after an error."""

    def __init__(
        self,
        loader: DataLoader[Any],
        next_batch: Callable[[], Any],
        finish: Callable[[], object] | None = None,
    ) -> None:
        self._loader, self._next_batch, self._finish = loader, next_batch, finish
        self._count = 0
        self._pins = loader.pin_memory and is_available()
        if loader.pin_memory and not self._pins:
            warnings.warn("pin_memory=True has no effect, since there is no GPU", stacklevel=3)

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        try:
            batch = self._next_batch()
        except StopIteration:
            if self._finish is not None:
                self._finish()
            raise
        self._count += 1
        if (length := self._loader._stated_length) is not None and self._count == length + 1:
            warn(
                f"the IterableDataset gave its length as {length}, but has yielded more. With "
                "several workers, each must yield only its own share"
            )
        return pinned(batch) if self._pins else batch
