import numpy as np
import pytest
import torch
from distribution_families import agree, attempt, plain, with_gradients

import refflow

TRANSFORMS = {
    **{
        name: lambda d, t, name=name: getattr(d, f"{name}Transform")()
        for name in [
            "Abs",
            "CorrCholesky",
            "Exp",
            "LowerCholesky",
            "PositiveDefinite",
            "Sigmoid",
            "Softmax",
            "Softplus",
            "StickBreaking",
            "Tanh",
        ]
    },
    "Affine": lambda d, t: d.AffineTransform(t([1.0, 2, 3]), -2.0, event_dim=1),
    "Power": lambda d, t: d.PowerTransform(t([-1.0, 2, 0.5])),
    "Reshape": lambda d, t: d.ReshapeTransform((3, 3), (9,)),
    "Cumulative": lambda d, t: d.CumulativeDistributionTransform(d.Normal(t(0.0), 2)),
    "Independent": lambda d, t: d.IndependentTransform(d.ExpTransform(), 2),
    "Cat": lambda d, t: d.CatTransform([d.ExpTransform(), d.TanhTransform()], -1, [1, 2]),
    "Stack": lambda d, t: d.StackTransform([d.ExpTransform(), d.TanhTransform()]),
    "Compose": lambda d, t: d.ComposeTransform(
        [d.ExpTransform(), d.StickBreakingTransform(), d.ExpTransform().inv]
    ),
    "identity": lambda d, t: d.identity_transform,
}
CONSTRAINTS = {
    **{
        name: lambda c, name=name: getattr(c, name)
        for name in torch.distributions.constraints.__all__
        if isinstance(
            getattr(torch.distributions.constraints, name),
            torch.distributions.constraints.Constraint,
        )
        and name != "dependent"
    },
    "less_than": lambda c: c.less_than(0.5),
    "half_open": lambda c: c.half_open_interval(0, 1),
    "integers": lambda c: c.integer_interval(-1, 0),
    "multinomial": lambda c: c.multinomial(1),
    "independent": lambda c: c.independent(c.interval(-1, 2), 2),
    "cat": lambda c: c.cat([c.positive, c.unit_interval], -1, [2, 1]),
    "stack": lambda c: c.stack([c.positive, c.real, c.unit_interval], -1),
}
POINTS = np.random.default_rng(0).uniform(0.1, 1.5, (2, 3, 3))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_are_those_of_torch(name):
    def make(library):
        return TRANSFORMS[name](library.distributions, lambda x: library.tensor(x).double())

    def quantity(of):
        def run(library):
            x = library.tensor(POINTS, requires_grad=True)
            return with_gradients(library, of(make(library), x), [x])

        agree(attempt(run, refflow), attempt(run, torch))

    quantity(lambda f, x: f(x))
    quantity(lambda f, x: f.inv(f(x)))
    quantity(lambda f, x: f.log_abs_det_jacobian(x, f(x)))
    quantity(lambda f, x: f.inv.log_abs_det_jacobian(f(x), x))

    def facts(f):
        shape = f.forward_shape(POINTS.shape)
        return (
            tuple(shape),
            tuple(f.inverse_shape(shape)),
            f.bijective,
            f.domain.event_dim,
            f.codomain.event_dim,
        )

    assert facts(make(refflow)) == facts(make(torch))


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_cache_inverts_to_the_very_input(name):
    f, x = TRANSFORMS[name](refflow.distributions, refflow.tensor), refflow.tensor(POINTS)
    cached = f.with_cache()
    assert cached.inv(cached(x)) is x
    assert cached == f and f.inv.inv is f and f.inv == cached.inv


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_constraints_and_their_transforms_are_those_of_torch(name):
    matrices = [*POINTS, *np.tril(POINTS), np.eye(3), -np.eye(3), np.zeros((3, 3)), np.eye(3) + 1]

    def checks(library):
        c = CONSTRAINTS[name](library.distributions.constraints)
        return c.event_dim, c.is_discrete, [c.check(library.tensor(x)).tolist() for x in matrices]

    assert checks(refflow) == checks(torch)
    for registry in "biject_to", "transform_to":

        def image(library, registry=registry):
            c = CONSTRAINTS[name](library.distributions.constraints)
            return plain(getattr(library.distributions, registry)(c)(library.tensor(POINTS)))

        agree(attempt(image, refflow), attempt(image, torch))


@pytest.mark.parametrize("diag", [-2, -1, 0, 1, 2])
def test_a_triangle_survives_being_a_vector(diag):
    matrix, utils = refflow.arange(32.0).view(2, 4, 4), refflow.distributions.utils
    assert utils.vec_to_tril_matrix(utils.tril_matrix_to_vec(matrix, diag), diag).equal(
        matrix.tril(diag)
    )
