"""Build the stand-in driver into the user's cache, unless it is there, and print its folder."""

from __future__ import annotations

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SOURCES = sorted([*HERE.glob("driver/*.[ch]"), *HERE.glob("translator/*.py")])
FLAGS = "-O2 -Wall -shared -fPIC -pthread -frounding-math -Wl,-soname,libcuda.so.1,-Bsymbolic"


def cache_folder() -> Path:
    """Where this version of the stand-in lives, with the modules that it has translated."""
    digest = hashlib.sha256(f"{FLAGS} {os.uname().machine}".encode())
    for source in SOURCES:
        digest.update(source.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").resolve()
    return cache / "refflow-standin" / digest.hexdigest()[:16]


def build(folder: Path) -> None:
    """Fill `folder` with the driver and with the translator, which it looks for beside itself."""
    for name in ("driver", "translator", "modules"):
        (folder / name).mkdir(parents=True)
    for source in SOURCES:
        shutil.copy(source, folder / source.relative_to(HERE))
    sources = sorted(folder.glob("driver/*.c"))
    command = ["cc", *FLAGS.split(), *sources, "-ldl", "-lm", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, check=True, stdout=sys.stderr)


def install() -> Path:
    folder = cache_folder()
    if folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "draft")
        build(draft)
        try:
            draft.rename(folder)  # atomic, so nobody sees half of it
        except OSError:
            if not folder.exists():  # otherwise another process was first
                raise
    return folder


if __name__ == "__main__":
    try:
        print(install())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"with-standin-gpu: cannot build the stand-in driver: {error}")
