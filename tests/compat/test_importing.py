"""`install` cannot be undone, so it is tried in a process of its own."""

import subprocess
import sys
from importlib import import_module

import pytest
import torch

import refflow
from refflow import compat
from refflow.compat import absent, homes, identity

PROGRAM = """
import importlib.metadata, sys
import refflow, refflow.compat

refflow.compat.install()
refflow.compat.install()
import torch, torch.distributions.normal, torch.nn.modules.linear
from torch.optim.adamw import AdamW

assert torch is refflow and AdamW is refflow.optim.AdamW
assert torch.nn.modules.linear.Linear is refflow.nn.Linear
assert torch.distributions.normal.Normal is refflow.distributions.Normal
assert importlib.metadata.version("torch") == torch.__version__ > "2.9"
assert torch.jit.script(len) is len
try:
    import torch.no_such_module
except ModuleNotFoundError:
    print(*{each.__file__ for each in sys.modules.values() if getattr(each, "__file__", None)})
"""


def test_torch_is_refflow_itself_and_no_file_of_pytorch_is_loaded():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert refflow.__file__ in done.stdout, done.stderr
    assert torch.__path__[0] + "/" not in done.stdout


def test_it_is_too_late_once_pytorch_is_imported():
    with pytest.raises(RuntimeError, match="imported already"):
        compat.install()
    assert not compat.is_installed() and sys.modules["torch"] is torch


def test_all_that_is_absent_says_so_when_it_is_used():
    for path, value in absent.names().items():
        with pytest.raises(NotImplementedError, match=f"refflow lacks torch.{path}"):
            value() if isinstance(value, type) else refflow.ones(1, dtype=value)


def test_each_second_home_is_one_that_pytorch_has():
    for path in homes.names():
        module, _, name = f"torch.{path}".rpartition(".")
        assert hasattr(import_module(module), name), path


def test_the_version_is_ordered_by_its_numbers():
    assert "2.9.1" < identity.VERSION <= "2.13" and (2, 9) < identity.VERSION < (2, 14)
