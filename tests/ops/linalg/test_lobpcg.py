"""`lobpcg` against SciPy's solver of the generalised problem, and finite differences."""

import numpy as np
import pytest
import scipy.linalg

import refflow


def definite(seed):
    a = np.random.default_rng(seed).normal(size=(6, 6))
    return a @ a.T + 6 * np.eye(6)


@pytest.mark.parametrize("largest", [None, True, False])
@pytest.mark.parametrize("b", [None, definite(1)], ids=["plain", "generalised"])
def test_it_gives_the_extreme_eigenpairs_in_order(b, largest):
    a, B = definite(0), None if b is None else refflow.tensor(b)
    values, V = refflow.lobpcg(refflow.tensor(a), 2, B, largest=largest)
    chosen = [0, 1] if largest is False else [5, 4]
    true_values, true_V = scipy.linalg.eigh(a, b)
    refflow.testing.assert_close(values, refflow.tensor(true_values[chosen]))
    refflow.testing.assert_close(
        V * V[0].sign(), refflow.tensor(true_V * np.sign(true_V[0]))[:, chosen]
    )


def test_its_gradient_agrees_with_finite_differences():
    def solve(a, b):
        values, V = refflow.lobpcg(a + a.T, 2, b + b.T)
        return values, V**2

    operands = tuple(refflow.tensor(definite(seed), requires_grad=True) for seed in (0, 1))
    assert refflow.autograd.gradcheck(solve, operands)


def test_a_tracker_is_refused():
    with pytest.raises(NotImplementedError, match="no iterations"):
        refflow.lobpcg(refflow.eye(3), tracker=print)


def test_the_gradient_matches_finite_differences_in_each_element():
    root = refflow.arange(16, dtype=refflow.float64).view(4, 4).cos()
    A, B = ((x @ x.T + refflow.eye(4)).requires_grad_() for x in (root, root.exp()))
    assert refflow.autograd.gradcheck(lambda A, B: refflow.lobpcg(A, 1, B)[0], (A, B))
