"""Categorical distributions, and the base class of all that take `probs` or `logits`."""

from __future__ import annotations

import math

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo, int64
from refflow.core.tensor.metadata import Size
from refflow.distributions import constraints
from refflow.distributions.distribution import SCALAR, Builtin, Distribution, Shape, Value, floating
from refflow.distributions.utils import lazy_property, logits_to_probs, probs_to_logits
from refflow.nn.functional import one_hot


class Chances(Builtin):
    """Takes either `probs` or `logits`, and derives the other one on demand."""

    arg_constraints: dict[str, constraints.Constraint] = {
        "probs": constraints.unit_interval,
        "logits": constraints.real,
    }
    _is_binary = True

    def _either(self, probs: Value | None, logits: Value | None) -> dict[str, Value]:
        given = {k: v for k, v in (("probs", probs), ("logits", logits)) if v is not None}
        if len(given) != 1:
            raise ValueError(f"{type(self).__name__} needs exactly one of probs and logits")
        (self._given,) = given
        return given

    @lazy_property
    def probs(self) -> Tensor:
        return logits_to_probs(self.logits, self._is_binary)

    @lazy_property
    def logits(self) -> Tensor:
        return probs_to_logits(self.probs, self._is_binary)

    @property
    def _param(self) -> Tensor:
        return self.probs if self._given == "probs" else self.logits

    @property
    def _complement(self) -> Tensor:
        """Returns `1 - probs`, without the cancellation that large logits would cause."""
        return 1 - self.probs if self._given == "probs" else (-self.logits).sigmoid()

    @property
    def param_shape(self) -> Size:
        return self._param.shape


class Weighted(Chances):
    """Has a weight for each category along the last dim, and normalises them."""

    arg_constraints = {"probs": constraints.simplex, "logits": constraints.real_vector}
    _is_binary = False

    def _weigh(
        self, probs: Tensor | None, logits: Tensor | None, validate_args: bool | None, vectors: bool
    ) -> None:
        ((name, x),) = self._either(probs, logits).items()
        if not isinstance(x, Tensor) or not x.ndim:
            raise ValueError(f"{name} must be a tensor with a dim of categories, but is {x!r}")
        x = floating(x)
        self._keep(**{name: x / x.sum(-1, keepdim=True) if name == "probs" else x.log_softmax(-1)})
        self._num_events = x.shape[-1]
        Distribution.__init__(self, x.shape[:-1], x.shape[-1:] if vectors else (), validate_args)

    def _indices(self, sample_shape: Shape) -> Tensor:
        rows, count = self.probs.detach().reshape(-1, self._num_events), math.prod(sample_shape)
        shape = (*sample_shape, *self.batch_shape)
        if not count:
            return rows.new_empty(shape, dtype=int64)
        return rows.multinomial(count, True).t().reshape(shape)

    def _log_chance(self, index: Tensor) -> Tensor:
        shape = rf.broadcast_shapes(index.shape, self.batch_shape)
        table = self.logits.expand(*shape, self._num_events)
        return table.gather(-1, index.long().expand(shape).unsqueeze(-1)).squeeze(-1)

    def _choice_entropy(self) -> Tensor:
        finite = self.logits.clamp(min=finfo(self.logits.dtype).min)
        return -(self.probs * finite).sum(-1)


class Categorical(Weighted):
    """Draws the index of a category. Indices are only labels, so the mean and variance are NaN."""

    has_enumerate_support = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._weigh(probs, logits, validate_args, vectors=False)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> constraints.Constraint:
        return constraints.integer_interval(0, self._num_events - 1)

    mean = variance = property(lambda self: self._param.new_full(self.batch_shape, math.nan))
    mode = property(lambda self: self.probs.argmax(-1))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._indices(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(self._valid(value))

    def entropy(self) -> Tensor:
        return self._choice_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(rf.arange(self._num_events, device=self._param.device), expand)


class OneHotCategorical(Weighted):
    """Draws a category as a one-hot vector."""

    support, has_enumerate_support = constraints.one_hot, True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        self._weigh(probs, logits, validate_args, vectors=True)

    def _encoded(self, index: Tensor) -> Tensor:
        return one_hot(index, self._num_events).to(self._param.dtype)

    mean = property(lambda self: self.probs)
    mode = property(lambda self: self._encoded(self.probs.argmax(-1)))
    variance = property(lambda self: self.probs * (1 - self.probs))

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        return self._encoded(self._indices(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(self._valid(value).max(-1).indices)

    def entropy(self) -> Tensor:
        return self._choice_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        indices = rf.arange(self._num_events, device=self._param.device)
        return self._enumerated(self._encoded(indices), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """A `OneHotCategorical` whose `rsample` passes the gradient straight through to `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        nothing = self.probs - self.probs.detach()
        return self.sample(sample_shape) + nothing
