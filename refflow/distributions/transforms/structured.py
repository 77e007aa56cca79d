"""Transforms of whole vectors and matrices."""

from __future__ import annotations

import math
from collections.abc import Sequence

import refflow as rf
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import finfo
from refflow.core.tensor.metadata import Size
from refflow.distributions import constraints
from refflow.distributions.transforms.base import Described, split_shape
from refflow.distributions.transforms.pointwise import TanhTransform, inside_unit_interval
from refflow.distributions.utils import triangle_order, tril_matrix_to_vec, vec_to_tril_matrix
from refflow.nn.functional import logsigmoid, pad


def _sum_before(x: Tensor) -> Tensor:
    return pad(x.cumsum(-1), (1, 0))[..., :-1]


def _sum_after(x: Tensor) -> Tensor:
    return _sum_before(x.flip(-1)).flip(-1)


def _longer(shape: Sequence[int], by: int) -> Size:
    batch, (length,) = split_shape(shape, 1)
    return Size((*batch, length + by))


class SoftmaxTransform(Described):
    """y = softmax(x), which forgets a shift of all of x."""

    domain, codomain = constraints.real_vector, constraints.simplex

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _longer(shape, 0)

    inverse_shape = forward_shape


class StickBreakingTransform(Described):
    """From n numbers to n + 1 shares: each number says how much of the rest to break off.

    Zeros give equal shares.
    """

    domain, codomain, bijective = constraints.real_vector, constraints.simplex, True

    @staticmethod
    def _even_odds(x: Tensor) -> Tensor:
        """The log-odds at each break that make all shares equal."""
        return -rf.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _call(self, x: Tensor) -> Tensor:
        odds = x + self._even_odds(x)
        taken, left = inside_unit_interval(odds.sigmoid()), (-odds).sigmoid()
        left = left.clamp(min=finfo(x.dtype).tiny).cumprod(-1)
        return pad(taken, (0, 1), value=1) * pad(left, (1, 0), value=1)

    def _inverse(self, y: Tensor) -> Tensor:
        left = _sum_after(y)[..., :-1].clamp(min=finfo(y.dtype).tiny)
        return y[..., :-1].log() - left.log() - self._even_odds(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        odds = x + self._even_odds(x)
        return (logsigmoid(odds) + logsigmoid(-odds).cumsum(-1)).sum(-1)

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _longer(shape, 1)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return _longer(shape, -1)


class CorrCholeskyTransform(Described):
    """From n(n-1)/2 numbers to the Cholesky factor of a correlation matrix of order n.

    The tanh of each is a partial correlation: the share that it takes of its row's unused length.
    """

    domain, codomain, bijective = constraints.real_vector, constraints.corr_cholesky, True

    @staticmethod
    def _log_shares_left(x: Tensor) -> Tensor:
        """log(1 - tanh²x), below the diagonal."""
        return vec_to_tril_matrix(TanhTransform().log_abs_det_jacobian(x, x), -1)

    def _call(self, x: Tensor) -> Tensor:
        shares = vec_to_tril_matrix(x.tanh(), -1)
        unused = (_sum_before(self._log_shares_left(x)) / 2).exp()
        return (shares + rf.eye(shares.shape[-1], dtype=x.dtype, device=x.device)) * unused

    def _inverse(self, y: Tensor) -> Tensor:
        left = tril_matrix_to_vec(_sum_after(y.square()), -1).sqrt()
        return (tril_matrix_to_vec(y, -1) / left).asinh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        left = self._log_shares_left(x)
        return (left + _sum_before(left).tril(-1) / 2).sum((-2, -1))

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        batch, (length,) = split_shape(shape, 1)
        return Size((*batch, *[triangle_order(length, -1)] * 2))

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        batch, (rows, columns) = split_shape(shape, 2)
        if rows != columns:
            raise ValueError(f"expected square matrices, but the shape is {tuple(shape)}")
        return Size((*batch, math.comb(rows, 2)))


class LowerCholeskyTransform(Described):
    """Keeps the lower triangle, and takes the exponential of the diagonal."""

    domain, codomain = constraints.independent(constraints.real, 2), constraints.lower_cholesky

    def _call(self, x: Tensor) -> Tensor:
        return rf.diag_embed(x.diagonal(0, -2, -1).exp()) + x.tril(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return rf.diag_embed(y.diagonal(0, -2, -1).log()) + y.tril(-1)


class PositiveDefiniteTransform(Described):
    """y = L·Lᵀ, with L from `LowerCholeskyTransform`."""

    domain, codomain = LowerCholeskyTransform.domain, constraints.positive_definite

    def _call(self, x: Tensor) -> Tensor:
        root = LowerCholeskyTransform()(x)
        return root @ root.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(rf.linalg.cholesky(y))


class ReshapeTransform(Described):
    """Reshapes events from `in_shape` to `out_shape`."""

    bijective, _fields = True, ("in_shape", "out_shape")

    def __init__(
        self, in_shape: Sequence[int], out_shape: Sequence[int], cache_size: int = 0
    ) -> None:
        if math.prod(in_shape) != math.prod(out_shape):
            raise ValueError(f"{tuple(in_shape)} cannot be reshaped to {tuple(out_shape)}")
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)

    domain = property(lambda self: constraints.independent(constraints.real, len(self.in_shape)))
    codomain = property(lambda self: constraints.independent(constraints.real, len(self.out_shape)))

    @staticmethod
    def _swap(shape: Sequence[int], old: Sequence[int], new: Sequence[int]) -> Size:
        batch, event = split_shape(shape, len(old))
        if event != tuple(old):
            raise ValueError(f"expected a shape that ends in {tuple(old)}, not {tuple(shape)}")
        return Size((*batch, *new))

    def forward_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._swap(shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Sequence[int]) -> Sequence[int]:
        return self._swap(shape, self.out_shape, self.in_shape)

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(self._swap(x.shape, self.in_shape, ()))
