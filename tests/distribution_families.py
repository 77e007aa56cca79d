"""An example of every distribution, and the means to compare it between libraries."""

import numpy as np

A, B, P, LOC = [0.7, 2.5], [1.5, 3.0], [0.2, 0.85], [-0.5, 1.0]
WEIGHTS, MATRIX = [[1.0, 2, 3], [4, 0.5, 1]], [[2.0, 0.6], [0.6, 1.0]]


def simple(*arguments):
    return lambda kind, d, t: kind(*map(t, arguments))


def symmetric(matrix):
    return (matrix + matrix.mT) / 2


FAMILIES = {
    **dict.fromkeys(["Bernoulli", "ContinuousBernoulli", "Geometric"], simple(P)),
    **dict.fromkeys(["Chi2", "Exponential", "HalfCauchy", "HalfNormal", "Poisson"], simple(A)),
    **dict.fromkeys(["Beta", "Gamma", "Kumaraswamy", "Weibull"], simple(A, B)),
    **dict.fromkeys(["Cauchy", "Gumbel", "Laplace", "LogNormal", "Normal"], simple(LOC, B)),
    **dict.fromkeys(["LogisticNormal", "VonMises"], simple(LOC, B)),
    **dict.fromkeys(["Categorical", "Dirichlet", "OneHotCategorical"], simple(WEIGHTS)),
    "OneHotCategoricalStraightThrough": simple(WEIGHTS),
    "Uniform": simple([0.1, 0.3], [0.6, 0.9]),
    "Pareto": simple([0.05, 2.0], [3.5, 4.0]),
    "InverseGamma": simple([6.0, 9.0], B),
    "FisherSnedecor": simple([3.0, 7.0], [14.0, 20.0]),
    "StudentT": simple([6.0, 9.0], LOC, B),
    "GeneralizedPareto": simple(LOC, B, [-0.3, 0.2]),
    "NegativeBinomial": simple(B, P),
    "RelaxedBernoulli": simple(1.5, P),
    "RelaxedOneHotCategorical": simple(1.5, WEIGHTS),
    "LowRankMultivariateNormal": simple([LOC, A], [[1.0], [0.5]], B),
    "Binomial": lambda kind, d, t: kind(6, logits=t(LOC)),
    "Multinomial": lambda kind, d, t: kind(5, logits=t(WEIGHTS)),
    "LKJCholesky": lambda kind, d, t: kind(3, t(A)),
    "MultivariateNormal": lambda kind, d, t: kind(
        t([LOC, A]), precision_matrix=symmetric(t(MATRIX))
    ),
    "Wishart": lambda kind, d, t: kind(t([4.0, 6.5]), symmetric(t(MATRIX))),
    "Independent": lambda kind, d, t: kind(d.Normal(t(WEIGHTS), t(2.0)), 1),
    "MixtureSameFamily": lambda kind, d, t: kind(
        d.Categorical(t(WEIGHTS)), d.Normal(t(WEIGHTS), t(2.0))
    ),
    "TransformedDistribution": lambda kind, d, t: kind(
        d.Normal(t(0.5), t(1.5)), [d.AffineTransform(t(LOC), -0.5), d.TanhTransform()]
    ),
}


def build(library, name, factor=1.0, dtype="float64", grad=True):
    """The example with its parameters times `factor`, and those parameters."""
    leaves = []

    def tensor(values):
        x = library.tensor(np.array(values) * factor).to(getattr(library, dtype))
        leaves.append(x.requires_grad_(grad))
        return x

    d = library.distributions
    return FAMILIES[name](getattr(d, name), d, tensor), leaves


def plain(x):
    return np.array(x.detach().numpy())


def with_gradients(library, result, leaves):
    """The result, and the gradients of a weighted sum of it if it is finite."""
    slopes = [None] * len(leaves)
    if result.requires_grad and result.isfinite().all():
        weights = library.arange(1, result.numel() + 1).reshape(result.shape)
        slopes = library.autograd.grad((result * weights).sum(), leaves, allow_unused=True)
    pairs = zip(slopes, leaves, strict=True)
    return [plain(result), *(plain(leaf * 0 if slope is None else slope) for slope, leaf in pairs)]


def attempt(run, library):
    try:
        return run(library)
    except NotImplementedError:
        return None


def agree(ours, theirs, what=""):
    """To half of float64's digits. PyTorch's gradient of `digamma` has little more."""
    if ours is None or theirs is None:
        assert ours is theirs, what
    elif isinstance(theirs, list):
        for a, b in zip(ours, theirs, strict=True):
            agree(a, b, what)
    else:
        np.testing.assert_allclose(
            ours, theirs, rtol=2**-26, atol=2**-26, err_msg=what, strict=True
        )
