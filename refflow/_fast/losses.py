"""Plans for the loss of one class among several: csrc/kernels/class_loss.c."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow._fast.native import DeclinedError, lib, new_plan
from refflow._fast.staging import as_float32, contiguous, staged
from refflow.core import arrays
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, dense
from refflow.core.tensor import Tensor
from refflow.ops.gathering import check_bounds

_REDUCTIONS = {"none": lib.REDUCE_NONE, "sum": lib.REDUCE_SUM, "mean": lib.REDUCE_MEAN}


def nll(
    loss: Layout, logs: Layout, target: Layout, weight: Layout | None, **options: Any
) -> Kernel:
    scores = as_float32(logs)
    wanted = [contiguous(as_float32(loss)), scores]
    return _kernel("class_loss", [loss, logs], wanted, scores, target, weight, **options)


def nll_backward(
    result: Layout, grad: Layout, target: Layout, weight: Layout | None, width: int, **options: Any
) -> Kernel:
    scores = contiguous(as_float32(result))
    slopes = dense(target.shape if options["reduction"] == "none" else (), as_float32(grad).dtype)
    wanted = [scores, slopes]
    return _kernel("class_loss_gradient", [result, grad], wanted, scores, target, weight, **options)


def _kernel(
    name: str,
    given: Sequence[Layout],
    wanted: Sequence[Layout],
    scores: Layout,
    target: Layout,
    weight: Layout | None,
    *,
    ignore_index: int,
    reduction: str,
) -> Kernel:
    samples, classes = scores.shape
    plan = new_plan(
        "ClassLossPlan",
        name,
        samples=samples,
        classes=classes,
        ignored=ignore_index,
        scores=scores.strides,
        reduction=_REDUCTIONS[reduction],
        has_weight=weight is not None,
    )
    weights = [] if weight is None else [weight]
    wanted = [*wanted, contiguous(target), *(contiguous(as_float32(each)) for each in weights)]
    kernel = staged(plan, [*given, target, *weights], wanted)

    def run(*tensors: Tensor) -> None:
        try:
            kernel(*tensors)
        except DeclinedError:
            targets = arrays.read(tensors[2])
            check_bounds(targets[targets != ignore_index], 1, classes, wraps=False)
            raise

    return run
