"""Normal distributions of vectors, and the base of all that take a covariance in three forms."""

from __future__ import annotations

import math

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.distributions import constraints
from refflow.distributions.distribution import SCALAR, Builtin, Distribution, Shape
from refflow.distributions.location_scale import LOG_ROOT_TWO_PI
from refflow.distributions.utils import lazy_property


def _identity(like: Tensor) -> Tensor:
    return rf.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def solve_lower(root: Tensor, right: Tensor) -> Tensor:
    return rf.linalg.solve_triangular(root, right, upper=False)


def log_diagonal(root: Tensor) -> Tensor:
    """Returns half the log-determinant of `root·rootᵀ`."""
    return root.diagonal(0, -2, -1).log().sum(-1)


def _apply(matrix: Tensor, vectors: Tensor) -> Tensor:
    return (vectors.unsqueeze(-2) @ matrix.mT).squeeze(-2)


def _whitened_square(root: Tensor, vectors: Tensor) -> Tensor:
    """Returns `|root⁻¹·v|²`. Vectors that share a matrix are solved together."""
    shared = max(vectors.ndim + 1 - root.ndim, 0)
    leading = vectors.shape[:shared]
    columns = vectors.reshape(math.prod(leading), *vectors.shape[shared:]).movedim(0, -1)
    squares = solve_lower(root, columns.to(root.dtype)).square().sum(-2).movedim(-1, 0)
    return squares.reshape((*leading, *squares.shape[1:]))


def _precision_to_scale_tril(P: Tensor) -> Tensor:
    """Factoring with rows and columns reversed gives U·Uᵀ, so the covariance's root is U⁻ᵀ."""
    upper = rf.linalg.cholesky(P.flip(-2, -1)).flip(-2, -1)
    return solve_lower(upper.mT, _identity(P))


class Covariant(Builtin):
    """Has a covariance, kept as a Cholesky factor that is not broadcast over the batch."""

    _MATRICES = {
        "covariance_matrix": constraints.positive_definite,
        "precision_matrix": constraints.positive_definite,
        "scale_tril": constraints.lower_cholesky,
    }
    has_rsample = True
    _unbroadcasted_scale_tril: Tensor

    def _one_matrix(self, *forms: Tensor | None, error: type[Exception]) -> tuple[str, Tensor]:
        given = [(k, v) for k, v in zip(self._MATRICES, forms, strict=True) if v is not None]
        if len(given) != 1:
            raise error(f"{type(self).__name__} needs exactly one of {', '.join(self._MATRICES)}")
        name, matrix = given[0]
        if matrix.ndim < 2:
            raise ValueError(f"{name} needs two dims or more, but has shape {tuple(matrix.shape)}")
        return name, matrix

    def _factorize(self, name: str, matrix: Tensor) -> None:
        if name == "covariance_matrix":
            matrix = rf.linalg.cholesky(matrix)
        elif name == "precision_matrix":
            matrix = _precision_to_scale_tril(matrix)
        self._unbroadcasted_scale_tril = matrix

    def _over_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand(*self.batch_shape, -1, -1)

    @lazy_property
    def scale_tril(self) -> Tensor:
        return self._over_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        root = self._unbroadcasted_scale_tril
        return self._over_batch(root @ root.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        return self._over_batch(rf.cholesky_inverse(self._unbroadcasted_scale_tril))


class Gaussian(Builtin):
    """A normal distribution of vectors. A subclass knows its covariance Σ."""

    support, has_rsample = constraints.real_vector, True
    loc: Tensor
    mean = mode = property(lambda self: self.loc)

    def _mahalanobis(self, vectors: Tensor) -> Tensor:
        """Returns `vᵀ·Σ⁻¹·v` for each vector."""
        raise self._missing("_mahalanobis")

    def _half_log_det(self) -> Tensor:
        raise self._missing("_half_log_det")

    def _precision_diagonal(self) -> Tensor:
        raise self._missing("_precision_diagonal")

    def _factors(self) -> tuple[Tensor, Tensor | None]:
        """Returns W and d such that `Σ = W·Wᵀ + diag(d)`."""
        raise self._missing("_factors")

    @property
    def variance(self) -> Tensor:
        factor, diagonal = self._factors()
        variance = factor.square().sum(-1)
        return (variance if diagonal is None else variance + diagonal).expand(self.loc.shape)

    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._mahalanobis(self._valid(value) - self.loc)
        return -distance / 2 - (self._half_log_det() + self.event_shape[0] * LOG_ROOT_TWO_PI)

    def entropy(self) -> Tensor:
        entropy = self._half_log_det() + self.event_shape[0] * (LOG_ROOT_TWO_PI + 0.5)
        return entropy.expand(self.batch_shape)

    def rsample(self, sample_shape: Shape = SCALAR) -> Tensor:
        factor, diagonal = self._factors()
        noise = self.loc.new_empty(*sample_shape, *self.batch_shape, factor.shape[-1]).normal_()
        draws = self.loc + _apply(factor, noise)
        if diagonal is None:
            return draws
        return draws + diagonal.sqrt() * self._blank(sample_shape, self.loc).normal_()


class MultivariateNormal(Gaussian, Covariant):
    """Takes a covariance, its inverse, or its lower Cholesky factor, which is cheapest."""

    arg_constraints = {"loc": constraints.real_vector, **Covariant._MATRICES}

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Tensor | None = None,
        precision_matrix: Tensor | None = None,
        scale_tril: Tensor | None = None,
        validate_args: bool | None = None,
    ) -> None:
        forms = covariance_matrix, precision_matrix, scale_tril
        name, matrix = self._one_matrix(*forms, error=ValueError)
        order = matrix.shape[-1]
        if not loc.ndim or loc.shape[-1] not in (1, order):
            raise ValueError(
                f"loc has the shape {tuple(loc.shape)}, but {name} {tuple(matrix.shape)}"
            )
        batch = rf.broadcast_shapes(loc.shape[:-1], matrix.shape[:-2])
        # Validate the matrix once, not once per batch member.
        self._keep(loc=loc.expand(*batch, order), **{name: matrix})
        Distribution.__init__(self, batch, (order,), validate_args)
        vars(self)[name] = self._over_batch(matrix)
        self._factorize(name, matrix)

    def _mahalanobis(self, vectors: Tensor) -> Tensor:
        return _whitened_square(self._unbroadcasted_scale_tril, vectors)

    def _half_log_det(self) -> Tensor:
        return log_diagonal(self._unbroadcasted_scale_tril)

    def _precision_diagonal(self) -> Tensor:
        return self.precision_matrix.diagonal(0, -2, -1)

    def _factors(self) -> tuple[Tensor, None]:
        return self._unbroadcasted_scale_tril, None


class LowRankMultivariateNormal(Gaussian):
    """Has the covariance cov_factor·cov_factorᵀ + diag(cov_diag), and never forms it unasked.

    By Woodbury's identity, only the capacitance I + Wᵀ·D⁻¹·W is factored.
    """

    arg_constraints = {
        "loc": constraints.real_vector,
        "cov_factor": constraints.independent(constraints.real, 2),
        "cov_diag": constraints.independent(constraints.positive, 1),
    }
    cov_factor: Tensor
    cov_diag: Tensor

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: bool | None = None
    ) -> None:
        event = loc.shape[-1:]
        if not event or cov_factor.shape[-2:-1] != event or cov_diag.shape[-1:] != event:
            raise ValueError(
                "loc, cov_factor and cov_diag must have shapes (..., n), (..., n, rank) and "
                f"(..., n), not {tuple(loc.shape)}, {tuple(cov_factor.shape)} "
                f"and {tuple(cov_diag.shape)}"
            )
        try:
            shape = rf.broadcast_shapes(loc.shape, cov_factor.shape[:-1], cov_diag.shape)
        except RuntimeError as error:
            raise ValueError(
                f"the batches of loc, cov_factor and cov_diag differ: {error}"
            ) from None
        factors = cov_factor.expand(*shape, -1)
        self._keep(loc=loc.expand(shape), cov_factor=factors, cov_diag=cov_diag.expand(shape))
        super().__init__(shape[:-1], event, validate_args)
        self._factor, self._diagonal = cov_factor, cov_diag
        scaled = cov_factor.mT / cov_diag.unsqueeze(-2)
        self._capacitance_tril = rf.linalg.cholesky(scaled @ cov_factor + _identity(cov_factor))
        self._correction = solve_lower(self._capacitance_tril, scaled)  # Σ⁻¹ = D⁻¹ - CᵀC

    def _mahalanobis(self, vectors: Tensor) -> Tensor:
        plain = (vectors.square() / self._diagonal).sum(-1)
        return plain - _apply(self._correction, vectors).square().sum(-1)

    def _half_log_det(self) -> Tensor:
        return log_diagonal(self._capacitance_tril) + self._diagonal.log().sum(-1) / 2

    def _precision_diagonal(self) -> Tensor:
        return 1 / self._diagonal - self._correction.square().sum(-2)

    def _factors(self) -> tuple[Tensor, Tensor]:
        return self._factor, self._diagonal

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        matrix = self._factor @ self._factor.mT + self._diagonal.diag_embed()
        return matrix.expand(*self.batch_shape, -1, -1)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        matrix = (1 / self._diagonal).diag_embed() - self._correction.mT @ self._correction
        return matrix.expand(*self.batch_shape, -1, -1)

    @lazy_property
    def scale_tril(self) -> Tensor:
        # With the diagonal scaled to I, no eigenvalue is below 1.
        deviations = self._diagonal.sqrt().unsqueeze(-1)
        scaled = self._factor / deviations
        root = rf.linalg.cholesky(scaled @ scaled.mT + _identity(self._diagonal))
        return (deviations * root).expand(*self.batch_shape, -1, -1)
