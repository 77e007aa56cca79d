"""Times cases on one library, in a process of its own. It reads and writes JSON lines."""

import ctypes
import functools
import importlib
import json
import resource
import statistics
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sweeping import calls
from sweeping.inputs import Case, Inputs

BUDGET = 0.02  # Seconds of timed calls for each case.
MEMORY_LIMIT = 12 << 30  # An op whose result is huge for these inputs fails instead of swapping.


def prepare(torch: Any, case: Case, generic: list[str] | None) -> Callable[[], Any]:
    inputs, recipe = Inputs(torch, case), calls.recipe_for(case.op)
    args = recipe(inputs, case.op) if recipe else calls.generic(inputs, generic or [])
    args, keywords = (args[:-1], args[-1]) if isinstance(args[-1], dict) else (args, {})
    function = functools.reduce(getattr, case.op.split("."), torch)
    if not case.has_backward:
        return lambda: function(*args, **keywords)

    def forward() -> Any:
        returned = function(*args, **keywords)
        results = returned if isinstance(returned, tuple | list) else [returned]
        return next(y for y in results if y.requires_grad)

    seed = torch.ones_like(forward())
    return lambda: torch.autograd.grad(forward(), inputs.leaves, seed, allow_unused=True)


def seconds(call: Callable[[], Any], clock: Callable[[], float]) -> float:
    """The median time of a call, after one that warms up."""

    def timed(count: int) -> float:
        start = clock()
        for _ in range(count):
            call()
        return (clock() - start) / count

    call()
    times = [timed(1)]
    count = max(1, int(BUDGET / 5 / max(times[0], 1e-6)))
    if times[0] < 10 * BUDGET:
        times = [timed(count) for _ in range(5 if times[0] < BUDGET / 2 else 3)]
    return statistics.median(times)


def peak_bytes(torch: Any, call: Callable[[], Any]) -> int:
    """How far a call raises the resident memory, starting with empty caches."""

    def status(key: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith(key))

    if torch.__spec__.name == "refflow":
        importlib.import_module("refflow._fast.runtime.allocator").empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    call()
    return status("VmHWM") - before


def main(library: str, threads: str, clock: str) -> None:
    torch = importlib.import_module(library)
    torch.set_num_threads(int(threads))
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_LIMIT, MEMORY_LIMIT))
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        fields, generic = json.loads(line)
        case, reply = Case(*fields), {}
        try:
            call = prepare(torch, case, generic)
            reply["seconds"] = seconds(call, getattr(time, clock))
            if case.size == "large":
                reply["bytes"] = peak_bytes(torch, call)
        except Exception as error:
            reply["error"] = f"{type(error).__name__}: {error}"[:200]
        call = None  # type: ignore[assignment]
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
