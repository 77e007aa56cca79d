"""Random numbers. They have refflow's distribution, but come from the runtime's own generator."""

from __future__ import annotations

from typing import Any

from refflow.onnx.program import FLOAT32, Var
from refflow.onnx.rules.table import Context, rule
from refflow.ops.nn import dropout
from refflow.ops.random import uniform_and_normal


def _draw(kind: str, ctx: Context, **parameters: float) -> Var:
    """Draws with an operator that takes its shape from a tensor, so that it may be dynamic."""
    model = ctx.program.full(ctx.shape, 0, FLOAT32)
    return model.apply(kind, **{name: float(each) for name, each in parameters.items()})


@rule(uniform_and_normal._uniform)
def _uniform(ctx: Context, *, low: float, high: float, **unused: Any) -> Var:
    return _draw("RandomUniformLike", ctx, low=low, high=high)


@rule(uniform_and_normal._normal)
def _normal(ctx: Context, *, mean: float, std: float, **unused: Any) -> Var:
    return _draw("RandomNormalLike", ctx, mean=mean, scale=std)


@rule(dropout._dropout_mask)
def _dropout_mask(ctx: Context, *, p: float, **unused: Any) -> Var:
    return _draw("RandomUniformLike", ctx, low=0, high=1) < 1 - p
