"""Where to find the classes and functions that pickles from release 0.1.0 name.

A pickle names the module that defined each of them, and many of those modules have since moved.
`pickle.load` imports them by itself, so this table answers through the import system.
"""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from refflow.core.tensor import Tensor
from refflow.ops.sparse.tensor import rebuild

# For each old module, the modules that now have its names. All paths leave out "refflow.".
MOVED = {
    "func.mapping": "transforms.vmap",
    "core.backend": "core.dispatch.backend",
    "core.copying": "core.tensor.pickling",
    "core.devices": "core.tensor.devices",
    "core.dlpack": "core.interop.dlpack",
    "core.dtypes": "core.tensor.dtypes",
    "core.hooks": "core.autograd.hooks",
    "core.layout": "core.tensor.metadata",
    "core.modes": "core.state",
    "core.overriding": "core.dispatch.function_modes",
    "core.printing": "core.tensor.printing",
    "core.promotion": "core.tensor.promotion",
    "core.storage": "core.tensor.storage",
    "distributed.sharding.spreads": "distributed.sharding.spec",
    "graph.compiled": "graph.errors graph.lazy.function",
    "graph.compiling": "graph.lazy.api",
    "onnx.capture": "graph.export_flag",
    "ops.arithmetic": (
        "ops.deprecated.operators ops.pointwise.arithmetic ops.pointwise.division "
        "ops.pointwise.powers"
    ),
    "ops.bessel": "ops.pointwise.bessel",
    "ops.calculus": "ops.reductions.calculus",
    "ops.comparison": "ops.pointwise.comparison",
    "ops.complex_parts": "ops.pointwise.complex_numbers",
    "ops.conversion": "ops.creation.conversion",
    "ops.creation": "ops.creation.ranges ops.creation.factories",
    "ops.diagonals": "ops.shape.diagonals",
    "ops.elementary": (
        "ops.pointwise.trigonometry ops.pointwise.exponentials ops.pointwise.logarithms "
        "ops.pointwise.powers ops.pointwise.hyperbolic"
    ),
    "ops.extrema": "ops.reductions.extrema",
    "ops.fft": "ops.signal.fft",
    "ops.float_parts": "ops.pointwise.float_parts",
    "ops.from_data": "ops.creation.from_data",
    "ops.gamma": "ops.pointwise.gamma",
    "ops.gathering": "ops.indexing.gather ops.indexing.scatter",
    "ops.histograms": "ops.reductions.histograms",
    "ops.indexing": "ops.indexing.subscripts ops.indexing.masks",
    "ops.integers": "ops.pointwise.bitwise ops.pointwise.division",
    "ops.joining": "ops.shape.flipping ops.shape.joining ops.shape.repeating",
    "ops.linalg.powers": "ops.linalg.matrix_powers",
    "ops.logarithms": "ops.pointwise.logarithms ops.pointwise.exponentials",
    "ops.logic": "ops.pointwise.bitwise",
    "ops.masked": "ops.reductions.masked",
    "ops.matmul": "ops.linalg.matmul",
    "ops.nn.activations": "ops.nn.relu",
    "ops.nn.average_pooling": "ops.nn.pooling.average_pooling",
    "ops.nn.ctc": "ops.nn.losses.ctc",
    "ops.nn.elementwise_losses": "ops.nn.losses.elementwise_losses",
    "ops.nn.embedding_bags": "ops.nn.embedding_bag",
    "ops.nn.grid_sampling": "ops.nn.grid_sample",
    "ops.nn.losses": "ops.nn.losses.classification",
    "ops.nn.margin_losses": "ops.nn.losses.margin",
    "ops.nn.multi_head": "ops.nn.multi_head_attention",
    "ops.nn.normalization": "ops.nn.normalization.batch_norm",
    "ops.nn.numbered_losses": "ops.deprecated.loss_functions",
    "ops.nn.pooling": "ops.nn.pooling.max_pooling",
    "ops.nn.rectifiers": "ops.nn.relu",
    "ops.nn.recurrent": "ops.nn.rnn",
    "ops.nn.sample_normalization": (
        "ops.nn.normalization.group_norm ops.nn.normalization.layer_norm"
    ),
    "ops.nn.uneven_pooling": "ops.nn.pooling.adaptive_max_pooling",
    "ops.order_statistics": "ops.reductions.order_statistics",
    "ops.polynomials": "ops.pointwise.polynomials",
    "ops.queries": "ops.shape.queries",
    "ops.random": "ops.random.uniform_and_normal",
    "ops.ranges": "ops.creation.ranges",
    "ops.reductions": "ops.reductions.sums ops.reductions.variance",
    "ops.resizing": "ops.shape.resizing",
    "ops.rounding": "ops.pointwise.rounding",
    "ops.sampling": "ops.random.distributions",
    "ops.scans": "ops.reductions.cumulative",
    "ops.scattering": "ops.indexing.masks ops.indexing.gather ops.indexing.scatter",
    "ops.searching": "ops.reductions.histograms ops.reductions.searching",
    "ops.segments": "ops.reductions.segments",
    "ops.selection": "ops.pointwise.selection",
    "ops.shaping": "ops.shape.transposing ops.shape.broadcasting ops.shape.grids ops.shape.views",
    "ops.signal_frames": "ops.signal.stft",
    "ops.signal_windows": "ops.signal.windows",
    "ops.slicing": "ops.shape.splitting ops.shape.diagonals ops.shape.slicing",
    "ops.sorting": "ops.reductions.sorting",
    "ops.special": "ops.pointwise.error_functions",
    "ops.splitting": "ops.shape.splitting",
    "ops.statistics": "ops.reductions.extrema ops.reductions.sums ops.reductions.variance",
    "ops.storages": "ops.creation.storages",
    "ops.tensor_types": "ops.deprecated.tensor_types",
    "ops.sparse": "ops.sparse.conversion serialization.moved",
    "ops.ternary": "ops.pointwise.ternary",
    "ops.tiling": "ops.shape.joining ops.shape.flipping ops.shape.repeating",
    "ops.trigonometry": "ops.pointwise.trigonometry ops.pointwise.hyperbolic",
    "ops.view_copies": "ops.shape.view_copies",
    "ops.views": "ops.shape.views ops.shape.broadcasting ops.shape.transposing",
    "oracle.baseline": "oracle.reports.baseline",
    "oracle.escaping": "oracle.reports.escaping",
    "oracle.judge": "oracle.bounds.judge",
    "oracle.page": "oracle.reports.page",
    "oracle.report": "oracle.reports.report",
    "oracle.runner": "oracle.running.runner",
}


def SparseRows(rows: Tensor, values: Tensor, height: int, coalesced: bool = False) -> Tensor:
    """Loads an embedding's gradient, which 0.1.0 pickled as a class of this name."""
    shape = height, values.shape[1]
    return rebuild(Tensor, "sparse_coo", (rows[None],), coalesced, values, shape, False, True)


def _find(old: str, name: str) -> Any:
    for home in MOVED[old].split():
        found = vars(import_module(f"refflow.{home}")).get(name)
        if found is not None and (callable(found) or not name.startswith("__")):
            return found
    raise AttributeError(f"module 'refflow.{old}' has no attribute {name!r}")


class _Importer:
    """Is asked last, and so only for a module that no longer exists."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        is_moved = name.startswith("refflow.") and name.removeprefix("refflow.") in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_find, module.__name__.removeprefix("refflow."))


def install() -> None:
    importer = _Importer()
    sys.meta_path.append(importer)
    for old in MOVED:  # Some of the old paths still lead to a module, which has lost names.
        if module := sys.modules.get(f"refflow.{old}"):
            importer.exec_module(module)
