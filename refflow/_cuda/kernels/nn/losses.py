"""Kernels for the negative log-likelihood: the bodies of `cuda_src/nn/losses.cuh`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.elements import Body, Elements, any_complex
from refflow._cuda.kernels.templates.reduction import Fold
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


class Samples:
    """What the loss kernels share: their last arrays are the target and any weights."""

    def __init__(
        self, target: TensorMeta, weight: TensorMeta | None, classes: int, ignored: int
    ) -> None:
        self.target, self.weights = target, [weight] if weight else []
        self.fields = classes, ignored, loops.steps(weight)[-1] if weight and weight.ndim else 0
        self.failure = (
            IndexError,
            f"nll_loss: target {{value}} is out of bounds for {classes} classes",
        )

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
