"""Reads the environment variables by which a launcher tells a process its rank."""

from __future__ import annotations

import os
from typing import NamedTuple

LAUNCHED = "REFFLOW_LAUNCHED"  # `refflow launch` sets it, and joining the job removes it.
TIMEOUT = "REFFLOW_DISTRIBUTED_TIMEOUT"
_DEFAULT_TIMEOUT = 1800.0  # In seconds.

# The equivalents of PyTorch's variables under MPICH, Intel MPI, Open MPI and other PMIx launchers.
_MPI_VARIABLES = {
    "RANK": ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK"),
    "WORLD_SIZE": ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


class RankInfo(NamedTuple):
    """A field is None if its variable is not set."""

    rank: int | None
    size: int | None
    local_rank: int | None
    local_size: int | None


def rank_info() -> RankInfo:
    return RankInfo(*map(_number, _MPI_VARIABLES))


def _number(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    if not text.isdecimal():
        raise ValueError(f"the variable {name} must be a non-negative integer, not {text!r}")
    return int(text)


def adopt_mpi_variables() -> None:
    """Sets the variables that PyTorch scripts read, such as `RANK`, from those of `mpiexec`."""
    for ours, theirs in _MPI_VARIABLES.items():
        for name in theirs:
            if name in os.environ:
                os.environ.setdefault(ours, os.environ[name])


def has_launcher() -> bool:
    return any(name in os.environ for name in (*_MPI_VARIABLES["RANK"], "PMI_PORT"))


def default_timeout() -> float:
    text = os.environ.get(TIMEOUT) or str(_DEFAULT_TIMEOUT)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"the variable {TIMEOUT} must be a positive number, not {text!r}")
    return float(text)


def cores() -> list[int]:
    """Returns the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
