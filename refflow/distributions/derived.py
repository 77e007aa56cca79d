"""Distributions made from other distributions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import refflow as rf
from refflow.autograd.grad_mode import no_grad
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Size
from refflow.distributions import constraints
from refflow.distributions.categories import Categorical
from refflow.distributions.distribution import SCALAR, Builtin, Distribution, Shape
from refflow.distributions.transforms import ComposeTransform, Transform
from refflow.distributions.transforms.base import split_shape
from refflow.distributions.utils import _sum_rightmost


class Independent(Builtin):
    """Counts the last batch dims of a distribution as part of its event."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    base_dist: Distribution

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        batch, joined = split_shape(base_distribution.batch_shape, reinterpreted_batch_ndims)
        self._keep(base_dist=base_distribution)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        super().__init__(batch, (*joined, *base_distribution.event_shape), validate_args)

    def __class_getitem__(cls, base: object) -> type:
        """For annotations such as `Independent[Normal]`."""
        return cls

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"

    has_rsample = property(lambda self: self.base_dist.has_rsample)
    has_enumerate_support = property(
        lambda self: not self.reinterpreted_batch_ndims and self.base_dist.has_enumerate_support
    )
    mean = property(lambda self: self.base_dist.mean)
    mode = property(lambda self: self.base_dist.mode)
    variance = property(lambda self: self.base_dist.variance)

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        inner = self.base_dist.support
        return constraints._widened(inner, inner.event_dim + self.reinterpreted_batch_ndims)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._missing("enumerate_support over a product of supports")
        return self.base_dist.enumerate_support(expand)


class TransformedDistribution(Builtin):
    """The distribution of a draw from the base that has gone through `transforms`, in order."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    base_dist: Any

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        self.transforms = transforms if isinstance(transforms, list) else [transforms]
        if not all(isinstance(each, Transform) for each in self.transforms):
            raise ValueError(f"transforms must be a Transform or a list of them, not {transforms}")
        whole, base = ComposeTransform(self.transforms), base_distribution
        split_shape(base._extended_shape(), whole.domain.event_dim)
        shape = whole.forward_shape(base._extended_shape())
        # The base needs a draw for each element of the transforms' parameters, and their events.
        base_batch, _ = split_shape(whole.inverse_shape(shape), len(base.event_shape))
        if base_batch != tuple(base.batch_shape):
            base = base.expand(base_batch)
        spare = len(base.event_shape) - whole.domain.event_dim
        self._keep(base_dist=Independent(base, -spare) if spare < 0 else base)
        batch, event = split_shape(shape, whole.codomain.event_dim + max(spare, 0))
        super().__init__(batch, event, validate_args)

    has_rsample = property(lambda self: self.base_dist.has_rsample)

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        last = self.transforms[-1].codomain if self.transforms else self.base_dist.support
        return constraints._widened(last, len(self.event_shape))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        with no_grad():
            return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        y, dims, stretches = self._valid(value), len(self.event_shape), []
        for step in self.transforms[::-1]:
            x, spare = step.inv(y), dims - step.codomain.event_dim
            stretches.append(_sum_rightmost(step.log_abs_det_jacobian(x, y), spare))
            y, dims = x, spare + step.domain.event_dim
        density = _sum_rightmost(self.base_dist.log_prob(y), dims - len(self.base_dist.event_shape))
        return density - sum(stretches)

    def _oriented(self, p: Tensor) -> Tensor:
        """1 - p where the transforms reverse the order of numbers, and otherwise p."""
        sign = ComposeTransform(self.transforms).sign
        return p.where(rf.as_tensor(sign, device=p.device) > 0, 1 - p)

    def cdf(self, value: Tensor) -> Tensor:
        x = ComposeTransform(self.transforms).inv(value)
        return self._oriented(self.base_dist.cdf(self.base_dist._valid(x)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self._oriented(value)))


class MixtureSameFamily(Builtin):
    """Draws from the component that a `Categorical` picks along the components' last batch dim."""

    arg_constraints: dict[str, constraints.Constraint] = {}
    component_distribution: Distribution

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: bool | None = None,
    ) -> None:
        choice, parts = mixture_distribution, component_distribution
        if not isinstance(choice, Categorical) or not isinstance(parts, Distribution):
            raise ValueError(
                "expected a Categorical and a Distribution, "
                f"but got {type(choice).__name__} and {type(parts).__name__}"
            )
        weights, shape = tuple(choice.param_shape), tuple(parts.batch_shape)
        aligned = zip(weights[::-1], shape[::-1], strict=False)
        if weights[-1:] != shape[-1:] or any(a != b and 1 not in (a, b) for a, b in aligned):
            raise ValueError(f"weights of shape {weights} do not fit components of shape {shape}")
        self.mixture_distribution = choice
        self._keep(component_distribution=parts)
        self._component_dim = -1 - len(parts.event_shape)
        super().__init__(shape[:-1], parts.event_shape, validate_args)

    def _expanded_state(self, batch_shape: Size) -> Iterator[tuple[str, Any]]:
        yield from super()._expanded_state(batch_shape)
        yield "mixture_distribution", self.mixture_distribution.expand(batch_shape)

    def __repr__(self) -> str:
        return (
            f"MixtureSameFamily(\n  {self.mixture_distribution},\n  {self.component_distribution})"
        )

    @constraints.dependent_property
    def support(self) -> constraints.Constraint:
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

    def _per_component(self, x: Tensor) -> Tensor:
        return x.unsqueeze(self._component_dim)

    def _average(self, x: Tensor) -> Tensor:
        weights = self.mixture_distribution.probs
        return (weights[(..., *[None] * len(self.event_shape))] * x).sum(self._component_dim)

    @property
    def mean(self) -> Tensor:
        return self._average(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        parts = self.component_distribution
        return self._average(parts.variance + (parts.mean - self._per_component(self.mean)) ** 2)

    def cdf(self, value: Tensor) -> Tensor:
        return self._average(self.component_distribution.cdf(self._per_component(value)))

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(self._per_component(self._valid(value)))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # Each member of the batch picks for itself, also where they share their weights.
        choice, parts = self.mixture_distribution, self.component_distribution
        batch = rf.broadcast_shapes(self.batch_shape, choice.batch_shape)
        picks = (choice if batch == choice.batch_shape else choice.expand(batch)).sample(
            sample_shape
        )
        if batch != self.batch_shape:
            parts = parts.expand((*batch, parts.batch_shape[-1]))
        index = picks[(..., *[None] * -self._component_dim)]
        chosen = parts.sample(sample_shape).take_along_dim(index, self._component_dim)
        return chosen.squeeze(self._component_dim)
