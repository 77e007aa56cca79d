"""JAX as a target, with 64-bit types turned on."""

from dataclasses import replace

from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.targets.adapter import SUBGRADIENTS, Adapter, Convention, Vjp
from refflow.oracle.targets.numpy_like import AXIS, FULL_NUMPY, has_dim, shared_conventions
from refflow.oracle.targets.spelling import Spelling, Table, alike, formula, function


def _within(namespace: str, spelling: Spelling) -> Spelling:
    return replace(spelling, path=f"{namespace}.{spelling.path}") if spelling.path else spelling


def _convolutions(rank: int) -> list[Spelling]:
    """Spells a convolution without and with a bias, which JAX leaves to its user to add."""

    def each(value: int | tuple[int, ...]) -> tuple[int, ...]:
        sizes = (value,) if isinstance(value, int) else tuple(value)
        return sizes * rank if len(sizes) == 1 else sizes

    bare = (
        "jax.lax.conv_general_dilated({input}, {weight}, {stride}, {padding}, "
        "rhs_dilation={dilation}, feature_group_count={groups})"
    )
    return [
        formula(expression)
        .when(lambda a: a["input"].values.ndim == rank + 2 and not isinstance(a["padding"], str))
        .converting(stride=each, dilation=each, padding=lambda pad: [(n, n) for n in each(pad)])
        for expression in (bare, f"{bare} + {{bias}}[:{', None' * rank}]")
    ]


_SPECIAL = "scipy.special"
_F = "nn.functional."

_OPS: Table = {
    **{op: _within("numpy", each) for op, each in FULL_NUMPY.items() if isinstance(each, Spelling)},
    **alike("input", "rsqrt", "lax"),
    **alike("input", "argsort", "numpy", dim="axis", descending="descending", stable="stable"),
    "topk": function("lax.top_k", "input k", dim="axis"),
    "logcumsumexp": function("lax.cumlogsumexp", dim="axis").when(
        lambda a: has_dim(a) and a["dim"] >= 0
    ),
    "complex": function("lax.complex", "real imag"),
    "sort": formula(
        "(jnp.sort({input}, {dim}, descending={descending}), "
        "jnp.argsort({input}, {dim}, descending={descending}))"
    ),
    **{f"conv{rank}d": _convolutions(rank) for rank in (1, 2, 3)},
    # Special functions
    **alike("input", "erf erfc erfinv lgamma:gammaln digamma logit", _SPECIAL),
    **alike("input", "special.i0e special.i1 special.i1e special.entr", _SPECIAL),
    **alike("input", "special.ndtr special.log_ndtr special.ndtri special.erfcx", _SPECIAL),
    **alike("input other", "igamma:gammainc igammac:gammaincc special.zeta", _SPECIAL),
    **alike("input other", "xlogy special.xlog1py", _SPECIAL),
    **alike("n input", "polygamma", _SPECIAL),
    **alike("input p", "mvlgamma:multigammaln", _SPECIAL),
    **alike("input", "logsumexp", _SPECIAL, **AXIS),
    "matrix_exp": function("scipy.linalg.expm"),
    "linalg.solve_triangular": formula(
        "jax.lax.linalg.triangular_solve({A}, {B}, left_side={left}, lower=not {upper}, "
        "unit_diagonal={unitriangular})"
    ).when(lambda a: a["A"].values.shape[:-2] == a["B"].values.shape[:-2]),
    # Activations
    **alike("input", f"relu sigmoid selu {_F}relu6 {_F}silu {_F}mish {_F}softplus", "nn"),
    **alike("input", f"{_F}logsigmoid:log_sigmoid {_F}softsign:soft_sign", "nn"),
    **alike("input", f"{_F}hardsigmoid:hard_sigmoid {_F}hardswish:hard_swish", "nn"),
    **alike("input", f"{_F}hardtanh:hard_tanh", "nn"),
    **alike("input", f"celu {_F}elu", "nn", alpha="alpha"),
    **alike("input", f"{_F}leaky_relu", "nn", negative_slope="negative_slope"),
    **alike("input", f"softmax log_softmax {_F}glu", "nn", dim="axis"),
    f"{_F}gelu": formula("jax.nn.gelu({input}, approximate={approximate})").converting(
        approximate={"none": False, "tanh": True}.__getitem__
    ),
}

adapter = Adapter(
    imports='import jax\nimport jax.numpy as jnp\n\njax.config.update("jax_enable_x64", True)',
    module="jax",
    tensor="jnp.asarray({array})",
    dtype="jnp.{name}",
    permute="jnp.transpose({x}, {dims})",
    expand="jnp.broadcast_to({x}, {shape})",
    conj="jnp.conj({x})",
    gradients=Vjp(
        "jax.vjp({f}, {inputs})[1]({grad})",
        of_complex="map(jnp.conj, jax.vjp({f}, {inputs})[1]({grad}.conj()))",
    ),
    jvp="jax.jvp({f}, [{inputs}], [{tangents}])[1]",
    hvp="jax.jvp(lambda *xs: jax.vjp({f}, *xs)[1]({grad}), [{inputs}], [{tangents}])[1]",
    use_device='jax.config.update("jax_default_device", jax.devices({device})[0])',
    ops=_OPS,
    refusals=[
        "does not accept dtype",
        "Unsupported dtype",
        "requires arguments to have the same dtypes",
    ],
    conventions=[
        Convention("The sign of NaN is NaN", "sign sgn", "wrong value", "NaN*"),
        Convention(
            "An index out of range is clamped or gives a fill value, and raises nothing",
            "__getitem__ index_select take take_along_dim",
            "missing error",
        ),
        SUBGRADIENTS,
        *shared_conventions("JAX"),
    ],
    profile=Profile(flush_to_zero=True),
    install="jax",
)
