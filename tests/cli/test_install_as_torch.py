"""`refflow install-as-torch`, in a new environment that borrows all but torch from this one."""

import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

import refflow
from refflow.cli import app

RANK = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
os.write(1, f"{total.item():g}:{os.environ['MASTER_PORT']} ".encode())
"""


def run(*command):
    return subprocess.run(command, capture_output=True, text=True)


def write_wheel(folder, name, version, needs):
    fields = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", fields + (needs and f"Requires-Dist: {needs}\n"))
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")


@pytest.fixture
def python(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    for each in Path(sysconfig.get_path("purelib")).iterdir():
        if not each.name.startswith(("torch", "functorch", "__pycache__")):
            (site / each.name).symlink_to(each)
    for each in Path(sys.prefix, "lib").glob("*mpi*"):
        (tmp_path / "env/lib" / each.name).symlink_to(each)
    (site / "0.pth").write_text(str(Path(refflow.__file__).parents[1]))
    return tmp_path / "env/bin/python"


def test_python_pip_and_torchrun_get_refflow_until_it_is_uninstalled(python, tmp_path):
    assert not run(python, "-m", "refflow", "install-as-torch", "--version", "2.5").returncode
    assert not run(python, "-m", "refflow", "install-as-torch").returncode
    assert len(list(tmp_path.glob("env/lib/*/site-packages/torch-*"))) == 1
    assert run(python, "-c", "import torch, refflow; print(torch is refflow)").stdout == "True\n"
    pip = python, "-m", "pip"
    assert "already satisfied" in run(*pip, "install", "--no-index", "torch==2.13.0").stdout

    # The newest release of a library needs a newer torch, which pip could install.
    for name, version, needs in ("eye", 1, "torch"), ("eye", 2, "torch>=2.14"), ("torch", 2.14, ""):
        write_wheel(tmp_path, name, version, needs)
    chosen = run(*pip, "install", "--dry-run", "--no-index", "--find-links", tmp_path, "eye")
    assert chosen.stdout.splitlines()[-1] == "Would install eye-1", chosen.stderr

    (script := tmp_path / "rank.py").write_text(RANK)
    flags = ["--standalone", "--nnodes=1", "--nproc_per_node", "2", "--master-port", "1234"]
    done = run(python.with_name("torchrun"), *flags, script)
    assert done.stdout.split() == ["2:1234"] * 2, done.stderr

    assert not run(*pip, "uninstall", "--yes", "torch").returncode
    assert "No module named 'torch'" in run(python, "-c", "import torch").stderr
    assert not python.with_name("torchrun").exists() and not (tmp_path / "env/pip.conf").exists()


def test_the_users_settings_for_pip_stay_in_force(python, tmp_path, monkeypatch):
    (constraints := tmp_path / "constraints.txt").write_text("eye==1")
    (tmp_path / "config/pip").mkdir(parents=True)
    (tmp_path / "config/pip/pip.conf").write_text(f"[global]\nconstraint = {constraints}")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    assert not run(python, "-m", "refflow", "install-as-torch").returncode
    write_wheel(tmp_path, "eye", 1, ""), write_wheel(tmp_path, "eye", 2, "")
    chosen = run(python, "-m", "pip", "install", "--dry-run", "--no-index", "-f", tmp_path, "eye")
    assert chosen.stdout.splitlines()[-1] == "Would install eye-1", chosen.stderr

    (own := tmp_path / "env/pip.conf").write_text("[global]\ntimeout = 5")
    assert not run(python, "-m", "refflow", "install-as-torch").returncode
    assert own.read_text() == "[global]\ntimeout = 5"


@pytest.mark.parametrize(
    ("arguments", "cause"), [([], "PyTorch is installed"), (["--version", "../2"], "version")]
)
def test_it_refuses_the_real_torch_and_a_bad_version(arguments, cause):
    done = CliRunner().invoke(app, ["install-as-torch", *arguments])
    assert done.exit_code == 2 and cause in done.output
