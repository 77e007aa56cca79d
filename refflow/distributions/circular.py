"""Distributions of angles."""

from __future__ import annotations

import math

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.distributions import constraints
from refflow.distributions.distribution import SCALAR, Builtin, Shape, Value


class VonMises(Builtin):
    """Density proportional to exp(concentration·cos(x - loc)). Draws lie in [-π, π).

    The mean and the variance are the circular ones.
    """

    arg_constraints = {"loc": constraints.real, "concentration": constraints.positive}
    support = constraints.real
    loc: Tensor
    concentration: Tensor

    def __init__(self, loc: Value, concentration: Value, validate_args: bool | None = None) -> None:
        self._define(validate_args, loc=loc, concentration=concentration)

    mean = mode = property(lambda self: self.loc)

    @property
    def variance(self) -> Tensor:
        k = self.concentration.double()
        return (1 - rf.special.i1e(k) / rf.special.i0e(k)).to(self.concentration.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        versine = 2 * ((self._valid(value) - self.loc) / 2).sin().square()
        area = 2 * math.pi * rf.special.i0e(self.concentration)
        return -self.concentration * versine - area.log()

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        """Draws by Best and Fisher's rejection method, with a wrapped Cauchy proposal."""
        k, shape = self.concentration.detach().double(), self._extended_shape(sample_shape)
        r = 0.5 / k + (0.5 / k).hypot(k.new_ones(()))
        # Skip invalid parameters, for which no proposal would ever be accepted.
        pending = (k.isfinite() & r.isfinite() & (k > 0)).expand(shape)
        angle = k.new_full(shape, math.nan).masked_fill(k == math.inf, 0)
        while pending.any():
            turn, height, side = k.new_empty(3, *shape).uniform_()
            z = (math.pi * turn).cos()
            cosine = (1 + r * z) / (r + z)
            c = k * (r - cosine)
            accepted = height <= c * (1 - c).exp()
            angle = cosine.acos().copysign(side - 0.5).where(accepted, angle)
            pending = pending & ~accepted
        wrapped = (self.loc.detach() + angle + math.pi) % (2 * math.pi) - math.pi
        return wrapped.to(self.loc.dtype)
