"""What `refflow map` says of Paddle beyond the spellings of ops."""

from refflow.oracle.targets.spelling import Spelling, function


def _distribution(name: str, **renamed: str) -> tuple[str, Spelling]:
    return f"distributions.{name}", function(f"distribution.{name}", "", **renamed)


_ALIKE = """
    Bernoulli Binomial Categorical Cauchy Chi2 ContinuousBernoulli Dirichlet Distribution
    Exponential ExponentialFamily Gamma Geometric Gumbel LKJCholesky Laplace LogNormal Multinomial
    MultivariateNormal Normal Poisson StudentT Uniform kl_divergence
    Transform AbsTransform AffineTransform ExpTransform SigmoidTransform SoftmaxTransform
    StickBreakingTransform TanhTransform
"""
_RANK = {"reinterpreted_batch_ndims": "reinterpreted_batch_rank"}

SPELLINGS = {
    "__version__": function("__version__", ""),
    "flash_attn.__version__": function("__version__", ""),
    "cuda.is_bf16_supported": function("cuda.is_bf16_supported", ""),
    "amp.autocast": function("amp.autocast", ""),
    "distributions.ComposeTransform": function("distribution.ChainTransform", "parts"),
    **dict(map(_distribution, _ALIKE.split())),
    **dict(
        [
            _distribution("Beta", concentration1="alpha", concentration0="beta"),
            _distribution("Independent", base_distribution="base", **_RANK),
            _distribution("TransformedDistribution", base_distribution="base"),
            _distribution("IndependentTransform", base_transform="base", **_RANK),
            _distribution("PowerTransform", exponent="power"),
            _distribution("StackTransform", tseq="transforms", dim="axis"),
            _distribution(
                "ReshapeTransform", in_shape="in_event_shape", out_shape="out_event_shape"
            ),
        ]
    ),
}

NOTES = {
    "flash_attn.__version__": "FlashAttention is a part of Paddle, and has no version of its own.",
    "amp.autocast": "Paddle ignores `device_type` and `cache_enabled`.",
    "distributions.Categorical": (
        "Paddle's `sample` and `entropy` take `logits` for logarithms, but its `probs` and "
        "`log_prob` take them for weights."
    ),
    "nn.functional.linear": "`paddle.nn.functional.linear` takes the weight transposed.",
    "nn.functional.batch_norm": "Paddle's `momentum` is 1 minus PyTorch's.",
    "equal": "`paddle.equal` compares element by element, and `equal_all` gives a tensor.",
}
