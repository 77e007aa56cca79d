"""Runs a target in its own process, so that a crash or a hang loses only one case.

Requests and replies are pickles on the child's standard input and output. The child moves both to
other descriptors before it loads the target, so the target's output cannot corrupt the replies.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import queue
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from typing import IO, Any

import refflow
from refflow.oracle import targets
from refflow.oracle.outcome import CannotCheckError

# After one of these errors, CUDA fails every later call in the process.
_BROKEN_GPU = re.compile(
    r"CUDA.*(illegal|misaligned.address|launch.fail|device-side)", re.IGNORECASE
)
_TIME_TO_START = 120.0  # In seconds. Importing a framework takes far longer than a case.
_ENDED = object()

# The child loads refflow by its file path, because adding its parent directory to `sys.path` could
# bring in another NumPy.
_CHILD = """
import importlib.util, sys
if sys.version_info < (3, 11):
    sys.exit("refflow needs Python 3.11 or later, not " + sys.version.split()[0])
spec = importlib.util.spec_from_file_location("refflow", sys.argv[1])
sys.modules["refflow"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["refflow"])
from refflow.oracle.running.worker import serve
serve(sys.argv[2], sys.argv[3] or None)
"""


class CrashError(Exception):
    """The target's process died. The message says how."""


class HangError(Exception):
    """The target did not answer in time."""


class Local:
    """A target in this process, with the interface of `Worker`."""

    def __init__(self, name: str, device: str | None = None) -> None:
        self._target = targets.load(name, device)

    def ask(self, method: str, *args: Any) -> Callable[[], Any]:
        return lambda: getattr(self._target, method)(*args)

    def close(self) -> None:
        pass


class Worker:
    """Calls a target's methods in a child process, which is replaced when it dies.

    `python` is the interpreter of another environment, which needs only the target and NumPy.
    """

    def __init__(
        self, name: str, timeout: float, device: str | None = None, python: str | None = None
    ) -> None:
        self._name, self._timeout, self._device, self._python = name, timeout, device, python
        self._process: subprocess.Popen[bytes] | None = None
        self._start()

    def ask(self, method: str, *args: Any) -> Callable[[], Any]:
        """Sends a request, and returns a function that waits for the reply."""
        if self._process is None:
            self._start()
        assert self._process is not None and self._process.stdin is not None
        # If the worker has died, waiting for the reply reports that.
        with contextlib.suppress(OSError):
            _send(self._process.stdin, (method, args))
        return lambda: self._reply(self._timeout)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            assert self._process.stdin is not None
            with contextlib.suppress(OSError):
                self._process.stdin.close()
            self._printed.close()
            self._process = None

    def _start(self) -> None:
        inherited = [os.environ.get("PYTHONPATH", "")] if self._python else sys.path
        search_path = os.pathsep.join([os.getcwd(), *filter(None, inherited)])
        python = os.path.expanduser(self._python or sys.executable)
        if shutil.which(python) is None:
            raise CannotCheckError(f"cannot run {python}: there is no such program")
        self._printed = tempfile.TemporaryFile()  # noqa: SIM115  (`close` closes it)
        self._process = subprocess.Popen(
            [python, "-c", _CHILD, str(refflow.__file__), self._name, self._device or ""],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._printed,
            env=os.environ | {"PYTHONPATH": search_path},
        )
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        pipe = self._process.stdout
        threading.Thread(target=_receive, args=(pipe, self._replies), daemon=True).start()
        try:
            refusal = self._reply(max(self._timeout, _TIME_TO_START))
        except (CrashError, HangError) as error:
            raise CannotCheckError(f"cannot load {self._name}: {error}") from None
        if refusal:
            self.close()
            raise CannotCheckError(refusal)

    def _reply(self, timeout: float) -> Any:
        try:
            reply = self._replies.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        except queue.Empty:
            self.close()
            raise HangError(f"no answer within {timeout:g} s") from None
        if reply is _ENDED:
            cause = self._cause_of_death()
            self.close()
            raise CrashError(cause)
        return reply

    def _cause_of_death(self) -> str:
        assert self._process is not None
        try:
            status = self._process.wait(self._timeout)
        except subprocess.TimeoutExpired:
            return "the process closed its connection"
        if status < 0:
            return f"the process died of signal {-status} ({signal.strsignal(-status)})"
        self._printed.seek(max(self._printed.seek(0, os.SEEK_END) - 200, 0))
        last_words = self._printed.read().decode(errors="replace").strip().rpartition("\n")[2]
        return f"the process exited with status {status}" + f": {last_words}" * bool(last_words)


def _send(pipe: IO[bytes], message: Any) -> None:
    pipe.write(pickle.dumps(message, pickle.HIGHEST_PROTOCOL))
    pipe.flush()


def _receive(pipe: IO[bytes], messages: queue.SimpleQueue[Any]) -> None:
    with pipe, contextlib.suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(pipe))
    messages.put(_ENDED)


def serve(name: str, device: str | None) -> None:
    """Runs the main loop of the child process."""
    incoming, outgoing = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    # The parent handles Ctrl-C, and then ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def listen() -> None:
        _receive(incoming, requests)
        os._exit(0)  # The parent has exited, and a target that hangs must not outlive it.

    threading.Thread(target=listen, daemon=True).start()
    try:
        target = targets.load(name, device)
    except CannotCheckError as error:
        _send(outgoing, str(error))
        return
    _send(outgoing, None)
    while (request := requests.get()) is not _ENDED:
        method, args = request
        reply = getattr(target, method)(*args)
        if (raised := getattr(reply, "raised", None)) and _BROKEN_GPU.search(raised.message):
            print(raised, file=sys.stderr, flush=True)
            os._exit(1)  # This counts as a crash, so the next case gets a new process.
        _send(outgoing, reply)
