"""Every op's first and second derivatives, against finite differences, on its oracle cases.

A case is checked along random directions, which costs a few calls however large it is.
"""

import numpy as np
import pytest

import refflow
from refflow.core import reference
from refflow.core.backend import using
from refflow.oracle.case import Input, Judged, Named, substituted
from refflow.oracle.cases import GENERATORS, public_ops
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.targets.backend import BackendTarget

# Ops whose gradient is by design not their derivative. Each docstring says what it is instead.
NOT_DERIVATIVES = {"nn.functional.ctc_loss"}
# Central differences of width h err by h² and by rounding / h, which balance at about 2⁻¹⁸.
# A wrong formula errs by a share near 1, and a right one by about 2⁻³⁵ times its conditioning.
WIDTH, AGREEMENT = 2.0**-18, 2.0**-17


def double_cases(op):
    """Its float64 and complex cases with gradients, all in double precision."""
    draw = Draw(np.random.default_rng(1))
    found = [case for generator in GENERATORS[op] for case in generator(draw, op)]
    return [
        case.but(op=op, form=op)
        for case in found
        if case.rule == "gradient"
        and case.judged in (Judged.VALUES, Judged.POINTWISE)
        and {x.dtype for x in case.inputs.values() if x.requires_grad} & {"float64", "complex64"}
    ]


class Function:
    """A case as a function of those of its inputs that require a gradient."""

    def __init__(self, case):
        self.case, self.target = case, BackendTarget(reference.backend)
        self.varied = [x for x in case.inputs.values() if x.requires_grad]
        self.point = [self.wide(x).detach().clone() for x in self.varied]
        self.is_complex = any(x.is_complex() for x in self.point)

    def wide(self, input):
        x = self.target.make(input)
        return x.cdouble() if x.is_complex() else x.double() if x.is_floating_point() else x

    def __call__(self, leaves):
        def convert(argument):
            if isinstance(argument, Input):
                given = dict(zip(self.varied, leaves, strict=True))
                return given[argument].clone() if argument in given else self.wide(argument)
            return self.target.find(argument.name) if isinstance(argument, Named) else argument

        path, args, kwargs = self.target.spell(self.case)
        returned = self.target._call(path, *substituted((args, dict(kwargs)), convert))
        results = returned if isinstance(returned, tuple | list) else [returned]
        return [y for y in results if isinstance(y, refflow.Tensor) and y.requires_grad]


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
        for function in map(Function, double_cases(op)):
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
