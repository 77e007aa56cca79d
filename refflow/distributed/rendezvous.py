"""Connects processes on one host that no launcher started, such as those of `multiprocessing`.

Rank 0 starts a PMI server on a Unix socket whose name every rank can derive. The network is not
used.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import struct
import subprocess
import sys
import time
from urllib.parse import urlsplit

from refflow.distributed import pmi
from refflow.distributed.errors import DistError

_ADVICE = "start the script with `refflow launch -n {size} script.py`, or under mpiexec"


def wait_for_ranks(init_method: str | None, rank: int, size: int, seconds: float) -> None:
    """Waits for all ranks, and then sets the variables that a launcher would have set."""
    address = _address(init_method or "env://", size)
    if rank == 0:
        _start_server(address, size, seconds)
    connection = _connect(address, size, seconds)
    connection.sendall(struct.pack("2i", rank, size))
    with connection.makefile() as replies:
        reply = replies.readline().strip()
    if reply != "ok":
        raise DistError(reply or "rank 0 exited before all ranks had joined")
    os.environ.update(PMI_FD=str(connection.detach()), PMI_RANK=str(rank), PMI_SIZE=str(size))


def _address(init_method: str, size: int) -> bytes:
    url = urlsplit(init_method)
    if url.scheme == "file":
        key = os.path.abspath(url.path)
    elif url.scheme in ("env", "tcp"):
        named = (os.environ.get(name) for name in ("MASTER_ADDR", "MASTER_PORT"))
        host, port = named if url.scheme == "env" else (url.hostname, url.port)
        if not port:
            raise ValueError(
                f"the world has {size} ranks, but no launcher started this one, and there is no "
                f"MASTER_PORT by which to find the others; {_ADVICE.format(size=size)}"
            )
        if host and not _is_this_host(host):
            raise ValueError(f"{host} is another host; start a job on several hosts with mpiexec")
        key = str(port)
    else:
        raise ValueError(f"init_method must begin with env://, tcp:// or file://: {init_method!r}")
    return f"\0refflow-{os.getuid()}-{hashlib.sha256(key.encode()).hexdigest()[:32]}".encode()


def _is_this_host(host: str) -> bool:
    if host in ("localhost", "::1", socket.gethostname()) or host.startswith("127."):
        return True
    with socket.socket(type=socket.SOCK_DGRAM) as probe, contextlib.suppress(OSError):
        probe.bind((host, 0))  # This succeeds only for an address of this host.
        return True
    return False


def _start_server(address: bytes, size: int, seconds: float) -> None:
    """Starts the PMI server as a separate process, because MPI's start-up would block a thread."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(address)
        except OSError:
            raise DistError("another job is starting under the same port or file") from None
        listener.listen(size)
        arguments = map(str, (listener.fileno(), size, seconds))
        command = [sys.executable, "-I", "-S", pmi.__file__, *arguments]
        server = subprocess.Popen(command, pass_fds=[listener.fileno()], stdin=subprocess.DEVNULL)
        server.returncode = 0  # It outlives this process, so `Popen` must not warn about it.


def _connect(address: bytes, size: int, seconds: float) -> socket.socket:
    deadline = time.monotonic() + seconds
    while True:
        connection = socket.socket(socket.AF_UNIX)
        if not connection.connect_ex(address) and pmi.peer_pid(connection):
            return connection
        connection.close()
        if time.monotonic() > deadline:
            advice = _ADVICE.format(size=size)
            raise DistError(f"rank 0 did not join within {seconds:g} s; {advice}")
        time.sleep(0.02)
