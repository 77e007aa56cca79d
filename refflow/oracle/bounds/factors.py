"""Judges a factorisation by its residual and structure, since its factors are not unique.

The signs and phases of vectors, the order of eigenvalues and the choice of pivots may vary. But the
factors must multiply back to the matrix, and each must have its promised structure: orthonormal,
triangular, sorted or a permutation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.op import OPS
from refflow.core.tensor.storage import Array
from refflow.ops.linalg import ldl
from refflow.ops.linalg.matrices import mirrored
from refflow.oracle.bounds.rounding import POINTWISE_ULPS, Arithmetic, is_inexact
from refflow.oracle.case import Case, Input


class Claim(NamedTuple):
    """A property that correct factors have, to within `bound`."""

    text: str
    error: Any  # An array of errors. For an exact claim, it says whether the claim is false.
    bound: Any = 0.0


@dataclass
class _Problem:
    """One matrix of a batch, with the call's arguments by name."""

    a: Array
    options: dict[str, Any]
    model: Arithmetic

    def share(self, terms: int) -> float:
        """Bounds the relative error of rounding a few factors and adding up `terms` terms."""
        stored = POINTWISE_ULPS * self.model.eps
        return float(self.model.sides * (stored + self.model.of_sum(terms)))

    def unitary_share(self, iterates: bool) -> float:
        """Bounds the relative error of the unitary steps that factorise a matrix of size `n`.

        It allows for `n` reflections or sweeps from each side, each with sums of `n` terms. An
        iterative method also drops entries that it considers converged, which in LAPACK adds up to
        `eps^(7/8)`.
        """
        dropped = math.pow(self.model.eps, 7 / 8) if iterates else 0.0
        return self.share(2 * max(self.a.shape) ** 2) + dropped

    def equal(self, text: str, left: Array, right: Array, iterates: bool = True) -> Claim:
        """Claims that two matrices agree, within a bound that is relative to the norm of `a`.

        The bound is not elementwise, because unitary steps mix the elements.
        """
        size = np.linalg.norm(self.a, 2)
        bound = self.unitary_share(iterates) * size + self.model.underflow(size)
        return Claim(text, left - right, bound)

    def orthonormal(self, name: str, Q: Array, iterates: bool = True) -> Claim:
        error = Q.conj().T @ Q - np.eye(Q.shape[1])
        return Claim(f"{name} has orthonormal columns", error, self.unitary_share(iterates))

    def product(self, text: str, matrix: Array, factors: Sequence[Array]) -> Claim:
        """Claims that the factors multiply to `matrix`, within the product's rounding error."""
        magnitude = np.linalg.multi_dot([np.abs(factor) for factor in factors])
        bound = self.share(max(self.a.shape)) * magnitude + self.model.underflow(magnitude)
        return Claim(text, np.linalg.multi_dot(factors) - matrix, bound)


def _svd(problem: _Problem, U: Array, S: Array, Vh: Array) -> Iterator[Claim]:
    k = len(S)
    yield Claim("S descends, and is not negative", np.diff(S, append=0) > 0)
    yield problem.orthonormal("U", U)
    yield problem.orthonormal("V", Vh.conj().T)
    yield problem.equal("U diag(S) Vᴴ = A", U[:, :k] * S @ Vh[:k], problem.a)


def _old_svd(problem: _Problem, U: Array, S: Array, V: Array) -> Iterator[Claim]:
    """Yields the claims about `svd` and the low-rank forms, whose cases ask for the full rank."""
    if problem.options.get("center"):
        problem.a = problem.a - problem.a.mean(0)
    if problem.options.get("M") is not None:
        problem.a = problem.a - problem.options["M"].values
    return _svd(problem, U, S, V.conj().T)


def _eigh(problem: _Problem, values: Array, V: Array) -> Iterator[Claim]:
    problem.a = mirrored(problem.a, upper=problem.options["UPLO"].upper() == "U")
    yield Claim("the eigenvalues ascend", np.diff(values) < 0)
    yield problem.orthonormal("V", V)
    yield problem.equal("A V = V diag(values)", problem.a @ V, V * values)


def _eigvals(problem: _Problem, values: Array) -> Iterator[Claim]:
    a, n = problem.a, len(values)
    yield Claim("the eigenvalues are finite", ~np.isfinite(values))
    distances = np.linalg.svdvals(a - values[:, None, None] * np.eye(n))[:, -1]
    yield problem.equal("A - value · I is singular", distances, np.zeros(n))
    # The power sums determine all eigenvalues, so they catch one that is repeated in place of
    # another.
    size = np.linalg.norm(a, 2) or 1.0
    for k in range(1, n + 1):
        error = np.trace(np.linalg.matrix_power(a / size, k)) - ((values / size) ** k).sum()
        yield Claim(f"Σ values^{k} = trace(A^{k})", error, k * n * problem.unitary_share(True))


def _eig(problem: _Problem, values: Array, V: Array) -> Iterator[Claim]:
    yield from _eigvals(problem, values)
    yield Claim("each vector has length 1", np.linalg.norm(V, axis=0) - 1, problem.share(len(V)))
    yield problem.equal("A V = V diag(values)", problem.a @ V, V * values)


def _qr(problem: _Problem, Q: Array, R: Array) -> Iterator[Claim]:
    yield Claim("R is upper triangular", np.tril(R, -1))
    if Q.size:
        yield problem.orthonormal("Q", Q, iterates=False)
        yield problem.equal("Q R = A", Q @ R, problem.a, iterates=False)
    else:  # Both sides are divided by the norm, so that they have the magnitude of A.
        a, size = problem.a, 2 * np.linalg.norm(problem.a, 2) or 1.0
        yield problem.equal("Rᴴ R = Aᴴ A", R.conj().T / size @ R, a.conj().T / size @ a, False)


def _geqrf(problem: _Problem, packed: Array, tau: Array) -> Iterator[Claim]:
    Q = np.eye(len(packed))
    for v, factor in zip((np.tril(packed, -1) + np.eye(*packed.shape)).T, tau, strict=False):
        Q = Q - factor * np.outer(Q @ v, v.conj())
    return _qr(problem, Q, np.triu(packed))


def _lu(problem: _Problem, P: Array, L: Array, U: Array) -> Iterator[Claim]:
    yield Claim("P is a permutation", (P * (1 - P) != 0) | (np.eye(len(P)) != P.T @ P))
    yield Claim("L is lower triangular, with a diagonal of ones", np.triu(L) - np.eye(*L.shape))
    yield Claim("U is upper triangular", np.tril(U, -1))
    # Without a limit on L, huge factors would widen the bound enough to accept any residual.
    # Complex pivots are chosen by |re| + |im|, so an element of L can reach sqrt(2).
    limit = math.sqrt(2) if problem.model.stored.is_complex else 1
    yield Claim("no element of L exceeds 1", np.maximum(abs(L) / limit - 1, 0), problem.share(1))
    yield problem.product("P L U = A", problem.a, [P, L, U])


def _packed_lu(problem: _Problem, packed: Array, pivots: Array, *info: Array) -> Iterator[Claim]:
    m, k = len(packed), len(pivots)
    yield Claim("each pivot names a row", (pivots < 1) | (pivots > m))
    P = np.eye(m)
    for row, other in enumerate(pivots - 1):
        P[:, [row, other]] = P[:, [other, row]]
    yield from _lu(problem, P, np.tril(packed[:, :k], -1) + np.eye(m, k), np.triu(packed[:k]))


def _ldl(problem: _Problem, packed: Array, pivots: Array, *info: Array) -> Iterator[Claim]:
    hermitian = problem.options["hermitian"]
    try:
        M, D = ldl.unpack(packed, pivots, hermitian)
    except RuntimeError:
        yield Claim("the pivots describe blocks of order 1 and 2", True)
        return
    yield Claim("the factors are in the lower triangle", np.triu(packed, 1))
    matrix = mirrored(problem.a, hermitian=hermitian)
    yield problem.product("M D Mᵀ = A", matrix, [M, D, M.conj().T if hermitian else M.T])


_CLAIMS_BY_NAME: dict[str, Callable[..., Iterator[Claim]]] = {
    "linalg.svd": _svd,
    "linalg.eigh": _eigh,
    "linalg.eig": _eig,
    "linalg.eigvals": _eigvals,
    "geqrf": _geqrf,
    "linalg.lu": _lu,
    **dict.fromkeys(["svd", "svd_lowrank", "pca_lowrank"], _old_svd),
    **dict.fromkeys(["linalg.qr", "qr"], _qr),
    **dict.fromkeys(["linalg.lu_factor", "linalg.lu_factor_ex", "lu", "Tensor.lu"], _packed_lu),
    **dict.fromkeys(["linalg.ldl_factor", "linalg.ldl_factor_ex"], _ldl),
}
_CLAIMS = {OPS[name]: claims for name, claims in _CLAIMS_BY_NAME.items()}


def broken_claim(case: Case, results: Sequence[Array], model: Arithmetic) -> Claim | None:
    """Returns the first claim that the results break, with its worst error and the bound there.

    A claim is only made once those before it hold, so it can rely on them.
    """
    keywords = {name: value for name, value in case.kwargs.items() if name != "out"}
    arguments = OPS[case.op].signature.bind(*case.args, **keywords)
    arguments.apply_defaults()
    matrices: Input = arguments.args[0]
    for place in np.ndindex(matrices.values.shape[:-2] if matrices.values.size else 0):
        problem = _Problem(_widened(matrices.values[place]), arguments.arguments, model)
        factors = [_widened(each[place]) if each.size else each for each in results]
        for claim in _CLAIMS[OPS[case.op]](problem, *factors):
            error, bound = np.broadcast_arrays(np.abs(claim.error), claim.bound)
            if not (error <= bound).all():
                worst = np.argmax(np.nan_to_num(error - bound, nan=np.inf))
                text = f"{claim.text} for matrix {place}" if place else claim.text
                return Claim(text, float(error.flat[worst]), float(bound.flat[worst]))
    return None


def _widened(x: Array) -> Array:
    return np.asarray(x, np.promote_types(x.dtype, np.float64) if is_inexact(x) else None)


def choices(ours: Array, theirs: Array, are_vectors: bool) -> Array:
    """Returns, for each matrix, the signed permutation `C` that takes `ours` nearest `theirs`.

    If `are_vectors` is true, the columns keep their order and may flip their signs. Otherwise each
    matrix is one row of values, which may be reordered.
    """
    if are_vectors:
        signs = np.where((ours.conj() * theirs).sum(-2, keepdims=True).real < 0, -1.0, 1.0)
        return np.asarray(np.eye(ours.shape[-1]) * signs)
    nearest = np.abs(ours.mT - theirs).argmin(-2, keepdims=True)
    return np.asarray(np.arange(ours.shape[-1])[:, None] == nearest, float)
