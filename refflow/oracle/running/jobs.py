"""Shares the ops among processes, each of which has its own checker and target."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

from refflow.oracle.outcome import CannotCheckError
from refflow.oracle.reports.report import Report
from refflow.oracle.running.checker import Checker, Settings, Task


class OneJob:
    """Has the same methods as `Jobs`, but checks the ops in this process."""

    def __init__(self, settings: Settings) -> None:
        self._checker = Checker(settings)

    def reports(self, tasks: Iterable[Task]) -> Iterator[tuple[str, Report]]:
        return ((task.op, self._checker.check(task)) for task in tasks)

    def close(self) -> None:
        self._checker.close()


class Jobs:
    def __init__(self, settings: Settings, count: int) -> None:
        self._settings = settings
        self._processes: dict[Connection, BaseProcess] = {}
        try:
            for connection in [self._start() for _ in range(count)]:
                self._await_target(connection)
        except BaseException:
            self.close()
            raise

    def reports(self, tasks: Iterable[Task]) -> Iterator[tuple[str, Report]]:
        """Yields the reports as they finish. A task is taken only when a process is free."""
        waiting = iter(tasks)
        busy: dict[Connection, str] = {}
        while True:
            for connection in [each for each in self._processes if each not in busy]:
                if task := next(waiting, None):
                    connection.send(task)
                    busy[connection] = task.op
            if not busy:
                return
            ready = wait(list(busy))
            for connection in [each for each in busy if each in ready]:
                op = busy.pop(connection)
                try:
                    yield op, _received(connection)
                except (EOFError, ConnectionError):
                    errors = {op: "the process that judged it died, perhaps for lack of memory"}
                    yield op, Report(self._settings.target, self._settings.seed, errors=errors)
                    self._end(connection)
                    self._await_target(self._start())

    def close(self) -> None:
        for connection in list(self._processes):
            self._end(connection)

    def _start(self) -> Connection:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs, self._settings), daemon=True)
        with _ignoring_sigint(), theirs:
            process.start()
            self._processes[ours] = process
        return ours

    def _await_target(self, connection: Connection) -> None:
        try:
            _received(connection)
        except (EOFError, ConnectionError):
            raise CannotCheckError("a job's process died as it started") from None

    def _end(self, connection: Connection) -> None:
        process = self._processes.pop(connection)
        process.kill()  # Its worker sees the pipe close, and exits too.
        process.join()
        connection.close()


@contextlib.contextmanager
def _ignoring_sigint() -> Iterator[None]:
    """Ignores SIGINT, so that a child started in the block ignores it too.

    The parent handles Ctrl-C and ends the child.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)


def _received(connection: Connection) -> Any:
    reply = connection.recv()
    if isinstance(reply, Exception):
        raise reply
    return reply


def _serve(connection: Connection, settings: Settings) -> None:
    """Runs the main loop of a job's process."""
    # This makes idle OpenMP threads sleep, which leaves the cores to other jobs.
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")
    with contextlib.suppress(EOFError, ConnectionError):  # These mean that the parent has exited.
        try:
            checker = Checker(settings)
            connection.send(None)
            while True:
                connection.send(checker.check(connection.recv()))
        except CannotCheckError as error:
            connection.send(error)
        except Exception:
            connection.send(RuntimeError(f"in a job:\n{traceback.format_exc()}"))
