"""Constraints, which are sets of valid values. `check` tests each event for membership."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import refflow as rf
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.dtypes import finfo
from refflow.distributions.utils import _all_rightmost

__all__ = [
    "Constraint", "MixtureSameFamilyConstraint", "boolean", "cat", "corr_cholesky", "dependent",
    "dependent_property", "greater_than", "greater_than_eq", "half_open_interval", "independent",
    "integer_interval", "interval", "is_dependent", "less_than", "lower_cholesky",
    "lower_triangular", "multinomial", "nonnegative", "nonnegative_integer", "one_hot", "positive",
    "positive_definite", "positive_integer", "positive_semidefinite", "real", "real_vector",
    "simplex", "square", "stack", "symmetric", "unit_interval",
]  # fmt: skip

_SLACK = 1e-6  # The tolerance on sums that must be 1, and on symmetry.


class Constraint:
    """A set of events, each of which spans the last `event_dim` dims."""

    is_discrete: Any = False
    event_dim: Any = 0

    def check(self, value: Tensor) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} does not define check")

    def __repr__(self) -> str:
        bounds = (f"{key}={value}" for key, value in vars(self).items() if key.endswith("_bound"))
        return f"{type(self).__name__.lstrip('_')}({', '.join(bounds)})"


class _Dependent(Constraint):
    """Stands for a set that depends on an instance's parameters."""

    def __init__(self, *, is_discrete: Any = NotImplemented, event_dim: Any = NotImplemented):
        self._known = {"is_discrete": is_discrete, "event_dim": event_dim}

    def _fact(self, name: str) -> Any:
        if self._known[name] is NotImplemented:
            raise NotImplementedError(f"{name} of this constraint depends on the instance")
        return self._known[name]

    is_discrete = property(lambda self: self._fact("is_discrete"))
    event_dim = property(lambda self: self._fact("event_dim"))

    def __call__(self, **facts: Any) -> Any:
        return _Dependent(**self._known | facts)

    def check(self, value: Tensor) -> Tensor:
        raise ValueError("a dependent constraint cannot check values; ask an instance for its own")


class _DependentProperty(property, _Dependent):
    """A property that, read from the class, is a dependent constraint."""

    def __init__(self, fn: Callable[[Any], Any] | None = None, **facts: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **facts)

    def __call__(self, fn: Callable[[Any], Any] | None = None, **facts: Any) -> Any:
        return _DependentProperty(fn, **self._known | facts)


def is_dependent(constraint: object) -> bool:
    """Whether the constraint depends on the parameters of an instance."""
    return isinstance(constraint, _Dependent)


class _IndependentConstraint(Constraint):
    """Joins batch dims into the event, which is valid if all of its parts are."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        if not isinstance(base_constraint, Constraint) or reinterpreted_batch_ndims < 0:
            raise AssertionError(
                "expected a constraint and a number of dims, "
                f"but got {base_constraint!r} and {reinterpreted_batch_ndims}"
            )
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    is_discrete = property(lambda self: self.base_constraint.is_discrete)
    event_dim = property(
        lambda self: self.base_constraint.event_dim + self.reinterpreted_batch_ndims
    )

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ValueError(f"an event has {self.event_dim} dims, but the value has {value.ndim}")
        return _all_rightmost(self.base_constraint.check(value), self.reinterpreted_batch_ndims)

    def __repr__(self) -> str:
        return f"IndependentConstraint({self.base_constraint}, {self.reinterpreted_batch_ndims})"


def _widened(constraint: Constraint, event_dim: int) -> Constraint:
    """Reinterprets batch dims of `constraint` until its events have `event_dim` dims."""
    missing = event_dim - constraint.event_dim
    return _IndependentConstraint(constraint, missing) if missing > 0 else constraint


class MixtureSameFamilyConstraint(Constraint):
    """The values that every component allows. Components lie along the last batch dim."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint

    is_discrete = property(lambda self: self.base_constraint.is_discrete)
    event_dim = property(lambda self: self.base_constraint.event_dim)

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ValueError(f"an event has {self.event_dim} dims, but the value has {value.ndim}")
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)

    def __repr__(self) -> str:
        return f"MixtureSameFamilyConstraint({self.base_constraint})"


class _Real(Constraint):
    def check(self, value: Tensor) -> Tensor:
        return value == value  # Only NaN is not.


class _Boolean(Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return value.eq(0) | value.eq(1)


class _Range(Constraint):
    """The numbers within its bounds, or the integers among them if it is discrete."""

    lower_bound: Any
    upper_bound: Any
    _above: str | None = None  # The names of the comparisons with each bound.
    _below: str | None = None

    def check(self, value: Tensor) -> Tensor:
        tests = [value % 1 == 0] if self.is_discrete else []
        if self._above:
            tests.append(getattr(value, self._above)(self.lower_bound))
        if self._below:
            tests.append(getattr(value, self._below)(self.upper_bound))
        verdict = tests.pop()
        for test in tests:
            verdict = verdict & test
        return verdict


class _From(_Range):
    _above = "ge"

    def __init__(self, lower_bound: Tensor | float) -> None:
        self.lower_bound = lower_bound


class _Between(_Range):
    _above, _below = "ge", "le"

    def __init__(self, lower_bound: Tensor | float, upper_bound: Tensor | float) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound


class _GreaterThanEq(_From):
    """The numbers in `[lower_bound, ∞]`."""


class _GreaterThan(_From):
    _above = "gt"


class _IntegerGreaterThan(_From):
    is_discrete = True


class _LessThan(_Range):
    _below = "lt"

    def __init__(self, upper_bound: Tensor | float) -> None:
        self.upper_bound = upper_bound


class _Interval(_Between):
    """The numbers in `[lower_bound, upper_bound]`."""


class _HalfOpenInterval(_Between):
    _below = "lt"


class _IntegerInterval(_Between):
    is_discrete = True


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        return value.ge(0).all(-1) & (value.sum(-1) - 1).abs().lt(_SLACK)


class _OneHot(Constraint):
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return boolean.check(value).all(-1) & value.sum(-1).eq(1)


class _Multinomial(Constraint):
    """Counts that add up to `upper_bound` at most."""

    is_discrete, event_dim = True, 1

    def __init__(self, upper_bound: Tensor | float) -> None:
        self.upper_bound = upper_bound

    def check(self, value: Tensor) -> Tensor:
        return value.ge(0).all(-1) & value.sum(-1).le(self.upper_bound)


class _Matrices(Constraint):
    event_dim = 2


class _LowerTriangular(_Matrices):
    def check(self, value: Tensor) -> Tensor:
        return _all_rightmost(value == value.tril(), 2)


class _LowerCholesky(_Matrices):
    def check(self, value: Tensor) -> Tensor:
        return lower_triangular.check(value) & value.diagonal(0, -2, -1).gt(0).all(-1)


class _CorrCholesky(_Matrices):
    def check(self, value: Tensor) -> Tensor:
        slack = 10 * value.shape[-1] * finfo(value.dtype).eps
        lengths = rf.linalg.vector_norm(value.detach(), dim=-1)
        return lower_cholesky.check(value) & (lengths - 1).abs().le(slack).all(-1)


class _Square(_Matrices):
    def check(self, value: Tensor) -> Tensor:
        *batch, rows, columns = value.shape
        return value.new_full(batch, rows == columns, dtype=dtypes.bool)


class _Symmetric(_Square):
    def check(self, value: Tensor) -> Tensor:
        if value.shape[-2] != value.shape[-1]:
            return square.check(value)
        return _all_rightmost(value.isclose(value.mT, atol=_SLACK), 2)


class _PositiveSemidefinite(_Symmetric):
    def check(self, value: Tensor) -> Tensor:
        verdict = symmetric.check(value)
        if not verdict.any():
            return verdict
        candidates = value.detach().where(verdict[..., None, None], 0)
        return verdict & rf.linalg.eigvalsh(candidates).ge(0).all(-1)


class _PositiveDefinite(_Symmetric):
    def check(self, value: Tensor) -> Tensor:
        verdict = symmetric.check(value)
        if not verdict.any():
            return verdict
        failed_at: Tensor = rf.linalg.cholesky_ex(value.detach()).info
        return verdict & (failed_at == 0)


class _Parts(Constraint):
    """A constraint for each piece along `dim`."""

    def __init__(self, cseq: Iterable[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim
        if not all(isinstance(each, Constraint) for each in self.cseq):
            raise AssertionError(f"cseq must hold constraints, but is {self.cseq}")

    is_discrete = property(lambda self: any(each.is_discrete for each in self.cseq))
    event_dim = property(lambda self: max(each.event_dim for each in self.cseq))

    def _check_each(self, pieces: Iterable[Tensor]) -> list[Tensor]:
        return [each.check(piece) for each, piece in zip(self.cseq, pieces, strict=True)]


class _Cat(_Parts):
    def __init__(
        self, cseq: Iterable[Constraint], dim: int = 0, lengths: Iterable[int] | None = None
    ) -> None:
        super().__init__(cseq, dim)
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)
        if len(self.lengths) != len(self.cseq):
            raise AssertionError(f"{len(self.cseq)} constraints cannot have lengths {self.lengths}")

    def check(self, value: Tensor) -> Tensor:
        return rf.cat(self._check_each(value.split(self.lengths, self.dim)), self.dim)


class _Stack(_Parts):
    @property
    def event_dim(self) -> int:
        inner: int = max(each.event_dim for each in self.cseq)
        return inner + (self.dim + inner < 0)

    def check(self, value: Tensor) -> Tensor:
        return rf.stack(self._check_each(value.unbind(self.dim)), self.dim)


cat, stack, independent = _Cat, _Stack, _IndependentConstraint
greater_than, greater_than_eq, less_than = _GreaterThan, _GreaterThanEq, _LessThan
interval, half_open_interval, integer_interval = _Interval, _HalfOpenInterval, _IntegerInterval
dependent, dependent_property, multinomial = _Dependent(), _DependentProperty, _Multinomial

real, real_vector = _Real(), independent(_Real(), 1)
positive, nonnegative, unit_interval = greater_than(0.0), greater_than_eq(0.0), interval(0.0, 1.0)
nonnegative_integer, positive_integer = _IntegerGreaterThan(0), _IntegerGreaterThan(1)
boolean, one_hot, simplex = _Boolean(), _OneHot(), _Simplex()
square, symmetric, lower_triangular = _Square(), _Symmetric(), _LowerTriangular()
lower_cholesky, corr_cholesky = _LowerCholesky(), _CorrCholesky()
positive_definite, positive_semidefinite = _PositiveDefinite(), _PositiveSemidefinite()
