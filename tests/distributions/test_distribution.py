"""Validation, and subclasses that users write."""

import pytest
from twins import as_in_torch, assert_both_raise

BAD = {
    "scale": lambda d, t: d.Normal(0, 0),
    "nan": lambda d, t: d.Categorical(logits=t([float("nan"), 0])),
    "derived scale": lambda d, t: d.LogNormal(0, -1),
    "bounds": lambda d, t: d.Uniform(1, 0),
    "endless wait": lambda d, t: d.Geometric(0.0),
    "neither": lambda d, t: d.Bernoulli(),
    "no categories": lambda d, t: d.Categorical(t(1.0)),
    "text": lambda d, t: d.Normal("a", 1),
    "number as value": lambda d, t: d.Normal(0, 1).log_prob(1.0),
    "support": lambda d, t: d.Weibull(1, 1).log_prob(t(-1.0)),
    "batch": lambda d, t: d.Normal(t([0.0, 1]), 1).log_prob(t([1.0, 2, 3])),
    "event": lambda d, t: d.Dirichlet(t([1.0, 1])).log_prob(t([1.0])),
    "expand": lambda d, t: d.Normal(t([0.0, 1]), 1).expand([3]),
    "df": lambda d, t: d.Wishart(1.0, t([[1.0, 0], [0, 1]])),
    "too few dims": lambda d, t: d.Independent(d.Normal(0, 1), 1),
    "components": lambda d, t: d.MixtureSameFamily(
        d.Categorical(t([1.0])), d.Normal(t([0.0, 1]), 1)
    ),
    "cache": lambda d, t: d.ExpTransform(2),
    "no bijection": lambda d, t: d.biject_to(d.constraints.boolean),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_raises_as_in_torch(name):
    assert_both_raise(lambda library: BAD[name](library.distributions, library.tensor))


@as_in_torch
def test_validation_can_be_turned_off_and_stays_off_when_expanded(library):
    d = library.distributions
    unchecked = d.Exponential(1.0, validate_args=False).expand([2]).log_prob(library.tensor(-1.0))
    d.Distribution.set_default_validate_args(False)
    try:
        return unchecked, d.Normal(0, -1).scale
    finally:
        d.Distribution.set_default_validate_args(True)


@as_in_torch
def test_a_subclass_with_its_own_init_needs_its_own_expand(library):
    class Tagged(library.distributions.Normal):
        def __init__(self, loc):
            super().__init__(loc, 2.0)
            self.tag = self.loc + 1

    class Expanding(Tagged):
        def expand(self, batch_shape, _instance=None):
            new = self._get_checked_instance(Expanding, _instance)
            new.tag = self.tag.expand(batch_shape)
            return super().expand(batch_shape, _instance=new)

    with pytest.raises(NotImplementedError):
        Tagged(1.0).expand([2])
    wide = Expanding(1.0).expand([2])
    return type(wide).__name__, wide.tag, wide.scale


@as_in_torch
def test_a_distribution_and_a_transform_of_ones_own_work_together(library):
    d = library.distributions

    class Ramp(d.Distribution):
        arg_constraints = {"slope": d.constraints.positive}  # noqa: RUF012
        support, has_rsample = d.constraints.real, True

        def __init__(self, slope):
            self.slope = slope
            super().__init__(slope.shape)

        def rsample(self, sample_shape=()):
            return self.slope.expand(self._extended_shape(sample_shape)) * 1

        def log_prob(self, value):
            self._validate_sample(value)
            return -self.slope * value

    class Shift(d.Transform):
        domain = codomain = d.constraints.real
        bijective, sign = True, 1

        def _call(self, x):
            return x + 1

        def _inverse(self, y):
            return y - 1

        def log_abs_det_jacobian(self, x, y):
            return x * 0

    with pytest.raises(ValueError, match="slope"):
        Ramp(library.tensor(-1.0))
    both = d.TransformedDistribution(Ramp(library.tensor([2.0, 3], requires_grad=True)), Shift(1))
    return (
        both.has_rsample,
        both.sample((2,)),
        both.log_prob(both.rsample()),
        repr(both.base_dist).split("(")[0],
    )
