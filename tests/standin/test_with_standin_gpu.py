"""The command that puts the stand-in under another command."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

COMMAND = Path(__file__).parents[1] / "with-standin-gpu"
PRINT_NAME = """
import ctypes
driver, name = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(64)
assert driver.cuInit(0) == 0 and driver.cuDeviceGetName(name, 64, 0) == 0
print(name.value.decode())
"""
FORK = """
import ctypes, os
driver = ctypes.CDLL("libcuda.so.1")
assert driver.cuInit(0) == 0
if os.fork() == 0:
    os._exit(driver.cuInit(0))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler"
)


def test_grandchild_gets_the_standin_through_a_symlink_from_any_folder(tmp_path):
    (tmp_path / "link").symlink_to(COMMAND)
    command = ["./link", "sh", "-c", '"$0" -c "$1"; true', sys.executable, PRINT_NAME]
    environment = os.environ | {"LD_LIBRARY_PATH": ""}
    assert subprocess.check_output(command, cwd=tmp_path, env=environment) == b"Stand-in GPU\n"


def test_exit_status_is_passed_on():
    assert subprocess.run([COMMAND, "sh", "-c", "exit 7"]).returncode == 7


def test_no_command_is_a_usage_error():
    result = subprocess.run([COMMAND], capture_output=True, text=True)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")


def test_processes_that_start_together_share_one_build(tmp_path):
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "LD_LIBRARY_PATH": ""}
    command = [COMMAND, sys.executable, "-c", PRINT_NAME]
    runs = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) for _ in range(2)]
    assert [run.communicate()[0] for run in runs] == [b"Stand-in GPU\n"] * 2
    assert len(list((tmp_path / "refflow-standin").iterdir())) == 1


def test_forked_child_cannot_use_the_driver():
    not_initialized = b"3\n"
    assert subprocess.check_output([COMMAND, sys.executable, "-c", FORK]) == not_initialized
