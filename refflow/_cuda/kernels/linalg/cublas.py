"""Matrix products through cuBLASLt, which adds a bias before it rounds.

cuBLAS is column-major, so it sees a row-major matrix as its transpose. `a @ b` is therefore
requested as `bᵀ aᵀ`.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from refflow._cuda.kernels.templates.contraction import RESULT, A, B, Contraction, dim
from refflow._cuda.kernels.templates.elements import copier
from refflow._cuda.kernels.templates.loop_nests import Loop
from refflow._cuda.runtime import driver, libraries
from refflow._cuda.runtime.launch import scratch
from refflow._cuda.runtime.source import PACK_BYTES
from refflow.core.dispatch.backend import Kernel
from refflow.core.state import process
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense

WORKSPACE_BYTES = 32 << 20  # NVIDIA recommends so much for Hopper's kernels.
# `cudaDataType` and `cublasComputeType_t`.
DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_32F_FAST_TF32 = 68, 70, 77


class Cublas(libraries.Library):
    title, module = "cuBLAS", "nvmath.bindings.cublasLt"

    def set_stream(self, handle: Any, stream: int) -> None:
        """Each call is given its stream."""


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
    given, dtype = (result, a, b, bias), result.dtype
    is_large = result.numel * a.shape[-1] >= libraries.LEAST_PRODUCTS
    if dtype not in DATA_TYPES or not is_large or not library.is_available():
        return own(*given)
    # An operand with strides that cuBLAS cannot take, such as heads of a transpose, is copied.
    batch = result.shape[:-2]
    choices = [(x, dense(batch + x.shape[-2:], dtype, result.device)) for x in (a, b)]
    its_bias = bias if not bias or bias.is_contiguous else dense(bias.shape, dtype, result.device)
    for its_a, its_b in itertools.product(*choices):
        if gemm := _as_gemm(describe(result, its_a, its_b, its_bias)):
            break
    else:
        return own(*given)
    uses_tf32 = dtype is dtypes.float32 and process.tf32.matmul

    def check() -> None:
        small = [
            dense(shape, dtype, result.device, (1, 2, 0) if like.is_column_major else None)
            for shape, like in zip([(2, 24, 40), (2, 24, 32), (2, 32, 40)], gemm[4:], strict=True)
        ]
        if gemm.batches == 1:
            small = [x.restrided(x.shape[1:], x.strides[1:]) for x in small]
        small_bias = bias and dense((40,), dtype, result.device)
        small_gemm = _as_gemm(describe(*small, small_bias))
        assert small_gemm is not None
        bits = 1 if uses_tf32 or dtype.itemsize == 2 else 13
        operands = libraries.whole_numbers([*small[1:], *filter(None, [small_bias])], bits)
        theirs = Matmul(small_gemm, dtype, bias is not None, uses_tf32)
        libraries.compare(own(*small, small_bias), theirs, small[:1], operands)

    plan = cache(partial(Matmul, gemm, dtype, bias is not None, uses_tf32))

    def multiply(*tensors: Tensor) -> None:
        """The best algorithms need aligned addresses, so each alignment has a plan of its own."""
        plan(math.gcd(PACK_BYTES, *[x._offset for x in tensors]))(*tensors)

    theirs = _staging(multiply, [a, b, bias], [its_a, its_b, its_bias])
    layouts = [each.is_column_major for each in (gemm.a, gemm.b)]
    kind = dtype, *layouts, gemm.batches == 1, bias is None, uses_tf32
    return library.before(lambda: own(*given), theirs, kind, check)


def _staging(kernel: Kernel, given: Sequence[Any], wanted: Sequence[Any]) -> Kernel:
    """Returns a kernel that first copies each operand whose metadata is not the wanted one."""
    stages = [
        (at, scratch(other), copier(other, x))
        for at, (x, other) in enumerate(zip(given, wanted, strict=True), 1)
        if x is not other
    ]

    def staged(*given: Tensor) -> None:
        tensors = list(given)
        for at, new, copy in stages:
            tensors[at] = new()
            copy(tensors[at], given[at])
        kernel(*tensors)

    return staged if stages else kernel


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


class Matmul(libraries.Plan):
    """A product by the algorithm that cuBLASLt's heuristics put first."""

    def __init__(
        self,
        gemm: _Gemm,
        dtype: dtypes.dtype,
        has_bias: bool,
        uses_tf32: bool,
        alignment: int = PACK_BYTES,
    ) -> None:
        super().__init__()
        self.alignment = alignment
        self.library, self.gemm, self.dtype, self.has_bias = library, gemm, dtype, has_bias
        is_double = dtype is dtypes.float64
        self.compute = COMPUTE_64F if is_double else COMPUTE_32F
        self.compute = COMPUTE_32F_FAST_TF32 if uses_tf32 else self.compute
        self.factors = ((ctypes.c_double if is_double else ctypes.c_float) * 2)(1, 0)

    def describe(self, pointers: list[int]) -> int:
        """Makes the descriptors, which needs no GPU. Returns that of our preferences."""
        api, gemm = self.library.api, self.gemm
        self.operation = self._new(
            "matmul_desc", self.compute, DATA_TYPES[dtypes.accumulator(self.dtype)]
        )
        self._set(
            "matmul_desc",
            self.operation,
            TRANSA=gemm.b.is_column_major,
            TRANSB=gemm.a.is_column_major,
        )
        if self.has_bias:
            self._set(
                "matmul_desc", self.operation, EPILOGUE=api.Epilogue.BIAS, BIAS_POINTER=pointers[3]
            )
        self.layouts = [
            self._layout(gemm.b, gemm.terms, gemm.columns),
            self._layout(gemm.a, gemm.rows, gemm.terms),
            self._layout(gemm.result, gemm.rows, gemm.columns),
        ]
        preference = self._new("matmul_preference")
        self._set(
            "matmul_preference",
            preference,
            MAX_WORKSPACE_BYTES=WORKSPACE_BYTES,
            # The other schemes add up the parts of a sum in the result's own precision.
            REDUCTION_SCHEME_MASK=api.ReductionScheme.COMPUTE_TYPE,
            **{f"MIN_ALIGNMENT_{name}_BYTES": self.alignment for name in "ABCD"},
        )
        return preference

    def prepare(self, pointers: list[int]) -> int:
        api, preference = self.library.api, self.describe(pointers)
        self.found, count = api.MatmulHeuristicResult(1), ctypes.c_int()
        api.matmul_algo_get_heuristic(
            self.library.handle(),
            self.operation,
            *(*self.layouts, self.layouts[2], preference),
            *(1, self.found.ptr, ctypes.addressof(count)),
        )
        if not count.value:
            raise libraries.Declined(f"it has no algorithm for {self.gemm}")
        self.workspace_bytes = int(self.found.workspace_size)
        return self.workspace_bytes

    def execute(self, pointers: list[int], workspace: int) -> None:
        (result, a, b, *bias), (of_b, of_a, of_result) = pointers, self.layouts
        if bias:
            self._set("matmul_desc", self.operation, BIAS_POINTER=bias[0])
        alpha = ctypes.addressof(self.factors)
        beta = alpha + ctypes.sizeof(self.factors) // 2
        self.library.api.matmul(
            self.library.handle(),
            self.operation,
            *(alpha, b, of_b, a, of_a),
            *(beta, result, of_result, result, of_result),
            self.found.ptr,  # A heuristic's result starts with its algorithm.
            *(workspace, self.workspace_bytes, driver.gpu().stream),
        )

    def _layout(self, matrix: _Matrix, rows: int, columns: int) -> int:
        sizes = (rows, columns) if matrix.is_column_major else (columns, rows)
        layout = self._new("matrix_layout", DATA_TYPES[self.dtype], *sizes, matrix.leading)
        if self.gemm.batches > 1:
            batches = {
                "BATCH_COUNT": self.gemm.batches,
                "STRIDED_BATCH_OFFSET": matrix.batch_stride,
            }
            self._set("matrix_layout", layout, **batches)
        return layout

    def _new(self, kind: str, *arguments: int) -> int:
        api = self.library.api
        made: int = getattr(api, f"{kind}_create")(*arguments)
        weakref.finalize(self, getattr(api, f"{kind}_destroy"), made).atexit = False
        return made

    def _set(self, kind: str, descriptor: int, **values: int) -> None:
        api = self.library.api
        names = getattr(api, f"{kind.title().replace('_', '')}Attribute")
        for name, value in values.items():
            field = (ctypes.c_int64 if name in _WIDE_ATTRIBUTES else ctypes.c_int32)(value)
            place = ctypes.addressof(field), ctypes.sizeof(field)
            getattr(api, f"{kind}_set_attribute")(descriptor, getattr(names, name), *place)


_WIDE_ATTRIBUTES = "BIAS_POINTER", "STRIDED_BATCH_OFFSET", "MAX_WORKSPACE_BYTES"
