"""Asynchronous transfers, and a wait for them that does not keep a core busy."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Generator, Hashable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

from refflow.distributed.errors import DistBackendError
from refflow.distributed.job import Job

_SPIN_SECONDS = 3e-4  # How long a wait polls before it starts to sleep.
_SLEEP_RANGE = 2e-5, 1e-3  # The shortest and the longest sleep, in seconds.
_GRACE_SECONDS = 1.0  # How long to wait for data that a rank sent just before it exited.


class Message(NamedTuple):
    """One non-blocking MPI request."""

    request: Any
    peers: Sequence[int]  # The global ranks that it waits for.
    status: Any = None  # MPI fills this in.


Steps = Generator[Sequence[Message], None, int | None]
"""A transfer, as a generator of the messages to wait for. A receive returns its sender."""


class MismatchError(Exception):
    """The calls of the ranks do not match. Every rank detects this, so the job can continue."""


class QueuePosition(NamedTuple):
    """A collective's position among those of its group, which run one after another."""

    group: Hashable
    number: int
    peers: Sequence[int]


class Work:
    """The handle that `async_op=True` returns.

    All of a rank's transfers make progress whenever one of them is polled or waited for.
    """

    def __init__(
        self,
        job: Job,
        name: str,
        steps: Steps | None,
        timeout: float,
        position: QueuePosition | None = None,
    ) -> None:
        self._job, self._name, self._timeout, self._position = job, name, timeout, position
        self._steps = steps
        self._outstanding: Sequence[Message] = ()
        self._callbacks: list[Callable[[], object]] = []
        self._error: str | None = None
        self._result: list[Any] = []
        self.source: int | None = None  # After a receive, the sender's rank in the group.
        self.is_reported = False  # Whether the caller has seen its result or its error.
        if steps:
            with job.lock:
                job.pending[self] = None
                self.advance()

    @property
    def is_running(self) -> bool:
        return self._steps is not None

    def on_completion(
        self, callback: Callable[[], object], result: Sequence[Any] = (), is_deferred: bool = False
    ) -> Work:
        """Calls `callback` once the transfer has succeeded, and sets what `result` returns.

        With `is_deferred` that happens only when the caller asks, even if it has succeeded already.
        """
        self._result = list(result) or self._result
        if is_deferred or self.is_running or self._callbacks or self._error:
            self._callbacks.append(callback)
        else:
            callback()
        return self

    def advance(self) -> None:
        """Makes all the progress that needs no waiting. An error is stored for `is_completed`."""
        job, position = self._job, self._position
        if not self._steps or (position and job.completed[position.group] < position.number - 1):
            return
        try:
            while True:
                self._outstanding = [
                    each for each in self._outstanding if not each.request.Test(each.status)
                ]
                if self._outstanding:
                    return
                self._outstanding = next(self._steps)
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
        if position:
            job.completed[position.group] += 1

    def is_completed(self) -> bool:
        if self.is_running:
            self._job.advance()
        self.is_reported = bool(self._error) or not self.is_running
        if self._error:
            raise DistBackendError(f"{self._name}(): {self._error}")
        while self._callbacks and not self.is_running:
            self._callbacks.pop(0)()
        return self.is_reported

    def wait(self, timeout: timedelta | None = None) -> bool:
        """Waits for the transfer and returns True. Raises on a timeout or if a peer has exited."""
        limit = timeout.total_seconds() if timeout else self._timeout
        start, departed_since = time.monotonic(), None
        while not self.is_completed():
            waited = time.monotonic() - start
            if waited < _SPIN_SECONDS:
                os.sched_yield()
                continue
            if waited > limit:
                peers = sorted({rank for each in self._awaited() for rank in each})
                self._fail(f"timed out after {limit:g} s, waiting for the ranks {peers}")
            elif (departed_peer := self._departed_peer()) is not None:
                departed_since = departed_since or waited
                if waited > departed_since + _GRACE_SECONDS:
                    self._fail(self._job.describe_departure(departed_peer))
            time.sleep(min(max(waited / 100, _SLEEP_RANGE[0]), _SLEEP_RANGE[1]))
        return True

    def _fail(self, cause: str) -> None:
        self._error, self._job.is_broken = cause, True

    def _awaited(self) -> list[Sequence[int]]:
        """Returns the peers of each outstanding message."""
        if self._position and not self._outstanding:
            return [self._position.peers]
        return [each.peers for each in self._outstanding]

    def _departed_peer(self) -> int | None:
        """Returns a rank that has exited although this transfer needs it, if there is one."""
        departed, position = self._job.departed(), self._position
        for peers in self._awaited() if departed else ():
            gone = [rank for rank in peers if rank in departed]
            if position:
                gone = [rank for rank in gone if departed[rank][position.group] < position.number]
            if gone and (position or len(gone) == len(peers)):
                return gone[0]
        return None

    def result(self) -> list[Any]:
        """Waits, and returns the tensors that were written."""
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
                raise RuntimeError("wait(): the future has no result, and nothing will set one")
            self._values = [self._compute()]
        return self._values[0]

    value = wait

    def then(self, callback: Callable[[Future], Any]) -> Future:
        """Returns a future of `callback(self)`.

        The callback runs when that future is waited for.
        """

        def compute() -> Any:
            self.wait()
            return callback(self)

        return Future(compute, self.done)
