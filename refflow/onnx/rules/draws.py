"""Random numbers. They have refflow's distribution, but come from the runtime's own generator."""

from __future__ import annotations

from typing import Any

from refflow.onnx.program import FLOAT32, Wire
from refflow.onnx.rules.table import Site, rule
from refflow.ops.nn import dropout
from refflow.ops.random import uniform_and_normal


def _draw(kind: str, site: Site, **parameters: float) -> Wire:
    """The operators that take a tensor, unlike those that take a shape, can have any size."""
    model = site.program.full(site.shape, 0, FLOAT32)
    return model.apply(kind, **{name: float(each) for name, each in parameters.items()})


@rule(uniform_and_normal._uniform)
def _uniform(site: Site, *, low: float, high: float, **unused: Any) -> Wire:
    return _draw("RandomUniformLike", site, low=low, high=high)


@rule(uniform_and_normal._normal)
def _normal(site: Site, *, mean: float, std: float, **unused: Any) -> Wire:
    return _draw("RandomNormalLike", site, mean=mean, scale=std)


@rule(dropout._dropout_mask)
def _dropout_mask(site: Site, *, p: float, **unused: Any) -> Wire:
    return _draw("RandomUniformLike", site, low=0, high=1) < 1 - p
