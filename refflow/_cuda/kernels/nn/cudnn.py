"""Convolution and its gradients through cuDNN's descriptor API, which versions 8 and 9 have.

Only its GEMM algorithms are used. They are deterministic and as accurate as our own kernels, which
its Winograd and FFT algorithms are not.
"""

from __future__ import annotations

import ctypes
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_void_p
from math import prod
from typing import Any, NamedTuple

from refflow._cuda.kernels.templates.copies import copy_kernel
from refflow._cuda.runtime import libraries
from refflow._cuda.runtime.launch import addresses, scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.core.tensor.tensor import wrap
from refflow.ops.rules.windows import Window

CROSS_CORRELATION = 1
TENSOR_OP_MATH, FMA_MATH = 1, 3  # FMA_MATH rules out TF32.
GEMM_ALGORITHM = 1  # IMPLICIT_PRECOMP_GEMM for the forward pass, and ALGO_1 for both gradients.
ALIGNMENT = 16
MOST_WORKSPACE_BYTES = 2**30
_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 9}


class Cudnn(libraries.Library):
    name, title, create, set_stream = "cudnn", "cuDNN", "cudnnCreate", "cudnnSetStream"

    def is_wanted(self) -> bool:
        # Scripts assign to the flag, so it lives in that module. If that is not imported, it is
        # unchanged.
        flags = sys.modules.get("refflow.backends.cudnn")
        return not self.has_failed and (flags is None or bool(flags.enabled))

    def means_unsupported(self, status: int) -> bool:
        return status == 9 or status // 1000 == 3  # The codes of versions 8 and 9.

    def version(self) -> int | None:
        if not self.functions or self.has_failed:
            return None
        self.functions.cudnnGetVersion.restype = c_size_t
        return int(self.functions.cudnnGetVersion())


library = Cudnn()


class Direction(NamedTuple):
    """One of cuDNN's three functions."""

    name: str
    ours: str  # The order of `x`, `w` and `y` in our kernel: the result, then the operands.
    theirs: str  # Their order in cuDNN's function: the operands, then the result.


FORWARD = Direction("ConvolutionForward", "yxw", "xwy")
TO_INPUT = Direction("ConvolutionBackwardData", "xyw", "wyx")
TO_WEIGHT = Direction("ConvolutionBackwardFilter", "wxy", "xyw")

Maker = Callable[[Sequence[TensorMeta], Window, int], Kernel]


def preferred(
    direction: Direction, own: Maker, metas: Sequence[TensorMeta], window: Window, groups: int
) -> Kernel:
    """Returns a kernel that uses cuDNN where it can, and else `own`. A fourth tensor is a bias."""
    named = dict(zip(direction.ours, metas[:3], strict=True))
    dtype, device = metas[0].dtype, metas[0].device
    rank, is_depthwise = len(window.kernel), groups > 1 and named["w"].shape[1] == 1
    orders = [order for order in _orders(rank) if all(x.is_dense_in(order) for x in metas[:3])]
    sizes = [*(each.numel for each in metas), *window.stride, *window.padding, *window.dilation]
    if (
        dtype not in _TYPES
        or is_depthwise
        or not orders
        or named["y"].numel * prod(named["w"].shape[1:]) < libraries.LEAST_PRODUCTS
        or max(sizes) > libraries.LARGEST_INT
        or not library.functions
    ):
        return own(metas, window, groups)
    is_channels_last = orders[0][0] == 1

    def check() -> None:
        sliding = Window((3, 2, 2)[:rank], (2, 1, 1)[:rank], (1, 0, 1)[:rank], (1, 2, 1)[:rank])
        size, count = (7, 5, 3)[:rank], min(groups, 2)
        shapes = {
            "x": (2, 8 * count, *size),
            "w": (16 * count, 8, *sliding.kernel),
            "y": (2, 16 * count, *sliding.output(size)),
        }
        small = [dense(shapes[name], dtype, device, orders[0]) for name in direction.ours]
        small += [dense(shapes["w"][:1], dtype, device) for _ in metas[3:]]
        theirs = _Call(direction, small, sliding, count, is_channels_last)
        libraries.compare(own(small, sliding, count), theirs, *small)

    theirs = _Call(direction, metas, window, groups, is_channels_last)
    kind = direction, dtype, rank, is_channels_last, groups > 1, len(metas)
    return library.before(own(metas, window, groups), theirs, kind, check)


def _orders(rank: int) -> list[Shape]:
    """Returns the dim orders of NCHW and of NHWC, innermost first."""
    spatial = range(rank + 1, 1, -1)
    return [(*spatial, 1, 0), (1, *spatial, 0)]


def _ints(values: Sequence[int]) -> Any:
    return (ctypes.c_int * len(values))(*values)


class _Call:
    """A cuDNN kernel, whose descriptors are created when it first runs."""

    def __init__(
        self,
        direction: Direction,
        metas: Sequence[TensorMeta],
        window: Window,
        groups: int,
        is_channels_last: bool,
    ) -> None:
        self.direction, self.metas, self.window, self.groups = direction, metas, window, groups
        self.is_channels_last = is_channels_last
        self.order = [direction.ours.index(name) for name in direction.theirs]
        self.descriptors: list[c_void_p] = []
        result, self.start = metas[0], None
        for bias in metas[3:]:  # The bias is copied first, so that the sum is rounded only once.
            ones = (1,) * len(window.kernel)
            self.spread = bias.restrided((*bias.shape, *ones), (*bias.strides, *ones))
            self.start = copy_kernel(result, self.spread)
        self.alpha, self.beta = libraries.scalars(result.dtype, 1, self.start is not None)

    def __call__(self, *tensors: Tensor) -> None:
        if not self.descriptors:
            with addresses(tensors[:1], written=()):
                self._describe()
        if self.start:
            self.start(tensors[0], wrap(tensors[3]._storage, tensors[3]._offset, self.spread))
        first, second, convolution, result = self.descriptors
        used = (*tensors[:3], self.new_workspace())
        with addresses(used, written=(0, 3)) as found:
            if any(address % ALIGNMENT for address in found):
                raise libraries.Misaligned
            at_first, at_second, at_result = (c_void_p(found[i]) for i in self.order)
            library.call(
                f"cudnn{self.direction.name}",
                library.handle(),
                *(self.alpha, first, at_first, second, at_second),
                *(convolution, GEMM_ALGORITHM, c_void_p(found[3]), self.workspace_bytes),
                *(self.beta, result, at_result),
            )

    def _describe(self) -> None:
        first, second, result = map(self._tensor, self.order)
        descriptors = [first, second, self._convolution(), result]
        nbytes = self.workspace_bytes = c_size_t()
        query = f"cudnnGet{self.direction.name}WorkspaceSize"
        library.call(query, library.handle(), *descriptors, GEMM_ALGORITHM, byref(nbytes))
        if nbytes.value > MOST_WORKSPACE_BYTES:
            raise libraries.Declined
        self.new_workspace = scratch(
            dense((max(nbytes.value, 1),), dtypes.uint8, self.metas[0].device)
        )
        self.descriptors = descriptors

    def _new(self, kind: str) -> c_void_p:
        library.call(f"cudnnCreate{kind}Descriptor", byref(descriptor := c_void_p()))
        weakref.finalize(self, _destroy, library, kind, descriptor).atexit = False
        return descriptor

    def _tensor(self, position: int) -> c_void_p:
        """Describes a tensor. cuDNN needs two spatial dims or more, and dense strides
        for size 1.
        """
        meta = self.metas[position]
        shape = (*meta.shape[:2], *_at_least_two(meta.shape[2:], 1))
        element, dims = _TYPES[meta.dtype], (len(shape), _ints(shape))
        if self.direction.ours[position] == "w":
            made = self._new("Filter")
            library.call("cudnnSetFilterNdDescriptor", made, element, self.is_channels_last, *dims)
            return made
        made, order = self._new("Tensor"), _orders(len(shape) - 2)[self.is_channels_last]
        strides = _ints(dense(shape, meta.dtype, order=order).strides)
        library.call("cudnnSetTensorNdDescriptor", made, element, *dims, strides)
        return made

    def _convolution(self) -> c_void_p:
        made, window, dtype = self._new("Convolution"), self.window, self.metas[0].dtype
        padding = _at_least_two(window.padding, 0)
        steps = [_ints(_at_least_two(each, 1)) for each in (window.stride, window.dilation)]
        sums = _TYPES[dtypes.accumulator(dtype)]
        geometry = len(padding), _ints(padding), *steps
        library.call("cudnnSetConvolutionNdDescriptor", made, *geometry, CROSS_CORRELATION, sums)
        library.call("cudnnSetConvolutionGroupCount", made, self.groups)
        math = TENSOR_OP_MATH if dtype.itemsize == 2 else FMA_MATH
        library.call("cudnnSetConvolutionMathType", made, math)
        return made


def _at_least_two(values: Shape, filler: int) -> Shape:
    return (filler, *values) if len(values) == 1 else values


def _destroy(owner: Cudnn, kind: str, descriptor: c_void_p) -> None:
    with suppress(libraries.LibraryError, libraries.Declined):
        owner.call(f"cudnnDestroy{kind}Descriptor", descriptor)
