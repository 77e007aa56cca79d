"""Distributions of covariance and correlation matrices."""

from __future__ import annotations

import math
import warnings

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.distributions import constraints
from refflow.distributions.distribution import (
    SCALAR,
    Builtin,
    Distribution,
    ExponentialFamily,
    Shape,
    Value,
)
from refflow.distributions.multivariate import Covariant, log_diagonal
from refflow.distributions.utils import vec_to_tril_matrix
from refflow.ops.random.standard_gamma import _standard_gamma

_REDRAWS = 10


def _steps(count: int, like: Tensor) -> Tensor:
    return rf.arange(count, dtype=like.dtype, device=like.device)


def _chi(df: Tensor) -> Tensor:
    return (2 * _standard_gamma(df / 2)).sqrt()


class Wishart(Covariant, ExponentialFamily):
    """The sum of `df` outer products of centred normal vectors with the given covariance."""

    support = constraints.positive_definite
    _mean_carrier_measure = 0
    df: Tensor

    def __init__(
        self,
        df: Value,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = covariance_matrix, precision_matrix, scale_tril
        name, matrix = self._one_matrix(*forms, error=AssertionError)
        df = df if isinstance(df, Tensor) else matrix.new_tensor(df)
        self._order = matrix.shape[-1]
        if (df <= self._order - 1).any():
            raise ValueError(f"df must exceed {self._order - 1} for this order, but is {df}")
        if (df < self._order).any():
            warnings.warn(f"with df below {self._order}, draws are often singular", stacklevel=2)
        batch = rf.broadcast_shapes(df.shape, matrix.shape[:-2])
        self._keep(df=df.expand(batch), **{name: matrix.expand(*batch, -1, -1)})
        Distribution.__init__(self, batch, matrix.shape[-2:], validate_args)
        self._factorize(name, matrix)

    @property
    def arg_constraints(self) -> dict[str, constraints.Constraint]:
        return {**self._MATRICES, "df": constraints.greater_than(self._order - 1)}

    @property
    def _surplus(self) -> Tensor:
        return self.df - self._order - 1

    mean = property(lambda self: self.df[..., None, None] * self.covariance_matrix)
    _natural_params = property(lambda self: (self.precision_matrix / -2, self._surplus / 2))

    def _log_normalizer(self, x: Tensor, y: Tensor) -> Tensor:
        half_df = y + (self._order + 1) / 2
        return half_df.mvlgamma(self._order) - half_df * (-x).logdet()

    @property
    def mode(self) -> Tensor:
        surplus = self._surplus.where(self._surplus > 0, math.nan)
        return surplus[..., None, None] * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        spread = self.covariance_matrix.diagonal(0, -2, -1)
        products = spread[..., None] * spread[..., None, :]
        return self.df[..., None, None] * (products + self.covariance_matrix.square())

    def _draw(self, sample_shape: Shape) -> Tensor:
        """Draws the Cholesky factor by Bartlett's decomposition."""
        root, batch = self._unbroadcasted_scale_tril, (*sample_shape, *self.batch_shape)
        diagonal = _chi((self.df[..., None] - _steps(self._order, root)).expand(*batch, -1))
        below = root.new_empty(*batch, math.comb(self._order, 2)).normal_()
        root = root @ (diagonal.diag_embed() + vec_to_tril_matrix(below, -1))
        return root @ root.mT

    def rsample(
        self, sample_shape: Shape = SCALAR, max_try_correction: int | None = None
    ) -> Tensor:
        """Draws samples. Any that rounding leaves singular are redrawn up to `max_try_correction`
        times.
        """
        draws = self._draw(sample_shape)
        for _ in range(_REDRAWS if max_try_correction is None else max_try_correction):
            if (good := self.support.check(draws)).all():
                return draws
            draws = draws.where(good[..., None, None], self._draw(sample_shape))
        if not self.support.check(draws).all():
            warnings.warn("some draws from the Wishart distribution are singular", stacklevel=2)
        return draws

    def _log_scale(self) -> Tensor:
        """Returns `log det(2Σ)`."""
        return 2 * log_diagonal(self._unbroadcasted_scale_tril) + self._order * math.log(2)

    def _log_area(self) -> Tensor:
        return (self.df / 2).mvlgamma(self._order) + self.df / 2 * self._log_scale()

    def _mean_log_det(self) -> Tensor:
        halves = (self.df[..., None] - _steps(self._order, self.scale_tril)) / 2
        return halves.digamma().sum(-1) + self._log_scale()

    def _log_density(self, value: Tensor, log_det: Tensor) -> Tensor:
        trace = (self.precision_matrix * value).sum((-2, -1))
        return (self._surplus * log_det - trace) / 2 - self._log_area()

    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_density(self._valid(value), rf.linalg.slogdet(value).logabsdet)

    def entropy(self) -> Tensor:
        return (self.df * self._order - self._surplus * self._mean_log_det()) / 2 + self._log_area()


class LKJCholesky(Builtin):
    """Cholesky factors of correlation matrices M, with density proportional to det(M)^(c - 1).

    Rows are independent. Left of the diagonal, row i has density proportional to
    (1 - |w|²)^(bᵢ - 1) on the unit ball, with bᵢ = c + (dim - 1 - i) / 2 for the concentration c.
    """

    arg_constraints = {"concentration": constraints.positive}
    support = constraints.corr_cholesky
    concentration: Tensor

    def __init__(
        self, dim: int, concentration: Value = 1.0, validate_args: bool | None = None
    ) -> None:
        if dim < 2:
            raise ValueError(f"dim must be at least 2, not {dim}")
        self.dim = dim
        super().__init__(
            self._keep_broadcast(concentration=concentration), (dim, dim), validate_args
        )

    def _row_shapes(self) -> Tensor:
        return self.concentration[..., None] + _steps(self.dim, self.concentration).flip(0) / 2

    def sample(self, sample_shape: Shape = SCALAR) -> Tensor:
        # Normals and a chi, scaled to length 1 together, have that density.
        blank = self._blank(sample_shape, self.concentration)
        diagonal = _chi(2 * self._row_shapes().detach().expand(blank.shape[:-1]))
        rows = blank.normal_().tril(-1) + diagonal.diag_embed()
        return rows / rf.linalg.vector_norm(rows, dim=-1, keepdim=True)

    def log_prob(self, value: Tensor) -> Tensor:
        b, half_i = self._row_shapes()[..., 1:], _steps(self.dim, self.concentration)[1:] / 2
        volumes = half_i * math.log(math.pi) + b.lgamma() - (b + half_i).lgamma()
        diagonal = self._valid(value).diagonal(0, -2, -1)[..., 1:]
        return (2 * (b - 1) * diagonal.log() - volumes).sum(-1)
