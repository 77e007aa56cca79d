"""Maps each constraint to a transform from unconstrained numbers into that constraint's set.

`biject_to` returns a bijection, which has a Jacobian. `transform_to` may return a cheaper map that
is only surjective, which is enough for optimisation.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow.core.tensor import Tensor
from refflow.distributions import constraints as sets, transforms as maps

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]

Factory = Callable[[Any], maps.Transform]


class ConstraintRegistry:
    """A table from each class of constraints to a function that makes its transform."""

    def __init__(self) -> None:
        self._registry: dict[type, Factory] = {}

    def register(self, constraint: object, factory: Factory | None = None) -> Any:
        """Takes a constraint or its class. Without `factory`, this is a decorator."""
        if factory is None:
            return lambda decorated: self.register(constraint, decorated)
        kind = constraint if isinstance(constraint, type) else type(constraint)
        if not issubclass(kind, sets.Constraint):
            raise TypeError(f"expected a constraint or its class, but got {constraint!r}")
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: sets.Constraint) -> maps.Transform:
        if type(constraint) not in self._registry:
            raise NotImplementedError(f"no transform is registered for {type(constraint).__name__}")
        return self._registry[type(constraint)](constraint)


def _beyond(bound: Tensor | float, side: int) -> maps.Transform:
    return maps.ComposeTransform([maps.ExpTransform(), maps.AffineTransform(bound, side)])


def _within(interval: Any) -> maps.Transform:
    low, high = interval.lower_bound, interval.upper_bound
    if not isinstance(low, Tensor) and not isinstance(high, Tensor) and (low, high) == (0, 1):
        return maps.SigmoidTransform()
    return maps.ComposeTransform([maps.SigmoidTransform(), maps.AffineTransform(low, high - low)])


def _with_shared_entries() -> ConstraintRegistry:
    to = ConstraintRegistry()
    to.register(sets.real, lambda c: maps.identity_transform)
    to.register(sets.greater_than, lambda c: _beyond(c.lower_bound, 1))
    to.register(sets.greater_than_eq, lambda c: _beyond(c.lower_bound, 1))
    to.register(sets.less_than, lambda c: _beyond(c.upper_bound, -1))
    to.register(sets.interval, _within)
    to.register(sets.half_open_interval, _within)
    to.register(sets.corr_cholesky, lambda c: maps.CorrCholeskyTransform())
    to.register(sets.cat, lambda c: maps.CatTransform(map(to, c.cseq), c.dim, c.lengths))
    to.register(sets.stack, lambda c: maps.StackTransform(map(to, c.cseq), c.dim))
    to.register(
        sets.independent,
        lambda c: maps.IndependentTransform(to(c.base_constraint), c.reinterpreted_batch_ndims),
    )
    return to


biject_to = _with_shared_entries()
biject_to.register(sets.simplex, lambda c: maps.StickBreakingTransform())

transform_to = _with_shared_entries()
transform_to.register(sets.simplex, lambda c: maps.SoftmaxTransform())
transform_to.register(sets.lower_cholesky, lambda c: maps.LowerCholeskyTransform())
transform_to.register(sets.positive_definite, lambda c: maps.PositiveDefiniteTransform())
transform_to.register(sets.positive_semidefinite, lambda c: maps.PositiveDefiniteTransform())
