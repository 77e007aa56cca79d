"""Chooses between the compiled and the plain form of the modules that every op passes through.

The build compiles the very `.py` files in `MODULES` with Cython, into one extension in this folder.
The `.pxd` file beside each holds C types and no logic. The extension's name contains a checksum of
those sources, so after an edit the `.py` files run until the next build.

`REFFLOW_PURE_PYTHON=1` always selects the `.py` files, so that a debugger can step through them.
"""

from __future__ import annotations

import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec

MODULES = (
    "refflow._fast.allocator",
    "refflow._fast.fast",
    "refflow._fast.message",
    "refflow.autograd.engine",
    "refflow.core.arguments",
    "refflow.core.backend",
    "refflow.core.call",
    "refflow.core.function_modes",
    "refflow.core.gradients",
    "refflow.core.graph",
    "refflow.core.layout",
    "refflow.core.op",
    "refflow.core.overlap",
    "refflow.core.primitive",
    "refflow.core.promotion",
    "refflow.core.saved",
    "refflow.core.storage",
    "refflow.core.tensor_base",
    "refflow.core.trees",
    "refflow.ops.rules.dims",
    "refflow.ops.rules.layouts",
    "refflow.ops.rules.operands",
    "refflow.ops.rules.strides",
)

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.dirname(os.path.dirname(_FOLDER))


def source_of(module: str, suffix: str = ".py") -> str:
    return os.path.join(_ROOT, *module.split(".")) + suffix


def extension_name() -> str:
    """The name of the extension that a build makes of the sources as they are now."""
    checksum = 0
    for module in MODULES:
        for suffix in (".py", ".pxd"):
            with open(source_of(module, suffix), "rb") as file:
                checksum = zlib.crc32(file.read(), checksum)
    return f"modules_{checksum:08x}"


class _Finder:
    def __init__(self, extension: str) -> None:
        self.extension = extension

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in MODULES:
            return None
        spec = ModuleSpec(name, ExtensionFileLoader(name, self.extension), origin=self.extension)
        spec.has_location = True
        return spec


def install() -> None:
    """Lets later imports find the compiled modules, if they are built and wanted."""
    if os.environ.get("REFFLOW_PURE_PYTHON", "0") in ("", "0"):
        extension = os.path.join(_FOLDER, extension_name() + EXTENSION_SUFFIXES[0])
        if os.path.exists(extension):
            sys.meta_path.insert(0, _Finder(extension))


def is_in_use() -> bool:
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


if __name__ == "refflow._compiled":  # The build only reads this file.
    install()
