import multiprocessing
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from twins import as_in_torch

import refflow
from refflow.utils.data import DataLoader, TensorDataset, get_worker_info


class Calls:
    def __init__(self, function, length=6):
        self.function, self.length = function, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.function(index)


@pytest.mark.parametrize("persistent", [False, True])
@as_in_torch
def test_workers_draw_the_same_numbers(library, persistent):
    def sample(index):
        info = library.utils.data.get_worker_info()
        draws = library.rand(1), np.random.rand(), random.random()
        return index, info.id, info.seed, library.get_num_threads(), draws

    library.manual_seed(0)
    loader = library.utils.data.DataLoader(
        Calls(sample, 13), 2, True, num_workers=2, persistent_workers=persistent
    )
    return list(loader), list(loader), library.rand(1)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "options", [{"batch_size": None}, {"batch_size": 2, "drop_last": True}, {"batch_size": 3}]
)
@as_in_torch
def test_streams_of_unequal_length_interleave_alike(library, workers, options):
    class Stream(library.utils.data.IterableDataset):
        def __iter__(self):
            info = library.utils.data.get_worker_info()
            return iter(range(100, 111) if info and info.id else range(3))

    loader = library.utils.data.DataLoader(
        Stream() + Stream(), num_workers=workers, persistent_workers=workers > 0, **options
    )
    return next(iter(loader)), list(loader), list(loader)


def test_spawned_workers_deliver_large_batches():
    rows = refflow.arange(60_000).view(6, -1).share_memory_()
    loader = DataLoader(TensorDataset(rows), 2, num_workers=1, multiprocessing_context="spawn")
    assert refflow.cat([x for (x,) in loader]).equal(rows)


def mapped_segments():
    return Path("/proc/self/maps").read_text().count("memfd:refflow")


@pytest.mark.parametrize("batch_size", [None, 1])
def test_batches_that_are_kept_are_never_overwritten_and_hold_no_descriptors(batch_size):
    before = len(os.listdir("/proc/self/fd"))
    dataset = Calls(lambda i: (np.full(5000 + i, i), "text" * 10_000), 600)
    loader = DataLoader(dataset, batch_size, num_workers=1)
    kept = [x.numpy() if i % 3 else x for i, (x, _) in enumerate(loader) if i % 2]
    assert all((x == 2 * i + 1).all() for i, x in enumerate(kept))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_the_memory_of_dropped_batches_is_used_again():
    before = mapped_segments()
    loader = DataLoader(Calls(lambda i: refflow.full((20_000,), i), 100), 2, num_workers=1)
    assert 0 < max(mapped_segments() - before for _ in loader) < 10
    assert mapped_segments() <= before


def test_an_exception_arrives_with_its_traceback_and_the_epoch_goes_on():
    def reciprocal(index):
        return 1 / index

    batches = iter(DataLoader(Calls(reciprocal, 3), num_workers=2))
    with pytest.raises(ZeroDivisionError, match=r"(?s)worker 0.*in reciprocal"):
        next(batches)
    assert [x.item() for x in batches] == [1, 0.5]


def test_errors_in_setting_up_and_in_pickling_arrive_too():
    class Local(Exception):
        pass

    def fail(id):
        raise Local("not today")

    with pytest.raises(RuntimeError, match="Local: not today"):
        list(DataLoader([1], num_workers=1, worker_init_fn=fail))
    with pytest.raises(Exception, match="pickle|local object"):  # noqa: RUF043
        list(DataLoader([fail], None, num_workers=1))


def test_a_killed_worker_is_an_error_and_persistent_ones_start_again():
    dataset = Calls(lambda i: os.kill(os.getpid(), signal.SIGKILL))
    loader = DataLoader(dataset, num_workers=2, persistent_workers=True)
    with pytest.raises(RuntimeError, match="killed by signal 9"):
        list(loader)
    dataset.function = int
    assert len(list(loader)) == 6


def test_a_timeout_ends_the_workers():
    before = set(multiprocessing.active_children())
    with pytest.raises(RuntimeError, match="timed out"):
        list(DataLoader(Calls(lambda i: time.sleep(600)), num_workers=1, timeout=0.05))
    assert set(multiprocessing.active_children()) <= before


def test_out_of_order_a_slow_batch_does_not_hold_up_the_others():
    released = multiprocessing.Event()
    dataset = Calls(lambda i: i if get_worker_info().id or released.wait(60) else None)
    batches = iter(DataLoader(dataset, None, num_workers=2, in_order=False))
    first = next(batches)
    released.set()
    assert first == 1 and sorted([first, *batches]) == list(range(6))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_worker_outlives_its_parent(ending):
    script = """
import os, signal, time, refflow
signal.signal(signal.SIGINT, signal.default_int_handler)
def stuck(batch):
    os.write(1, b"busy\\n")
    time.sleep(600)
list(refflow.utils.data.DataLoader(range(9), num_workers=2, collate_fn=stuck))
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    parent = subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes)
    assert parent.stdout.read(10) == b"busy\n" * 2
    (os.killpg if ending is signal.SIGINT else os.kill)(parent.pid, ending)
    _, errors = parent.communicate(timeout=60)  # the pipes stay open while any worker lives
    assert errors.count(b"KeyboardInterrupt") == (ending is signal.SIGINT)


def test_a_tensor_that_escaped_from_vmap_does_not_stop_workers(monkeypatch):
    monkeypatch.setitem(sys.modules, "refflow._cuda", sys.modules.get("refflow._cuda"))
    escaped = []
    refflow.vmap(lambda x: escaped.append(x) or x)(refflow.arange(3.0))
    loader = refflow.utils.data.DataLoader(range(2), batch_size=2, num_workers=1)
    assert [batch.tolist() for batch in loader] == [[0, 1]]
