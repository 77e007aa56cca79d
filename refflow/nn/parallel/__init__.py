"""Wrappers that spread a module's batch over devices."""

from refflow.nn.parallel.data_parallel import DataParallel

__all__ = ["DataParallel"]
