"""The internals of PyTorch's data loader that libraries use to collate and fetch."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from refflow.utils.data import collation, dataloader, fetching


class _MapDatasetFetcher(fetching.Fetcher):
    is_iterable = False

    def __init__(
        self, dataset: Any, auto_collation: bool, collate_fn: Any, drop_last: bool
    ) -> None:
        super().__init__(dataset, self.is_iterable, collate_fn, auto_collation, drop_last)
        self.restart()


class _IterableDatasetFetcher(_MapDatasetFetcher):
    is_iterable = True


class _DatasetKind:
    Map, Iterable = 0, 1

    @staticmethod
    def create_fetcher(kind: int, *arguments: Any) -> fetching.Fetcher:
        return (_IterableDatasetFetcher if kind else _MapDatasetFetcher)(*arguments)


def _pin_memory(data: Any, device: Any = None) -> Any:
    return collation.pinned(data)


def names() -> dict[str, Any]:
    found = {
        "_utils.collate.collate": collation.collate,
        "_utils.collate.collate_tensor_fn": collation.collate_tensors,
        "_utils.collate.default_collate_err_msg_format": "cannot batch elements of the type {}",
        "_utils.collate.default_collate_fn_map": collation.default_collate_fn_map,
        "_utils.collate.np_str_obj_array_pattern": re.compile("[SaUO]"),
        "_utils.fetch._IterableDatasetFetcher": _IterableDatasetFetcher,
        "_utils.fetch._MapDatasetFetcher": _MapDatasetFetcher,
        "_utils.pin_memory.pin_memory": _pin_memory,
        "_utils.worker.WorkerInfo": fetching.WorkerInfo,
        "dataloader._BaseDataLoaderIter": dataloader._Epoch,
        "dataloader._DatasetKind": _DatasetKind,
        "dataloader._InfiniteConstantSampler": dataloader._Endless,
        "dataloader._collate_fn_t": Callable[[list[Any]], Any],
        "dataloader._worker_init_fn_t": Callable[[int], None],
    }
    return {f"utils.data.{path}": value for path, value in found.items()}
