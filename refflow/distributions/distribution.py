"""The base classes: shapes, validation, `expand`, and exponential families."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from typing import Any, Self

import refflow as rf
from refflow.autograd.grad_mode import enable_grad, no_grad
from refflow.core.dispatch.queues import forbids_breaks
from refflow.core.state import get_default_dtype, is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Size
from refflow.distributions import constraints
from refflow.distributions.utils import _sum_rightmost, broadcast_all, lazy_property
from refflow.ops.rules.transforms import all_true

Shape = Sequence[int]
Value = Tensor | float
SCALAR = Size()


def floating(parameter: Tensor) -> Tensor:
    """Converts integers to floats, since results take the dtype of the parameters."""
    return parameter if parameter.is_floating_point() else parameter.to(get_default_dtype())


class Distribution:
    """A batch of independent distributions, whose draws each have the shape `event_shape`.

    A subclass sets its parameters and then calls `__init__`, which checks them against
    `arg_constraints`. `validate_args=False` skips that check, and the check that values lie in
    `support`.
    """

    has_rsample: Any = False
    has_enumerate_support: Any = False
    _validate_args = __debug__

    def __init__(
        self,
        batch_shape: Shape = SCALAR,
        event_shape: Shape = SCALAR,
        validate_args: bool | None = None,
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        elif forbids_breaks():  # The checks read values. PyTorch's compiler skips them too.
            self._validate_args = False
        if self._validate_args:
            for name, constraint in (self._declared("arg_constraints") or {}).items():
                if not constraints.is_dependent(constraint) and not self._is_pending(name):
                    self._require(constraint, getattr(self, name), f"the parameter {name}")
        super().__init__()

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        if value not in (True, False):
            raise ValueError(f"expected True or False, but got {value!r}")
        Distribution._validate_args = value

    def _missing(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} does not define {what}")

    def _is_pending(self, name: str) -> bool:
        """Whether an attribute is a lazy property that has not been computed yet."""
        return name not in vars(self) and isinstance(getattr(type(self), name, None), lazy_property)

    def _declared(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except NotImplementedError as error:
            warnings.warn(f"{error}: define it, or pass validate_args=False", stacklevel=3)
            return None

    def _require(self, constraint: constraints.Constraint, value: Value, what: str) -> None:
        value = value if isinstance(value, Tensor) else rf.tensor(value)
        if not value.is_meta and not all_true(constraint.check(value)):
            raise ValueError(
                f"{type(self).__name__}: {what} must satisfy the constraint {constraint}, "
                f"but is\n{value}"
            )

    def _validate_sample(self, value: Tensor) -> None:
        if not isinstance(value, Tensor):
            raise ValueError(f"the value must be a tensor, not {type(value).__name__}")
        shape, own = tuple(value.shape), tuple(self._extended_shape())
        if shape[len(shape) - len(self._event_shape) :] != tuple(self._event_shape):
            raise ValueError(
                f"the value's shape {shape} must end in the event_shape {tuple(self._event_shape)}"
            )
        if any(a != b and 1 not in (a, b) for a, b in zip(shape[::-1], own[::-1], strict=False)):
            raise ValueError(f"the value's shape {shape} does not broadcast with {own}")
        if (support := self._declared("support")) is not None:
            self._require(support, value, "to lie in the support, the value")

    def _valid(self, value: Tensor) -> Tensor:
        """Returns `value`, after checking it if validation is on."""
        if self._validate_args:
            self._validate_sample(value)
        return value

    def _extended_shape(self, sample_shape: Shape = SCALAR) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _get_checked_instance(self, cls: type, _instance: Self | None = None) -> Self:
        """Returns an empty instance for `expand` to fill, unless a subclass has already
        made one.
        """
        if _instance is not None:
            return _instance
        if any(
            "__init__" in vars(kind) for kind in type(self).__mro__[: type(self).__mro__.index(cls)]
        ):
            raise self._missing("expand, which it needs because it has its own __init__")
        return object.__new__(type(self))

    def __repr__(self) -> str:
        given = ((name, vars(self)[name]) for name in self.arg_constraints if name in vars(self))
        shown = (f"{name}: {x.shape if x.numel() != 1 else x}" for name, x in given)
        return f"{type(self).__name__}({', '.join(shown)})"

    @property
    def batch_shape(self) -> Size:
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        return self._event_shape

    @property
    def arg_constraints(self) -> Any:
        """The constraint on each parameter, by name."""
        raise self._missing("arg_constraints")

    @property
    def support(self) -> Any:
        """The constraint that all draws satisfy."""
        raise self._missing("support")

    @property
    def mean(self) -> Tensor:
        raise self._missing("mean")

    @property
    def mode(self) -> Tensor:
        raise self._missing("mode")

    @property
    def variance(self) -> Tensor:
        raise self._missing("variance")

    @property
    def stddev(self) -> Tensor:
        return self.variance.sqrt()

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        """Returns the same distribution over a larger batch, with views of the same parameters."""
        raise self._missing("expand")

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        """Draws samples of shape `sample_shape + batch_shape + event_shape`, without a gradient."""
        with no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        """Draws reparametrised samples, which are differentiable in the parameters."""
        raise self._missing("rsample")

    def sample_n(self, n: int) -> Tensor:
        warnings.warn("sample_n(n) is an old name for sample((n,))", FutureWarning, stacklevel=2)
        return self.sample((n,))

    def log_prob(self, value: Tensor) -> Tensor:
        """Returns the logarithm of the density, or of the mass, of each event."""
        raise self._missing("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        raise self._missing("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        raise self._missing("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Returns every possible value along dim 0. The batch dims have size 1 unless `expand`."""
        raise self._missing("enumerate_support")

    def entropy(self) -> Tensor:
        raise self._missing("entropy")

    def perplexity(self) -> Tensor:
        return self.entropy().exp()


class Builtin(Distribution):
    """The base of refflow's own distributions, which store and expand their parameters alike."""

    _batched: tuple[str, ...] = ()  # The attributes whose leading dims are the batch.

    def _keep(self, **batched: Tensor | Distribution) -> None:
        vars(self).update(batched, _batched=(*self._batched, *batched))

    def _keep_broadcast(self, **parameters: Value) -> Size:
        tensors = [floating(each) for each in broadcast_all(*parameters.values())]
        self._keep(**dict(zip(parameters, tensors, strict=True)))
        return tensors[0].shape

    def _define(self, validate_args: bool | None, **parameters: Value) -> None:
        """Initialises a distribution of scalars whose parameters are scalars too."""
        Distribution.__init__(self, self._keep_broadcast(**parameters), SCALAR, validate_args)

    def _torch_attributes(self) -> dict[str, Any]:
        from refflow.distributions.pickling import torch_attributes

        return torch_attributes(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from refflow.distributions.pickling import restore

        restore(self, state)

    def _expanded_state(self, batch_shape: Size) -> Iterator[tuple[str, Any]]:
        for name, value in vars(self).items():
            if name in self._batched:
                shape = value.shape if isinstance(value, Tensor) else value.batch_shape
                yield name, value.expand((*batch_shape, *shape[len(self._batch_shape) :]))
            elif not isinstance(getattr(type(self), name, None), lazy_property):
                yield name, value

    def expand(self, batch_shape: Shape, _instance: Self | None = None) -> Self:
        own = next(c for c in type(self).__mro__ if c.__module__.startswith(f"{__package__}."))
        new = self._get_checked_instance(own, _instance)
        # Keep the attributes that a subclass has already set.
        new.__dict__ = dict(self._expanded_state(Size(batch_shape))) | vars(new)
        new._batch_shape = Size(batch_shape)
        return new

    def _blank(self, sample_shape: Shape, like: Tensor) -> Tensor:
        """Returns an uninitialised tensor for samples, to be filled by `normal_` or similar."""
        return like.new_empty(self._extended_shape(sample_shape))

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        """Inserts the batch dims after the first dim of `values`."""
        count, ones = len(values), [1] * len(self._batch_shape)
        values = values.view(count, *ones, *self._event_shape)
        return values.expand(self._extended_shape((count,))) if expand else values


class ExponentialFamily(Distribution):
    """Densities exp(⟨θ, t(x)⟩ - A(θ) + k(x)).

    A subclass gives θ as `_natural_params`, A as `_log_normalizer` and the mean of k as
    `_mean_carrier_measure`. Its entropy and KL divergence follow, as the mean of t is ∇A.
    """

    @property
    def _natural_params(self) -> tuple[Tensor, ...]:
        raise self._missing("_natural_params")

    @property
    def _mean_carrier_measure(self) -> Value:
        raise self._missing("_mean_carrier_measure")

    def _log_normalizer(self, *natural_params: Any, **named: Any) -> Tensor:
        raise self._missing("_log_normalizer")

    def _tangent(self, others: Sequence[Value]) -> Tensor:
        """Returns the tangent of A at θ, evaluated at `others`: `A(θ) + ⟨∇A(θ), others - θ⟩`."""
        wanted = is_grad_enabled()
        with enable_grad():
            # Fresh nodes, so that the derivatives are partial even if θ's parts share a history.
            theta = [each.clone().requires_grad_() for each in self._natural_params]
            height = self._log_normalizer(*theta)
            slopes = rf.autograd.grad(height.sum(), theta, create_graph=wanted)
        for slope, own, other in zip(slopes, theta, others, strict=True):
            height = height + _sum_rightmost(
                slope * (other - own), own.ndim - len(self.batch_shape)
            )
        return height if wanted else height.detach()

    def entropy(self) -> Tensor:
        return self._tangent([0] * len(self._natural_params)) - self._mean_carrier_measure
