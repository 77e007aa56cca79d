"""Every op's first and second derivatives, against finite differences, on its oracle cases.

A case is checked along random directions, which costs a few calls however large it is.
"""

import numpy as np
import pytest

import refflow
from refflow.core.dispatch import reference
from refflow.core.dispatch.backend import using
from refflow.core.dispatch.op import OPS
from refflow.core.trees import tree_map
from refflow.oracle.case import Input, Judged, Named
from refflow.oracle.cases import GENERATORS, public_ops
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.targets.backend import BackendTarget

# Ops whose gradient is by design not their derivative. Each docstring says what it is instead.
NOT_DERIVATIVES = {"nn.functional.ctc_loss", "ctc_loss"}
# These are differentiable only within a set of inputs, or up to a phase. They are held to finite
# differences there, below and in linalg/test_factor_gradients.py.
NOT_DERIVATIVES |= {"nn.functional.binary_cross_entropy", "svd", "linalg.svd", "linalg.eig"}
NOT_DERIVATIVES |= {"linalg.eigh", "linalg.eigvalsh", "linalg.cholesky", "linalg.cholesky_ex"}
NOT_DERIVATIVES |= {"cholesky", "cholesky_solve", "cholesky_inverse"}
# As in PyTorch, these have no derivative in their first operand, or in either.
WITHOUT_DERIVATIVE = {"igamma": 1, "igammac": 1, "special.zeta": 1, "heaviside": 2}
# Central differences of width h err by h² and by rounding / h, which balance at about 2⁻¹⁸.
# A wrong formula errs by a share near 1, and a right one by about 2⁻³⁵ times its conditioning.
WIDTH, AGREEMENT = 2.0**-18, 2.0**-17


def chosen_cases(op):
    """Its first real and its first complex call of each kind that is differentiated."""
    found = []
    for generator in GENERATORS[OPS[op]]:
        firsts = {}
        for case in generator(Draw(np.random.default_rng(1)), op):
            is_ordinary = case.rule == "gradient" and case.judged is not Judged.SEEDED
            if case.has_gradient and is_ordinary and case.judged is not Judged.LAYOUT:
                firsts.setdefault("complex64" in case.dtypes, case.but(op=op, form=op))
        found += firsts.values()
    return found


class Function:
    """A case as a function, in double precision, of its inputs that require a gradient."""

    def __init__(self, case, first=0):
        self.case, self.target = case, BackendTarget(reference.backend)
        self.varied = [x for x in case.inputs.values() if x.requires_grad][first:]
        self.point = [self.wide(x).detach().clone() for x in self.varied]

    def wide(self, input):
        x = self.target.make(input).detach()
        return x.cdouble() if x.is_complex() else x.double() if x.is_floating_point() else x

    def __call__(self, leaves):
        def convert(argument):
            if isinstance(argument, Input):
                given = dict(zip(self.varied, leaves, strict=True))
                return given[argument].clone() if argument in given else self.wide(argument)
            return self.target.find(argument.name) if isinstance(argument, Named) else argument

        refflow.manual_seed(0)  # a randomised factorisation must make the same choices each time
        path, args, kwargs = self.target.spell(self.case)
        returned = self.target._call(path, *tree_map(convert, (args, dict(kwargs))))
        results = returned if isinstance(returned, tuple | list) else [returned]
        doubles = (refflow.float64, refflow.complex128)  # a cast to fewer bits moves in steps
        return [y for y in results if getattr(y, "requires_grad", False) and y.dtype in doubles]


def directions(tensors, seed):
    generator = refflow.Generator().manual_seed(seed)
    return [refflow.randn(x.shape, dtype=x.dtype, generator=generator) for x in tensors]


def projected(tensors, seed):
    """One real number that depends on all finite elements."""
    pairs = zip(tensors, directions(tensors, seed), strict=True)
    return sum((x.where(x.isfinite(), 0) * weights.conj()).real.sum() for x, weights in pairs)


def gradient(number, leaves):
    if not getattr(number, "requires_grad", False):
        return [refflow.zeros_like(x) for x in leaves]
    return refflow.autograd.grad(number, leaves, create_graph=True, materialize_grads=True)


def assert_is_derivative(function, point):
    def at(step):
        moves = zip(point, directions(point, seed=1), strict=True)
        return [(x + step * move).requires_grad_() for x, move in moves]

    leaves = at(0)
    claimed = float(projected(gradient(function(leaves), leaves), seed=1))
    above, below = (float(function(at(step))) for step in (WIDTH, -WIDTH))
    measured = (above - below) / (2 * WIDTH)
    assert abs(claimed - measured) <= AGREEMENT * max(abs(measured), abs(above), 1)


@pytest.mark.parametrize("op", [op for op in public_ops() if op not in NOT_DERIVATIVES])
def test_first_and_second_derivatives_match_finite_differences(op):
    checked = 0
    with using(reference.backend):
        for case in chosen_cases(op):
            function = Function(case, WITHOUT_DERIVATIVE.get(op, 0))
            try:
                if not function([x.clone().requires_grad_() for x in function.point]):
                    continue
            except (RuntimeError, ValueError, TypeError, IndexError):
                continue  # the op refuses this case, as the comparison with PyTorch confirms

            def value(leaves, function=function):
                return projected(function(leaves), seed=2)

            assert_is_derivative(value, function.point)
            assert_is_derivative(lambda xs: projected(gradient(value(xs), xs), 3), function.point)
            checked += 1
    if not checked:
        pytest.skip("it has no gradient")


def test_the_gradient_of_ctc_loss_is_its_derivative_after_log_softmax():
    def loss(xs):
        targets = refflow.tensor([[1, 1], [2, 0]])
        return refflow.nn.functional.ctc_loss(xs[0].log_softmax(2), targets, (5, 4), (2, 1))

    assert_is_derivative(loss, directions([refflow.empty(5, 2, 3, dtype=refflow.float64)], seed=0))


def test_the_gradient_of_binary_cross_entropy_is_its_derivative_inside_the_unit_interval():
    def loss(xs):
        return refflow.nn.functional.binary_cross_entropy(xs[0].sigmoid(), xs[1].sigmoid())

    point = directions([refflow.empty(5, dtype=refflow.float64)] * 2, seed=0)
    assert_is_derivative(loss, point)
    assert_is_derivative(lambda xs: projected(gradient(loss(xs), xs), 3), point)


def test_a_gradient_that_is_off_by_a_thousandth_is_caught():
    def off(xs):
        return (xs[0] * 1.001 - xs[0].detach() * 0.001).sum()

    with pytest.raises(AssertionError):
        assert_is_derivative(off, [refflow.ones(3, dtype=refflow.float64)])
