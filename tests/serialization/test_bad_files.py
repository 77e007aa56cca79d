import argparse
import io
import os
import pickle
import tracemalloc
import zipfile
from collections import OrderedDict

import pytest
from hypothesis import given, settings, strategies as st

import refflow
from refflow.serialization import CheckpointError, get_safe_globals, safe_globals, save_safetensors

TENSORS = OrderedDict(a=refflow.arange(6.0).view(2, 3).t(), b=refflow.arange(77, 80))


def written(save, value=TENSORS, **options):
    save(value, file := io.BytesIO(), **options)
    return file.getvalue()


FILES = {
    "zip": written(refflow.save),
    "legacy": written(refflow.save, _use_new_zipfile_serialization=False),
    "safetensors": written(save_safetensors),
}
PICKLE = zipfile.ZipFile(io.BytesIO(FILES["zip"])).read("archive/data.pkl")


def with_pickle(pickled):
    """The zip file with another pickle, under a checksum that is right."""
    with (
        zipfile.ZipFile(io.BytesIO(FILES["zip"])) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, pickled if name.endswith(".pkl") else old.read(name))
    return file.getvalue()


def load(content, **options):
    return refflow.load(io.BytesIO(content), **options)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_file_runs_no_code_and_the_error_names_what_it_wanted(zipped, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    content = written(refflow.save, MakesAFolder(), _use_new_zipfile_serialization=zipped)
    with pytest.raises(pickle.UnpicklingError, match=r"posix\.mkdir.*allow-list"):
        load(content)
    assert not (tmp_path / "made").exists()
    load(content, weights_only=False)
    assert (tmp_path / "made").exists()


class Tagged(refflow.Tensor):
    pass


def test_safe_globals_allow_a_class_until_the_block_ends(monkeypatch):
    monkeypatch.setattr(argparse, "Tagged", Tagged, raising=False)  # a module that can be imported
    monkeypatch.setattr(Tagged, "__module__", "argparse")
    content = written(refflow.save, argparse.Namespace(x=refflow.ones(1).as_subclass(Tagged)))
    with safe_globals([argparse.Namespace, (Tagged, "argparse.Tagged")]):
        assert type(load(content).x) is Tagged
    assert get_safe_globals() == []
    with pytest.raises(CheckpointError, match=r"argparse\.Namespace"):
        load(content)


@pytest.mark.parametrize(
    ("content", "diagnosis"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html>", "HTML"),
        (pickle.dumps({"a": 1}), "plain pickle"),
        (b"hello, world", "any known format"),
        (FILES["zip"].replace(b"data.pkl", b"data.txt"), "without data.pkl"),
        (FILES["zip"].replace(b"Ordered", b"Orderer"), "checksum"),
        (FILES["safetensors"] + b"x", "follow its last tensor"),
        (with_pickle(PICKLE.replace(b"K\x03K\x02\x86", b"K\x04K\x02\x86")), "exceeds its storage"),
        (with_pickle(PICKLE.replace(b"K\x06t", b"J\xff\xff\xff\x7ft")), "should hold"),
        (FILES["legacy"].replace(b"K\x06N", b"J\xff\xff\xff\x7fN"), "only [0-9,]+ are left"),
        (with_pickle(b"\x80\x04\x8e" + (2**40).to_bytes(8, "little")), "ends early"),
        (with_pickle(b"c__builtin__\nbytearray\nJ\xff\xff\xff\x7f\x85R."), "corrupt"),
        (with_pickle(b"ctorch\nTensor\nJ\xff\xff\xff\x7f\x85R."), "not allowed to be called"),
        (with_pickle(b"ctorch\nfloat32\n}X\x08\0\0\0itemsizeK\x01sb."), "sets the state"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_error_says_what_is_wrong_with_a_file(content, diagnosis):
    with pytest.raises(CheckpointError, match=diagnosis):
        load(content)


@pytest.mark.parametrize("mmap", [False, True])
@pytest.mark.parametrize("threads", [1, 3])
def test_a_changed_value_is_noticed_unless_verify_is_off(mmap, threads, tmp_path, monkeypatch):
    monkeypatch.setattr("refflow.serialization.source.get_num_threads", lambda: threads)
    values = refflow.arange(900_001)  # several pieces, of which one is short
    content, path = written(refflow.save, values), tmp_path / "a.pt"
    path.write_bytes(content)
    assert refflow.load(path, mmap=mmap).equal(values) and load(content).equal(values)
    for value in (77, 450_000, 900_000):
        damaged = content.replace(value.to_bytes(8, "little"), bytes(8), 1)
        path.write_bytes(damaged)
        for source in (path,) if mmap else (path, io.BytesIO(damaged)):
            with pytest.raises(CheckpointError, match="data/0 fails its checksum"):
                refflow.load(source, mmap=mmap)
        assert not refflow.load(path, mmap=mmap, verify=False).equal(values)


def test_only_a_file_that_is_at_its_end_is_told_to_rewind():
    with pytest.raises(EOFError, match=r"it is empty$"):
        load(b"")
    refflow.save(1, file := io.BytesIO())
    with pytest.raises(EOFError, match="rewind"):
        refflow.load(file)


@pytest.mark.parametrize("weights_only", [True, False])
@pytest.mark.parametrize(
    "name",
    [
        b"torch._utils\n_rebuild_qtensor",
        b"torch\nquint4x2",
        b"torch.nn.quantized.modules.linear\nLinear",
        b"torch.sparse\nsoftmax",
        b"torch.__main__\nmain",
    ],
)
def test_no_option_is_advised_for_what_refflow_lacks(name, weights_only):
    with pytest.raises(CheckpointError, match=r"which refflow lacks$"):
        load(with_pickle(b"c" + name + b"\n."), weights_only=weights_only)


def test_an_old_pickle_protocol_is_told_what_reads_it():
    content = written(refflow.save, [True], pickle_protocol=1)
    with pytest.raises(CheckpointError, match="file, pass weights_only=False"):
        load(content)
    assert load(content, weights_only=False) == [True]


@pytest.mark.parametrize("format", FILES)
def test_a_file_that_is_cut_anywhere_is_called_truncated(format):
    for length in range(9, len(FILES[format])):
        with pytest.raises(CheckpointError, match="truncated"):
            load(FILES[format][:length])


EDITS = st.tuples(
    st.integers(0, 2**16),
    st.integers(0, 4),
    st.binary(max_size=4) | st.sampled_from([b"\xff" * 4, b"\xff\xff\xff\x7f", b"9" * 12]),
    st.booleans(),
)


@pytest.mark.parametrize("format", [*FILES, "pickle"])
@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(edits=st.lists(EDITS, min_size=1, max_size=3))
def test_a_mutated_file_loads_soundly_or_is_refused_in_little_memory(format, edits):
    content = bytearray(FILES.get(format, PICKLE))
    for place, removed, inserted, in_place in edits:
        start = place % len(content)
        content[start : start + (len(inserted) if in_place else removed)] = inserted
    content = with_pickle(bytes(content)) if format == "pickle" else bytes(content)
    tracemalloc.start()
    try:
        loaded = load(content)
    except CheckpointError:
        loaded = None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 8 << 20
    for x in loaded.values() if isinstance(loaded, dict) else ():
        if isinstance(x, refflow.Tensor) and x.numel():
            assert x._offset + x._desc.nbytes <= x.untyped_storage().nbytes()
