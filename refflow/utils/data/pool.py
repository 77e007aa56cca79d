"""The pool of a loader's worker processes, on the parent's side."""

from __future__ import annotations

import gc
import multiprocessing
import os
import select
import signal
import socket
import sys
import time
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from refflow.core.tensor import Tensor
from refflow.utils.data.transport import Channel, Inbox
from refflow.utils.data.worker import GRACE_SECONDS, Job, work


@dataclass(eq=False)
class _Worker:
    id: int
    process: Any
    inbox: Inbox
    is_exhausted: bool = False


class Pool:
    """Sends tasks to the workers in turn. Each answers in order, so replies need no ids."""

    def __init__(
        self, job: Job, context: Any, prefetch: int, timeout: float, in_order: bool
    ) -> None:
        self._prefetch, self._timeout, self._in_order = prefetch, timeout, in_order
        self._workers: list[_Worker] = []
        self._awaited: deque[_Worker] = deque()  # The worker of each pending task, oldest first.
        self._keys: Iterator[Any] = iter(())
        self._turn = 0
        self.close = weakref.finalize(self, _dismiss, self._workers, os.getpid())
        context = context or multiprocessing.get_context()
        if context.get_start_method() == "fork":
            _bring_tensors_to_host()
        try:
            for id in range(job.num_workers):
                ours, theirs = socket.socketpair()
                with theirs:
                    inbox = Inbox(Channel(ours))
                    process = context.Process(target=work, args=(theirs, job, id), daemon=True)
                    process.start()
                self._workers.append(_Worker(id, process, inbox))
        except BaseException:
            self.close()
            raise

    def start_epoch(self, keys: Iterator[Any]) -> None:
        while self._awaited:  # Drain the replies of an abandoned epoch.
            self._reply()
        self._keys, self._turn = keys, 0
        for worker in self._workers:
            worker.is_exhausted = False
            self._send(worker, "restart")
        for _ in range(self._prefetch * len(self._workers)):
            self._deal()

    def next_batch(self) -> Any:
        while self._awaited:
            worker, kind, content = self._reply()
            if kind != "exhausted":
                self._deal()
                if kind == "error":
                    raise content.exception()
                return content
            if not worker.is_exhausted:
                worker.is_exhausted = True
                self._deal()
        raise StopIteration

    def _deal(self) -> None:
        turns = self._workers[self._turn :] + self._workers[: self._turn]
        if not (active := [worker for worker in turns if not worker.is_exhausted]):
            return
        worker = active[0] if self._in_order else min(active, key=self._awaited.count)
        try:
            keys = next(self._keys)
        except StopIteration:
            return
        self._send(worker, "fetch", keys)
        self._awaited.append(worker)
        self._turn = (worker.id + 1) % len(self._workers)

    def _send(self, worker: _Worker, kind: str, content: Any = None) -> None:
        try:
            with suppress(ConnectionError):  # A dead worker is reported when its reply is due.
                worker.inbox.send(kind, content)
        except BaseException:
            self.close()
            raise

    def _reply(self) -> tuple[_Worker, str, Any]:
        """Receives a reply. Any failure stops the workers, since half a message may be
        left behind.
        """
        if not self.close.alive:
            raise RuntimeError("this DataLoader's workers were stopped by an earlier error")
        try:
            deadline, reply = time.monotonic() + self._timeout, None
            while reply is None:
                worker = self._wait(deadline)
                try:
                    reply = worker.inbox.receive()
                except (EOFError, ConnectionError):
                    raise _death_of(worker) from None
            self._awaited.remove(worker)
            kind, content = reply
            return worker, kind, worker.inbox.unpack(content) if kind == "batch" else content
        except BaseException:
            self.close()
            raise

    def _wait(self, deadline: float) -> _Worker:
        """Waits for a worker whose reply is due, and returns that worker."""
        due = [self._awaited[0]] if self._in_order else self._awaited
        senders = {worker.inbox.channel.socket.fileno(): worker for worker in due}
        sentinels = {worker.process.sentinel: worker for worker in self._workers}
        poll = select.poll()
        for descriptor in (*senders, *sentinels):
            poll.register(descriptor, select.POLLIN)
        left = 1000 * max(deadline - time.monotonic(), 0) if self._timeout else None
        if not (ready := dict(poll.poll(left))):
            raise RuntimeError(f"the DataLoader timed out after {self._timeout} seconds")
        for descriptor, worker in senders.items():
            if descriptor in ready:
                return worker
        raise _death_of(sentinels[next(iter(ready))])


def _death_of(worker: _Worker) -> RuntimeError:
    worker.process.join(2 * GRACE_SECONDS)
    code = worker.process.exitcode or 0
    how = f"exited unexpectedly with status {code}"
    if code < 0:
        hint = "; it may have run out of memory" if -code == signal.SIGKILL else ""
        how = f"was killed by signal {-code} ({signal.strsignal(-code)}){hint}"
    return RuntimeError(f"DataLoader worker {worker.id} (pid {worker.process.pid}) {how}")


def _dismiss(workers: list[_Worker], owner: int) -> None:
    if os.getpid() != owner:  # This is a forked copy of another process's pool.
        return
    for worker in workers:
        worker.inbox.close()
    deadline = time.monotonic() + GRACE_SECONDS
    for worker in workers:
        worker.process.join(max(deadline - time.monotonic(), 0))
        if worker.process.exitcode is None:
            worker.process.kill()
            worker.process.join()
    workers.clear()


def _bring_tensors_to_host() -> None:
    """Moves every `cpu` tensor to the host, because a forked worker cannot use the GPU."""
    if "refflow._cuda" in sys.modules:
        for each in gc.get_objects():
            if issubclass(type(each), Tensor):
                with suppress(AttributeError):  # Some tensors have no storage.
                    remote = each._storage.remote  # That of `vmap` has no address.
                    if remote is not None and remote.address and each.is_cpu:
                        each._storage.to_host()
