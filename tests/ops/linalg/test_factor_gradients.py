"""First and second derivatives of the factorisations, against finite differences.

Each function here is made of the factors in a way that their signs, phases and order do not affect.
"""

import numpy as np
import pytest

import refflow as rf
from refflow import linalg
from refflow.autograd import gradcheck


def singular_projectors(a):
    U, S, Vh = linalg.svd(a)
    k = len(S)
    return U[:, :k] * S**2 @ Vh[:k] + U[:, :1] @ Vh[:1]


def hermitian_projectors(a):
    values, V = linalg.eigh(a + a.mH)
    return V * values.exp() @ V.mH + V[:, :1] @ V[:, :1].mH


def eigenprojectors(a):
    values, V = linalg.eig(a)
    return V * values.exp() @ V.mH  # which depends on the vectors' lengths too


def unsigned_qr(a):
    Q, R = linalg.qr(a)
    signs = R.diagonal().sgn()
    return rf.cat([(Q * signs).flatten(), (R / signs[:, None]).flatten()])


def joined_slogdet(a):
    sign, size = linalg.slogdet(a)
    return 3 * sign + size


OF_ANY_SHAPE = {
    "svd": singular_projectors,
    "svdvals": linalg.svdvals,
    "qr": unsigned_qr,
    "lu_factor": lambda a: linalg.lu_factor(a).LU,
    "pinv": linalg.pinv,
}
OF_SQUARES = {
    "eigh": hermitian_projectors,
    "eig": eigenprojectors,
    "cholesky": lambda a: linalg.cholesky(a @ a.mH + rf.eye(len(a))),
    "cholesky_inverse": lambda a: rf.cholesky_inverse(a.tril() + 3 * rf.eye(len(a))),
    "cholesky_solve": lambda a: rf.cholesky_solve(a, a.tril() + 3 * rf.eye(len(a))),
    "eigvalsh": lambda a: linalg.eigvalsh(a + a.mH),
    "slogdet": joined_slogdet,
    "det": linalg.det,
    "matrix_exp": linalg.matrix_exp,
}
CALLS = [(name, (3, 3)) for name in OF_SQUARES]
CALLS += [(name, shape) for name in OF_ANY_SHAPE for shape in [(3, 2), (2, 3)]]


def drawn(shape, dtype, seed):
    parts = np.random.default_rng(seed).normal(size=(*shape, 2))
    return rf.tensor(parts @ [1, 1j] if dtype.is_complex else parts[..., 0], dtype=dtype)


def gradient_of(function):
    def gradient(a):
        result = function(a)
        weights = drawn(result.shape, result.dtype, seed=1)
        return rf.autograd.grad(result, a, weights, create_graph=True)[0]

    return gradient


@pytest.mark.parametrize("dtype", [rf.float64, rf.complex128], ids=str)
@pytest.mark.parametrize(("name", "shape"), CALLS, ids=str)
def test_both_derivatives_agree_with_finite_differences(name, shape, dtype):
    function = (OF_ANY_SHAPE | OF_SQUARES)[name]
    a = drawn(shape, dtype, seed=0).requires_grad_()
    assert gradcheck(function, (a,))
    assert gradcheck(rf.enable_grad()(gradient_of(function)), (a,))


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    singular, regular = [[1, 2], [2, 4]], [[1, 0], [0, 1]]
    a = rf.tensor([singular, regular, [[0, 0], [0, 0]]], dtype=rf.float64, requires_grad=True)
    assert gradcheck(linalg.det, (a,))


@pytest.mark.parametrize("values", [linalg.eigvalsh, linalg.eigvals, lambda a: linalg.svd(a).S])
def test_equal_values_have_a_gradient_while_their_vectors_are_unused(values):
    a = rf.eye(3, requires_grad=True)
    values(a).real.sum().backward()
    assert a.grad.tolist() == rf.eye(3).tolist()


@pytest.mark.parametrize("vectors", [lambda a: linalg.svd(a).U, lambda a: linalg.eig(a)[1]])
def test_a_loss_that_depends_on_a_phase_is_refused(vectors):
    a = drawn((3, 3), rf.complex128, seed=0).requires_grad_()
    with pytest.raises(RuntimeError, match="phase"):
        vectors(a).imag.sum().backward()
