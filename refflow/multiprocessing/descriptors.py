"""Passes the file descriptors of shared memory to other processes.

A pickle cannot hold a descriptor, so it holds a secret ticket. A thread in the sender exchanges
each ticket for its descriptor once, over a Unix socket. Unlike the similar service in Python's
`multiprocessing`, this needs no duplicate descriptor, and keeps running while queues are flushed at
exit.
"""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from refflow.core.interop.mappings import SharedMapping

LINGER = 5.0  # Seconds that an exiting child waits for its next descriptor to be collected.
_KEY_BYTES = 16
_PATIENCE = 5.0  # Seconds that a connected process has to present its ticket.


class Ticket(NamedTuple):
    address: str
    key: bytes


def _new_address() -> str:
    name = f"refflow-{os.urandom(8).hex()}"
    if sys.platform == "linux":
        return f"\0{name}"  # An abstract socket has no file, and ends with the process.
    from multiprocessing.util import get_temp_dir

    return os.path.join(get_temp_dir(), name)


class _Server:
    def __init__(self) -> None:
        self.offered: dict[bytes, SharedMapping] = {}
        self.needed: set[bytes] = set()
        self.address, self.listener = _new_address(), socket.socket(socket.AF_UNIX)
        self.listener.setblocking(True)
        self.listener.bind(self.address)
        self.listener.listen(socket.SOMAXCONN)
        threading.Thread(target=self._serve, name="refflow-descriptors", daemon=True).start()
        if multiprocessing.parent_process() is not None:
            threading.Thread(target=self._linger, name="refflow-linger", daemon=False).start()

    def _serve(self) -> None:
        while True:
            try:
                with self.listener.accept()[0] as connection:
                    self._answer(connection)
            except OSError:  # The peer is gone, or this process is out of descriptors.
                time.sleep(0.01)

    def _answer(self, connection: socket.socket) -> None:
        connection.settimeout(_PATIENCE)
        key = connection.recv(_KEY_BYTES)
        try:
            if mapping := self.offered.pop(key, None):
                flags = getattr(socket, "MSG_NOSIGNAL", 0)
                socket.send_fds(connection, [b"."], [mapping.descriptor], flags)
        finally:
            self.needed.discard(key)

    def _linger(self) -> None:
        """Delays exit, since a child often ends right after a `put` that its parent is still
        reading.
        """
        threading.main_thread().join()
        left, deadline = -1, 0.0
        while count := len(self.needed):
            if count != left:
                left, deadline = count, time.monotonic() + LINGER
            elif time.monotonic() > deadline:
                return
            time.sleep(0.005)


_server: _Server | None = None
_starting = threading.Lock()


def _forget_server() -> None:
    global _server, _starting
    if _server is not None:
        _server.listener.close()
        _server.offered.clear()
    _server, _starting = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_server)


def offer(mapping: SharedMapping, is_needed: bool) -> Ticket:
    """Keeps a mapping until it is collected. If `is_needed`, the process delays its exit for it."""
    global _server
    with _starting:
        server = _server = _server or _Server()
    key = os.urandom(_KEY_BYTES)
    server.offered[key] = mapping
    if is_needed:
        server.needed.add(key)
    return Ticket(server.address, key)


def collect(ticket: Ticket) -> int | None:
    """Returns a new descriptor, or None if the sender has ended or the ticket was already used."""
    with socket.socket(socket.AF_UNIX) as connection, suppress(ConnectionError, FileNotFoundError):
        connection.setblocking(True)
        connection.connect(ticket.address)
        connection.sendall(ticket.key, getattr(socket, "MSG_NOSIGNAL", 0))
        answer, received, _, _ = socket.recv_fds(connection, 1, 1)
        if received:
            os.set_inheritable(received[0], False)
            return received[0]
        if answer:
            raise OSError("cannot receive a shared tensor: too many open files")
    return None
