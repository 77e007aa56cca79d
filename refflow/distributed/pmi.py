"""The launcher's side of PMI-1, the protocol by which MPICH's ranks find each other.

The protocol offers a shared key-value store and a barrier, as lines of text over one socket per
rank. This file uses only the standard library, because it also runs as a script to serve ranks that
have no launcher.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Sequence
from pathlib import Path

_CONSTANT_REPLIES = {
    "init": "response_to_init pmi_version=1 pmi_subversion=1",
    "get_maxes": "maxes kvsname_max=256 keylen_max=64 vallen_max=1024",
    "get_appnum": "appnum appnum=0",
    "finalize": "finalize_ack",
}


class Server:
    """A PMI server for ranks that are all on this host."""

    def __init__(self, sockets: Sequence[socket.socket]) -> None:
        self.open = dict(enumerate(sockets))
        self.size = len(sockets)
        self.joined: set[int] = set()
        self.finished: set[int] = set()
        self.waiting: set[int] = set()  # The ranks that wait at the barrier.
        self._name = f"refflow_{secrets.token_hex(8)}"  # MPICH names its shared memory after it.
        self._table = {"PMI_process_mapping": f"(vector,(0,1,{self.size}))"}
        self._unread = dict.fromkeys(self.open, b"")

    def serve(self, seconds: float) -> None:
        """Answers the requests that have arrived, after waiting at most `seconds` for one."""
        ranks = {each.fileno(): rank for rank, each in self.open.items()}
        poller = select.poll()
        for descriptor in ranks:
            poller.register(descriptor, select.POLLIN)
        for descriptor, _ in poller.poll(seconds * 1000):
            rank, received = ranks[descriptor], b""
            with contextlib.suppress(ConnectionError):
                received = self.open[rank].recv(1 << 16)
            if not received:
                self.open.pop(rank).close()
            *lines, self._unread[rank] = (self._unread[rank] + received).split(b"\n")
            for line in lines:
                self._answer(rank, dict(word.partition("=")[::2] for word in line.decode().split()))

    def _answer(self, rank: int, message: dict[str, str]) -> None:
        self.joined.add(rank)
        match command := message.get("cmd", ""):
            case "get_my_kvsname":
                self._reply(rank, f"my_kvsname kvsname={self._name}")
            case "get_universe_size":
                self._reply(rank, f"universe_size size={self.size}")
            case "put":
                self._table[message["key"]] = message["value"]
                self._reply(rank, "put_result")
            case "get" if message["key"] in self._table:
                self._reply(rank, f"get_result value={self._table[message['key']]}")
            case "barrier_in":
                self.waiting.add(rank)
                while len(self.waiting) == self.size:
                    for each in self.waiting:
                        self._reply(each, "barrier_out")
                    self.waiting = set()
            case "abort":  # The rank then exits, which ends the job.
                self.open[rank].shutdown(socket.SHUT_RDWR)
            case _ if command in _CONSTANT_REPLIES:
                self.finished |= {rank} if command == "finalize" else set()
                self._reply(rank, _CONSTANT_REPLIES[command])
            case _:
                self._reply(rank, f"{command}_result", status=-1)

    def _reply(self, rank: int, text: str, status: int = 0) -> None:
        if rank in self.open:
            with contextlib.suppress(ConnectionError):
                self.open[rank].sendall(f"cmd={text} rc={status}\n".encode())


def shared_memory_files(pid: int | str) -> set[Path]:
    """Returns MPI's shared-memory files that a process has mapped. A crash leaves them behind."""
    try:
        lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    except OSError:
        return set()
    paths = (line.split()[-1] for line in lines)
    return {Path(path) for path in paths if path.startswith("/dev/shm/mpich_")}


def remove(paths: set[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):
            path.unlink()


def peer_pid(connection: socket.socket) -> int | None:
    """Returns the pid at the other end of a Unix socket, or None if it belongs to another user."""
    pid, user, _ = struct.unpack(
        "3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    )
    return int(pid) if user == os.getuid() else None


def _accept_ranks(listener: socket.socket, size: int, seconds: float) -> list[socket.socket] | None:
    """Accepts a connection from each rank.

    Each is sent `ok` once all are here, or else an error.
    """
    ranks: dict[int, socket.socket] = {}
    deadline, connections, reply = time.monotonic() + seconds, [], "ok"
    while len(ranks) < size and reply == "ok":
        try:
            listener.settimeout(max(deadline - time.monotonic(), 1e-3))
            connection, _ = listener.accept()
            if peer_pid(connection) is None:
                continue
            connections.append(connection)
            connection.settimeout(max(deadline - time.monotonic(), 1))
            rank, its_size = struct.unpack("2i", connection.recv(8, socket.MSG_WAITALL))
            connection.settimeout(None)
        except TimeoutError:
            absent = sorted(set(range(size)) - ranks.keys())
            reply = f"the ranks {absent} of {size} did not join within {seconds:g} s"
        except (ConnectionError, struct.error):
            reply = "a rank ended while it was joining"
        else:
            if its_size != size:
                reply = f"rank 0 expects {size} ranks, and rank {rank} expects {its_size}"
            elif ranks.setdefault(rank, connection) is not connection:
                reply = f"two processes claim to be rank {rank}"
    listener.close()
    for connection in connections:
        with contextlib.suppress(ConnectionError):
            connection.sendall(f"{reply}\n".encode())
    return [ranks[rank] for rank in range(size)] if reply == "ok" else None


def _serve_standalone(listener: socket.socket, size: int, seconds: float) -> None:
    """Serves a job until it ends. If a rank exits without finalising, the others are killed."""
    if (sockets := _accept_ranks(listener, size, seconds)) is None:
        return
    pids, server = [peer_pid(each) or 0 for each in sockets], Server(sockets)
    while server.open:
        server.serve(1)
        if lost := set(range(size)) - server.open.keys() - server.finished:
            print(f"refflow: rank {min(lost)} has failed, so the job ends", file=sys.stderr)
            for rank in server.open:
                memory = shared_memory_files(pids[rank])
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pids[rank], signal.SIGKILL)
                remove(memory)
            return


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server exits when the ranks do.
    _serve_standalone(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]), float(sys.argv[3]))
