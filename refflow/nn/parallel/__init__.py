"""Wrappers that spread a module's batch over devices."""

from typing import TYPE_CHECKING

from refflow.core.lazy_imports import defined_later
from refflow.nn.parallel.data_parallel import DataParallel

if TYPE_CHECKING:
    from refflow.distributed.data_parallel import DistributedDataParallel
else:
    __getattr__ = defined_later(__name__, DistributedDataParallel="distributed.data_parallel")

__all__ = ["DataParallel", "DistributedDataParallel"]
