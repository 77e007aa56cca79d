"""Plans for attention and the recurrent layers: csrc/kernels/attention.c and recurrences.c."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refflow._fast.loops import Unsupported
from refflow._fast.native import new_plan
from refflow._fast.staging import as_float32, contiguous, staged
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.ops.rules.layouts import broadcast_strides

_HEAD_DIMS = 4  # two that number the heads, then rows and columns


def attention(
    result: Layout, *operands: Layout | None, scale: float, is_causal: bool, like_query: bool
) -> Kernel:
    return _attention("attention", [], result, operands, scale, is_causal)


def attention_backward(*layouts: Layout, scale: float, is_causal: bool) -> Kernel:
    return _attention("attention_gradients", layouts[:3], layouts[3], layouts[4:], scale, is_causal)


def _attention(
    kernel: str,
    gradients: Sequence[Layout],
    result: Layout,
    operands: Sequence[Layout | None],
    scale: float,
    is_causal: bool,
) -> Kernel:
    """`result` stands for its gradient too. The operands are query, key, value and mask."""
    given = [*gradients, result, *filter(None, operands)]
    wanted = [each if each.dtype is dtypes.bool else as_float32(each) for each in given]
    result, query, key, value, *mask = wanted[len(gradients) :]
    heads = (1, 1, *result.shape[:-2])[-2:]
    if result.ndim > _HEAD_DIMS or any(each.shape[:-2] != result.shape[:-2] for each in gradients):
        raise Unsupported

    def strides(layout: Layout, matrix: Sequence[int] = ()) -> Sequence[int]:
        return broadcast_strides(layout, (*heads, *(matrix or layout.shape[-2:])))

    queries, keys = query.shape[-2], key.shape[-2]
    plan = new_plan(
        "AttentionPlan",
        kernel,
        outer=heads[0],
        inner=heads[1],
        queries=queries,
        keys=keys,
        width=query.shape[-1],
        value_width=value.shape[-1],
        scale=scale,
        causal=is_causal,
        mask_itemsize=mask[0].dtype.itemsize if mask else 0,
        result=strides(result),
        query=strides(query),
        key=strides(key),
        value=strides(value),
        mask=strides(mask[0], (queries, keys)) if mask else (),
        gradients=[strides(each) for each in wanted[: len(gradients)]],
    )
    return staged(plan, given, wanted, results=len(gradients) or 1)


def scan(kernel: str, results: int) -> Callable[..., Kernel]:
    """For a primitive of ops/nn/recurrences.py. An LSTM with a projection has no kernel."""

    def make(*layouts: Layout | None, relu: bool = False) -> Kernel:
        given = [each for each in layouts if each is not None]
        has_last = layouts[-1] is not None
        if kernel.startswith("lstm") and has_last:
            raise Unsupported
        has_bias = kernel == "gru_scan" and has_last
        steps, batch, _ = given[0].shape
        width = given[-1 - has_bias].shape[1]  # of the weight
        fields = {"steps": steps, "batch": batch, "width": width, "has_bias": has_bias}
        plan = new_plan("RecurrencePlan", kernel, relu=relu, **fields)
        return staged(plan, given, [contiguous(as_float32(each)) for each in given], results)

    return make
