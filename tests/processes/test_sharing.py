"""Tensors that `multiprocessing` sends. One program runs on each library, and both must agree."""

import json
import os
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest

import refflow

PROGRAM = Path(__file__).with_name("sharing_program.py")


def run(library, *arguments):
    command = [sys.executable, PROGRAM, library, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def expected():
    return run("torch", "fork", "shared")


def test_processes_queues_and_pools_share_what_pytorchs_do(expected):
    assert run("refflow", "fork", "shared") == expected


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_new_process_shares_its_arguments(method):
    assert run("refflow", method, "arguments") == [[1, 0, 1], 300, True]


def test_a_tensor_arrives_from_a_process_that_ends_at_once():
    assert run("refflow", "fork", "short_lived") == [3, 100_000, "has ended"]


def test_thousands_of_tensors_pass_a_low_limit_on_files_and_leave_none_open():
    assert run("refflow", "fork", "many") == [2000, 0]


def sent(value):
    return ForkingPickler.loads(ForkingPickler.dumps(value))


def test_memory_that_arrives_again_is_mapped_once():
    x = sent(refflow.ones(3))
    before = len(os.listdir("/proc/self/fd"))
    copies = [sent(x) for _ in range(20)]
    assert {each.data_ptr() for each in copies} == {x.data_ptr()}
    assert len(os.listdir("/proc/self/fd")) <= before + 1  # the sender may not have hung up yet


def test_an_optimizer_counts_on_after_its_state_has_been_sent():
    weight = refflow.nn.Parameter(refflow.ones(1))
    weight.grad, adam = refflow.ones(1), refflow.optim.Adam([weight])
    adam.step()
    state = sent(adam.state_dict())["state"][0]
    adam.step()
    assert state["step"].item() == adam.state[weight]["step"].item() == 2


def test_a_cuda_tensor_is_copied():
    if not refflow.cuda.is_available():
        pytest.skip("needs a GPU (tests/with-standin-gpu provides a stand-in driver)")
    x = refflow.ones(2, device="cuda")
    sent(x).zero_()
    assert x.tolist() == [1, 1]
    with refflow.set_backend("cuda"):
        y = refflow.ones(2) + 1
        sent(y).add_(1)
        assert (y * 1).tolist() == [3, 3]


def test_only_known_sharing_strategies_are_accepted():
    mp = refflow.multiprocessing
    for name in ("file_system", "file_descriptor"):
        mp.set_sharing_strategy(name)
        assert mp.get_sharing_strategy() == name
    with pytest.raises(AssertionError, match="pigeon"):
        mp.set_sharing_strategy("pigeon")
