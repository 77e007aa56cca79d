"""Probability distributions, with their transforms, constraints and KL divergences."""

import sys

# These two register the divergences.
from refflow.distributions import (
    constraints as constraints,
    cross_entropies as cross_entropies,
    divergences as divergences,
)
from refflow.distributions.categories import (
    Categorical,
    OneHotCategorical,
    OneHotCategoricalStraightThrough,
)
from refflow.distributions.circular import VonMises
from refflow.distributions.constraint_registry import biject_to, transform_to
from refflow.distributions.counts import (
    Bernoulli,
    Binomial,
    Geometric,
    Multinomial,
    NegativeBinomial,
    Poisson,
)
from refflow.distributions.derived import Independent, MixtureSameFamily, TransformedDistribution
from refflow.distributions.distribution import Distribution, ExponentialFamily
from refflow.distributions.gammas import Beta, Chi2, Dirichlet, Exponential, FisherSnedecor, Gamma
from refflow.distributions.kl import kl_divergence, register_kl
from refflow.distributions.location_scale import (
    Cauchy,
    GeneralizedPareto,
    Laplace,
    Normal,
    StudentT,
    Uniform,
)
from refflow.distributions.mapped import (
    Gumbel,
    HalfCauchy,
    HalfNormal,
    InverseGamma,
    Kumaraswamy,
    LogisticNormal,
    LogNormal,
    Pareto,
    Weibull,
)
from refflow.distributions.matrices import LKJCholesky, Wishart
from refflow.distributions.multivariate import LowRankMultivariateNormal, MultivariateNormal
from refflow.distributions.relaxed import (
    ContinuousBernoulli,
    RelaxedBernoulli,
    RelaxedOneHotCategorical,
)
from refflow.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    CatTransform,
    ComposeTransform,
    CorrCholeskyTransform,
    CumulativeDistributionTransform,
    ExpTransform,
    IndependentTransform,
    LowerCholeskyTransform,
    PositiveDefiniteTransform,
    PowerTransform,
    ReshapeTransform,
    SigmoidTransform,
    SoftmaxTransform,
    SoftplusTransform,
    StackTransform,
    StickBreakingTransform,
    TanhTransform,
    Transform,
    identity_transform,
)

__all__ = [
    "AbsTransform", "AffineTransform", "Bernoulli", "Beta", "Binomial", "CatTransform",
    "Categorical", "Cauchy", "Chi2", "ComposeTransform", "ContinuousBernoulli",
    "CorrCholeskyTransform", "CumulativeDistributionTransform", "Dirichlet", "Distribution",
    "ExpTransform", "Exponential", "ExponentialFamily", "FisherSnedecor", "Gamma",
    "GeneralizedPareto", "Geometric", "Gumbel", "HalfCauchy", "HalfNormal", "Independent",
    "IndependentTransform", "InverseGamma", "Kumaraswamy", "LKJCholesky", "Laplace", "LogNormal",
    "LogisticNormal", "LowRankMultivariateNormal", "LowerCholeskyTransform", "MixtureSameFamily",
    "Multinomial", "MultivariateNormal", "NegativeBinomial", "Normal", "OneHotCategorical",
    "OneHotCategoricalStraightThrough", "Pareto", "Poisson", "PositiveDefiniteTransform",
    "PowerTransform", "RelaxedBernoulli", "RelaxedOneHotCategorical", "ReshapeTransform",
    "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "StackTransform",
    "StickBreakingTransform", "StudentT", "TanhTransform", "Transform", "TransformedDistribution",
    "Uniform", "VonMises", "Weibull", "Wishart", "biject_to", "identity_transform", "kl_divergence",
    "register_kl", "transform_to",
]  # fmt: skip

# PyTorch has a module for each distribution. Here, each of those names leads to the family's.
_MODULE_NAMES = {
    "categories": "categorical one_hot_categorical",
    "circular": "von_mises",
    "counts": "bernoulli binomial geometric multinomial negative_binomial poisson",
    "derived": "independent mixture_same_family transformed_distribution",
    "distribution": "exp_family",
    "gammas": "beta chi2 dirichlet exponential fishersnedecor gamma",
    "location_scale": "cauchy generalized_pareto laplace normal studentT uniform",
    "mapped": "gumbel half_cauchy half_normal inverse_gamma kumaraswamy log_normal logistic_normal"
    " pareto weibull",
    "matrices": "lkj_cholesky wishart",
    "multivariate": "lowrank_multivariate_normal multivariate_normal",
    "relaxed": "continuous_bernoulli relaxed_bernoulli relaxed_categorical",
}
for _family, _names in _MODULE_NAMES.items():
    for _name in _names.split():
        globals()[_name] = sys.modules[f"{__name__}.{_name}"] = globals()[_family]
