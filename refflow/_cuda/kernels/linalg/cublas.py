"""Matrix products through cuBLAS.

cuBLAS is column-major, so it sees a row-major matrix as its transpose. `a @ b` is therefore
requested as `bᵀ aᵀ`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_longlong, c_void_p
from math import prod
from typing import NamedTuple

from refflow._cuda.kernels.templates.contraction import RESULT, A, B, Contraction, dim
from refflow._cuda.kernels.templates.copies import copy_kernel
from refflow._cuda.kernels.templates.loop_nests import Loop
from refflow._cuda.runtime import libraries
from refflow._cuda.runtime.launch import addresses
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense

STATUS_NOT_SUPPORTED = 15
MATH_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
GEMM_DEFAULT = -1
COMPUTE_32F, COMPUTE_32F_PEDANTIC, COMPUTE_64F = 68, 69, 70
# The `cudaDataType` and the `cublasComputeType_t`. Pedantic rules out TF32 and any emulation.
_TYPES = {
    dtypes.float16: (2, COMPUTE_32F),
    dtypes.bfloat16: (14, COMPUTE_32F),
    dtypes.float32: (0, COMPUTE_32F_PEDANTIC),
    dtypes.float64: (1, COMPUTE_64F),
}


class Cublas(libraries.Library):
    name, title, create, set_stream = "cublas", "cuBLAS", "cublasCreate_v2", "cublasSetStream_v2"

    def means_unsupported(self, status: int) -> bool:
        return status == STATUS_NOT_SUPPORTED

    def prepare(self, handle: c_void_p) -> None:
        self.call("cublasSetMathMode", handle, MATH_DISALLOW_REDUCED_PRECISION_REDUCTION)


library = Cublas()


class _Matrix(NamedTuple):
    is_column_major: bool  # If so, it must be transposed. `CUBLAS_OP_T` is 1.
    leading: int
    batch_stride: int


class _Gemm(NamedTuple):
    batches: int
    rows: int
    columns: int
    terms: int
    result: _Matrix
    a: _Matrix
    b: _Matrix


def preferred(
    own: Callable[..., Kernel],
    describe: Callable[..., Contraction],
    result: TensorMeta,
    a: TensorMeta,
    b: TensorMeta,
    bias: TensorMeta | None,
) -> Kernel:
    """Returns a kernel that uses cuBLAS where it can, and else `own`.

    Both functions take the metadata of the four tensors.
    """
    metas = result, a, b, bias
    gemm = _as_gemm(describe(*metas)) if result.dtype in _TYPES else None
    if not gemm or prod(gemm[:4]) < libraries.LEAST_PRODUCTS or not library.functions:
        return own(*metas)

    def check() -> None:
        small = [
            dense(shape, result.dtype, result.device, (1, 2, 0) if like.is_column_major else None)
            for shape, like in zip([(2, 24, 40), (2, 24, 32), (2, 32, 40)], gemm[4:], strict=True)
        ]
        its_bias = bias and dense((40,), result.dtype, result.device)
        its_gemm = _as_gemm(describe(*small, its_bias))
        assert its_gemm is not None
        theirs = _kernel(its_gemm, small[0], its_bias)
        libraries.compare(own(*small, its_bias), theirs, small[0], *small[1:], its_bias)

    kind = result.dtype, gemm.a.is_column_major, gemm.b.is_column_major, bias is None
    return library.before(own(*metas), _kernel(gemm, result, bias), kind, check)


def _as_gemm(work: Contraction) -> _Gemm | None:
    axes: Sequence[Sequence[Loop]] = work.simplified()[:4]
    if any(len(axis) > 1 for axis in axes):
        return None
    batch, rows, columns, terms = (axis[0] if axis else dim(1) for axis in axes)

    def matrix(role: int, down: Loop, across: Loop) -> _Matrix | None:
        for is_column_major, (inner, outer) in enumerate([(across, down), (down, across)]):
            leading = outer.strides[role] if outer.size > 1 else inner.size
            is_dense = inner.size == 1 or inner.strides[role] == 1
            if is_dense and inner.size <= leading <= libraries.LARGEST_INT:
                return _Matrix(bool(is_column_major), leading, batch.strides[role])
        return None

    result, a, b = matrix(RESULT, rows, columns), matrix(A, rows, terms), matrix(B, terms, columns)
    if (
        not (result and a and b)
        or result.is_column_major
        or max(work.counts) > libraries.LARGEST_INT
    ):
        return None
    return _Gemm(batch.size, rows.size, columns.size, terms.size, result, a, b)


def _kernel(gemm: _Gemm, result: TensorMeta, bias: TensorMeta | None) -> Kernel:
    """Returns a kernel that first copies the bias to the result, so the sum is rounded
    only once.
    """
    element, compute = _TYPES[result.dtype]
    alpha, beta = libraries.scalars(result.dtype, 1, bias is not None)
    start = bias and copy_kernel(result, bias)
    of_result, of_a, of_b = (
        (element, each.leading, c_longlong(each.batch_stride)) for each in gemm[4:]
    )
    head = gemm.b.is_column_major, gemm.a.is_column_major, gemm.columns, gemm.rows, gemm.terms

    def kernel(result: Tensor, a: Tensor, b: Tensor, *bias: Tensor) -> None:
        if start:
            start(result, *bias)
        with addresses((result, a, b), written=(0,)) as found:
            at_result, at_a, at_b = map(c_void_p, found)
            library.call(
                "cublasGemmStridedBatchedEx",
                library.handle(),
                *head,
                *(alpha, at_b, *of_b, at_a, *of_a),
                *(beta, at_result, *of_result),
                *(gemm.batches, compute, GEMM_DEFAULT),
            )

    return kernel
