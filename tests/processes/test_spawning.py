"""`spawn`. The functions are run by a program, since a new process must be able to import them."""

import subprocess
import sys

PROGRAM = """
import os, signal
import refflow
from refflow import multiprocessing as mp

def fill(index, shared):
    shared[index] = index + 1

def fail(index, how):
    if index == 0:
        signal.pause()
    if how == "raise":
        raise ValueError("too long for a pipe " * 9999)
    os._exit(3)

if __name__ == "__main__":
    shared = refflow.zeros(2).share_memory_()
    assert mp.spawn(fill, (shared,), nprocs=2) is None
    print(shared.tolist(), mp.Queue().empty())
    for how in ("raise", "exit"):
        context = mp.spawn(fail, (how,), nprocs=2, join=False, start_method="fork")
        try:
            while not context.join():
                pass
        except mp.ProcessException as error:
            alive = any(each.is_alive() for each in context.processes)
            code = vars(error).get("exit_code")
            print(error.error_index, "ValueError" in str(error), code, alive)
"""


def test_processes_share_a_tensor_and_one_failure_ends_them_all(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = subprocess.run([sys.executable, tmp_path / "program.py"], capture_output=True, text=True)
    expected = ["[1.0, 2.0] True", "1 True None False", "1 False 3 False"]
    assert done.stdout.splitlines() == expected, done.stderr
