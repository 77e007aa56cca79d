"""Factorisations and solutions of real matrices through cuSOLVER, one matrix at a time.

Each waits for the GPU to learn whether it succeeded. A matrix that is not finite, or that cuSOLVER
reports, goes to the reference, which knows what to return or raise for it.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from refflow._cuda.kernels.linalg.cublas import DATA_TYPES
from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.procedures import Procedure
from refflow._cuda.runtime import libraries
from refflow._cuda.runtime.launch import addresses
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.creation.ranges import arange
from refflow.ops.linalg.cholesky import _cholesky, _cholesky_inverse, _cholesky_solve
from refflow.ops.linalg.determinant import _det, _slogdet
from refflow.ops.linalg.eigen import _eigh
from refflow.ops.linalg.inverse import _inv, _solve
from refflow.ops.linalg.lu import _lu_factor, _zero_pivot
from refflow.ops.linalg.qr import _geqrf, _qr
from refflow.ops.linalg.svd import _svd, _svdvals
from refflow.ops.linalg.triangular import _solve_triangular
from refflow.ops.rules.dims import broadcast_shapes

LEAST_ELEMENTS = 32 * 32  # Smaller matrices take less time on the host than their launches would.
LOWER, UPPER, WITH_VECTORS = 0, 1, 1  # `cublasFillMode_t` and `cusolverEigMode_t`


class Cusolver(libraries.Library):
    title, module = "cuSOLVER", "nvmath.bindings.cusolverDn"

    def read_version(self, api: Any) -> int:
        return int(importlib.import_module("nvmath.bindings.cusolver").get_version())


library = Cusolver()
DEFAULT_PARAMETERS = 0


def _for_each_matrix(call: Callable[..., None], *tensors: Tensor) -> None:
    """Calls `call(handle, info, *pointers)`. The tensors are dense, and the first has matrices."""
    count = tensors[0].shape[:-2].numel()
    infos = tensors[0].new_zeros(count, dtype=dtypes.int32)
    every = infos, *tensors
    with addresses(every, written=range(len(every))) as starts, library.calling():
        for at in range(count):
            pointers = [
                start + at * x.nbytes // count for start, x in zip(starts, every, strict=True)
            ]
            call(library.handle(), *pointers)
    if infos.any():
        raise libraries.NotThisTime


def _with_workspace(name: str, like: Tensor, handle: int, info: int, *arguments: int) -> None:
    """Calls a function of the 64-bit interface, after asking it how much room it needs."""
    asked = arguments[:-2] + arguments[-1:] if name == "xgetrf" else arguments  # No pivots.
    sizes = getattr(library.api, f"{name}_buffer_size")(handle, DEFAULT_PARAMETERS, *asked)
    on_gpu, on_host = like.new_empty(sizes[0], dtype=dtypes.uint8), np.empty(sizes[1], np.uint8)
    with addresses([on_gpu], written=[0]) as (pointer,):
        workspaces = pointer, sizes[0], on_host.ctypes.data, sizes[1]
        getattr(library.api, name)(handle, DEFAULT_PARAMETERS, *arguments, *workspaces, info)
        if sizes[1]:  # The GPU may still be reading the host's workspace.
            like.new_zeros(()).item()


def _column_major(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*shape[:-2], shape[-1], shape[-2]).mT


def _copied(a: Tensor, batch: Sequence[int] | None = None) -> Tensor:
    """Returns a column-major copy, which cuSOLVER may overwrite."""
    if not a.isfinite().all():
        raise libraries.NotThisTime
    return _column_major(a, *(a.shape[:-2] if batch is None else batch), *a.shape[-2:]).copy_(a)


def _per_matrix(a: Tensor, *size: int, dtype: dtypes.dtype | None = None) -> Tensor:
    return a.new_zeros((*a.shape[:-2], *size), dtype=dtype)


def cholesky(a: Tensor, *, upper: bool, check: bool) -> tuple[Tensor, Tensor]:
    factor, n, kind = _copied(a), a.shape[-1], DATA_TYPES[a.dtype]

    def call(handle: int, info: int, matrix: int) -> None:
        side = UPPER if upper else LOWER
        _with_workspace("xpotrf", a, handle, info, side, n, kind, matrix, n, kind)

    _for_each_matrix(call, factor)
    return factor.triu() if upper else factor.tril(), _per_matrix(a, dtype=dtypes.int32)


def lu_factor(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, (m, n), kind = _copied(a), a.shape[-2:], DATA_TYPES[a.dtype]
    pivots = _per_matrix(a, min(m, n), dtype=dtypes.int64)

    def call(handle: int, info: int, matrix: int, swaps: int) -> None:
        _with_workspace("xgetrf", a, handle, info, m, n, kind, matrix, m, swaps, kind)

    _for_each_matrix(call, packed, pivots)
    return packed, pivots


def zero_pivot(a: Tensor, *, check: bool) -> Tensor:
    """A matrix is singular if elimination meets a 0, in its own dtype or in float64."""
    for dtype in dict.fromkeys([a.dtype, dtypes.float64]):
        lu_factor(a.to(dtype))
    return _per_matrix(a, dtype=dtypes.int32)


def _unswapped(a: Tensor) -> Tensor:
    return arange(1, a.shape[-1] + 1, device=a.device)


def _substitute(packed: Tensor, pivots: Tensor, b: Tensor, is_transposed: bool = False) -> Tensor:
    batch = broadcast_shapes(packed.shape[:-2], b.shape[:-2])
    x, (n, columns), kind = _copied(b, batch), b.shape[-2:], DATA_TYPES[b.dtype]

    def call(handle: int, info: int, matrix: int, swaps: int, sides: int) -> None:
        system = kind, matrix, n, swaps, kind, sides, n
        library.api.xgetrs(handle, DEFAULT_PARAMETERS, is_transposed, n, columns, *system, info)

    _for_each_matrix(call, _copied(packed, batch), pivots.expand(*batch, n).contiguous(), x)
    return x


def solve(a: Tensor, b: Tensor) -> Tensor:
    return _substitute(*lu_factor(a), b)


def _identity(a: Tensor) -> Tensor:
    return a.new_ones(a.shape[-1]).diag_embed()


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool, unit: bool) -> Tensor:
    """An upper triangle is its own LU factorisation, and a lower one the transpose of one."""
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, left=True, unit=unit).mT
    triangle = (a if upper else a.mT).triu(int(unit))
    triangle = triangle + _identity(a) if unit else triangle
    if not triangle.diagonal(0, -2, -1).all():
        raise libraries.NotThisTime
    return _substitute(triangle, _unswapped(a), b, is_transposed=not upper)


def cholesky_solve(L: Tensor, b: Tensor) -> Tensor:
    half = solve_triangular(L, b, upper=False, left=True, unit=False)
    return solve_triangular(L.mT, half, upper=True, left=True, unit=False)


def cholesky_inverse(L: Tensor) -> Tensor:
    lower = cholesky_solve(L, _identity(L)).tril()
    return lower + lower.tril(-1).mT


def _signed_pivots(a: Tensor) -> Tensor:
    packed, pivots = lu_factor(a)
    diagonal = packed.diagonal(0, -2, -1).double()
    return diagonal.where(pivots == _unswapped(a), -diagonal)


def slogdet(a: Tensor) -> tuple[Tensor, Tensor]:
    pivots = _signed_pivots(a)
    return pivots.sign().prod(-1), pivots.abs().log().sum(-1)


def eigh(a: Tensor, *, triangle: str) -> tuple[Tensor, Tensor]:
    vectors, n, kind = _copied(a), a.shape[-1], DATA_TYPES[a.dtype]
    values, side = _per_matrix(a, n), UPPER if triangle == "U" else LOWER

    def call(handle: int, info: int, matrix: int, found: int) -> None:
        arguments = WITH_VECTORS, side, n, kind, matrix, n, kind, found, kind
        _with_workspace("xsyevd", a, handle, info, *arguments)

    _for_each_matrix(call, vectors, values)
    return values, vectors


def svd(a: Tensor, *, full: bool, has_vectors: bool = True) -> tuple[Tensor, Tensor, Tensor]:
    *batch, m, n = a.shape
    if m < n:  # cuSOLVER takes no wide matrices.
        u, values, vh = svd(a.mT, full=full, has_vectors=has_vectors)
        return vh.mT, values, u.mT
    job = ord("N" if not has_vectors else "A" if full else "S")
    u, vh = _column_major(a, *batch, m, m if full else n), _column_major(a, *batch, n, n)
    values, kind = _per_matrix(a, n), DATA_TYPES[a.dtype]

    def call(handle: int, info: int, matrix: int, left: int, found: int, right: int) -> None:
        results = kind, found, kind, left, m, kind, right, n
        _with_workspace("xgesvd", a, handle, info, job, job, m, n, kind, matrix, m, *results, kind)

    _for_each_matrix(call, _copied(a), u, values, vh)
    return u, values, vh


def geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    packed, (m, n), kind = _copied(a), a.shape[-2:], DATA_TYPES[a.dtype]
    tau = _per_matrix(a, min(m, n))

    def call(handle: int, info: int, matrix: int, factors: int) -> None:
        _with_workspace("xgeqrf", a, handle, info, m, n, kind, matrix, m, kind, factors, kind)

    _for_each_matrix(call, packed, tau)
    return packed, tau


def qr(a: Tensor, *, complete: bool) -> tuple[Tensor, Tensor]:
    (packed, tau), (*batch, m, n) = geqrf(a), a.shape
    k, columns = min(m, n), m if complete else min(m, n)
    q, name = _column_major(a, *batch, m, columns), "dorgqr" if a.itemsize == 8 else "sorgqr"
    q.zero_()[..., :k] = packed[..., :k]

    def call(handle: int, info: int, matrix: int, factors: int) -> None:
        arguments = handle, m, columns, k, matrix, m, factors
        room = a.new_empty(getattr(library.api, f"{name}_buffer_size")(*arguments))
        with addresses([room], written=[0]) as (pointer,):
            getattr(library.api, name)(*arguments, pointer, len(room), info)

    _for_each_matrix(call, q, tau)
    return q, packed[..., :columns, :].triu()


def _takes(call: Call) -> bool:
    a = call.inputs[0]
    is_real = all(x.dtype in (dtypes.float32, dtypes.float64) and x.numel for x in call.inputs)
    return is_real and LEAST_ELEMENTS <= a.shape[-2] * a.shape[-1] <= libraries.LARGEST_INT


def _examples(count: int, dtype: dtypes.dtype) -> list[Array]:
    """Each is positive-definite, with eigenvalues that lie well apart."""
    noise = np.random.default_rng(0).uniform(-0.25, 0.25, (count, 2, 5, 5))
    return list((noise + noise.mT + np.diag([3, 5, 7, 9, 11])).astype(dtype.numpy).astype(float))


def procedure(primitive: Primitive, compute: Callable[..., Any], **attributes: Any) -> Procedure:
    examples = partial(_examples, len(primitive.operands))
    return Procedure(lambda: library, primitive, compute, _takes, examples, attributes)


# These two take the matrices that are too large for our own kernels.
INVERSE = procedure(_inv, lambda a: solve(a, _identity(a)))
ZERO_PIVOT = procedure(_zero_pivot, zero_pivot, check=False)

for _each in (
    procedure(_cholesky, cholesky, upper=False, check=False),
    procedure(_cholesky_solve, cholesky_solve),
    procedure(_cholesky_inverse, cholesky_inverse),
    procedure(_lu_factor, lu_factor),
    procedure(_solve, solve),
    procedure(_solve_triangular, solve_triangular, upper=False, left=True, unit=False),
    procedure(_det, lambda a: _signed_pivots(a).prod(-1)),
    procedure(_slogdet, slogdet),
    procedure(_eigh, eigh, triangle="L"),
    procedure(_svd, svd, full=False),
    procedure(_svdvals, lambda a: svd(a, full=False, has_vectors=False)[1]),
    procedure(_geqrf, geqrf),
    procedure(_qr, qr, complete=False),
):
    backend.implements(_each.primitive)(_each)
