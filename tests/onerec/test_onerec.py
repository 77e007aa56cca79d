"""OneRec files. No file of OneFlow's own is at hand, so one is laid out here by the format."""

import struct

import numpy as np
import pytest
import xxhash

import refflow
from refflow import nn
from refflow.onerec import DamagedRecordError, OneRecWriter, frames, records_in


def frame(payload):
    header = b"^ONEREC$" + struct.pack("<ii", 0, len(payload))
    first, second = (struct.pack(">Q", xxhash.xxh64_intdigest(x)) for x in (header, payload))
    return header + first + payload + bytes(-len(payload) % 8) + second


def example(tag=3, shape=2):
    """The feature "ab" holds the int32s 7 and -8. Each line is a vtable, a table or a vector."""
    return b"".join(
        [
            struct.pack("<I4s", 16, b"1REC"),
            struct.pack("<4H", 6, 8, 4, 0) + struct.pack("<iI", 8, 4),  # Example, at 16
            struct.pack("<2I", 1, 12),  # its features
            struct.pack("<4H", 8, 12, 4, 8) + struct.pack("<i2I", 8, 8, 24),  # Feature, at 40
            struct.pack("<I4s", 2, b"ab"),  # its name
            struct.pack("<6H", 10, 16, 4, 12, 8, 0)
            + struct.pack("<i3I", 12, 12, 24, tag),  # Tensor
            struct.pack("<2i", 1, shape),
            struct.pack("<4H", 6, 8, 4, 0) + struct.pack("<iI", 8, 4),  # Int32List, at 104
            struct.pack("<3i", 2, 7, -8),
        ]
    )


def written(path, records):
    with OneRecWriter(path) as writer:
        for record in records:
            writer.write(record)
    return path


def numbers(reader):
    return refflow.decode_onerec(reader(), "n", refflow.int64, []).tolist()


@pytest.fixture
def files(tmp_path):
    return [written(tmp_path / f"{i}", [{"n": 4 * i + j} for j in range(4)]) for i in range(3)]


def test_a_file_that_was_built_byte_by_byte_is_read(tmp_path):
    (path := tmp_path / "file").write_bytes(frame(example()) * 2)
    batch = refflow.read_onerec([path], 3, False, "batch")
    assert refflow.decode_onerec(batch, "ab", refflow.int32, [2]).tolist() == [[7, -8]] * 3


def test_the_writer_frames_an_example_whose_names_are_sorted(tmp_path):
    content = written(tmp_path / "file", [{"é": 1, "b": 2, "B": 3}]).read_bytes()
    ((_, payload),) = frames.payloads(str(tmp_path / "file"))
    assert content == frame(payload) and payload[4:8] == b"1REC"
    assert list(next(records_in(tmp_path / "file"))) == ["B", "b", "é"]


def test_every_type_and_shape_comes_back(tmp_path):
    kinds = "int8", "int16", "int32", "int64", "float32", "float64", ">i4"
    record = {kind: np.arange(-3, 3).astype(kind).reshape(2, 3).T for kind in kinds}
    record |= {"empty": np.zeros((0, 2)), "text": ["ä", ""], "bytes": b"\0\xff\0", "number": 0.1}
    (found,) = records_in(written(tmp_path / "file", [record | {"tensor": refflow.eye(2)}]))
    assert found["tensor"].dtype == "float32" and found["tensor"].tolist() == [[1, 0], [0, 1]]
    for name, value in record.items():
        assert found[name].tolist() == (value.tolist() if hasattr(value, "shape") else value)
    with pytest.raises(TypeError, match="'mask' has dtype bool"):
        written(tmp_path / "file", [{"mask": [True]}])


def test_any_changed_or_missing_byte_names_the_file_and_the_offset(tmp_path):
    good, path = frame(example()), tmp_path / "file"
    padding = range(24 + len(example()), len(good) - 8)
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    damaged = [each for at, each in enumerate(flipped) if at not in padding]
    for bad in [*damaged, *(good[:at] for at in range(1, len(good)))]:
        path.write_bytes(good + bad)
        reader = nn.OneRecReader([path], 2, False, "batch")
        for _ in range(2):
            with pytest.raises(DamagedRecordError, match=f"{path}: the record at byte {len(good)}"):
                reader()


def test_a_payload_that_is_no_example_is_damage_too(tmp_path):
    path, cut = tmp_path / "file", [example()[:at] for at in range(len(example()))]
    for payload in [example(tag=9), example(shape=3), example(shape=-1), *cut]:
        path.write_bytes(frame(payload))
        with pytest.raises(DamagedRecordError, match="at byte 0"):
            nn.OneRecReader(path, 1, False, "batch")()


def test_reading_wraps_around_and_the_function_goes_on_where_it_was(files):
    reader = nn.OneRecReader(files, 5, False, "instance")
    expected = [[n % 12 for n in range(start, start + 5)] for start in (0, 5, 10)]
    assert [numbers(reader) for _ in range(3)] == expected
    assert [
        numbers(lambda: refflow.read_onerec(files, 5, False, "batch")) for _ in "123"
    ] == expected


def test_shuffling_follows_the_seed_and_the_mode(files):
    def read(*settings, **options):
        reader = nn.OneRecReader(files, 4, *settings, shuffle_buffer_size=6, **options)
        return [numbers(reader) for _ in range(30)]

    whole_files, mixed = [[*range(at, at + 4)] for at in (0, 4, 8)], read(True, "instance", 1)
    assert mixed == read(True, "instance", 1) != read(True, "instance", 2)
    assert any(batch not in whole_files for batch in mixed)
    assert {n for batch in mixed for n in batch} == {*range(12)}
    for batches in (read(True, "batch", 1), read(False, "batch", 1, shuffle_after_epoch=True)):
        assert batches != whole_files * 10 and all(batch in whole_files for batch in batches)


def test_decoding_reshapes_pads_and_checks(tmp_path):
    path = written(tmp_path / "file", [{"x": np.ones(n, "float32")} for n in (2, 4)])
    batch = nn.OneRecReader(path, 2, False, "batch")()

    def decode(shape, key="x", dtype=refflow.float32, **options):
        return refflow.decode_onerec(batch, key, dtype, shape, **options).tolist()

    assert decode([5], batch_padding=[5]) == [[1, 1, 0, 0, 0], [1, 1, 1, 1, 0]]
    padded = decode([9], is_dynamic=True, reshape=[-1, 2], batch_padding=[-1, 0])
    assert padded == [[[1, 1], [0, 0]], [[1, 1], [1, 1]]]
    for options, message in [
        ({}, r"shape \(2,\) in the record at byte 0 .* but \(4,\)"),
        ({"key": "y"}, "no feature 'y'"),
        ({"dtype": refflow.float64}, "holds float32"),
        ({"reshape": [3]}, "cannot be reshaped"),
        ({"batch_padding": [3]}, "longer than"),
        ({"batch_padding": [4, 0]}, "an entry for each dim"),
        ({"batch_padding": [5]}, r"is not shape \(4,\)"),
        ({"batch_padding": [5], "is_dynamic": True}, "exceeds"),
    ]:
        with pytest.raises((KeyError, TypeError, ValueError), match=message):
            decode([4], **options)


def test_a_reader_refuses_what_it_could_never_read(files, tmp_path):
    for arguments, message in [
        ([[], 1, False, "batch"], "files is empty"),
        ([[tmp_path / "absent"], 1, False, "batch"], "no file"),
        ([files, 0, False, "batch"], "batch_size"),
        ([files, 1, True, "record"], "shuffle_mode"),
        ([written(tmp_path / "empty", []), 1, True, "instance"], "no record"),
    ]:
        with pytest.raises((ValueError, FileNotFoundError), match=message):
            nn.OneRecReader(*arguments)()
