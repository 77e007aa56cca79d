"""A worker process: runs one workload on one framework at the referee's request."""

import importlib
import resource
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from racing.protocol import GROUPS, Answers, Entry, Output, Side, Timing


def load_group(name: str) -> Any:
    return importlib.import_module(f"racing.groups.{name}").group


def snapshot(tensor: Any) -> Output:
    dtype = str(tensor.dtype).rpartition(".")[2]
    tensor = tensor.detach().cpu()
    return Output(dtype, np.array((tensor.float() if dtype == "bfloat16" else tensor).numpy()))


def tensors_of(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


class Worker:
    """Each method is a request. Imports wait for one, so that their errors reach the table."""

    def catalogue(self) -> list[Entry]:
        return [entry for name in GROUPS for entry in load_group(name).entries]

    def check(self, side: Side, entry: Entry) -> Answers:
        """Build the workload and return the outputs of its first calls."""
        from racing.framework import torch
        from racing.kit import Kit

        if side.backend:
            torch.set_backend(side.backend)
        torch.set_num_threads(side.threads)
        on_gpu = "cuda" in (side.device, side.backend)
        self.synchronize = torch.cuda.synchronize if on_gpu else lambda: None
        self.trial = load_group(entry.group).builders[entry.name](Kit(side))
        torch.backends.cudnn.allow_tf32 = False  # Both sides then convolve in the same precision.
        outputs = {}
        for call in range(entry.checked_calls):
            start = time.perf_counter()
            result = self.trial.call()
            self.settle(result)
            self.last_call = time.perf_counter() - start
            for index, tensor in enumerate(tensors_of(result)):
                outputs[f"call {call} output {index}"] = snapshot(tensor)
        state = {key: snapshot(value) for key, value in self.trial.state().items()}
        return Answers(outputs, state)

    def settle(self, result: Any) -> None:
        """Wait for a result, so that work which is only queued does not pass for done."""
        for tensor in tensors_of(result):
            tensor[(0,) * tensor.ndim].item()
        self.synchronize()

    def calibrate(self, seconds: float) -> int:
        """Return how many calls fill `seconds`."""
        calls, each = 1, self.last_call
        while calls * each < seconds / 2:
            calls = max(calls + 1, min(10 * calls, round(seconds / each)))
            each = self.measure(calls).wall
        return max(1, round(seconds / each))

    def measure(self, calls: int) -> Timing:
        call = self.trial.call
        self.synchronize()
        cpu, wall = time.process_time(), time.perf_counter()
        for _ in range(calls - 1):
            call()
        self.settle(call())
        return Timing((time.perf_counter() - wall) / calls, (time.process_time() - cpu) / calls)

    def peak_rss(self) -> int:
        """Return this process's peak resident bytes."""
        if sys.platform != "linux":
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        # On Linux, ru_maxrss starts at the parent's peak.
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def serve(connection: Connection) -> None:
    worker = Worker()
    while request := connection.recv():
        method, arguments = request
        try:
            connection.send((True, getattr(worker, method)(*arguments)))
        except Exception as error:
            traceback.print_exc()
            connection.send((False, f"{type(error).__name__}: {error}"))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
