"""`spawn`, which runs one function in several processes."""

from __future__ import annotations

import multiprocessing
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from multiprocessing.connection import Connection

_GRACE = 5  # Seconds that a process gets to exit after it is asked to.


class ProcessException(Exception):
    """The process with the index `error_index` failed."""

    def __init__(self, msg: str, error_index: int, error_pid: int | None) -> None:
        super().__init__(msg, error_index, error_pid)
        self.msg, self.error_index, self.error_pid = msg, error_index, error_pid

    def __str__(self) -> str:
        return self.msg


class ProcessRaisedException(ProcessException):
    """The process's function raised an exception. The message holds its traceback."""


class ProcessExitedException(ProcessException):
    """The process exited with `exit_code`, which is negative for a signal."""

    exit_code: int


def _run(fn: Callable[..., Any], index: int, args: Sequence[Any], errors: Connection) -> None:
    try:
        fn(index, *args)
    except Exception:
        errors.send(traceback.format_exc())
        sys.exit(1)


class ProcessContext:
    """The processes of one `spawn`."""

    def __init__(self, processes: list[BaseProcess], errors: list[Connection]) -> None:
        self.processes, self._errors = processes, errors

    def pids(self) -> list[int | None]:
        return [process.pid for process in self.processes]

    def join(self, timeout: float | None = None) -> bool:
        """Waits for a process to end, and returns whether all have. A failure
        terminates the rest.
        """
        from multiprocessing.connection import wait  # It is slow to import.

        listened = [pipe for pipe in self._errors if not pipe.closed]
        running = [process.sentinel for process in self.processes if process.exitcode is None]
        if running and not any(process.exitcode for process in self.processes):
            wait([*running, *listened], timeout)
        for index, (process, pipe) in enumerate(zip(self.processes, self._errors, strict=True)):
            code = process.exitcode  # Read this first, since a traceback is sent before the exit.
            error: ProcessException
            if text := _received(pipe):
                message = f"process {index} raised:\n{text}"
                error = ProcessRaisedException(message, index, process.pid)
            elif code:
                message = f"process {index} ended with exit code {code}"
                error = ProcessExitedException(message, index, process.pid)
                error.exit_code = code
            else:
                continue
            self._end_all()
            raise error
        return all(process.exitcode == 0 for process in self.processes)

    def _end_all(self) -> None:
        for process in self.processes:
            process.terminate()
        for process in self.processes:
            process.join(_GRACE)
            process.kill()
            process.join()


def _received(pipe: Connection) -> str | None:
    try:
        return pipe.recv() if not pipe.closed and pipe.poll() else None
    except EOFError:
        pipe.close()
        return None


def spawn(
    fn: Callable[..., Any],
    args: Sequence[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> ProcessContext | None:
    """Calls `fn(index, *args)` in `nprocs` new processes. With `join`, it waits for them."""
    starter: Any = multiprocessing.get_context(start_method)
    context = ProcessContext([], [])
    for index in range(nprocs):
        reader, writer = starter.Pipe(duplex=False)
        process = starter.Process(target=_run, args=(fn, index, args, writer), daemon=daemon)
        with writer:
            process.start()
        context.processes.append(process)
        context._errors.append(reader)
    while join and not context.join():
        pass
    return None if join else context


start_processes = spawn
