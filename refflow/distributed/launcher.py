"""Starts the ranks of a job on this host, and terminates them all when one fails."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from functools import partial

from refflow.distributed import environment, pmi
from refflow.distributed.chunks import chunk_bounds

_GRACE_SECONDS = 3.0  # The time between SIGTERM and SIGKILL.
_SET_PARENT_DEATH_SIGNAL = 1
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def launch(command: Sequence[str], count: int, timeout: float | None = None) -> int:
    """Runs `count` copies of a command. Returns 0, or the status of the first that failed."""
    stops: list[int] = []
    outer = [
        signal.signal(each, lambda number, frame: stops.append(number)) for each in STOP_SIGNALS
    ]
    pairs = [socket.socketpair() for _ in range(count)]
    server = pmi.Server([ours for ours, _ in pairs])
    ranks: list[subprocess.Popen[bytes]] = []
    try:
        for rank, (_, theirs) in enumerate(pairs):
            with theirs:
                ranks.append(_start(command, rank, count, theirs.fileno(), timeout))
        return _supervise(ranks, server, stops)
    finally:
        _terminate(ranks)
        for ours, _ in pairs:
            ours.close()
        for each, handler in zip(STOP_SIGNALS, outer, strict=True):
            signal.signal(each, handler)


def _start(
    command: Sequence[str], rank: int, count: int, descriptor: int, timeout: float | None
) -> subprocess.Popen[bytes]:
    cores = environment.cores()
    share = cores[slice(*chunk_bounds(len(cores), count, rank))] if len(cores) >= count else None
    defaults = {"OMP_NUM_THREADS": len(share) if share else 1, "PYTHONUNBUFFERED": 1}
    ours: dict[str, object] = {environment.LAUNCHED: 1, "PMI_FD": descriptor}
    ours |= dict.fromkeys(["RANK", "LOCAL_RANK", "PMI_RANK", "MPI_LOCALRANKID"], rank)
    ours |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "PMI_SIZE", "MPI_LOCALNRANKS"], count)
    ours |= {environment.TIMEOUT: f"{timeout:f}"} if timeout else {}
    return subprocess.Popen(
        command,
        env={name: str(value) for name, value in {**defaults, **os.environ, **ours}.items()},
        stdin=subprocess.DEVNULL if rank else None,
        pass_fds=[descriptor],
        start_new_session=True,  # Its children can then be terminated with it.
        preexec_fn=partial(_prepare_child, share, os.getpid()) if sys.platform == "linux" else None,
    )


def _prepare_child(cores: Sequence[int] | None, launcher: int) -> None:
    """Runs in the new process: pins it to its cores, and makes it die if the launcher dies."""
    if cores:
        os.sched_setaffinity(0, cores)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
    if os.getppid() != launcher:
        os._exit(1)


def _supervise(ranks: list[subprocess.Popen[bytes]], server: pmi.Server, stops: list[int]) -> int:
    while not stops:
        server.serve(0.05)
        statuses = [each.poll() for each in ranks]
        for rank, status in enumerate(statuses):
            if status:
                absent = sorted(set(range(len(ranks))) - server.joined - {rank})
                late = f"; the ranks {absent} had not joined" * bool(absent and server.joined)
                _report(f"rank {rank} {_describe_exit(status)}{late}")
                return status if status > 0 else 128 - status
            if status == 0 and server.joined and rank not in server.joined:
                _report(f"rank {rank} ended without joining, and the others wait for it")
                return 1
        if None not in statuses:
            return 0
    _report(f"stopped by {signal.Signals(stops[0]).name}")
    return 128 + stops[0]


def _describe_exit(status: int) -> str:
    if status > 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"


def _report(text: str) -> None:
    print(f"refflow launch: {text}", file=sys.stderr, flush=True)


def _terminate(ranks: list[subprocess.Popen[bytes]]) -> None:
    """Terminates every process of the job, and removes its shared memory."""
    living = [each for each in ranks if each.poll() is None]
    memory = set().union(*(pmi.shared_memory_files(each.pid) for each in living))
    for number, seconds in ((signal.SIGTERM, _GRACE_SECONDS), (signal.SIGKILL, 60)):
        for each in ranks:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(each.pid, number)
        deadline = time.monotonic() + seconds
        while any(each.poll() is None for each in ranks) and time.monotonic() < deadline:
            time.sleep(0.01)
    pmi.remove(memory)
