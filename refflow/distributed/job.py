"""This process's life as a rank: joining the job, failing, and taking its leave.

MPI by itself notices neither a rank that has raised nor one that has ended: the others spin for
ever. So a rank that raises exits without `MPI_Finalize`, which makes any launcher end the job, and
one that ends in order first tells the others how far it came. `refflow launch` takes a status of 0
for success, so its ranks also watch for a process that has gone without a word.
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
from typing import TYPE_CHECKING, Any

from refflow.core import extras, threads
from refflow.distributed import environment, pmi, rendezvous
from refflow.distributed.errors import DistError

if TYPE_CHECKING:
    from refflow.distributed.work import Steps, Work

FAREWELL, HANDSHAKE, _FIRST_FREE_TAG = 1, 2, 4  # tags on `Job.control`
_CLEAN_UP = 3.0  # seconds that a failed rank has for its exit handlers


class Job:
    def __init__(self, mpi: Any, timeout: float, is_supervised: bool) -> None:
        self.mpi, self.timeout = mpi, timeout
        mpi.COMM_WORLD.Set_errhandler(mpi.ERRORS_RETURN)
        self.control = mpi.COMM_WORLD.Dup()
        self.rank: int = self.control.rank
        self.size: int = self.control.size
        self.hosts: list[str] = self.control.allgather(socket.gethostname())  # by rank
        self.local_rank = self.hosts[: self.rank].count(self.hosts[self.rank])
        self.local_size = self.hosts.count(self.hosts[self.rank])
        self.tag_limit: int = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        self.completed: Counter[Hashable] = Counter()  # collectives so far, by group
        self.pending: dict[Work, None] = {}  # oldest first
        self.abandoned: list[Steps] = []  # they have failed, but MPI may still use their buffers
        self.lock = threading.RLock()  # of `pending`
        self.is_broken = False
        self._departed: dict[int, Counter[Hashable]] = {}
        self._pids: list[int] = self.control.allgather(os.getpid())
        self.is_supervised, self._pid = is_supervised, os.getpid()
        self._tag_pairs = itertools.count()

    def new_tag_pair(self) -> int:
        """The first of two tags on `control` that none of this rank's recent messages has."""
        count = (self.tag_limit - _FIRST_FREE_TAG) // 2
        return _FIRST_FREE_TAG + 2 * (next(self._tag_pairs) % count)

    def advance(self) -> None:
        """Moves all transfers on, since the one that is awaited may depend on any other."""
        with self.lock:
            for work in [*self.pending]:
                work.advance()

    def departed(self) -> dict[int, Counter[Hashable]]:
        """The ranks that have ended, each with how many collectives it completed in each group."""
        watched = enumerate(self._pids if self.is_supervised else ())
        vanished = {rank: Counter[Hashable]() for rank, pid in watched if not _exists(pid)}
        while message := self.control.improbe(tag=FAREWELL):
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
        self._linger(lambda: not self.pending)
        others = [rank for rank in range(self.size) if rank != self.rank]
        sends = [self.control.isend((self.rank, self.completed), to, FAREWELL) for to in others]
        self._linger(lambda: self.mpi.Request.Testall(sends))
        if self.is_supervised:  # it may go at once, so that a bad exit status is seen at once
            return
        while len(self.departed()) < len(others):  # `Finalize` would spin while it waits
            time.sleep(5e-3)
        self.mpi.Finalize()

    def _linger(self, is_done: Callable[[], bool]) -> None:
        deadline = time.monotonic() + _CLEAN_UP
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
    """The job, which is joined on the first call. The arguments default to the variables."""
    global current
    if current is None:
        place = environment.place()
        rank, size = place.rank if rank is None else rank, place.size if size is None else size
        current = _joined(init_method, rank, size, timeout or environment.default_timeout())
    return current


def place() -> tuple[int, int]:
    """This rank and the size of the world. A process that is alone needs no MPI to know them."""
    if current is None:
        said = environment.place()
        if said.size == 1 or not (said.size or said.rank or environment.has_launcher()):
            return 0, 1
    return join().rank, join().size


def _joined(init_method: str | None, rank: int | None, size: int | None, timeout: float) -> Job:
    mpi, has_launcher = _mpi(), environment.has_launcher()
    if not has_launcher and not mpi.Is_initialized() and (rank or (size or 1) > 1):
        if rank is None or size is None or not 0 <= rank < size:
            raise ValueError(f"there is no rank {rank} in a world of {size}: set RANK, WORLD_SIZE")
        rendezvous.meet(init_method, rank, size, timeout)
    if not has_launcher or environment.place().local_size == (size or 0):
        os.environ.setdefault("UCX_TLS", "self,sm")  # or each rank would listen on a TCP port
    with _deadline(timeout, f"[rank {rank}] the other ranks did not join within {timeout:g} s"):
        _initialise(mpi)
        job = Job(mpi, timeout, bool(os.environ.pop(environment.LAUNCHED, "")))
    pmi.remove(pmi.named_memory("self"))  # all have mapped it, so now no crash can leave it behind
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
        raise DistError(f"MPI is missing ({error}); {extras.remedy('distributed')}") from error


def _initialise(mpi: Any) -> None:
    """Through ctypes, since mpi4py would keep the interpreter's lock, and no timer could run."""
    if not mpi.Is_initialized():
        start = ctypes.CDLL(mpi.__file__).MPI_Init_thread
        if status := start(None, None, mpi.THREAD_MULTIPLE, ctypes.byref(ctypes.c_int())):
            raise DistError(f"MPI could not start: MPI_Init_thread returned {status}")


def _exit_after(seconds: float, message: str = "") -> threading.Timer:
    def end() -> None:
        print(message, end="\n" * bool(message), file=sys.stderr, flush=True)
        pmi.remove(pmi.named_memory("self"))
        os._exit(1)

    timer = threading.Timer(seconds, end)
    timer.daemon = True
    timer.start()
    return timer


@contextlib.contextmanager
def _deadline(seconds: float, message: str) -> Iterator[None]:
    """For a call that cannot be interrupted: the process ends instead."""
    timer = _exit_after(seconds, message)
    try:
        yield
    finally:
        timer.cancel()


def _leave_as_child(job: Job, server: int) -> None:
    """A forked child skips the exit handlers: ours, and the one in which MPI tells the server."""
    job.leave()
    if job.mpi.Is_finalized():
        with contextlib.suppress(OSError):
            os.write(server, b"cmd=finalize\n")
            os.read(server, 1 << 10)


def _abort_on_silent_exit(rank: int) -> None:
    """After a rank's `os._exit(0)`, MPICH's `mpiexec` would kill the others and report success.

    So a shell waits for a line that only an orderly exit sends. Without it, it asks for an abort.
    """
    if not (descriptor := os.environ.get("PMI_FD", "")).isdecimal():
        return
    # The pause lets `mpiexec` pass the message on before it ends.
    script = 'read line || { echo "$0" >&2; sleep 1; echo cmd=abort exitcode=1; }'
    message = f"refflow: rank {rank} has exited without finalising, or was killed"
    waiting, writing = os.pipe()
    watcher = subprocess.Popen(["sh", "-c", script, message], stdin=waiting, stdout=int(descriptor))
    watcher.returncode = 0  # it outlives this process by a moment, so nobody waits for it
    os.close(waiting)
    os.register_at_fork(after_in_child=lambda: _plug(writing))
    atexit.register(_dismiss, writing)


def _dismiss(descriptor: int) -> None:
    with contextlib.suppress(OSError):  # in a forked child it is plugged
        os.write(descriptor, b"\n")


def _hide_launcher() -> None:
    """A child that inherited the launcher's socket would pass for this rank, or for its life."""
    if (descriptor := os.environ.get("PMI_FD", "")).isdecimal():
        os.set_inheritable(int(descriptor), False)
        os.register_at_fork(after_in_child=lambda: _plug(int(descriptor)))
    for name in [name for name in os.environ if name.startswith("PMI_")]:
        del os.environ[name]


def _plug(descriptor: int) -> None:
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), descriptor, inheritable=False)


def _share_cores(job: Job) -> None:
    """Unless the launcher or the user has seen to it."""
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
        else:  # in one write, so that the reports of two ranks do not mingle
            lines = "".join(traceback.format_exception(kind, error, trace)).splitlines()
            sys.stderr.write("".join(f"[rank {job.rank}] {line}\n" for line in lines))
        if job.size > 1 and not sys.flags.inspect:
            job.is_broken = True
            _exit_after(_CLEAN_UP)  # a thread of the user's may never end

    sys.excepthook = hook
