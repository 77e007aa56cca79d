"""The caching allocator, its statistics, and running out of memory."""

import gc

import pytest

import refflow
from refflow import cuda
from refflow._cuda.runtime import memory

pytestmark = pytest.mark.usefixtures("caching")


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
    assert not [name for name in driver_calls if name in ("cuMemAlloc", "cuMemFree")]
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
    x = floats(1024)
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (allocated + 4096, reserved + 4096)
    del x
    assert (cuda.memory_allocated(), cuda.memory_reserved()) == (allocated, reserved + 4096)
    cuda.empty_cache()
    assert cuda.memory_reserved() == reserved
    assert cuda.max_memory_allocated() == allocated + 4096
    assert cuda.max_memory_reserved() == reserved + 4096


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
    monkeypatch.setenv("STANDIN_MEMORY_BYTES", str(total - free + 10 * 4096))
    before = cuda.memory_stats()
    floats(8 * 1024)
    cycle = [floats(9 * 1024)]
    cycle.append(cycle)
    del cycle
    kept = floats(7 * 1024).fill_(1)
    with pytest.raises(cuda.OutOfMemoryError, match=r"16,384 bytes on cuda:0.* 12,288 of its"):
        floats(4 * 1024)
    after = cuda.memory_stats()
    assert [after[key] - before[key] for key in ("num_alloc_retries", "num_ooms")] == [3, 1]
    assert kept.add_(kept)[-1].item() == 2
