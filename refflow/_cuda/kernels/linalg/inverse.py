"""`linalg.inv` for batches of matrices, and its search for singular ones."""

from __future__ import annotations

import struct

import numpy as np

from refflow._cuda.kernels.linalg import cusolver
from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.loop_nests import loops_of
from refflow._cuda.runtime.launch import Launcher, scratch
from refflow._cuda.runtime.source import Source, full_grid, instantiate
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.linalg.inverse import _inv
from refflow.ops.linalg.lu import SINGULAR, _zero_pivot
from refflow.ops.linalg.matrices import raise_for_first

LARGEST_SIZE = 512  # Each matrix gets only one block, so larger ones are left to cuSOLVER.
WORKSPACE_ELEMENTS = 2**25


def source(element: str, inverts: bool, max_loops: int) -> Source:
    definitions = {
        "ELEMENT": element,
        "INVERTS": int(inverts),
        "LARGEST_SIZE": LARGEST_SIZE,
        "MAX_LOOPS": max_loops,
    }
    return instantiate("linalg/inverse.cu", "inverse" if inverts else "zero_pivot", definitions)


def _elimination(result: TensorMeta, a: TensorMeta, inverts: bool) -> Kernel | None:
    n, batch = a.shape[-1], a.shape[:-2]
    if a.dtype not in (dtypes.float32, dtypes.float64) or not a.shape[-2] == n <= LARGEST_SIZE:
        return None
    stacks = [each.restrided(batch, each.strides[: len(batch)]) for each in (result, a)]
    matrices = loops.merge(reversed(loops_of(batch, stacks)), 2)
    capacity, room = loops.capacity(matrices), max(n * n * (1 + inverts), 1)
    blocks = min(loops.count(matrices), 4 * full_grid(), WORKSPACE_ELEMENTS // room)
    workspace = dense((blocks, room), dtypes.float64, result.device)
    head = struct.pack("5q", n, *a.strides[-2:], *(result.strides[-2:] if inverts else (0, 0)))
    launch = Launcher(
        source(a.dtype.name, inverts, capacity),
        (blocks,),
        (32 if n <= 32 else 256,),
        (result, workspace, a),
        results=2,
        constants=head + loops.pack(matrices, capacity),
    )
    new_workspace = scratch(workspace)
    return lambda result, a: launch(result, new_workspace(), a)


@backend.implements(_inv)
def inverse(result: TensorMeta, a: TensorMeta) -> Kernel | None:
    return _elimination(result, a, inverts=True) or cusolver.INVERSE(result, a)


@backend.implements(_zero_pivot)
def zero_pivot(result: TensorMeta, a: TensorMeta, *, check: bool) -> Kernel | None:
    """Finds zero pivots. With `check` it waits for the GPU, so the caller can catch the error."""
    search = _elimination(result, a, inverts=False)
    if search is None or not check:
        return search or cusolver.ZERO_PIVOT(result, a, check=check)

    def kernel(info: Tensor, a: Tensor) -> None:
        search(info, a)
        raise_for_first(np.array(info.tolist()), SINGULAR)

    return kernel
