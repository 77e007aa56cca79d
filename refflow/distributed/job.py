"""The life cycle of a rank: joining the job, failing, and leaving.

MPI does not notice that a rank has raised or exited, so the other ranks would wait for ever.
Therefore a rank that raises exits without `MPI_Finalize`, which makes any launcher end the job. A
rank that finishes normally first tells the others how many collectives it completed. `refflow
launch` treats status 0 as success, so its ranks also watch for a process that has exited without
that message.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib
import itertools
import multiprocessing.util
import os
import socket
import subprocess
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import TracebackType
from typing import Any, Protocol

from refflow.core import messages, threads
from refflow.distributed import environment, pmi, rendezvous
from refflow.distributed.errors import DistError

EXIT_TAG, HANDSHAKE_TAG, _FIRST_FREE_TAG = 1, 2, 4  # Message tags on `Job.control`.
_CLEANUP_SECONDS = 3.0  # The time that a failed rank gets for its exit handlers.


class PendingWork(Protocol):
    """What a job needs from a `Work`."""

    def advance(self) -> None: ...


class Job:
    def __init__(self, mpi: Any, timeout: float, is_supervised: bool) -> None:
        self.mpi, self.timeout = mpi, timeout
        mpi.COMM_WORLD.Set_errhandler(mpi.ERRORS_RETURN)
        self.control = mpi.COMM_WORLD.Dup()
        self.rank: int = self.control.rank
        self.size: int = self.control.size
        self.hosts: list[str] = self.control.allgather(socket.gethostname())  # Indexed by rank.
        self.local_rank = self.hosts[: self.rank].count(self.hosts[self.rank])
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self.tag_limit: int = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self.completed: Counter[Hashable] = Counter()  # Finished collectives, by group.
        self.pending: dict[PendingWork, None] = {}  # An ordered set, with the oldest first.
        self.abandoned: list[object] = []  # Failed transfers, whose buffers MPI may still use.
        self.lock = threading.RLock()  # Guards `pending`.
        self.is_broken = False
        self._departed: dict[int, Counter[Hashable]] = {}
        self._pids: list[int] = self.control.allgather(os.getpid())
        self.is_supervised, self._pid = is_supervised, os.getpid()
        self._tag_pairs = itertools.count()

    def new_tag_pair(self) -> int:
        """Returns the first of two consecutive tags on `control` that were not used recently."""
        count = (self.tag_limit - _FIRST_FREE_TAG) // 2
        return _FIRST_FREE_TAG + 2 * (next(self._tag_pairs) % count)

    def advance(self) -> None:
        """Advances all transfers, because the one that is awaited may depend on any other."""
        with self.lock:
            for work in [*self.pending]:
                work.advance()

    def departed(self) -> dict[int, Counter[Hashable]]:
        """Returns each rank that has exited, with its completed collectives by group."""
        watched = enumerate(self._pids if self.is_supervised else ())
        vanished = {rank: Counter[Hashable]() for rank, pid in watched if not _exists(pid)}
        while message := self.control.improbe(tag=EXIT_TAG):
            rank, completed = message.recv()
            self._departed[rank] = completed
        return vanished | self._departed

    def describe_departure(self, rank: int) -> str:
        if rank in self._departed:
            return f"rank {rank} has ended without making this call"
        return f"rank {rank} has exited without finalising, and this call waits for it"

    def leave(self) -> None:
        if os.getpid() != self._pid or self.is_broken or self.mpi.Is_finalized():
            return
        self._advance_until(lambda: not self.pending)
        others = [rank for rank in range(self.size) if rank != self.rank]
        sends = [self.control.isend((self.rank, self.completed), to, EXIT_TAG) for to in others]
        self._advance_until(lambda: self.mpi.Request.Testall(sends))
        if self.is_supervised:  # Exit now, so that the launcher sees a bad status at once.
            return
        while len(self.departed()) < len(others):  # `Finalize` would busy-wait for them.
            time.sleep(5e-3)
        self.mpi.Finalize()

    def _advance_until(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _CLEANUP_SECONDS
        while not is_done() and time.monotonic() < deadline:
            self.advance()
            time.sleep(1e-3)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


current: Job | None = None


def join(
    init_method: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    timeout: float | None = None,
) -> Job:
    """Returns the job, and joins it on the first call. Arguments default to the environment."""
    global current
    if current is None:
        info = environment.rank_info()
        rank, size = info.rank if rank is None else rank, info.size if size is None else size
        current = _start_job(init_method, rank, size, timeout or environment.default_timeout())
    return current


def get_rank() -> int:
    """Returns this process's rank. A process that runs alone does not load MPI for it."""
    return 0 if current is None and _is_alone() else join().rank


def get_world_size() -> int:
    return 1 if current is None and _is_alone() else join().size


def _is_alone() -> bool:
    info = environment.rank_info()
    return info.size == 1 or not (info.size or info.rank or environment.has_launcher())


def _start_job(init_method: str | None, rank: int | None, size: int | None, timeout: float) -> Job:
    mpi, has_launcher = _mpi(), environment.has_launcher()
    if not has_launcher and not mpi.Is_initialized() and (rank or (size or 1) > 1):
        if rank is None or size is None or not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank} in a world of {size}: set RANK, WORLD_SIZE")
        rendezvous.wait_for_ranks(init_method, rank, size, timeout)
    if not has_launcher or environment.rank_info().local_size == (size or 0):
        os.environ.setdefault("UCX_TLS", "self,sm")  # Otherwise each rank listens on a TCP port.
    with _deadline(timeout, f"[rank {rank}] the other ranks did not join within {timeout:g} s"):
        _initialise(mpi)
        job = Job(mpi, timeout, bool(os.environ.pop(environment.LAUNCHED, "")))
    # All ranks have mapped these files. Removing them now means that a crash cannot leak them.
    pmi.remove(pmi.shared_memory_files("self"))
    if has_launcher and not job.is_supervised and job.size > 1:
        _abort_on_silent_exit(job.rank)
    if not has_launcher and "PMI_FD" in os.environ and multiprocessing.parent_process():
        arguments = job, int(os.environ["PMI_FD"])
        multiprocessing.util.Finalize(None, _leave_as_child, arguments, exitpriority=0)
    _hide_launcher()
    if (rank or 0, size or 1) != (job.rank, job.size) and (rank, size) != (job.rank, None):
        raise DistError(
            f"this should be rank {rank} of {size}, but MPI made it rank {job.rank} of {job.size}. "
            "Start the job with the mpiexec of the MPI that mpi4py loads, and let that set the rank"
        )
    os.environ.update(RANK=str(job.rank), WORLD_SIZE=str(job.size))
    os.environ.setdefault("LOCAL_RANK", str(job.local_rank))
    os.environ.setdefault("LOCAL_WORLD_SIZE", str(job.local_size))
    _share_cores(job)
    _end_job_on_errors(job)
    atexit.register(job.leave)
    return job


def _mpi() -> Any:
    try:
        settings = importlib.import_module("mpi4py").rc
        if "mpi4py.MPI" not in sys.modules:
            settings.initialize = settings.finalize = False
        return importlib.import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise DistError(f"MPI is missing ({error}); {messages.remedy('distributed')}") from error


def _initialise(mpi: Any) -> None:
    """Starts MPI through ctypes, because mpi4py would hold the GIL and block the timeout."""
    if not mpi.Is_initialized():
        start = ctypes.CDLL(mpi.__file__).MPI_Init_thread
        if status := start(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
            raise DistError(f"MPI could not start: MPI_Init_thread returned {status}")


def _exit_after(seconds: float, message: str = "") -> threading.Timer:
    def end() -> None:
        print(message, end="\n" * bool(message), file=sys.stderr, flush=True)
        pmi.remove(pmi.shared_memory_files("self"))
        os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    return timer


@contextlib.contextmanager
def _deadline(seconds: float, message: str) -> Iterator[None]:
    """Exits the process if the block takes too long. It is for calls that cannot be interrupted."""
    timer = _exit_after(seconds, message)
    try:
        yield
    finally:
        timer.cancel()


def _leave_as_child(job: Job, server: int) -> None:
    """Leaves the job from a forked child, which runs neither our exit handler nor MPI's."""
    job.leave()
    if job.mpi.Is_finalized():
        with contextlib.suppress(OSError):
            os.write(server, b"cmd=finalize\n")
            os.read(server, 1 << 10)


def _abort_on_silent_exit(rank: int) -> None:
    """Makes the job fail if this rank exits without running its exit handlers.

    After `os._exit(0)`, MPICH's `mpiexec` would kill the other ranks and report success. So a shell
    waits for a line that only a normal exit sends, and requests an abort if that line never comes.
    """
    if not (descriptor := os.environ.get("PMI_FD", "")).isdecimal():
        return
    # The pause lets `mpiexec` forward the message before it exits.
    script = 'read line || { echo "$0" >&2; sleep 1; echo cmd=abort exitcode=1; }'
    message = f"refflow: rank {rank} has exited without finalising, or was killed"
    waiting, writing = os.pipe()
    watcher = subprocess.Popen(["sh", "-c", script, message], stdin=waiting, stdout=int(descriptor))
    watcher.returncode = 0  # It outlives this process, so `Popen` must not warn about it.
    os.close(waiting)
    os.register_at_fork(after_in_child=lambda: _redirect_to_null(writing))
    atexit.register(_release_watcher, writing)


def _release_watcher(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # A forked child has redirected the descriptor.
        os.write(descriptor, b"\n")


def _hide_launcher() -> None:
    """Keeps child processes from inheriting the launcher's socket.

    The launcher would mistake such a child for this rank, or believe that this rank is still alive.
    """
    if (descriptor := os.environ.get("PMI_FD", "")).isdecimal():
        os.set_inheritable(int(descriptor), False)
        os.register_at_fork(after_in_child=lambda: _redirect_to_null(int(descriptor)))
    for name in [name for name in os.environ if name.startswith("PMI_")]:
        del os.environ[name]


def _redirect_to_null(descriptor: int) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _share_cores(job: Job) -> None:
    """Divides the threads among ranks that share cores, unless their number is already set."""
    cores = environment.cores()
    shared_by = job.control.allgather((job.hosts[job.rank], cores)).count(
        (job.hosts[job.rank], cores)
    )
    if "OMP_NUM_THREADS" not in os.environ and threads.get_num_threads() == len(cores):
        threads.set_num_threads(max(len(cores) // shared_by, 1))


def _end_job_on_errors(job: Job) -> None:
    outer = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if job.size == 1 or outer is not sys.__excepthook__:
            outer(kind, error, trace)
        else:  # A single write keeps the tracebacks of two ranks from interleaving.
            lines = "".join(traceback.format_exception(kind, error, trace)).splitlines()
            sys.stderr.write("".join(f"[rank {job.rank}] {line}\n" for line in lines))
        if job.size > 1 and not sys.flags.inspect:
            job.is_broken = True
            _exit_after(_CLEANUP_SECONDS)  # One of the program's threads may never finish.

    sys.excepthook = hook
