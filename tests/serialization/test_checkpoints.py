import io
import os
import resource
import signal
import stat
import subprocess
import sys
import zipfile
from collections import Counter, OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from twins import counting, describe

import refflow
from refflow.core.tensor import dtypes

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


def checkpoint(library):
    """What fixtures/v1.pt holds. Add to another function, since that file must not change."""
    base = counting(library, 3, 4, dtype="float32")
    state = OrderedDict(weight=library.nn.Parameter(counting(library, 2)))
    state._metadata = {"": {"version": 1}}
    return {
        "views": [base, base.t(), base[1:, ::2], base[0].expand(2, 4)],
        "dtypes": [counting(library, 2, dtype=n) for n in ("bfloat16", "bool", "uint16", "int8")],
        "odd": [counting(library), counting(library, 0, 2), counting(library, 2, grad=True)],
        "conj": (counting(library, 2, dtype="complex64") * 1j).conj(),
        "meta": library.empty(2, 3, device="meta"),
        "state": state,
        "names": [library.float16, library.device("cuda:1"), library.Size([2, 3])],
        "python": [None, 2**70, -1.5, "é", b"\xff", 1j, {1, 2}, Counter("aab"), bytearray(b"a")],
    }


def assert_is_the_checkpoint(library, loaded):
    np.testing.assert_equal(describe(library, loaded), describe(torch, checkpoint(torch)))
    views = loaded["views"]
    assert [x.stride() for x in views] == [(4, 1), (1, 4), (4, 2), (0, 1)]
    views[0].zero_()
    assert not any(x.any() for x in views)
    assert type(loaded["state"]["weight"]) is library.nn.Parameter
    assert loaded["state"]._metadata == {"": {"version": 1}}
    assert type(loaded["names"][2]) is library.Size


@FORMATS
@pytest.mark.parametrize(
    ("writer", "reader"), [(torch, refflow), (refflow, torch), (refflow, refflow)]
)
def test_each_library_reads_what_the_other_wrote(writer, reader, zipped, tmp_path):
    saved = checkpoint(writer)
    if not zipped and torch in (writer, reader):  # whose own legacy reader fails on uint16
        saved["dtypes"][2] = saved["dtypes"][2].int()
    writer.save(saved, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    for mmap in (zipped, False):
        loaded = reader.load(tmp_path / "a.pt", weights_only=True, mmap=mmap)
        loaded["dtypes"][2] = loaded["dtypes"][2].to(reader.uint16)
        assert_is_the_checkpoint(reader, loaded)


def test_a_checkpoint_from_the_first_version_still_opens():
    assert_is_the_checkpoint(refflow, refflow.load(Path(__file__).parent / "fixtures" / "v1.pt"))


def saved(value, library=refflow, **options):
    library.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("name", dtypes.BY_NAME)
def test_every_dtype_keeps_its_bits(name):
    bits = refflow.tensor([0, 1] * 16, dtype=refflow.uint8)
    there = torch.load(saved(bits.view(dtypes.BY_NAME[name])))
    assert there.dtype is getattr(torch, name)
    assert refflow.load(saved(there, torch)).view(refflow.uint8).equal(bits)


@pytest.mark.parametrize("reader", [torch, refflow])
def test_one_storage_under_two_dtypes_stays_one(reader):
    x = refflow.zeros(2)
    floats, ints = reader.load(saved([x, x.view(refflow.int32)]))
    floats.fill_(1)
    assert ints.tolist() == [0x3F800000] * 2


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_every_binary_pickle_protocol_is_read(protocol):
    file = saved(checkpoint(torch), torch, pickle_protocol=protocol)
    assert_is_the_checkpoint(refflow, refflow.load(file))


def test_a_repacked_archive_and_one_after_a_prefix_are_read():
    with (
        zipfile.ZipFile(saved(checkpoint(refflow))) as old,
        zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    file = io.BytesIO(b"prefix" + file.getvalue())
    file.seek(6)
    assert_is_the_checkpoint(refflow, refflow.load(file))


def test_legacy_checkpoints_can_follow_each_other_in_a_file(tmp_path):
    with open(tmp_path / "a.pt", "wb") as file:
        for count in (1, 2, 3):
            refflow.save(refflow.ones(count), file, _use_new_zipfile_serialization=False)
    with open(tmp_path / "a.pt", "rb") as file:
        loaded = [refflow.load(file, weights_only=each) for each in (True, False, True)]
    assert [x.sum().item() for x in loaded] == [1, 2, 3]


def test_a_file_without_checksums_is_read():
    torch.serialization.set_crc32_options(False)
    try:
        file = saved(torch.ones(3), torch)
    finally:
        torch.serialization.set_crc32_options(True)
    assert refflow.load(file).tolist() == [1, 1, 1]


def test_verifying_a_mapped_checkpoint_leaves_it_out_of_memory(tmp_path):
    refflow.save(refflow.ones(1 << 20), tmp_path / "a.pt")
    mapped = refflow.load(tmp_path / "a.pt", mmap=True)
    entry = Path("/proc/self/smaps").read_text().partition(str(tmp_path / "a.pt"))[2].split()
    assert int(entry[entry.index("Rss:") + 1]) < 256  # of 4,096 kB
    assert mapped[-1].item() == 1


def test_a_mapped_checkpoint_outlives_being_saved_over(tmp_path):
    refflow.save(refflow.ones(5000), tmp_path / "a.pt")
    mapped = refflow.load(tmp_path / "a.pt", mmap=True)
    assert "a.pt" in Path("/proc/self/maps").read_text()
    refflow.save(0, tmp_path / "a.pt")
    assert mapped.sum().item() == 5000


@FORMATS
def test_map_location_decides_the_device(zipped):
    def load(location):
        file = saved(refflow.arange(3), _use_new_zipfile_serialization=zipped)
        return refflow.load(file, location)

    for location in ("meta", refflow.device("meta"), {"cpu": "meta"}):
        assert load(location).is_meta
    for location in (lambda s, at: s.clone(), lambda s, at: None, {"cuda:0": "meta"}):
        assert load(location).tolist() == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        load(lambda storage, location: 1 / 0)


def test_a_tensor_from_a_device_that_is_not_here_needs_map_location():
    content = saved(refflow.ones(1), _use_new_zipfile_serialization=False).getvalue()
    content = content.replace(b"cpu", b"mps")
    with pytest.raises(RuntimeError, match=r"mps.*map_location"):
        refflow.load(io.BytesIO(content))
    assert refflow.load(io.BytesIO(content), {"mps": "cpu"}).item() == 1


def test_a_tensor_keeps_its_attributes():
    x, tagged = refflow.nn.Parameter(refflow.ones(1)), refflow.ones(1)
    x.note = tagged.note = "kept"
    assert torch.load(saved(x)).note == refflow.load(saved(x)).note == "kept"
    assert torch.load(saved(tagged)).note == refflow.load(saved(tagged)).note == "kept"


@pytest.mark.parametrize("writer", [refflow, torch])
def test_a_whole_module_loads_only_by_explicit_choice(writer):
    model = writer.nn.Sequential(writer.nn.Linear(2, 1), writer.nn.ReLU())
    writer.nn.init.ones_(model[0].weight), writer.nn.init.ones_(model[0].bias)
    with pytest.raises(RuntimeError, match=r"Sequential.*weights_only=False"):
        refflow.load(saved(model, writer))
    loaded = refflow.load(saved(model, writer), weights_only=False)
    assert type(loaded) is refflow.nn.Sequential
    assert loaded(refflow.ones(2)).item() == 3


def test_a_full_disk_leaves_the_old_checkpoint_and_nothing_else(tmp_path):
    refflow.save("old", tmp_path / "a.pt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            refflow.save(refflow.ones(10_000), tmp_path / "a.pt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert refflow.load(tmp_path / "a.pt") == "old"
    assert os.listdir(tmp_path) == ["a.pt"]


def test_a_kill_while_writing_leaves_the_old_checkpoint(tmp_path):
    refflow.save("old", tmp_path / "a.pt")
    script = """
import refflow, resource, signal
refflow.save(x := refflow.ones(10_000), "/dev/null")
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
refflow.save(x, "a.pt")
"""
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == -signal.SIGXFSZ
    )
    assert refflow.load(tmp_path / "a.pt") == "old"
    assert len(os.listdir(tmp_path)) == 2
    refflow.save("next", tmp_path / "b.pt")
    assert sorted(os.listdir(tmp_path)) == ["a.pt", "b.pt"]


def test_saving_keeps_links_modes_and_pipes(tmp_path):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    link.symlink_to(real)
    refflow.save(1, link)
    real.chmod(0o640)
    refflow.save(2, link)
    assert link.is_symlink() and refflow.load(real) == 2
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as end:
        refflow.save(3, pipe)
        assert refflow.load(end) == 3
    with pytest.raises(RuntimeError, match="absent"):
        refflow.save(1, tmp_path / "absent" / "a.pt")


def test_importing_refflow_loads_no_archives_or_pools():
    script = "import sys; old = set(sys.modules); import refflow; print(*set(sys.modules) - old)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "refflow.utils.data" in loaded
    assert not {"zipfile", "concurrent", "subprocess"} & set(loaded)


@pytest.mark.parametrize("reader", [torch, refflow])
def test_members_with_64_bit_headers_are_aligned_and_read(reader, tmp_path, monkeypatch):
    monkeypatch.setattr("refflow.serialization.archive._ZIP64_FROM", 0)
    refflow.save([refflow.arange(3), refflow.arange(5)], tmp_path / "a.pt")
    loaded = reader.load(tmp_path / "a.pt", mmap=True)
    assert [(x.sum().item(), x.data_ptr() % 64) for x in loaded] == [(3, 0), (10, 0)]
