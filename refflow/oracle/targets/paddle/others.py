"""The entries of `refflow map` for Paddle that are not spellings of checked ops."""

from refflow.oracle.targets.spelling import Choices, Spelling, alike, formula, function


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

_F = "nn.functional"
_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"

# Ops that are random, that are other names for one that is checked, whose calls have too many forms
# for a table, or that Paddle lacks, so that a fault in their formula would not be Paddle's.
_UNCHECKED = {
    **alike("size", "rand randn"),
    **alike("low high size", "randint"),
    **alike("n", "randperm"),
    **alike("input", "rand_like randn_like bernoulli multinomial poisson numel is_complex"),
    **alike("input", "is_floating_point"),
    **alike("mean std size", "normal"),
    **alike("input", " ".join(f"{_F}.{name}" for name in _DROPOUTS.split())),
    **alike("input", f"{_F}.softmax {_F}.log_softmax", dim="axis"),
    **alike("input", f"relu:{_F}.relu selu:{_F}.selu celu:{_F}.celu"),
    **alike("logits", f"{_F}.gumbel_softmax", tau="temperature", dim="axis"),
    **alike("tensors", "meshgrid"),
    **alike("data", "as_tensor"),
    "tensor": function(
        "to_tensor", "data", device="place", requires_grad="stop_gradient"
    ).converting(requires_grad=Choices({False: True, True: False})),
    **alike("ndarray", "from_numpy"),
    **alike("obj", "is_tensor"),
    **alike("self", "Tensor.float Tensor.double Tensor.half Tensor.bfloat16 Tensor.bool"),
    **alike("self", "Tensor.long Tensor.int Tensor.short Tensor.cpu"),
    **alike("self size", "Tensor.view Tensor.new_zeros Tensor.new_ones Tensor.new_empty"),
    **alike("self other", "Tensor.view_as Tensor.type_as"),
    "addcmul": formula("paddle.add({input}, paddle.multiply({tensor1}, {tensor2}) * {value})"),
    "addcdiv": formula("paddle.add({input}, paddle.divide({tensor1}, {tensor2}) * {value})"),
    "adjoint": formula("paddle.conj(paddle.matrix_transpose({input}))"),
    "vdot": formula("paddle.dot(paddle.conj({input}), {other})"),
    "fliplr": formula("paddle.flip({input}, 1)"),
    "flipud": formula("paddle.flip({input}, 0)"),
}

SPELLINGS = {
    **_UNCHECKED,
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
