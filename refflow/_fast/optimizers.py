"""Plans for the optimizers' steps: csrc/kernels/optimizers.c."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from refflow._fast import loops
from refflow._fast.allocator import allocator
from refflow._fast.loops import Unsupported
from refflow._fast.native import ffi, kernel_of, new_plan
from refflow._fast.pointwise import copy_kernel
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, dense
from refflow.core.tensor import Tensor


def step(
    name: str,
    result: Layout,
    numbers: Layout,
    parameters: Sequence[Layout],
    grads: Sequence[Layout],
    *buffers: Sequence[Layout],
    nesterov: bool = False,
) -> Kernel:
    """Runs the rule `name` of optimizer_rules.h."""
    dtype, lists = result.dtype, [parameters, grads, *filter(None, buffers)]
    wide = dtypes.accumulator(dtype)
    if numbers != dense(numbers.shape, dtypes.float64):
        raise Unsupported
    ends = ffi.new("int64_t[]", list(accumulate(each.numel for each in parameters)))
    plan = new_plan(
        "OptimizerPlan",
        "optimizer_step",
        rule=loops.export(name, wide).address,
        widen=ffi.NULL if wide is dtype else loops.converter(dtype, wide),
        narrow=ffi.NULL if wide is dtype else loops.converter(wide, dtype),
        tensors=len(parameters),
        itemsize=dtype.itemsize,
        ends=ends,
        has_buffer=[bool(each) for each in buffers],
        nesterov=nesterov,
    )
    kernel = kernel_of(plan, 2 + len(lists) * len(parameters))
    vars(kernel)["ends"] = ends  # the plan does not keep it alive
    return _in_one_order(kernel, lists, dtype)


def _in_one_order(kernel: Kernel, lists: Sequence[Sequence[Layout]], dtype: dtypes.dtype) -> Kernel:
    """The kernel needs each gradient and buffer to lie as its parameter does, and without gaps."""
    parameters, strays = lists[0], []
    for kind, layouts in enumerate(lists):
        for at, (parameter, have) in enumerate(zip(parameters, layouts, strict=True)):
            order, is_written = parameter.memory_order, kind != 1
            if have.shape != parameter.shape or have.dtype is not dtype:
                raise Unsupported
            if not have.is_dense_in(order):
                want = dense(have.shape, dtype, order=order)
                copies = copy_kernel(want, have), copy_kernel(have, want) if is_written else None
                strays.append((2 + kind * len(parameters) + at, allocator(want), *copies))
    if not strays:
        return kernel

    def run(*tensors: Tensor) -> None:
        stand_ins = list(tensors)
        for at, allocate, copy_in, _ in strays:
            stand_ins[at] = allocate()
            copy_in(stand_ins[at], tensors[at])
        kernel(*stand_ins)
        for at, _, _, copy_out in strays:
            if copy_out:
                copy_out(tensors[at], stand_ins[at])

    return run
