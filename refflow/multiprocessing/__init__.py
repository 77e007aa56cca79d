"""Python's `multiprocessing`, and `spawn`, which runs one function in several processes.

A `cpu` tensor that is sent to another process moves to memory that both share: see `reductions`.
"""

from __future__ import annotations

import multiprocessing
from typing import Any

from refflow.multiprocessing import reductions as reductions
from refflow.multiprocessing.spawning import (
    ProcessContext as ProcessContext,
    ProcessException as ProcessException,
    ProcessExitedException as ProcessExitedException,
    ProcessRaisedException as ProcessRaisedException,
    spawn as spawn,
    start_processes as start_processes,
)

_strategy = "file_descriptor"


def __getattr__(name: str) -> Any:
    if name not in multiprocessing.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(multiprocessing, name)


def get_all_sharing_strategies() -> set[str]:
    return {"file_descriptor", "file_system"}


def get_sharing_strategy() -> str:
    return _strategy


def set_sharing_strategy(new_strategy: str) -> None:
    """Only records the name. refflow raises the limit on open files instead of using
    named files.
    """
    global _strategy
    if new_strategy not in get_all_sharing_strategies():
        raise AssertionError(f"set_sharing_strategy(): there is no strategy {new_strategy!r}")
    _strategy = new_strategy
