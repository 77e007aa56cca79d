"""Python's cost for each op that is launched on a GPU, against a driver that does nothing.

    tests/with-standin-gpu python benchmarks/launch_cost.py

It is CPU time, the best of many rounds, and includes allocating the result and freeing it. The
`fast` backend's time for the same op shows how quick the machine is at the moment. A new shape
is one that the backend has no kernel for yet, though its source has been compiled.
"""

import os
import sys
import time
import timeit

os.environ |= {"STANDIN_IDLE": "1", "REFFLOW_CUDA_NO_CACHING": "0", "REFFLOW_CUDA_STRICT": "1"}

import refflow
from refflow._cuda import backend as cuda_backend

LIMITS = {"seen": 2.5, "new": 8.0}  # In µs, for a shape that has been seen and for a new one.
CALLS, ROUNDS = 500, 40
STATEMENTS = ("x + y", "x.add_(y)", "x * 2", "x.relu()", "x.sum(1)", "x @ y")
WAYS = {"fast": ("fast", "cpu"), "device": ("reference", "cuda"), "backend": ("cuda", "cpu")}


def microseconds(statement: str, way: str, shapes: str) -> float:
    backend, device = WAYS[way]
    refflow.set_backend(backend)
    cuda_backend.memo.clear()
    rows = [4] * CALLS if shapes == "seen" else range(2, 2 + CALLS)
    y = refflow.ones(4, 4, device=device) if "@" in statement else refflow.ones(4, device=device)
    operands = {"xs": [refflow.ones(n, 4, device=device) for n in rows], "y": y}
    timer = timeit.Timer(f"for x in xs: {statement}", timer=time.process_time, globals=operands)
    return timer.timeit(1) / CALLS * 1e6


def main() -> int:
    if not refflow.cuda.is_available() or "Stand-in" not in refflow.cuda.get_device_name():
        sys.exit("launch_cost: run this under tests/with-standin-gpu")
    columns = [*((way, "seen") for way in WAYS), ("device", "new")]
    print(f"{'µs':<12}" + "".join(f"{', '.join(column):>15}" for column in columns))
    # Each round visits every cell, so that a busy spell spoils no cell's best time.
    cells = [(statement, *column) for statement in STATEMENTS for column in columns]
    rounds = [{cell: microseconds(*cell) for cell in cells} for _ in range(ROUNDS)]
    best = {cell: min(each[cell] for each in rounds) for cell in cells}
    for statement in STATEMENTS:
        print(f"{statement:<12}" + "".join(f"{best[statement, *each]:15.2f}" for each in columns))
    is_missed = False
    for shapes, limit in LIMITS.items():
        worst = max(t for (_, way, own), t in best.items() if own == shapes and way != "fast")
        print(f"The slowest launch on a {shapes} shape takes {worst:.2f} µs; the aim is {limit:g}.")
        is_missed |= worst >= limit
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
