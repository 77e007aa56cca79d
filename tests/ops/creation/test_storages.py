import multiprocessing

import pytest
from twins import as_in_torch, assert_both_raise, counting

import refflow


@as_in_torch
def test_a_storage_is_all_the_memory_of_a_view(library):
    x = counting(library, 2, 3, dtype="int16")
    raw, typed = x[1].untyped_storage(), x[1].storage()
    raw[2:6][0] = 9
    typed[5] = 7
    facts = raw.nbytes(), raw.size(), len(typed), raw.device, raw.data_ptr() == x.data_ptr()
    return x, facts, raw.tolist(), list(typed), library.is_storage(raw), typed.dtype


@as_in_torch
def test_set_lays_a_tensor_over_a_storage(library):
    x = counting(library, 6, dtype="float32")
    whole = library.empty(0).set_(x.storage())
    part = library.empty(0).set_(x.untyped_storage(), 1, (2, 2), (1, 2))
    x.neg_()
    return whole, part, library.empty(0, dtype=library.int16).set_(x.untyped_storage()[4:12])


@pytest.mark.parametrize(
    "code",
    [
        lambda library: library.ones(2).untyped_storage()[8],
        lambda library: library.ones(2).untyped_storage()[::2],
        lambda library: library.ones(2).int().set_(library.ones(2).storage()),
        lambda library: library.from_file(__file__, size=2**30),
    ],
)
def test_misuse_raises_as_in_torch(code):
    assert_both_raise(code)


def test_a_layout_beyond_a_storage_that_cannot_grow_is_refused():
    shared = refflow.ones(2).share_memory_()
    with pytest.raises(RuntimeError, match="cannot grow"):
        refflow.empty(0).set_(shared.untyped_storage(), 1, (2,), (1,))


def test_writes_reach_a_file_only_if_it_is_shared(tmp_path):
    path = str(tmp_path / "values")
    refflow.from_file(path, shared=True, size=3, dtype=refflow.uint8).fill_(7)
    assert refflow.from_file(path, size=2, dtype=refflow.uint8).add_(1).tolist() == [8, 8]
    assert (tmp_path / "values").read_bytes() == b"\7\7\7"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_child_writes_to_shared_memory_and_views_follow(method):
    x = refflow.ones(100_000)
    view, array = x[:2], x.numpy()
    assert not x.is_shared() and x.share_memory_() is x and view.is_shared()
    child = multiprocessing.get_context(method).Process(target=x.untyped_storage().fill_, args=(0,))
    child.start()
    child.join()
    assert view.tolist() == [0, 0] and array.sum() == 100_000


def test_pinning_needs_a_gpu():
    if refflow.cuda.is_available():
        assert refflow.ones(2).pin_memory().is_pinned()
    else:
        with pytest.raises(RuntimeError):
            refflow.ones(2).pin_memory()
