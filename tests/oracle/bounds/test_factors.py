"""The oracle on factorisations: other choices pass, and planted faults do not."""

import pytest

import refflow as rf
from refflow import linalg


def is_small_and_real(case):
    """The changes below are written for float32 matrices that are not empty."""
    a = case.args[0].values
    is_plain = case.dtypes == ("float32",) and "out" not in case.kwargs and len(case.args) == 1
    return is_plain and case.rule in ("plain", "gradient", "shapes") and a.shape[-1] > 1


@pytest.fixture
def verdicts(planted):
    """Checks an op whose factors are passed through `change`."""

    def check(name, change):
        def changed(*args, **kwargs):
            factors = getattr(linalg, name)(*args, **kwargs)
            return change(*factors) if isinstance(factors, tuple) else change(factors)

        report = planted(f"linalg.{name}", changed, keep=is_small_and_real)
        assert report.judged[f"linalg.{name}"] > 3
        return {finding.verdict: finding.expected for finding in report.findings}

    return check


def signs(x):
    """-1, 1, -1, ... for the columns."""
    return rf.tensor([-1.0, 1.0] * x.shape[-1])[: x.shape[-1]]


def flipped(left, right):
    return left * signs(left), right * signs(left)[:, None]


def flipped_svd(U, S, Vh):
    U, Vh = flipped(U, Vh)
    return U, S, Vh


def with_doubled_gradient(x):
    return 2 * x - x.detach()


def first_twice(x):
    return rf.cat([x[..., :1], x[..., :-1]], -1)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("svd", flipped_svd),
        ("qr", flipped),
        ("eigh", lambda values, V: (values, V * signs(V))),
        ("eig", lambda values, V: (values.roll(1, -1), V.roll(1, -1) * 1j)),
        ("eigvals", lambda values: values.flip(-1)),
    ],
)
def test_other_signs_phases_and_orders_pass(verdicts, name, change):
    assert verdicts(name, change) == {}


@pytest.mark.parametrize(
    ("name", "change", "verdict", "claim"),
    [
        ("svd", lambda U, S, Vh: (U * signs(U), S, Vh), "wrong value", "= A"),
        ("svd", lambda U, S, Vh: (U.flip(-1), S.flip(-1), Vh.flip(-2)), "wrong value", "descends"),
        ("svd", lambda U, S, Vh: (U * 2, S / 2, Vh), "wrong value", "orthonormal"),
        ("svd", lambda U, S, Vh: (U, S * (1 + 2**-16), Vh), "inaccurate", "= A"),
        ("qr", lambda Q, R: (Q.flip(-1), R.flip(-2)), "wrong value", "triangular"),
        ("eigh", lambda values, V: (values, V.flip(-1)), "wrong value", "A V"),
        ("eig", lambda values, V: (first_twice(values), first_twice(V)), "wrong value", "trace"),
        ("eig", lambda values, V: (values, V * 2), "wrong value", "length"),
        ("eigvals", lambda values: values * 1.5, "wrong value", "singular"),
        ("lu", lambda P, L, U: (P.mT, L, U), "wrong value", "P L U"),
        ("lu_factor", lambda LU, pivots: (LU, pivots - 1), "wrong value", ""),
        ("ldl_factor", lambda LD, pivots: (LD * 2, pivots), "wrong value", "M D"),
    ],
)
def test_factors_that_break_a_claim_are_faults(verdicts, name, change, verdict, claim):
    assert claim in verdicts(name, change)[verdict]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("svd", lambda U, S, Vh: flipped_svd(with_doubled_gradient(U), S, Vh)),
        ("qr", lambda Q, R: flipped(with_doubled_gradient(Q), R)),
        ("eigvals", lambda values: with_doubled_gradient(values).flip(-1)),
        ("lu", lambda P, L, U: (P, with_doubled_gradient(L), U)),
    ],
)
def test_a_wrong_gradient_is_found_whatever_the_choices(verdicts, name, change):
    assert verdicts(name, change).keys() == {"wrong gradient"}


def test_a_tie_between_pivots_may_go_either_way(planted):
    def from_the_bottom(A):
        P, L, U = linalg.lu(A.flip(-2))
        return P.flip(-2), L, U

    def has_ties(case):
        return case.rule.endswith("equal pivots")

    assert not linalg.lu(rf.ones(2, 2)).P.equal(from_the_bottom(rf.ones(2, 2))[0])
    report = planted("linalg.lu", from_the_bottom, keep=has_ties)
    assert report.judged["linalg.lu"] and not report.findings
