"""Kernels for the losses of classes, from `losses.cuh` and `rows.cu` in `cuda_src/nn/`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import Body, Elements, any_complex
from refflow._cuda.kernels.templates.reduction import Fold
from refflow._cuda.kernels.templates.rows import along_rows, present
from refflow._cuda.kernels.templates.teams import Teams
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.ops.nn.losses import classification

_TOTALS = {
    "sum": Fold("nll_sum", "x", "0", "result = a"),
    "mean": Fold("nll_mean", "pair(x, share)", "{}", "result = a.first / a.second"),
}
_SLOPE = Fold("nll_slope", "x", "0", "result = *grad / a")


def _bad_target(classes: int) -> tuple[type[Exception], str]:
    return IndexError, f"nll_loss: target {{value}} is out of bounds for {classes} classes"


class Samples:
    """What the loss kernels share: their last arrays are the target and any weights."""

    def __init__(
        self, target: TensorMeta, weight: TensorMeta | None, classes: int, ignored: int
    ) -> None:
        self.target, self.weights = target, [weight] if weight else []
        self.fields = classes, ignored, loops.steps(weight)[-1] if weight and weight.ndim else 0
        self.failure = _bad_target(classes)

    def launch(
        self,
        name: str,
        types: Sequence[TensorMeta],
        arrays: Sequence[tuple[TensorMeta, Shape]],
        width: Shape = (),
        fields: Shape = (),
        **options: Any,
    ) -> Kernel:
        """Launches a thread for each sample, or with `width` for each class of each sample."""
        parameters = [*(each.dtype.name for each in types), len(self.weights)]
        body = Body("nn/losses", name, parameters, loops.words(*self.fields, *fields))
        across = (0,) * len(width)
        metas = [*(meta for meta, _ in arrays), self.target, *self.weights]
        columns = [*(column for _, column in arrays), (*loops.steps(self.target), *across)]
        columns += [(0, *across)] * len(self.weights) + [(0, 1)] * len(width)
        shape = (*self.target.shape, *width)
        return Elements(body, shape, metas, columns, failure=self.failure, **options).kernel()


@backend.implements(classification._nll)
def nll(
    result: TensorMeta,
    logs: TensorMeta,
    target: TensorMeta,
    weight: TensorMeta | None,
    *,
    ignore_index: int,
    reduction: str,
) -> Kernel | None:
    if not logs.dtype.is_floating_point:
        return None
    wide = dense(target.shape, dtypes.accumulator(logs.dtype), result.device)
    each = result if reduction == "none" else wide
    row, column = loops.steps(logs)
    arrays = [(each, loops.steps(each)), (wide, loops.steps(wide)), (logs, (row,))]
    samples = Samples(target, weight, logs.shape[1], ignore_index)
    pick = samples.launch("Nll", [each, logs], arrays, fields=(column,), results=2)
    new_wide = scratch(wide)
    if reduction == "none":
        return lambda result, *operands: pick(result, new_wide(), *operands)
    reduce = _TOTALS[reduction].reducing(Teams({"result": result, "x": wide, "share": wide}, [0]))

    def kernel(result: Tensor, *operands: Tensor) -> None:
        each, shares = new_wide(), new_wide()
        pick(each, shares, *operands)
        reduce(result, each, shares)

    return kernel


@backend.implements(classification._nll_backward)
def nll_backward(
    result: TensorMeta,
    grad: TensorMeta,
    target: TensorMeta,
    weight: TensorMeta | None,
    *,
    width: int,
    ignore_index: int,
    reduction: str,
) -> Kernel | None:
    if any_complex(grad):
        return None
    samples = Samples(target, weight, width, ignore_index)
    wide = dense(target.shape, dtypes.accumulator(grad.dtype), result.device)
    slope = wide.restrided((), ()) if reduction == "mean" else grad
    arrays = [(result, loops.steps(result)), (slope, (*loops.steps(slope, target.shape), 0))]
    spread = samples.launch("NllBackward", [slope, result], arrays, width=(width,))
    if reduction != "mean":
        return spread
    weigh = samples.launch("Shares", [result], [(wide, loops.steps(wide))])
    divide = _SLOPE.reducing(Teams({"result": slope, "x": wide, "grad": grad}, [0]))
    new_shares, new_slope = scratch(wide), scratch(slope)

    def kernel(result: Tensor, grad: Tensor, *samples: Tensor) -> None:
        shares, slope = new_shares(), new_slope()
        weigh(shares, *samples)
        divide(slope, shares, grad)
        spread(result, slope, *samples)

    return kernel


_MEAN = Fold("loss_mean", "pair(x, share)", "{}", "result = a.first / a.second, total = a.second")


def _columns(**vectors: TensorMeta) -> dict[str, TensorMeta]:
    """Views arrays that have one element for each sample, or for all, as columns."""
    return {name: loops.reshaped(x, (x.numel, 1)) for name, x in vectors.items()}


@backend.implements(classification._cross_entropy)
def cross_entropy(*metas: Any, ignore_index: int, reduction: str) -> Kernel | None:
    result, wide, _, *total, logits, target, weight = metas
    if abs(ignore_index) > 2**53:  # It is passed as a float64.
        return None
    loss = result if reduction == "none" else wide
    arrays = _columns(loss=loss, share=wide, peak=wide, log_sum=wide)
    arrays |= {"x": logits} | _columns(target=target) | present(weight=weight)
    failure, constants = _bad_target(logits.shape[1]), {"ignored": ignore_index}
    teams = Teams(arrays, [1], results=4, constants=constants, failure=failure)
    by_sample, new_wide = along_rows("cross_entropy", teams), scratch(wide)
    if reduction == "none":
        return lambda loss, *rest: by_sample(loss, new_wide(), *rest)
    arrays = present(result=result, total=total[0] if total else None, x=wide, share=wide)
    reduce = (_MEAN if total else _TOTALS["sum"]).reducing(
        Teams(arrays, [0], results=1 + len(total))
    )

    def kernel(result: Tensor, peak: Tensor, log_sum: Tensor, *rest: Tensor) -> None:
        losses, shares = new_wide(), new_wide()
        by_sample(losses, shares, peak, log_sum, *rest[len(total) :])
        reduce(result, *rest[: len(total)], losses, shares)

    return kernel


@backend.implements(classification._cross_entropy_backward)
def cross_entropy_backward(
    result: TensorMeta,
    grad: TensorMeta,
    logits: TensorMeta,
    target: TensorMeta,
    weight: TensorMeta | None,
    statistics: Sequence[TensorMeta],
    *,
    ignore_index: int,
    reduction: str,
) -> Kernel:
    arrays = {"result": result} | _columns(grad=grad) | {"x": logits} | _columns(target=target)
    arrays |= present(weight=weight)
    # Only a mean has a total, and only a mean reads it.
    arrays |= _columns(peak=statistics[0], log_sum=statistics[1], total=statistics[-1])
    constants = {"ignored": ignore_index, "is_mean": reduction == "mean"}
    teams = Teams(
        arrays, [1], leader="result", constants=constants, failure=_bad_target(logits.shape[1])
    )
    launch = along_rows("cross_entropy_backward", teams)
    return launch if reduction == "mean" else lambda *tensors: launch(*tensors, tensors[-1])
