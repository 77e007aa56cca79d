"""The example, on weights that are made here rather than downloaded."""

import json
import runpy
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import refflow


@pytest.fixture
def classify(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "examples")
    import classify

    return classify


def test_both_cpu_backends_label_the_photo_alike(classify, monkeypatch, tmp_path, capsys):
    refflow.manual_seed(0)
    state = {name: x.numpy() for name, x in classify.resnet50().state_dict().items()}
    state["classifier.1.bias"][[7, 8, 9]] = 30, 29, 28
    save_file(state, tmp_path / "model.safetensors")
    labels = {str(number): f"class {number}, its other name" for number in range(1000)}
    (tmp_path / "config.json").write_text(json.dumps({"id2label": labels}))
    monkeypatch.setattr(classify, "hf_hub_download", lambda model, name: tmp_path / name)
    monkeypatch.setattr("sys.argv", ["classify.py", "--backends", "fast"])
    classify.main()
    _, reference, fast = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert (reference[0].split(":")[0], fast[0].split(":")[0]) == ("reference", "fast")
    assert reference[1:] == fast[1:]
    assert [line.split()[1] for line in fast[1:]] == ["7", "8", "9"]


def test_a_failed_download_says_why(classify, monkeypatch):
    def refuse(model, name):
        raise ConnectionError("no route")

    monkeypatch.setattr(classify, "hf_hub_download", refuse)
    with pytest.raises(SystemExit, match=r"microsoft/resnet-50.*no route"):
        classify.pretrained()


@pytest.mark.parametrize("mode", ["L", "RGBA", "P", "I;16"])
def test_any_kind_of_image_becomes_one_batch(classify, tmp_path, mode):
    grey = Image.fromarray(np.full((40, 9), 128 * 257, np.uint16))
    picture = grey if mode == "I;16" else Image.new("L", (9, 40), 128).convert(mode)
    picture.save(tmp_path / "photo.png")
    expected = classify.as_batch(Image.new("RGB", (300, 300), (128, 128, 128)))
    assert classify.as_batch(classify.open_photo(tmp_path / "photo.png")).equal(expected)


def test_a_file_that_is_no_image_is_named(classify, tmp_path):
    (tmp_path / "notes.txt").write_text("a cat")
    with pytest.raises(SystemExit, match=r"notes\.txt"):
        classify.open_photo(tmp_path / "notes.txt")


def test_the_oracle_catches_what_allclose_accepts(capsys):
    runpy.run_path(Path(__file__).resolve().parents[2] / "examples" / "catch_a_kernel.py")
    printed = capsys.readouterr().out
    assert "says: True" in printed and "indices 384 to 511" in printed
    assert "The corrected kernel passes" in printed
