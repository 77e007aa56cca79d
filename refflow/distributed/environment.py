"""What the variables that a launcher sets say about this process's place in its job."""

from __future__ import annotations

import os
from typing import NamedTuple

LAUNCHED = "REFFLOW_LAUNCHED"  # set by `refflow launch`, until the rank has joined
TIMEOUT = "REFFLOW_DISTRIBUTED_TIMEOUT"
_DEFAULT_TIMEOUT = 1800.0  # seconds

# MPICH's and Intel's mpiexec, Open MPI's, and any other launcher that speaks PMIx.
_OF_MPI = {
    "RANK": ("PMI_RANK", "OMPI_COMM_WORLD_RANK", "PMIX_RANK"),
    "WORLD_SIZE": ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE"),
    "LOCAL_RANK": ("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "LOCAL_WORLD_SIZE": ("MPI_LOCALNRANKS", "OMPI_COMM_WORLD_LOCAL_SIZE"),
}


class Place(NamedTuple):
    """None for what no variable says."""

    rank: int | None
    size: int | None
    local_rank: int | None
    local_size: int | None


def place() -> Place:
    return Place(*map(_number, _OF_MPI))


def _number(name: str) -> int | None:
    if not (text := os.environ.get(name)):
        return None
    if not text.isdecimal():
        raise ValueError(f"the variable {name} must be a whole number, not {text!r}")
    return int(text)


def adopt_mpi_variables() -> None:
    """Gives a script that `mpiexec` started the variables that PyTorch's scripts read."""
    for ours, theirs in _OF_MPI.items():
        for name in theirs:
            if name in os.environ:
                os.environ.setdefault(ours, os.environ[name])


def has_launcher() -> bool:
    return any(name in os.environ for name in (*_OF_MPI["RANK"], "PMI_PORT"))


def default_timeout() -> float:
    text = os.environ.get(TIMEOUT) or str(_DEFAULT_TIMEOUT)
    if not text.replace(".", "", 1).isdecimal() or not float(text):
        raise ValueError(f"the variable {TIMEOUT} must be a positive number, not {text!r}")
    return float(text)


def cores() -> list[int]:
    """Those that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))
