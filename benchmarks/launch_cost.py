"""Python's cost for each op that is launched on a GPU, against a driver that does nothing.

    tests/with-standin-gpu python benchmarks/launch_cost.py

It is CPU time, the best of many rounds, and includes allocating the result and freeing it. The
`fast` backend's time for the same op shows how quick the machine is at the moment.
"""

import os
import sys
import time
import timeit

os.environ |= {"STANDIN_IDLE": "1", "REFFLOW_CUDA_NO_CACHING": "0", "REFFLOW_CUDA_STRICT": "1"}

import refflow

LIMIT = 4.0  # µs
CALLS, ROUNDS = 1000, 60
STATEMENTS = ("x + y", "x.add_(y)", "x * 2", "x.relu()", "x.sum(1)", "x @ y")
WAYS = {"fast": ("fast", "cpu"), "device": ("reference", "cuda"), "backend": ("cuda", "cpu")}


def microseconds(statement: str, backend: str, device: str) -> float:
    refflow.set_backend(backend)
    operands = {name: refflow.ones(4, 4, device=device) for name in "xy"}
    timer = timeit.Timer(statement, timer=time.process_time, globals=operands)
    return timer.timeit(CALLS) / CALLS * 1e6


def main() -> int:
    if not refflow.cuda.is_available() or "Stand-in" not in refflow.cuda.get_device_name():
        sys.exit("launch_cost: run this under tests/with-standin-gpu")
    print(f"{'µs, 4 × 4':<12}" + "".join(f"{name:>9}" for name in WAYS))
    # Each round visits every cell, so that a busy spell spoils no cell's best time.
    cells = [(statement, *way) for statement in STATEMENTS for way in WAYS.values()]
    rounds = [{cell: microseconds(*cell) for cell in cells} for _ in range(ROUNDS)]
    worst = 0.0
    for statement in STATEMENTS:
        times = [min(each[statement, *way] for each in rounds) for way in WAYS.values()]
        print(f"{statement:<12}" + "".join(f"{each:9.2f}" for each in times))
        worst = max(worst, *times[1:])
    print(f"The slowest launch takes {worst:.2f} µs; the limit is {LIMIT:g}.")
    return int(worst >= LIMIT)


if __name__ == "__main__":
    sys.exit(main())
