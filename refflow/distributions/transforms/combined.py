"""Transforms made of other transforms."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.distributions import constraints
from refflow.distributions.transforms.base import Described, Transform, cached, split_shape
from refflow.distributions.utils import _sum_rightmost


class ComposeTransform(Described):
    """Applies `parts` from first to last. Only they have caches."""

    _fields = ("parts",)

    def __init__(self, parts: Iterable[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts: list[Transform] = cached(list(parts), 1) if cache_size else list(parts)

    def _event_dims(self) -> list[int]:
        """Of the input and of each part's result: the fewest with which every part has enough."""
        dims = [0]
        for part in self.parts:
            lacking = max(part.domain.event_dim - dims[-1], 0)
            dims = [each + lacking for each in dims]
            dims.append(dims[-1] + part.codomain.event_dim - part.domain.event_dim)
        return dims

    @property
    def domain(self) -> constraints.Constraint:
        first = self.parts[0].domain if self.parts else constraints.real
        return constraints._widened(first, self._event_dims()[0])

    @property
    def codomain(self) -> constraints.Constraint:
        last = self.parts[-1].codomain if self.parts else constraints.real
        return constraints._widened(last, self._event_dims()[-1])

    bijective = property(lambda self: all(part.bijective for part in self.parts))
    sign = property(lambda self: math.prod(part.sign for part in self.parts))

    def _make_inverse(self) -> Transform:
        return ComposeTransform(part.inv for part in self.parts[::-1])

    def __repr__(self) -> str:
        return "ComposeTransform(\n    " + ",\n    ".join(map(repr, self.parts)) + "\n)"

    def __call__(self, x: Tensor) -> Tensor:
        for step in self.parts:
            x = step(x)
        return x

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        terms = []
        for count, (part, dims) in enumerate(zip(self.parts, self._event_dims(), strict=False), 1):
            image = y if count == len(self.parts) else part(x)
            term = part.log_abs_det_jacobian(x, image)
            terms.append(_sum_rightmost(term, dims - part.domain.event_dim))
            x = image
        return sum(terms[1:], terms[0]) if terms else rf.zeros_like(x)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        for step in self.parts:
            shape = step.forward_shape(shape)
        return shape

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self.inv.forward_shape(shape)


identity_transform = ComposeTransform([])


class IndependentTransform(Described):
    """The same map, with more dims counted as one event: only the Jacobian changes."""

    _fields = ("base_transform", "reinterpreted_batch_ndims")

    def __init__(
        self, base_transform: Transform, reinterpreted_batch_ndims: int, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.base_transform = base_transform.with_cache(cache_size)
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims

    def _joined(self, constraint: constraints.Constraint) -> constraints.Constraint:
        return constraints.independent(constraint, self.reinterpreted_batch_ndims)

    domain = property(lambda self: self._joined(self.base_transform.domain))
    codomain = property(lambda self: self._joined(self.base_transform.codomain))
    bijective = property(lambda self: self.base_transform.bijective)
    sign = property(lambda self: self.base_transform.sign)

    def __repr__(self) -> str:
        return f"IndependentTransform({self.base_transform}, {self.reinterpreted_batch_ndims})"

    def _call(self, x: Tensor) -> Tensor:
        split_shape(x.shape, self.domain.event_dim)
        return self.base_transform(x)

    def _inverse(self, y: Tensor) -> Tensor:
        split_shape(y.shape, self.codomain.event_dim)
        return self.base_transform.inv(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        each = self.base_transform.log_abs_det_jacobian(x, y)
        return _sum_rightmost(each, self.reinterpreted_batch_ndims)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self.base_transform.forward_shape(shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self.base_transform.inverse_shape(shape)


class _Piecewise(Described):
    """A transform for each piece of a tensor along `dim`."""

    def __init__(self, tseq: Iterable[Transform], dim: int, cache_size: int) -> None:
        super().__init__(cache_size)
        self.transforms: list[Transform] = cached(list(tseq), 1) if cache_size else list(tseq)
        self.dim = dim
        if not all(isinstance(each, Transform) for each in self.transforms):
            raise AssertionError(f"tseq must hold transforms, but is {self.transforms}")

    bijective = property(lambda self: all(each.bijective for each in self.transforms))

    def _require_length(self, x: Tensor, length: int) -> None:
        if not -x.ndim <= self.dim < x.ndim or x.shape[self.dim] != length:
            raise AssertionError(
                f"dim {self.dim} must have length {length}, but the shape is {tuple(x.shape)}"
            )

    def _cut(self, x: Tensor) -> Sequence[Tensor]:
        raise self._missing("_cut")

    def _join(self, pieces: list[Tensor]) -> Tensor:
        raise self._missing("_join")

    def _call(self, x: Tensor) -> Tensor:
        return self._join([f(a) for f, a in zip(self.transforms, self._cut(x), strict=True)])

    def _inverse(self, y: Tensor) -> Tensor:
        return self._join([f.inv(b) for f, b in zip(self.transforms, self._cut(y), strict=True)])

    def _jacobians(self, x: Tensor, y: Tensor) -> list[Tensor]:
        pieces = zip(self.transforms, self._cut(x), self._cut(y), strict=True)
        return [f.log_abs_det_jacobian(a, b) for f, a, b in pieces]


class StackTransform(_Piecewise):
    """Applies one transform to each index along `dim`."""

    _fields = ("transforms", "dim")

    def __init__(self, tseq: Iterable[Transform], dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(tseq, dim, cache_size)

    def _stacked(self, side: str) -> constraints.Constraint:
        return constraints.stack((getattr(each, side) for each in self.transforms), self.dim)

    domain = property(lambda self: self._stacked("domain"))
    codomain = property(lambda self: self._stacked("codomain"))

    def _cut(self, x: Tensor) -> Sequence[Tensor]:
        self._require_length(x, len(self.transforms))
        return x.unbind(self.dim)

    def _join(self, pieces: list[Tensor]) -> Tensor:
        return rf.stack(pieces, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._join(self._jacobians(x, y))


class CatTransform(_Piecewise):
    """Applies one transform to each stretch along `dim`. They have `lengths`, or else 1."""

    _fields = ("transforms", "dim", "lengths")

    def __init__(
        self,
        tseq: Iterable[Transform],
        dim: int = 0,
        lengths: Iterable[int] | None = None,
        cache_size: int = 0,
    ) -> None:
        super().__init__(tseq, dim, cache_size)
        count = len(self.transforms)
        self.lengths = [1] * count if lengths is None else list(lengths)
        if len(self.lengths) != count:
            raise AssertionError(f"{count} transforms cannot have lengths {self.lengths}")

    def _chained(self, side: str) -> constraints.Constraint:
        sets = (getattr(each, side) for each in self.transforms)
        return constraints.cat(sets, self.dim, self.lengths)

    domain = property(lambda self: self._chained("domain"))
    codomain = property(lambda self: self._chained("codomain"))
    length = property(lambda self: sum(self.lengths))

    def _cut(self, x: Tensor) -> Sequence[Tensor]:
        self._require_length(x, self.length)
        return x.split(self.lengths, self.dim)

    def _join(self, pieces: list[Tensor]) -> Tensor:
        return rf.cat(pieces, self.dim)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        pairs = zip(self.transforms, self._jacobians(x, y), strict=True)
        terms = [_sum_rightmost(term, self.event_dim - f.event_dim) for f, term in pairs]
        dim = self.dim % x.ndim
        return rf.cat(terms, dim) if dim < x.ndim - self.event_dim else sum(terms[1:], terms[0])
