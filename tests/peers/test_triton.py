"""Right Triton kernels draw no false alarm. REFFLOW_TRITON_PATH is Triton's folder."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_right_kernels_pass_under_the_interpreter():
    if not (folder := os.environ.get("REFFLOW_TRITON_PATH")):
        pytest.skip("`make test-peers` installs Triton")
    path = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    run = subprocess.run(
        [sys.executable, Path(__file__).with_name("triton_kernels.py")],
        env=os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count("of its bound") == 18
