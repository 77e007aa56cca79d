import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from refflow.oracle import CannotCheckError, golden

SAMPLE = Path(__file__).parents[1] / "golden_v1"  # written once, and never again
EXAMPLE = Path(__file__).parents[3] / "examples" / "golden" / "softmax.c"


def decoded(value, tensors):
    match value:
        case {"tensor": name}:
            return tensors[name]
        case {"name": name}:
            return getattr(torch, name)
        case {"float": text}:
            return float(text)
        case {"complex": parts}:
            return complex(*decoded(parts, tensors))
        case list():
            return [decoded(each, tensors) for each in value]
    return value


def computed(case, stored):
    """A consumer that knows only docs/golden.md, and computes with PyTorch."""

    def read(name, dtype):
        tensor = stored[f"{case['id']}/{name}"].clone()
        return torch.view_as_complex(tensor) if dtype.startswith("complex") else tensor

    inputs = {
        name: read(name, x["dtype"]).requires_grad_(x.get("requires_grad", False))
        for name, x in case["inputs"].items()
    }
    arguments = {name: decoded(value, inputs) for name, value in case["arguments"].items()}
    try:
        result = getattr(torch, case["op"])(**{k: v for k, v in arguments.items() if v is not None})
    except (RuntimeError, IndexError, TypeError, ValueError):
        return {"error": torch.zeros(0, dtype=torch.uint8)}
    found = {"result": result}
    if isinstance(result, tuple):
        found = {f"result[{i}]": each for i, each in enumerate(result)}
    if label := case.get("backward"):
        found[label].backward(read("grad_output", case["outputs"][label]["dtype"]))
        found |= {f"{name}.grad": x.grad for name, x in inputs.items() if x.requires_grad}
    return {
        k: torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for k, x in found.items()
    }


def consume(folder, path):
    tensors = {}
    for case in json.loads((folder / "manifest.json").read_text())["cases"]:
        found = computed(case, safetensors.torch.load_file(folder / case["file"]))
        tensors |= {f"{case['id']}/{k}": x.detach().contiguous().clone() for k, x in found.items()}
    safetensors.torch.save_file(tensors, path)
    return path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_pytorch_passes_what_is_written_today(tmp_path):
    written = golden.write(tmp_path / "g", ["tanh", "topk", "mv", "logical_not"], quick=True)
    found = golden.verify(tmp_path / "g", consume(tmp_path / "g", tmp_path / "out.safetensors"))
    assert found == golden.Verification(passed=written.cases)


def test_a_seed_gives_the_same_bytes_and_a_new_folder_replaces_the_old(tmp_path):
    golden.write(tmp_path / "a", ["cos", "rand"], seed=1, quick=True)
    other = contents(tmp_path / "a")
    for name in "ab":
        golden.write(tmp_path / name, ["cos"], quick=True)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert other["cos.safetensors"] != contents(tmp_path / "a")["cos.safetensors"]


def test_nothing_is_lost_to_a_wrong_folder_or_to_ctrl_c(tmp_path):
    def interrupt(op, done, total):
        if done:
            raise KeyboardInterrupt

    shutil.copytree(SAMPLE / "golden", tmp_path / "g")
    with pytest.raises(CannotCheckError, match="holds other files"):
        golden.write(tmp_path, ["t"])
    with pytest.raises(KeyboardInterrupt):
        golden.write(tmp_path / "g", ["t", "ravel"], quick=True, progress=interrupt)
    assert contents(tmp_path / "g") == contents(SAMPLE / "golden")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_verifies_also_with_a_bom_crlf_and_blank_lines(tmp_path, encoding):
    manifest = shutil.copytree(SAMPLE / "golden", tmp_path / "g") / "manifest.json"
    text = manifest.read_text()
    manifest.write_bytes(("\n" + text).replace("\n", "\r\n\r\n").encode(encoding))
    found = golden.verify(tmp_path / "g", SAMPLE / "outputs.safetensors")
    assert found == golden.Verification(passed=len(json.loads(text)["cases"]))


def first_id(rule, op="tanh"):
    cases = json.loads((SAMPLE / "golden" / "manifest.json").read_text())["cases"]
    return next(case["id"] for case in cases if case["op"] == op and case["rule"].startswith(rule))


@pytest.mark.parametrize(
    ("op", "rule", "label", "spoil", "verdict"),
    [
        ("tanh", "plain", "result", lambda x: {"result": x * (1 + 2**-16)}, "wrong value"),
        ("tanh", "plain", "result", lambda x: {"result": x * np.nan}, "wrong value"),
        ("tanh", "plain", "result", lambda x: {"result": x.double()}, "wrong dtype"),
        ("tanh", "plain", "result", lambda x: {"result": x[None]}, "wrong shape"),
        ("tanh", "plain", "result", lambda x: {"error": x.byte()}, "unexpected error"),
        ("tanh", "gradient", "x.grad", lambda x: {"x.grad": -x}, "wrong gradient"),
        ("tanh", "gradient", "x.grad", lambda x: {}, "wrong gradient"),
        ("topk", "plain", "result[1]", lambda x: {"result[1]": x + 1}, "wrong value"),
        ("topk", "invalid", "error", lambda x: {"result": x}, "missing error"),
    ],
)
def test_each_kind_of_fault_gets_its_verdict(tmp_path, op, rule, label, spoil, verdict):
    id, tensors = first_id(rule, op), safetensors.torch.load_file(SAMPLE / "outputs.safetensors")
    tensors |= {f"{id}/{name}": x for name, x in spoil(tensors.pop(f"{id}/{label}")).items()}
    safetensors.torch.save_file(tensors, tmp_path / "out.safetensors")
    found = golden.verify(SAMPLE / "golden", tmp_path)
    assert [(each.id, each.verdict) for each in found.faults] == [(id, verdict)]


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("g/manifest.json", b'"version": 1', b'"version": 99', "version 99"),
        ("g/manifest.json", b'"outputs"', b'"results"', "case 1 is malformed"),
        ("g/manifest.json", b'"tanh.safe', b'"../tanh.safe', "not a file of a golden folder"),
        ("g/tanh.safetensors", b"F64", b"I64", "not the file that the manifest lists"),
        ("out", b"shape", b"shope", "as safetensors"),
    ],
)
def test_a_damaged_file_is_refused_by_name(tmp_path, name, old, new, cause):
    shutil.copytree(SAMPLE / "golden", tmp_path / "g")
    shutil.copy(SAMPLE / "outputs.safetensors", tmp_path / "out")
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes().replace(old, new))
    with pytest.raises(CannotCheckError, match=cause):
        golden.verify(tmp_path / "g", tmp_path / "out")


def test_the_c_example_passes_and_its_naive_softmax_does_not(tmp_path):
    golden.write(tmp_path / "g", ["softmax"], dtypes=["float32"])

    def verified(name, *flags):
        (tmp_path / name).mkdir()
        build = [
            "cc",
            "-O2",
            "-Wall",
            "-Werror",
            *flags,
            EXAMPLE,
            "-lm",
            "-o",
            tmp_path / "program",
        ]
        subprocess.run(build, check=True)
        subprocess.run([tmp_path / "program", tmp_path / "g", tmp_path / name], check=True)
        return golden.verify(tmp_path / "g", tmp_path / name)

    stable = verified("stable")
    assert stable.passed > 40 and not stable.faults
    assert "large offset" in {each.rule for each in verified("naive", "-DNAIVE").faults}
