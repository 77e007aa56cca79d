"""Stands in for the extensions that libraries compile against PyTorch, none of which can load.

refflow implements the most used ops of such extensions itself. The rest of an extension is absent.
"""

from __future__ import annotations

import mmap
import os
from typing import Any

from refflow.compat import probes
from refflow.compat.supplied import audio_ops, detection_ops, image_ops
from refflow.compat.supplied.operators import defined, find, skipped_extensions

_EXTENSIONS = audio_ops.QUERIES, audio_ops.OPS, detection_ops.OPS, image_ops.OPS


def load_library(path: str | os.PathLike[str]) -> None:
    """Defines those ops of an extension that refflow implements, without loading it.

    If there are none, it raises `OSError`, which libraries take to mean that they must do without
    the extension. A library that could not be imported after that error gets none, and the
    extension's ops raise when they are called.
    """
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        matches = [ops for ops in _EXTENSIONS if any(_declares(content, name) for name in ops)]
    found = {name: function for ops in matches for name, function in ops.items()}
    if not found and (probes.is_optional_import() or not probes.may_postpone("OSError")):
        raise OSError(f"refflow cannot load {path}, which is compiled for PyTorch")
    skipped_extensions.add(os.fspath(path))
    for name, function in found.items():
        defined[name] = find(name)
        defined[name].builtin = function


def _declares(content: mmap.mmap, name: str) -> bool:
    """Whether an extension holds the name of the op's namespace and the start of its schema."""
    space, _, op = name.partition("::")
    return all(content.find(text.encode()) >= 0 for text in (space, f"{op}("))


def names() -> dict[str, Any]:
    return {"ops.load_library": load_library, "ops.loaded_libraries": skipped_extensions}
