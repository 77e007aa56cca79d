"""Transfers that are under way, and waiting for them without spinning for long."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from refflow.distributed.errors import DistBackendError
from refflow.distributed.job import Job

_EAGER = 3e-4  # seconds of waiting before the first sleep
_NAPS = 2e-5, 1e-3  # the shortest and the longest
_GRACE = 1.0  # for what a rank sent just before it ended


class Message(NamedTuple):
    """One of MPI's requests."""

    request: Any
    peers: Sequence[int]  # the ranks of the world that it waits for
    status: Any = None  # for MPI to fill in


Steps = Generator[Sequence[Message], None, int | None]
"""A transfer, which yields the messages that it must wait for. A receive returns its sender."""


class MismatchError(Exception):
    """The calls of the ranks do not match. All of them know it, so the job can go on."""


class Turn(NamedTuple):
    """A collective's place among those of its group, which run one after another."""

    group: Hashable
    number: int
    peers: Sequence[int]


class Work:
    """What `async_op=True` returns. A rank's transfers move while any is polled or awaited."""

    def __init__(
        self, job: Job, name: str, steps: Steps | None, timeout: float, turn: Turn | None = None
    ) -> None:
        self._job, self._name, self._timeout, self._turn = job, name, timeout, turn
        self._steps = steps
        self._open: Sequence[Message] = ()
        self._finishers: list[Callable[[], object]] = []
        self._error: str | None = None
        self._result: list[Any] = []
        self.source: int | None = None  # the sender's rank in the group
        self.is_reported = False  # whether the caller has learnt how it ended
        if steps:
            with job.lock:
                job.pending[self] = None
                self.advance()

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def finishing_with(self, finish: Callable[[], object], result: Sequence[Any] = ()) -> Work:
        self._result = list(result) or self._result
        if self.is_running or self._finishers or self._error:
            self._finishers.append(finish)
        else:
            finish()
        return self

    def advance(self) -> None:
        """Takes as many steps as it can without waiting. An error is kept for `is_completed`."""
        job, turn = self._job, self._turn
        if not self._steps or (turn and job.completed[turn.group] < turn.number - 1):
            return
        try:
            while True:
                self._open = [each for each in self._open if not each.request.Test(each.status)]
                if self._open:
                    return
                self._open = next(self._steps)
        except StopIteration as end:
            self.source = end.value
        except MismatchError as error:
            self._error = str(error)
        except BaseException as error:
            self._error, job.is_broken = f"the transfer failed with {error!r}", True
            job.pending.pop(self)
            job.abandoned.append(self._steps)
            if isinstance(error, job.mpi.Exception):
                return
            raise
        self._steps = None
        job.pending.pop(self)
        if turn:
            job.completed[turn.group] += 1

    def is_completed(self) -> bool:
        if self.is_running:
            self._job.advance()
        self.is_reported = bool(self._error) or not self.is_running
        if self._error:
            raise DistBackendError(f"{self._name}(): {self._error}")
        while self._finishers and not self.is_running:
            self._finishers.pop(0)()
        return self.is_reported

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Returns True when all is done. Raises at the timeout, or if a peer has ended."""
        limit = timeout.total_seconds() if timeout else self._timeout
        start, deserted_since = time.monotonic(), None
        while not self.is_completed():
            waited = time.monotonic() - start
            if waited < _EAGER:
                os.sched_yield()
                continue
            if waited > limit:
                peers = sorted({rank for each in self._awaited() for rank in each})
                self._give_up(f"timed out after {limit:g} s, waiting for the ranks {peers}")
            elif (deserter := self._deserter()) is not None:
                deserted_since = deserted_since or waited
                if waited > deserted_since + _GRACE:
                    self._give_up(self._job.describe_departure(deserter))
            time.sleep(min(max(waited / 100, _NAPS[0]), _NAPS[1]))
        return True

    def _give_up(self, cause: str) -> None:
        self._error, self._job.is_broken = cause, True

    def _awaited(self) -> list[Sequence[int]]:
        """The peers of each open message."""
        if self._turn and not self._open:
            return [self._turn.peers]
        return [each.peers for each in self._open]

    def _deserter(self) -> int | None:
        departed, turn = self._job.departed(), self._turn
        for peers in self._awaited() if departed else ():
            gone = [rank for rank in peers if rank in departed]
            if turn:
                gone = [rank for rank in gone if departed[rank][turn.group] < turn.number]
            if gone and (turn or len(gone) == len(peers)):
                return gone[0]
        return None

    def result(self) -> list[Any]:
        """The tensors that were written."""
        self.wait()
        return self._result

    def get_future(self) -> Future:
        return Future(self.result, self.is_completed)


class Future:
    """A value that is computed when it is first asked for."""

    def __init__(
        self, compute: Callable[[], Any] | None = None, poll: Callable[[], bool] = lambda: False
    ) -> None:
        self._compute, self._poll = compute, poll
        self._values: list[Any] = []

    def set_result(self, result: Any) -> None:
        self._values = [result]

    def done(self) -> bool:
        return bool(self._values) or self._poll()

    def wait(self) -> Any:
        if not self._values:
            if self._compute is None:
                raise RuntimeError("wait(): the future has no result, and nothing will give it one")
            self._values = [self._compute()]
        return self._values[0]

    value = wait

    def then(self, callback: Callable[[Future], Any]) -> Future:
        """The future of `callback(self)`, which runs when that is waited for."""

        def compute() -> Any:
            self.wait()
            return callback(self)

        return Future(compute, self.done)
