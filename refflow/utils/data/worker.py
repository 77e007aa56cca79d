"""The main loop of a worker process. It answers tasks until its parent's socket closes."""

from __future__ import annotations

import os
import pickle
import queue
import random
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from refflow.core import state
from refflow.core.dispatch.backend import set_backend
from refflow.core.random import manual_seed
from refflow.core.threads import set_num_threads
from refflow.utils.data import collation, fetching
from refflow.utils.data.fetching import Fetcher, WorkerInfo
from refflow.utils.data.transport import Channel, Outbox

GRACE_SECONDS = 1.0  # The time allowed to finish the current batch during shutdown.


class Job(NamedTuple):
    fetcher: Fetcher
    init: Callable[[int], None] | None
    num_workers: int
    base_seed: int
    backend: str


class Failure(NamedTuple):
    """An exception for the parent. Its text is sent too, in case it cannot be pickled."""

    pickled: bytes
    text: str

    @classmethod
    def of(cls, error: Exception, id: int) -> Failure:
        text = f"In DataLoader worker {id}:\n{''.join(traceback.format_exception(error))}"
        try:
            return cls(pickle.dumps(error), text)
        except Exception:
            return cls(b"", text)

    def exception(self) -> Exception:
        try:
            error: Exception = pickle.loads(self.pickled)
            error.add_note(self.text)
        except Exception:
            return RuntimeError(self.text)
        return error


def work(end: socket.socket, job: Job, id: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C.
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    channel, tasks, dismissed = Channel(end), queue.SimpleQueue[Any](), threading.Event()
    outbox = Outbox(channel)
    listener = threading.Thread(target=_listen, args=(channel, outbox, tasks, dismissed))
    listener.daemon = True
    listener.start()
    broken = _attempt(id, _set_up, job, id, outbox)
    failure = broken
    with suppress(ConnectionError):
        while (task := tasks.get()) and not dismissed.is_set():
            kind, keys = task
            if kind == "restart":
                failure = broken or _attempt(id, job.fetcher.restart)
            else:
                channel.send(failure or _attempt(id, _answer, job.fetcher, keys, outbox))


def _attempt(id: int, action: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return action(*arguments)
    except Exception as error:
        return "error", Failure.of(error, id)


def _answer(fetcher: Fetcher, keys: Any, outbox: Outbox) -> tuple[str, Any]:
    try:
        batch = fetcher.fetch(keys)
    except StopIteration:
        return "exhausted", None
    return outbox.pack(batch)


def _set_up(job: Job, id: int, outbox: Outbox) -> None:
    state.thread.backend = None  # A fork inherits the parent's open `with` blocks.
    set_backend(job.backend)
    set_num_threads(1)
    seed = job.base_seed + id
    random.seed(seed)
    manual_seed(seed)
    entropy = [id, job.base_seed % 2**32, job.base_seed >> 32, 0]
    np.random.seed(np.random.SeedSequence(entropy).generate_state(4))
    collation.allocate = outbox.allocate
    fetching.worker_info = WorkerInfo(id, job.num_workers, seed, job.fetcher.dataset)
    if job.init is not None:
        job.init(id)


def _listen(
    channel: Channel, outbox: Outbox, tasks: queue.SimpleQueue[Any], dismissed: threading.Event
) -> None:
    """Receives tasks at once, so that the parent never blocks and its exit is noticed promptly."""
    try:
        while True:
            (kind, keys, returned), _ = channel.receive()
            outbox.returned.extend(returned)
            tasks.put((kind, keys))
    except (EOFError, ConnectionError):
        pass
    except Exception:  # A key could not be unpickled here.
        traceback.print_exc()
    dismissed.set()
    tasks.put(None)
    time.sleep(GRACE_SECONDS)
    os._exit(1)
