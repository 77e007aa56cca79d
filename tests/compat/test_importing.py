"""`install` cannot be undone, so it is tried in a process of its own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from refflow import compat
from refflow.compat import catalog, identity
from refflow.compat.supplied import supplied_names


def test_the_checks_of_an_installed_hook_pass():
    checks = Path(__file__).with_name("programs") / "installed.py"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "--noconftest",
        "-p",
        "no:cacheprovider",
        checks,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_it_is_too_late_once_pytorch_is_imported():
    with pytest.raises(RuntimeError, match="imported already"):
        compat.install()
    assert not compat.is_installed() and sys.modules["torch"] is torch


def test_the_catalog_is_of_the_installed_release():
    assert set(torch.__all__) <= catalog.members("torch").keys()
    assert set(torch.nn.modules.__all__) <= catalog.members("torch.nn").keys()


def test_each_supplied_name_is_one_that_pytorch_has():
    unknown = [path for path in supplied_names() if path[1] not in catalog.members(path[0])]
    assert not [path for path in unknown if path[0] != "torch.ops" and path[1][:2] != "__"]


def test_the_version_is_ordered_by_its_numbers():
    assert "2.9.1" < identity.VERSION <= "2.13" and (2, 9) < identity.VERSION < (2, 14)
