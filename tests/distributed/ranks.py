"""Runs the body of a test on every rank of a real job. One job serves many tests.

Run as a script, this is such a rank: it calls the tests that are named on its standard input.
"""

import functools
import importlib
import inspect
import json
import subprocess
import sys
import tempfile
from datetime import timedelta
from pathlib import Path

import numpy as np

import refflow
from refflow import distributed as dist

LAUNCH = sys.executable, "-m", "refflow", "launch"
_PASSED = "the test has passed on all ranks\n"
# Half of float64's digits: rounding is far below that, and any slip in a formula far above.
_HALF_THE_DIGITS = 2**-26


class Job:
    def __init__(self, count):
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`close` closes it)
        command = [*LAUNCH, "-n", str(count), __file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.errors}
        self.process = subprocess.Popen(command, text=True, **pipes)

    def run(self, test, parameters):
        """Returns None, or what the ranks said as they failed."""
        request = Path(test.__code__.co_filename).stem, test.__name__, parameters
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        return None if _PASSED in self.process.stdout else self.close()

    def close(self):
        self.process.communicate()
        with self.errors:
            self.errors.seek(0)
            return self.errors.read()


def on_ranks(test):
    """The test runs on `count` ranks, in the default group. Its parameters travel as JSON."""

    @functools.wraps(test)
    def run(jobs, count, **parameters):
        jobs[count] = job = jobs.get(count) or Job(count)
        if (errors := job.run(test, parameters | {"count": count})) is not None:
            del jobs[count]
            raise AssertionError(errors)

    names = dict.fromkeys(["jobs", "count", *inspect.signature(test).parameters])
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    run.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    return run


def place():
    return dist.get_rank(), dist.get_world_size()


def assert_close(actual, expected):
    """For float64 tensors, or lists of them."""
    if isinstance(expected, refflow.Tensor):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        values = (x.detach().cpu().numpy() for x in (actual, expected))
        np.testing.assert_allclose(*values, rtol=_HALF_THE_DIGITS, atol=_HALF_THE_DIGITS)
    elif expected is None:
        assert actual is None
    else:
        for pair in zip(actual, expected, strict=True):
            assert_close(*pair)


def _serve():
    sys.path.insert(0, str(Path(__file__).parents[1]))
    dist.init_process_group("gloo")
    patient = dist.new_group(timeout=timedelta(days=1))
    while True:
        request = [sys.stdin.readline()]
        dist.broadcast_object_list(request, group=patient)
        if not request[0]:
            return
        module, name, parameters = json.loads(request[0])
        test = getattr(importlib.import_module(f"distributed.{module}"), name).__wrapped__
        refflow.manual_seed(0)
        refflow.set_default_dtype(refflow.float64)
        wanted = inspect.signature(test).parameters
        test(**{name: value for name, value in parameters.items() if name in wanted})
        dist.barrier()
        if not dist.get_rank():
            print(end=_PASSED, flush=True)


if __name__ == "__main__":
    _serve()
