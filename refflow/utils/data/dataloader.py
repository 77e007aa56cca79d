"""`DataLoader`, and the iterator over one epoch of its batches."""

from __future__ import annotations

import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, Generic, Self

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
        self.check_worker_number_rationality()
        self._iterator: _Epoch | None = None
        self.__initialized = True  # Subclasses clear this in order to replace the sampler.

    _IterableDataset_len_called: int | None = None  # The length that it reported to `len`.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and vars(self).get("_DataLoader__initialized"):
            raise ValueError(f"a DataLoader's {name} cannot be changed; make another loader")
        super().__setattr__(name, _context(value) if name == "multiprocessing_context" else value)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_iterator": None}

    def _torch_attributes(self) -> dict[str, Any]:
        return {
            "_DataLoader__multiprocessing_context": self.multiprocessing_context,
            "_IterableDataset_len_called": None,
            "_dataset_kind": self._dataset_kind,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        context = state.get("_DataLoader__multiprocessing_context")
        defaults = {"multiprocessing_context": context, "in_order": True}
        vars(self).update(defaults | state, _iterator=None, _DataLoader__initialized=True)

    @cached_property
    def _dataset_kind(self) -> int:
        return int(isinstance(self.dataset, IterableDataset))

    @property
    def _auto_collation(self) -> bool:
        return self.batch_sampler is not None

    @property
    def _index_sampler(self) -> Any:
        return self.batch_sampler if self._auto_collation else self.sampler

    def __len__(self) -> int:
        """Returns the number of batches, which is an estimate for an `IterableDataset`."""
        stream: Any = self.dataset
        if isinstance(self.dataset, IterableDataset):
            self._IterableDataset_len_called = length = len(stream)
            return batch_count(length, self.batch_size or 1, self.drop_last)
        return len(self._index_sampler)

    def __iter__(self) -> Iterator[Any]:
        if not self.persistent_workers:
            return self._get_iterator()
        if self._iterator is None or self._iterator._shutdown:
            self._iterator = self._get_iterator()
        else:
            self._iterator._reset(self)
        return self._iterator

    def _get_iterator(self) -> _Epoch:
        if self.num_workers:
            return _MultiProcessingDataLoaderIter(self)
        return _SingleProcessDataLoaderIter(self)

    def check_worker_number_rationality(self) -> None:
        """Warns if there are more workers than cores."""
        if (count := self.num_workers) > (cores := _usable_cores()):
            warn(f"DataLoader(): {count} workers will compete for only {cores} cores")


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
    """Iterates over one epoch. It is not a generator, so it can continue after an error.

    It holds no reference to its loader, so that persistent workers end as soon as that is dropped.
    """

    _shutdown = False

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._dataset, self._index_sampler = loader.dataset, loader._index_sampler
        self._num_workers = loader.num_workers
        self._stated_length = loader._IterableDataset_len_called
        self._sampler_iter, self._num_yielded = iter(self._index_sampler), 0
        self._base_seed = draw_seed(loader.generator)  # PyTorch draws it even without workers.
        self._dataset_fetcher = Fetcher(
            self._dataset,
            bool(loader._dataset_kind),
            loader.collate_fn,
            loader._auto_collation,
            loader.drop_last,
        )
        self._pin_memory = loader.pin_memory and is_available()
        if loader.pin_memory and not self._pin_memory:
            warn("pin_memory=True has no effect, since there is no GPU")

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._sampler_iter, self._num_yielded = iter(self._index_sampler), 0
        self._stated_length = loader._IterableDataset_len_called

    def _next_index(self) -> Any:
        return next(self._sampler_iter)

    def _next_data(self) -> Any:
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        if isinstance(self._dataset, IterableDataset):
            stream: Any = self._dataset
            batch_size = getattr(self._index_sampler, "batch_size", 1)
            return batch_count(len(stream), batch_size, self._dataset_fetcher.drop_last)
        return len(self._index_sampler)

    def __next__(self) -> Any:
        batch = self._next_data()
        self._num_yielded += 1
        if (length := self._stated_length) is not None and self._num_yielded == length + 1:
            warn(
                f"the IterableDataset gave its length as {length}, but has yielded more. With "
                "several workers, each must yield only its own share"
            )
        return pinned(batch) if self._pin_memory else batch


class _SingleProcessDataLoaderIter(_Epoch):
    def __init__(self, loader: DataLoader[Any]) -> None:
        super().__init__(loader)
        if loader.timeout:
            raise AssertionError("a DataLoader's timeout needs num_workers > 0")
        self._dataset_fetcher.restart()

    def _next_data(self) -> Any:
        return self._dataset_fetcher.fetch(self._next_index())


class _MultiProcessingDataLoaderIter(_Epoch):
    def __init__(self, loader: DataLoader[Any]) -> None:
        from refflow.utils.data.pool import Pool
        from refflow.utils.data.worker import Job

        super().__init__(loader)
        if loader.prefetch_factor == 0:
            raise AssertionError("a DataLoader's prefetch_factor must be at least 1")
        fetcher, backend = self._dataset_fetcher, host_backend().name
        job = Job(fetcher, loader.worker_init_fn, loader.num_workers, self._base_seed, backend)
        context, prefetch = loader.multiprocessing_context, loader.prefetch_factor or 2
        self._pool = Pool(job, context, prefetch, loader.timeout, loader.in_order)
        self._persistent_workers = loader.persistent_workers
        # PyTorch also restarts the sampler here, which matters for one that draws when it starts.
        self._reset(loader, first_iter=True)

    @property
    def _workers(self) -> list[Any]:
        return [worker.process for worker in self._pool._workers]

    @property
    def _shutdown(self) -> bool:  # type: ignore[override]
        return not self._pool.close.alive

    def _shutdown_workers(self) -> None:
        self._pool.close()

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        super()._reset(loader)
        self._pool.start_epoch(self._sampler_iter)

    def _next_data(self) -> Any:
        try:
            return self._pool.next_batch()
        except StopIteration:
            if not self._persistent_workers:
                self._shutdown_workers()
            raise
