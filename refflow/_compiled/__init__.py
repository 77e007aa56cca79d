"""Chooses between the compiled and the plain form of the modules that every op passes through.

The build compiles the very `.py` files in `MODULES` with Cython, into one extension in this folder.
A `.pxd` file beside one holds C types and no logic. The extension's name contains a checksum of
those sources, so after an edit the `.py` files run until the next build.

`REFFLOW_PURE_PYTHON=1` always selects the `.py` files, so that a debugger can step through them.
"""

from __future__ import annotations

import os
import sys
import zlib
from importlib.machinery import EXTENSION_SUFFIXES, ExtensionFileLoader, ModuleSpec

# These have C types, in a `.pxd` file.
TYPED_MODULES = (
    "refflow._compiled.system",
    "refflow._cuda.kernels.templates.loop_nests",
    "refflow._cuda.kernels.templates.loops",
    "refflow._cuda.kernels.templates.pointwise",
    "refflow._cuda.runtime.cuda_backend",
    "refflow._cuda.runtime.driver",
    "refflow._cuda.runtime.launch",
    "refflow._cuda.runtime.memo",
    "refflow._cuda.runtime.memory",
    "refflow._cuda.runtime.residency",
    "refflow._fast.runtime.allocator",
    "refflow._fast.runtime.fast_backend",
    "refflow._fast.runtime.message",
    "refflow._fast.runtime.programs",
    "refflow.autograd.engine",
    "refflow.core.autograd.nodes",
    "refflow.core.autograd.saved",
    "refflow.core.autograd.vjp",
    "refflow.core.dispatch.arguments",
    "refflow.core.dispatch.backend",
    "refflow.core.dispatch.call",
    "refflow.core.dispatch.function_modes",
    "refflow.core.dispatch.op",
    "refflow.core.dispatch.overlap",
    "refflow.core.dispatch.primitive",
    "refflow.core.state",
    "refflow.core.tensor.base",
    "refflow.core.tensor.dtypes",
    "refflow.core.tensor.metadata",
    "refflow.core.tensor.promotion",
    "refflow.core.tensor.storage",
    "refflow.core.trees",
    "refflow.graph.lazy.queue",
    "refflow.graph.lazy.segment",
    "refflow.graph.runtime.program",
    "refflow.ops.rules.dims",
    "refflow.ops.rules.operands",
    "refflow.ops.rules.result_meta",
    "refflow.ops.rules.strides",
)

# The most used ops are compiled as they are. They call the typed modules' functions directly.
# The ONNX exporter cannot replace the builtins of a compiled module, so these must not apply `len`,
# `min` or `max` to a size that an exported file should follow.
_OPS = """
    creation.conversion creation.factories creation.from_data creation.options
    indexing.gather indexing.masks indexing.primitives indexing.subscripts
    linalg.contraction linalg.matmul linalg.vector_norms
    nn.activations nn.attention nn.images nn.linear nn.losses.classification
    nn.normalization.layer_norm nn.relu nn.softmax
    pointwise.arithmetic pointwise.bitwise pointwise.comparison pointwise.complex_numbers
    pointwise.division pointwise.powers pointwise.selection pointwise.ternary
    random.distributions random.uniform_and_normal
    reductions.extrema reductions.sums rules.kernels rules.transforms
    shape.broadcasting shape.flipping shape.joining shape.slicing shape.splitting
    shape.transposing shape.views
"""
MODULES = (*TYPED_MODULES, *(f"refflow.ops.{name}" for name in _OPS.split()))

_FOLDER = os.path.dirname(os.path.abspath(__file__))
_ROOT = os.path.dirname(os.path.dirname(_FOLDER))


def sources_of(module: str) -> list[str]:
    """The file that is compiled, and then the one that declares its types, if there is one."""
    stem = os.path.join(_ROOT, *module.split("."))
    source = stem + (".pyx" if module == "refflow._compiled.system" else ".py")
    return [source, stem + ".pxd"] if module in TYPED_MODULES else [source]


def extension_name() -> str:
    """The name of the extension that a build makes of the sources as they are now."""
    checksum = 0
    for module in MODULES:
        for source in sources_of(module):
            with open(source, "rb") as file:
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
elif __name__ == "__main__":  # The Makefile asks what the extension depends on.
    print(*(source for module in MODULES for source in sources_of(module)))
