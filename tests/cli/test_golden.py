import json
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from refflow.cli import app

SAMPLE = Path(__file__).parents[1] / "oracle" / "golden_v1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def golden(*arguments):
    return CliRunner().invoke(app, ["golden", *map(str, arguments)])


def test_write_stores_the_chosen_dtypes():
    assert golden("write", "g", "--only", "neg", "--dtype", "int8,bfloat16").exit_code == 0
    cases = json.loads(Path("g/manifest.json").read_text())["cases"]
    assert {case["inputs"]["x"]["dtype"] for case in cases} == {"int8", "bfloat16"}


def test_cases_left_out_fail_unless_that_is_meant():
    assert golden("verify", SAMPLE / "golden", SAMPLE / "outputs.safetensors").exit_code == 0
    tensors = load_file(SAMPLE / "outputs.safetensors")
    save_file({name: x for name, x in tensors.items() if name.startswith("tanh")}, "some")
    run = golden("verify", SAMPLE / "golden", "some", "--json", "found.json")
    assert run.exit_code == 1 and "no outputs for: " in run.stdout
    assert "topk.0" in json.loads(Path("found.json").read_text())["missing"]
    assert golden("verify", SAMPLE / "golden", "some", "--partial").exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["write", "g", "--only", "sofmax"], "did you mean softmax"),
        (["write", "g", "--dtype", "float"], "unknown dtype 'float'"),
        (["write", SAMPLE / "outputs.safetensors"], "cannot write"),
        (["verify", ".", "out"], "cannot read manifest.json"),
        (["verify", SAMPLE / "golden", "absent"], "cannot read absent"),
        (["verify", SAMPLE / "golden", "."], "no tensor in"),
    ],
)
def test_a_command_that_cannot_run_exits_with_2_and_says_why(arguments, cause):
    run = golden(*arguments)
    assert run.exit_code == 2 and cause in run.stderr
