import gc

import numpy as np
import pytest

from refflow._fast.runtime import allocator
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.storage import Storage, retry_without_caches
from refflow.core.tensor.tensor import wrap

SMALL, LARGE, HUGE = 100, 100_000, 3_000_000


@pytest.fixture(autouse=True)
def empty_cache():
    gc.collect()
    allocator.empty_cache()


def allocate(nbytes):
    return allocator.allocate(dense([nbytes], dtypes.uint8))


def address(tensor):
    return tensor._storage.address


@pytest.mark.parametrize("nbytes", [0, 1, 63, 64, 65, SMALL, LARGE, HUGE])
def test_a_block_is_aligned_and_holds_what_was_asked(nbytes):
    storage = allocate(nbytes)._storage
    assert storage.address % allocator.ALIGNMENT == 0
    assert storage.bytes.ctypes.data == storage.address
    assert len(storage.host_bytes()) == nbytes


def test_a_huge_block_starts_on_a_huge_page():
    assert address(allocate(HUGE)) % allocator.HUGE_PAGE == 0


def test_a_size_class_fits_the_request_and_wastes_little():
    for nbytes in [*range(1, 5000), 2**20 - 1, 2**20, 2**20 + 1, 10**12]:
        assert nbytes <= allocator.size_class(nbytes) <= max(nbytes * 1.25, nbytes + 63)


@pytest.mark.parametrize("nbytes", [SMALL, LARGE, HUGE])
def test_the_block_freed_last_is_taken_first(nbytes):
    first, second = allocate(nbytes), allocate(nbytes)
    expected = [address(second), address(first)]
    del first, second
    again = [allocate(nbytes), allocate(nbytes)]
    assert [address(tensor) for tensor in again] == expected


@pytest.mark.parametrize("nbytes", [SMALL, LARGE])
def test_a_block_is_not_reused_while_an_array_shares_it(nbytes):
    lent = allocate(nbytes)._storage.lend()
    assert not np.shares_memory(lent, allocate(nbytes)._storage.bytes)


def test_a_new_tensor_has_every_field_that_core_gives_one():
    made = allocate(SMALL)
    storage = Storage(SMALL, made._storage.bytes, address(made))
    assert storage.serial == made._storage.serial + 1
    for name in set(Storage.__slots__) - {"serial"}:
        assert np.array_equal(*(getattr(x, name, "unset") for x in (made._storage, storage)))
    wrapped = wrap(made._storage, 0, made._desc)
    for name in set(type(made).__slots__) - {"__dict__", "__weakref__", "_counter"}:
        assert getattr(made, name, "unset") is getattr(wrapped, name, "unset")


def test_only_so_many_small_blocks_are_kept():
    tensors = [allocate(SMALL) for _ in range(2 * allocator.SMALL_BLOCKS_KEPT)]
    del tensors
    assert allocator.cached_bytes() == allocator.SMALL_BLOCKS_KEPT * allocator.size_class(SMALL)


def test_large_blocks_of_ever_new_sizes_stay_within_the_bound(monkeypatch):
    monkeypatch.setattr(allocator, "LARGE_BYTES_KEPT", 1 << 20)
    held = []
    for nbytes in range(20_000, 2_000_000, 20_000):
        allocate(nbytes)
        held.append(allocator.cached_bytes())
    assert 0 < max(held) <= 1 << 20


@pytest.mark.parametrize("nbytes", [2**60, 2**63 - 1])
def test_an_impossible_size_raises(nbytes):
    with pytest.raises(RuntimeError, match=f"cannot allocate {nbytes:,} bytes"):
        allocate(nbytes)


@pytest.mark.parametrize("nbytes", [LARGE, HUGE])
def test_a_block_that_lies_idle_is_freed_and_one_in_use_keeps_its_values(nbytes):
    kept = allocate(nbytes).fill_(7)
    allocate(nbytes)
    for _ in range(allocator.IDLE_SECONDS_KEPT + 1):
        allocator.age_blocks()
    assert allocator.cached_bytes() < LARGE
    assert kept.numpy().min() == 7


def test_a_block_that_was_offered_to_the_system_is_reused():
    first = address(allocate(HUGE))
    for _ in range(3):
        allocator.age_blocks()
    assert address(allocate(HUGE)) == first


def test_the_cache_is_emptied_when_numpy_runs_out_of_memory():
    def hungry():
        if allocator.cached_bytes() >= HUGE:
            raise MemoryError
        return "done"

    allocate(HUGE)
    assert retry_without_caches(hungry) == "done"
