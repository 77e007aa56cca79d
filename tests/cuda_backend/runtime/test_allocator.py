"""The caching allocator, its statistics, and running out of memory."""

import gc
import itertools
import random
import re

import pytest

import refflow
from refflow import cuda
from refflow._cuda.runtime import memory

pytestmark = pytest.mark.usefixtures("caching")

MIB = 2**20


@pytest.fixture
def no_collector():
    """Memory must come back by reference counting alone."""
    gc.disable()
    yield
    gc.enable()


def floats(count):
    return refflow.empty(count, device="cuda")


@pytest.mark.parametrize("nbytes", [1, 511, 512, 513, 8191, 2**20, 2**20 + 1, 3 * 2**40 + 5])
def test_size_class_holds_the_bytes_and_wastes_little(nbytes):
    size = memory.size_class(nbytes)
    assert nbytes <= size < nbytes + max(512, nbytes / 8)
    assert memory.size_class(size) == size


def test_steady_training_neither_allocates_nor_waits(device, driver_calls, no_collector):
    weight, batch = refflow.ones(8, device=device, requires_grad=True), refflow.ones(8).numpy()
    optimizer = refflow.optim.SGD([weight], lr=0.25)
    for step in range(12):
        if step == 4:
            driver_calls.clear()
        optimizer.zero_grad()
        (weight * refflow.from_numpy(batch).to(device)).sum().backward()
        optimizer.step()
    assert "cuMemcpyHtoDAsync" in driver_calls
    assert not [name for name in driver_calls if re.match("cuMem(Alloc|Free|Create)", name)]
    assert not [name for name in driver_calls if "Synchronize" in name or "DtoH" in name]
    assert weight.tolist() == [-2] * 8


def test_block_is_used_again_only_after_its_last_view_has_died():
    view = floats(1000)[:1]
    address, other = view.data_ptr(), floats(1000)
    assert other.data_ptr() != address
    del view
    assert floats(999).data_ptr() == address


def test_statistics_follow_tensors_and_the_cache():
    allocated, reserved = cuda.memory_allocated(), cuda.memory_reserved()
    cuda.reset_peak_memory_stats()
    x, size = floats(MIB), 4 * MIB
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (allocated + size, reserved + size)
    del x
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (allocated, reserved + size)
    cuda.empty_cache()
    assert cuda.memory_reserved() == reserved
    assert cuda.max_memory_allocated() == allocated + size
    assert cuda.max_memory_reserved() == reserved + size


def test_free_blocks_are_split_and_merged():
    floats(4 * MIB)
    reserved = cuda.memory_reserved()
    parts = [floats(MIB) for _ in range(4)]
    assert len({x.data_ptr() for x in parts}) == 4 and cuda.memory_reserved() == reserved
    del parts
    floats(4 * MIB)
    assert cuda.memory_reserved() == reserved
    floats(5 * MIB)  # It extends the free block.
    assert cuda.memory_reserved() == reserved + 4 * MIB


def test_live_blocks_never_overlap_and_all_memory_comes_back():
    choice, live, reserved = random.Random(0), [], cuda.memory_reserved()
    for step in range(400):
        live.append(floats(int(2 ** choice.uniform(0, 20))))
        if len(live) > 12:
            del live[choice.randrange(len(live))]
        if step % 50 == 0:
            cuda.empty_cache()
        spans = sorted((x.data_ptr(), x.data_ptr() + x.nbytes) for x in live)
        assert all(one[1] <= other[0] for one, other in itertools.pairwise(spans))
        live[-1][-1:].fill_(1)  # The stand-in faults on memory that is not mapped.
    live.clear()
    cuda.empty_cache()
    assert cuda.memory_reserved() == reserved


def test_without_caching_memory_is_exact_and_goes_straight_back(monkeypatch):
    monkeypatch.setattr(memory, "caching", False)
    reserved = cuda.memory_reserved()
    x = floats(3)
    assert cuda.memory_reserved() == reserved + 12
    del x
    assert cuda.memory_reserved() == reserved


def test_full_gpu_frees_the_cache_and_dead_cycles_before_it_gives_up(
    standin, monkeypatch, no_collector
):
    free, total = cuda.mem_get_info()
    monkeypatch.setenv("STANDIN_MEMORY_BYTES", str(total - free + 20 * MIB))
    before = cuda.memory_stats()
    floats(4 * MIB)
    cycle = [floats(9 * MIB // 2)]
    cycle.append(cycle)
    del cycle
    kept = floats(7 * MIB // 2)[-4:].fill_(1)
    with pytest.raises(cuda.OutOfMemoryError, match=r"8,388,608 bytes on cuda:0.* hold 14,"):
        floats(2 * MIB)
    after = cuda.memory_stats()
    assert [after[key] - before[key] for key in ("num_alloc_retries", "num_ooms")] == [2, 1]
    assert kept.add_(kept)[-1].item() == 2
