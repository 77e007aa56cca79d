"""Kernels from the template `cuda_src/common/elements.cu`, and helpers that combine kernels."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.copies import copy_kernel
from refflow._cuda.kernels.templates.loop_nests import Loop
from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow._cuda.runtime.launch import Launcher, scratch
from refflow._cuda.runtime.source import BLOCK_THREADS, full_grid, instantiate, pieces
from refflow.core import state
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense


class Body(NamedTuple):
    """A struct template of a header in `cuda_src/`, its arguments, and the values of its fields."""

    header: str
    name: str
    parameters: Sequence[object]
    fields: bytes = b""


class Elements:
    """Runs a body at each position of `shape`.

    A column is a stride for every dim of that shape. There is one for each of `metas`, followed by
    any others, such as coordinates. Neighbouring threads follow the column `leader`.
    """

    def __init__(
        self,
        body: Body,
        shape: Shape,
        metas: Sequence[TensorMeta],
        columns: Sequence[Shape],
        *,
        leader: int = 0,
        results: int = 1,
        updated: Collection[int] = (),
        failure: tuple[type[Exception], str] | None = None,
    ) -> None:
        every_dim = [Loop(n, tuple(each[dim] for each in columns)) for dim, n in enumerate(shape)]
        every_dim.reverse()  # Among equal strides, the last dim is then innermost.
        walk = loops.merge(sorted(every_dim, key=lambda loop: loop.strides[leader]), len(columns))
        capacity, count = loops.capacity(walk), loops.count(walk)
        definitions = {
            "HEADER": f'"{body.header}.cuh"',
            "BODY": f"{body.name}<{', '.join(map(str, body.parameters))}>",
            "ARRAYS": len(metas),
            "COLUMNS": len(columns),
            "CAN_FAIL": int(failure is not None),
            "MAX_LOOPS": capacity,
        }
        source = instantiate("common/elements.cu", body.name, definitions)
        grid = (min(full_grid(), pieces(count, BLOCK_THREADS)),)
        self._geometry = source, grid, (min(BLOCK_THREADS, max(count, 1)),), metas
        self._results, self._updated, self._failure = results, updated, failure
        self._known = loops.pack(walk, capacity) + body.fields

    def kernel(self, more_fields: bytes = b"") -> Kernel:
        """Returns the kernel. `more_fields` are the body's last fields, which may vary by call."""
        return Launcher(
            *self._geometry,
            results=self._results,
            updated=self._updated,
            constants=self._known + more_fields,
            failure=self._failure,
        )


def coordinate(ndim: int, dim: int, step: int = 1) -> Shape:
    """Returns the column that gives `step` times the position along `dim`."""
    return tuple(step if each == dim else 0 for each in range(ndim))


def without(column: Shape, dims: Collection[int]) -> Shape:
    """Returns a column that stays at the start of `dims`, for a body that loops over
    them itself.
    """
    return tuple(0 if dim in dims else step for dim, step in enumerate(column))


def any_complex(*metas: TensorMeta | None) -> bool:
    return any(meta and meta.dtype.is_complex for meta in metas)


def copier(result: TensorMeta, x: TensorMeta) -> Kernel:
    """Returns the kernel of `copy`, for tensors that it accepts. They may be empty."""
    kernel = copy_kernel(result, x) if result.numel else lambda *tensors: None
    assert kernel
    return kernel


def filler(result: TensorMeta, value: int) -> Kernel:
    """Returns a kernel that sets every element of a real tensor to `value`."""
    kernel = Pointwise("fill", [], "value")(result, value=value)
    assert kernel
    return kernel


def must_add_in_order(result: TensorMeta) -> bool:
    """Returns whether atomic sums are ruled out, because their rounding depends on the threads'
    order.
    """
    return result.dtype.is_inexact and state.process.determinism.is_enabled


def for_atomics(meta: TensorMeta) -> TensorMeta:
    """Returns `meta`, or a wider version if its elements are too narrow for atomics."""
    if meta.dtype.itemsize >= 4:
        return meta
    wide = dtypes.float32 if meta.dtype.is_inexact else dtypes.int32
    return dense(meta.shape, wide, meta.device, meta.memory_order)


def round_from_wide(result: TensorMeta, wide: TensorMeta, kernel: Kernel) -> Kernel:
    """Wraps a kernel whose result is `for_atomics`, and rounds that into the real result."""
    if wide is result:
        return kernel
    new_wide, narrow = scratch(wide), copier(result, wide)

    def rounding(result: Tensor, *operands: Tensor) -> None:
        total = new_wide()
        kernel(total, *operands)
        narrow(result, total)

    return rounding
