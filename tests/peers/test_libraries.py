"""The libraries of `libraries.txt`, which pip installed after `refflow install-as-torch`."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from unmodified import PROGRAMS, assert_runs_agree

ROOT = Path(__file__).resolve().parents[2]
SETTINGS = {"DDE_BACKEND": "pytorch", "OMP_NUM_THREADS": "1", "WANDB_MODE": "disabled"}


@pytest.fixture(scope="module")
def python():
    if not (named := os.environ.get("REFFLOW_LIBRARIES_PYTHON")):
        pytest.skip("`make test-peers` sets up the environment")
    return named


def test_pip_is_content(python):
    done = subprocess.run([python, "-m", "pip", "check"], capture_output=True, text=True)
    assert not done.returncode, done.stdout


@pytest.mark.parametrize("program", sorted(path.stem for path in PROGRAMS.glob("for_*.py")))
def test_each_library_gives_pytorchs_results(python, program, subtests, tmp_path):
    # PyTorch's run uses the same environment, with the real package ahead of the stand-in.
    (real := tmp_path / "real").mkdir()
    for pattern in "torch", "torch-*", "torchgen", "functorch":
        for path in Path(torch.__file__).parents[1].glob(pattern):
            (real / path.name).symlink_to(path)
    # Some libraries write their logs to the current folder.
    commands = (["env", "-C", tmp_path, f"PYTHONPATH={first}", python] for first in (real, ROOT))
    assert_runs_agree(subtests, tmp_path, program, *commands, **SETTINGS)
