"""What is installed runs outside the checkout, with a compiler and without one."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SOURCES = [
    "refflow",
    "cuda_src",
    "setup.py",
    "pyproject.toml",
    "MANIFEST.in",
    "README.md",
    "LICENSE",
]


def python(*arguments, cwd, **environment):
    clean = {name: value for name, value in os.environ.items() if not name.startswith("REFFLOW_")}
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=cwd, env=clean | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(kind, source, **environment):
    program = f"from setuptools import build_meta; print(build_meta.build_{kind}('dist'))"
    return source / "dist" / python("-c", program, cwd=source, **environment).stdout.split()[-1]


@pytest.fixture(scope="module")
def unpacked_sdist(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "*.pyc")
            )
        else:
            shutil.copy(ROOT / name, source)
    with tarfile.open(build("sdist", source)) as archive:
        archive.extractall(source / "unpacked", filter="data")
    return next((source / "unpacked").iterdir())


PROGRAM = """
import importlib.resources, refflow
for name in "optimizers.cu", "common/prelude.cuh", "shared/formulas.h":
    assert (importlib.resources.files("refflow.cuda_src") / name).is_file()
assert (importlib.resources.files("refflow") / "py.typed").is_file()
print(refflow.__file__, (refflow.ones(2, 2) @ refflow.ones(2)).sum().item(), refflow.get_backend())
"""


@pytest.mark.parametrize(
    "compiler, backend",
    [
        ({"CC": "false"}, "reference"),
        pytest.param({"REFFLOW_THIS_CPU_ONLY": "1"}, "fast", marks=pytest.mark.thorough),
    ],
)
def test_a_wheel_built_from_the_sdist_runs(unpacked_sdist, tmp_path, compiler, backend):
    source = shutil.copytree(unpacked_sdist, tmp_path / "source")
    with zipfile.ZipFile(build("wheel", source, **compiler)) as wheel:
        wheel.extractall(tmp_path / "site")
    # Without `site`, so that the checkout's editable install cannot fill a gap in the wheel.
    libraries = [path for path in sys.path if path.endswith("site-packages")]
    path = os.pathsep.join([str(tmp_path / "site"), *libraries])
    done = python("-S", "-c", PROGRAM, cwd=tmp_path, PYTHONPATH=path)
    assert done.stdout.split() == [str(tmp_path / "site/refflow/__init__.py"), "4.0", backend]
    assert ("slow NumPy reference" in done.stderr) == (backend == "reference")


def test_the_sdist_has_every_file_that_the_build_reads(unpacked_sdist):
    folders = [ROOT / "refflow", ROOT / "cuda_src"]
    suffixes = {".py", ".pxd", ".pyx", ".c", ".h", ".cu", ".cuh"}
    sources = [x for folder in folders for x in folder.rglob("*") if x.suffix in suffixes]
    assert sources
    assert [x for x in sources if not (unpacked_sdist / x.relative_to(ROOT)).exists()] == []
