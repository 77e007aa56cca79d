import subprocess
import sys

import numpy as np
from typer.testing import CliRunner

import refflow
from refflow._fast.runtime import native
from refflow.cli import app


def test_info_names_the_versions_and_the_instruction_set():
    run = CliRunner().invoke(app, ["info"])
    assert run.exit_code == 0
    for fact in (refflow.__version__, np.__version__, native.isa(), "threads", "cuda backend"):
        assert fact in run.stdout


def test_info_says_why_a_backend_cannot_run():
    program = """
import sys
sys.modules["refflow._fast._native"] = sys.modules["cuda"] = None
from refflow.cli import app
app(["info"])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "unavailable: its C extension is not built" in run.stdout
    assert "unavailable: cuda-bindings is not installed" in run.stdout
