import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from twins import counting, describe

import refflow
from refflow.serialization import load_safetensors, save_safetensors

NAMES = [
    "bool",
    "uint8",
    "int16",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
]


def test_what_torch_saved_is_read_whole_and_can_be_written_to(tmp_path):
    saved = {name: counting(torch, 2, 3, dtype=name) for name in NAMES}
    saved |= {"0-d": counting(torch), "empty": counting(torch, 0, 2)}
    save_file(saved, tmp_path / "weights.safetensors")
    loaded = load_safetensors(tmp_path / "weights.safetensors")
    np.testing.assert_equal(describe(refflow, loaded), describe(torch, saved))
    assert loaded["float32"].zero_().sum().item() == 0


@pytest.mark.parametrize(
    "damage", [lambda b: b[:-1], lambda b: b[:20], lambda b: b"", lambda b: b"\xff" * 8 + b[8:]]
)
def test_a_damaged_file_is_refused_by_name(tmp_path, damage):
    path = tmp_path / "weights.safetensors"
    save_file({"x": torch.ones(4)}, path)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=r"weights\.safetensors"):
        load_safetensors(path)


def test_an_unknown_dtype_and_a_missing_file_are_named(tmp_path):
    path = tmp_path / "small.safetensors"
    save_file({"x": torch.ones(4).to(torch.float8_e5m2)}, path)
    path.write_bytes(path.read_bytes().replace(b"F8_E5M2", b"F6_E3M2"))
    with pytest.raises(ValueError, match="x has the dtype F6_E3M2"):
        load_safetensors(path)
    with pytest.raises(FileNotFoundError, match="absent"):
        load_safetensors(tmp_path / "absent")


def test_what_is_saved_has_the_values_of_any_view(tmp_path):
    saved = {name: counting(refflow, 3, 3, dtype=name).t() for name in NAMES}
    saved |= {"0-d": counting(refflow), "empty": counting(refflow, 0, 2)}
    saved["conj"] = (saved["complex64"] * 1j).conj()
    save_safetensors(saved, path := tmp_path / "weights", {"format": "pt"})
    expected = describe(refflow, saved)
    np.testing.assert_equal(describe(torch, load_file(path)), expected)
    assert safe_open(path, "pt").metadata() == {"format": "pt"}
    for mmap in (False, True):
        np.testing.assert_equal(describe(refflow, refflow.load(path, mmap=mmap)), expected)
    assert refflow.load(path, "meta")["bool"].is_meta


@pytest.mark.parametrize("value", [1, refflow.ones(1, dtype=refflow.complex128)])
def test_what_the_format_cannot_hold_is_refused_before_writing(tmp_path, value):
    with pytest.raises(ValueError, match="odd"):
        save_safetensors({"odd": value}, tmp_path / "weights")
    assert not list(tmp_path.iterdir())
