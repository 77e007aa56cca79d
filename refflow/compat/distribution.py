"""Installs a small distribution named `torch`, whose only job is to import refflow.

The files are written directly, with the `RECORD` that pip and uv read to uninstall them, because an
environment need not have either installer.
"""

from __future__ import annotations

import base64
import csv
import hashlib
import io
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path

from refflow.compat.identity import RELEASE
from refflow.serialization.destination import writing

_INSTALLER = "refflow"
# Libraries import these without declaring them, because PyTorch brings them along. refflow itself
# is not listed, since an installer would look for it on PyPI, where the name is not this project's.
_REQUIREMENTS = "filelock fsspec jinja2 networkx setuptools sympy typing-extensions"

_PIP_CONFIG = Path(sys.prefix, "pip.conf")
_HEADER = "# `refflow install-as-torch` wrote this file, and `pip uninstall torch` removes it.\n"
_PACKAGE = f"""{_HEADER}
import sys

from refflow.compat.importing import alias_torch

del sys.modules[__name__]
alias_torch()
"""


def install_as_torch(version: str = RELEASE) -> Path:
    """Installs the distribution in the current environment, and returns its metadata folder.

    Installers take it for the given release of PyTorch. An earlier copy is replaced.
    """
    if not re.fullmatch(r"[0-9]+(\.[0-9]+){1,2}", version):
        raise ValueError(f"the version must look like {RELEASE}, not {version!r}")
    site = Path(sysconfig.get_path("purelib"))
    earlier = _files_of_earlier_copies()
    info = site / f"torch-{version}+refflow.dist-info"
    torchrun = Path(sysconfig.get_path("scripts"), "torchrun")
    python = shlex.quote(sys.executable)
    files = {
        info / "INSTALLER": f"{_INSTALLER}\n",
        info / "METADATA": _metadata(version),
        info / "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        info / "top_level.txt": "functorch\ntorch\n",
        site / "torch" / "__init__.py": _PACKAGE,
        site / "functorch" / "__init__.py": _PACKAGE,
        torchrun: f'#!/bin/sh\nexec {python} -m torch.distributed.run "$@"\n',
    }
    if _PIP_CONFIG.exists() and not _PIP_CONFIG.read_text("utf-8").startswith(_HEADER):
        earlier.discard(_PIP_CONFIG.resolve())  # It is the user's, so it stays as it is.
    else:
        files |= _pip_constraint(site / "torch" / "constraints.txt", version)
    # The record comes first, so that an installation that is interrupted can be uninstalled.
    files = {info / "RECORD": _record(files, info / "RECORD", site), **files}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing(path) as file:
            file.write(text.encode())
    torchrun.chmod(0o755)
    for path in earlier - {path.resolve() for path in files}:
        path.unlink(missing_ok=True)
        if not any(path.parent.iterdir()):
            path.parent.rmdir()
    return info


def _pip_constraint(path: Path, version: str) -> dict[Path, str]:
    """Returns the files that hold pip to this release of torch.

    Without them, pip would take the newest torchvision, and fetch the PyTorch which that needs. The
    setting hides any constraints in pip's other configuration files, so those are included.
    """
    command = sys.executable, "-m", "pip", "config", "list"
    listed = subprocess.run(command, capture_output=True, text=True).stdout
    settings = " ".join(
        re.findall(r"^(?:global|install)\.constraint='(.*)'$", listed, re.MULTILINE)
    )
    others = [each for each in settings.replace("\\n", " ").split() if each != path.as_uri()]
    return {
        path: "".join([_HEADER, f"torch=={version}\n", *(f"-c {each}\n" for each in others)]),
        _PIP_CONFIG: f"{_HEADER}[install]\nconstraint = {path.as_uri()}\n",
    }


def _files_of_earlier_copies() -> set[Path]:
    """Lists what earlier runs installed. Raises if any other torch can be imported."""
    found = list(metadata.MetadataPathFinder.find_distributions(_named("torch")))
    ours = [each for each in found if (each.read_text("INSTALLER") or "").strip() == _INSTALLER]
    others = [each.locate_file("") for each in found if each not in ours]
    if not found and (spec := PathFinder.find_spec("torch")) and spec.origin:
        others = [Path(spec.origin).parents[1]]
    if others:
        raise RuntimeError(
            f"PyTorch is installed in {others[0]}. Use a new virtual environment, run "
            "`pip uninstall torch` first, or keep it and start programs with `refflow run`."
        )
    site = Path(sysconfig.get_path("purelib"))
    here = [each for each in ours if each.locate_file("") == site]
    return {Path(file.locate()).resolve() for each in here for file in each.files or ()}


def _named(name: str) -> metadata.DistributionFinder.Context:
    return metadata.DistributionFinder.Context(name=name)


def _metadata(version: str) -> str:
    lines = [
        "Metadata-Version: 2.1",
        "Name: torch",
        f"Version: {version}+refflow",
        "Summary: Makes `import torch` give refflow. This is not PyTorch.",
        "Classifier: Private :: Do Not Upload",
        *(f"Requires-Dist: {name}" for name in _REQUIREMENTS.split()),
    ]
    return "\n".join(lines) + "\n"


def _record(files: dict[Path, str], record: Path, site: Path) -> str:
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    for path, text in files.items():
        content = text.encode()
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        rows.writerow([os.path.relpath(path, site), f"sha256={digest}", len(content)])
    rows.writerow([os.path.relpath(record, site), "", ""])
    return table.getvalue()
