"""Convolution, attention and their gradients as graphs of cuDNN, whose heuristics pick an engine.

Only engines that are deterministic and as accurate as our own convolution are allowed. That rules
out Winograd, FFT, sums in 16 bits, and TF32 unless the program has asked for it.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow._cuda.runtime import libraries
from refflow.core.dispatch.backend import Kernel
from refflow.core.state import process
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops.rules.windows import Window

MOST_WORKSPACE_BYTES = 2**30
_TYPES = {"float32": "FLOAT", "float64": "DOUBLE", "float16": "HALF", "bfloat16": "BFLOAT16"}
_INACCURATE = "WINOGRAD", "FFT", "DOWN_CONVERT_INPUTS", "REDUCED_PRECISION_REDUCTION"
_ADD_BIAS = Pointwise("add_bias", ["y", "bias"], "y + bias")


class Cudnn(libraries.Library):
    title, module = "cuDNN", "cudnn"

    def read_version(self, api: Any) -> int:
        return int(api.backend_version())

    def create_handle(self) -> Any:
        return self.api.create_handle()

    def is_wanted(self) -> bool:
        # Scripts assign to the flag, so it lives in that module. If that is not imported, it is
        # unchanged.
        flags = sys.modules.get("refflow.backends.cudnn")
        return self.fault is None and (flags is None or bool(flags.enabled))


library = Cudnn()


class Graph(libraries.Plan):
    """A graph whose tensors are `metas`, results first. Their positions are their ids.

    `connect` takes cuDNN's graph and its operands, and returns its results.
    """

    def __init__(
        self,
        metas: Sequence[TensorMeta],
        results: int,
        connect: Callable[..., Sequence[Any]],
        barred: Sequence[str] = (),
    ) -> None:
        super().__init__()
        self.library, self.metas, self.results = library, metas, results
        self.connect, self.barred = connect, barred

    def describe(self, handle: Any) -> Any:
        """Returns cuDNN's graph, once cuDNN has found it consistent."""
        api, dtype = self.library.api, self.metas[0].dtype

        def type_of(dtype: dtypes.dtype) -> Any:
            return getattr(api.data_type, _TYPES[dtype.name])

        wide = type_of(dtypes.accumulator(dtype))
        graph = api.pygraph(
            io_data_type=type_of(dtype),
            intermediate_data_type=wide,
            compute_data_type=wide,
            handle=handle,
        )
        operands = [
            graph.tensor(list(x.shape), list(x.strides), type_of(x.dtype), uid=at)
            for at, x in enumerate(self.metas[self.results :], self.results + 1)
        ]
        for at, made in enumerate(self.connect(graph, *operands)):
            x = self.metas[at]
            made.set_output(True).set_dim(list(x.shape)).set_stride(list(x.strides))
            made.set_data_type(type_of(x.dtype)).set_uid(at + 1)
        graph.validate()
        return graph

    def prepare(self, pointers: list[int]) -> int:
        api = self.library.api
        self.graph = graph = self.describe(self.library.handle())
        graph.build_operation_graph()
        graph.create_execution_plans([api.heur_mode.A, api.heur_mode.FALLBACK])
        graph.deselect_numeric_notes([getattr(api.numerical_note, name) for name in self.barred])
        graph.deselect_workspace_greater_than(MOST_WORKSPACE_BYTES)
        graph.check_support()
        graph.build_plans()
        return int(graph.get_workspace_size())

    def execute(self, pointers: list[int], workspace: int) -> None:
        self.graph.execute(dict(enumerate(pointers, 1)), workspace, handle=self.library.handle())


class Direction(NamedTuple):
    """One of cuDNN's three operations of convolution."""

    operation: str
    order: str  # That of `x`, `w` and `y` in our kernel: the result, then the operands.
    operands: tuple[str, str]  # cuDNN's names for our operands.


FORWARD = Direction("conv_fprop", "yxw", ("image", "weight"))
TO_INPUT = Direction("conv_dgrad", "xyw", ("loss", "filter"))
TO_WEIGHT = Direction("conv_wgrad", "wxy", ("image", "loss"))

Maker = Callable[[Sequence[TensorMeta], Window, int], Kernel]


def preferred(
    direction: Direction, own: Maker, metas: Sequence[TensorMeta], window: Window, groups: int
) -> Kernel:
    """Returns a kernel that uses cuDNN where it can, and else `own`. A fourth tensor is a bias."""
    named = dict(zip(direction.order, metas[:3], strict=True))
    dtype, device = metas[0].dtype, metas[0].device
    rank, is_depthwise = len(window.kernel), groups > 1 and named["w"].shape[1] == 1
    orders = [order for order in _orders(rank) if all(x.is_dense_in(order) for x in metas[:3])]
    sizes = [*(each.numel for each in metas), *window.stride, *window.padding, *window.dilation]
    if (
        dtype.name not in _TYPES
        or is_depthwise
        or not orders
        or named["y"].numel * prod(named["w"].shape[1:]) < libraries.LEAST_PRODUCTS
        or max(sizes) > libraries.LARGEST_INT
        or not library.is_available()
    ):
        return own(metas, window, groups)
    is_last = orders[0][0] == 1
    uses_tf32 = dtype is dtypes.float32 and process.tf32.convolution
    is_dilated, count = max(window.dilation) > 1, min(groups, 2)

    def check() -> None:
        """It is dilated or grouped only if the call is, since engines differ in what they take."""
        dilation = (1 + is_dilated, 1, 1)[:rank]
        sliding = Window((3, 2, 2)[:rank], (2, 1, 1)[:rank], (1, 0, 1)[:rank], dilation)
        size = (7, 5, 3)[:rank]
        shapes = {
            "x": (2, 8 * count, *size),
            "w": (16 * count, 8, *sliding.kernel),
            "y": (2, 16 * count, *sliding.output(size)),
        }
        small = [dense(shapes[name], dtype, device, orders[0]) for name in direction.order]
        small += [dense(shapes["w"][:1], dtype, device) for _ in metas[3:]]
        operands = libraries.whole_numbers(small[1:], 1 if uses_tf32 or dtype.itemsize == 2 else 13)
        theirs = convolution(direction, small, sliding, is_last, uses_tf32)
        libraries.compare(own(small, sliding, count), theirs, small[:1], operands)

    theirs = convolution(direction, metas, window, is_last, uses_tf32)
    kind = direction, dtype, rank, is_last, is_dilated, count, len(metas), uses_tf32
    return library.before(lambda: own(metas, window, groups), theirs, kind, check)


def _orders(rank: int) -> list[Shape]:
    """Returns the dim orders of NCHW and of NHWC, innermost first."""
    spatial = range(rank + 1, 1, -1)
    return [(*spatial, 1, 0), (1, *spatial, 0)]


def convolution(
    direction: Direction,
    metas: Sequence[TensorMeta],
    window: Window,
    is_channels_last: bool,
    uses_tf32: bool,
) -> Kernel:
    """cuDNN needs two spatial dims or more, and dense strides even in dims of size 1."""
    dtype, more = metas[0].dtype, max(2 - len(window.kernel), 0)
    order = _orders(len(window.kernel) + more)[is_channels_last]
    shapes = [(*x.shape[:2], *[1] * more, *x.shape[2:]) for x in metas[:3]]
    shapes += [(1, *bias.shape, *[1] * (len(order) - 2)) for bias in metas[3:]]
    tensors = [dense(shape, dtype, order=order) for shape in shapes]
    geometry = {
        "padding": [*[0] * more, *window.padding],
        "stride": [*[1] * more, *window.stride],
        "dilation": [*[1] * more, *window.dilation],
    }
    barred = [*_INACCURATE, "NONDETERMINISTIC"]
    barred += ["TENSOR_CORE"] * (dtype is dtypes.float32 and not uses_tf32)

    def connect(graph: Any, *operands: Any) -> list[Any]:
        named = dict(zip(direction.operands, operands, strict=False))
        made = getattr(graph, direction.operation)(**named, **geometry)
        if len(operands) == 2:
            return [made]
        made.set_dim(list(tensors[0].shape)).set_stride(list(tensors[0].strides))
        return [graph.bias(input=made, bias=operands[2])]

    plain = Graph(tensors[:3], 1, connect, barred)
    if len(metas) == 3:
        return plain
    y, bias, ones = metas[0], metas[3], (1,) * len(window.kernel)
    add = _ADD_BIAS(y, y, bias.restrided((*bias.shape, *ones), (*bias.strides, *ones)))
    assert add
    # The engines that add the bias before they round need the channels last.
    fused = [Graph(tensors, 1, connect, barred)] if is_channels_last and bias.is_contiguous else []

    def with_bias(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> None:
        for graph in fused[:]:
            try:
                graph(y, x, weight, bias)
            except libraries.Declined:
                fused.clear()
            else:
                return
        plain(y, x, weight)
        add(y, y, bias)

    return with_bias
