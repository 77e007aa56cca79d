"""Transfers that are under way, and waiting for them without spinning for long."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Sequence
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
    nbytes: int | None = None  # that a receive expects


class Work:
    """What `async_op=True` returns. MPI moves data while any rank's `Work` is polled or awaited."""

    def __init__(
        self,
        job: Job,
        name: str,
        messages: Sequence[Message],
        timeout: float,
        turn: tuple[Hashable, int] | None = None,  # of a collective: its group, and its number
    ) -> None:
        self._job, self._name, self._timeout, self._turn = job, name, timeout, turn
        self._open = list(messages)
        self._finishers: list[Callable[[], object]] = []
        self._error: DistBackendError | None = None
        self._result: list[Any] = []
        self.source: int | None = None  # the sender's rank in the group
        self.buffers: object = None
        if messages:
            job.pending.add(self)

    def finishing_with(self, finish: Callable[[], object], result: Sequence[Any] = ()) -> Work:
        self._result = list(result) or self._result
        if self._open:
            self._finishers.append(finish)
        else:
            finish()
        return self

    def is_completed(self) -> bool:
        if self._error:
            raise self._error
        if self._open:
            self._open = [message for message in self._open if not self._has_arrived(message)]
            if not self._open:
                self._job.pending.discard(self)
                self.buffers = None
                while self._finishers:
                    self._finishers.pop(0)()
        return not self._open

    def _has_arrived(self, message: Message) -> bool:
        status = self._job.mpi.Status()
        try:
            if not message.request.Test(status):
                return False
        except self._job.mpi.Exception as error:
            if error.Get_error_class() == self._job.mpi.ERR_TRUNCATE:
                self._fail("another rank sent more than this one expects: their shapes differ")
            self._fail(str(error))
        if message.nbytes is not None:
            self.source = status.source
            if status.count != message.nbytes:
                self._fail(f"expected {message.nbytes} bytes, but {status.count} were sent")
        return True

    def _fail(self, cause: str) -> None:
        self._job.is_broken = True
        self._error = DistBackendError(f"{self._name}(): {cause}")
        raise self._error from None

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
                peers = sorted({rank for each in self._open for rank in each.peers})
                self._fail(f"timed out after {limit:g} s, waiting for the ranks {peers}")
            if (deserter := self._deserter()) is not None:
                deserted_since = deserted_since or waited
                if waited > deserted_since + _GRACE:
                    self._fail(f"rank {deserter} has ended without making this call")
            time.sleep(min(max(waited / 100, _NAPS[0]), _NAPS[1]))
        return True

    def _deserter(self) -> int | None:
        departed = self._job.departed()
        for message in self._open if departed else ():
            gone = [rank for rank in message.peers if rank in departed]
            if self._turn:
                gone = [rank for rank in gone if departed[rank][self._turn[0]] < self._turn[1]]
            if gone and (self._turn or len(gone) == len(message.peers)):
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
