"""`refflow run`, here where PyTorch is installed too."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from refflow.cli import app

PROGRAM = """
import json, subprocess, sys
import torch
from torch.utils.data import DataLoader

WHO = "import torch; print(torch.__spec__.name, torch.get_backend())"

def who(batch):
    import torch
    return torch.__spec__.name

if __name__ == "__main__":
    workers = [
        next(iter(DataLoader([0], collate_fn=who, num_workers=1, multiprocessing_context=way)))
        for way in ("fork", "spawn")
    ]
    child = subprocess.check_output([sys.executable, "-c", WHO], text=True).split()
    print(json.dumps([torch.__spec__.name, torch.get_backend(), workers, child, sys.argv[1:]]))
    sys.exit(7)
"""


def run(*arguments, **options):
    command = [sys.executable, "-m", "refflow", "run", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_a_script_and_all_its_children_get_refflow(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    done = run("--backend", "reference", tmp_path / "program.py", "--backend", "x", "--help")
    assert done.returncode == 7, done.stderr
    assert json.loads(done.stdout) == [
        "refflow",
        "reference",
        ["refflow", "refflow"],
        ["refflow", "reference"],
        ["--backend", "x", "--help"],
    ]


def test_a_module_runs_and_loads_refflow_only_if_it_imports_torch(tmp_path):
    lines = (
        "import sys",
        "print('refflow' in sys.modules)",
        "import torch",
        "print(torch.__spec__.name)",
    )
    (tmp_path / "program.py").write_text("\n".join(lines))
    done = run("-m", "program", cwd=tmp_path)
    assert done.stdout.split() == ["False", "refflow"], done.stderr


@pytest.mark.parametrize(
    ("arguments", "named"), [(["--backend", "tpu", "a.py"], "tpu"), (["-E", "a.py"], "-E")]
)
def test_a_bad_option_is_named(arguments, named):
    done = CliRunner().invoke(app, ["run", *arguments])
    assert done.exit_code == 2 and named in done.output
