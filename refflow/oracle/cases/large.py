"""Cases that are large enough to be split into blocks and among threads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow.oracle.case import Case, Judged, call
from refflow.oracle.cases.inputs import LARGE, LONG, Draw, given
from refflow.oracle.cases.linalg.matrices import dominant
from refflow.oracle.cases.rules import Cases, cases, rule

Build = Callable[[Draw], Case]
MATRIX, IMAGES, STEPS, BATCH, WIDTH = (269, 261), (2, 6, 71, 83), 2, 50, 35


def _large(names: str, build: Build, gradient: bool = False, **marks: Any) -> None:
    @cases(names, **marks)
    def generate(draw: Draw, op: str) -> Cases:
        return rule("gradient, large" if gradient else "large", build(draw.but(grad=gradient)))


def _layer(gates: int, states: int) -> Build:
    def build(x: Draw) -> Case:
        state = [x(1, BATCH, WIDTH) for _ in range(states)]
        weights = [x(gates * WIDTH, inputs, std=0.2) for inputs in (3, WIDTH)]
        hx = state if states > 1 else state[0]
        return call(x(STEPS, BATCH, 3), hx, weights, False, 1, 0.0, True, False, False)

    return build


def _alignments(x: Draw) -> Case:
    targets = x.but("int64").integers((BATCH, 9), 1, WIDTH)
    return call(x(41, BATCH, WIDTH, mean=-4), targets, (41,) * BATCH, (9,) * BATCH)


def _in(namespace: str, names: str) -> str:
    return " ".join(f"{namespace}.{name}" for name in names.split())


F = "nn.functional"
_ACTIVATIONS = "elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish silu softplus"
_EACH: dict[str, Any] = {"judged": Judged.POINTWISE}

_large(f"sigmoid tanh {_in(F, _ACTIVATIONS)}", lambda x: call(x(LARGE, std=0.5)), True, **_EACH)
_large(f"{F}.gelu", lambda x: call(x(LARGE, std=0.5), approximate="tanh"), True, **_EACH)
_large(
    "bitwise_left_shift bitwise_right_shift bitwise_xor",
    lambda x: call(x.indices(999, LARGE), x.indices(20, LARGE)),
)
_large(
    f"{F}.binary_cross_entropy",
    lambda x: call(x.uniform(MATRIX, 0.1, 0.9), x.uniform(MATRIX, 0, 1)),
    gradient=True,
)
_large(f"{F}.gaussian_nll_loss", lambda x: call(x(*MATRIX), x(*MATRIX), x.uniform(MATRIX, 0.5, 2)))
_large("bernoulli", lambda x: call(x.uniform(MATRIX, 0, 1)), judged=Judged.SEEDED)
_large("softmax log_softmax", lambda x: call(x(*MATRIX), 1), True)
_large("linalg.vector_norm", lambda x: call(x(*MATRIX), 2, 1))
_large("mv", lambda x: call(x(*MATRIX), x(MATRIX[1])))
_large("flip", lambda x: call(x(*MATRIX), (1,)))
_large(f"{F}.one_hot", lambda x: call(x.indices(MATRIX[1], MATRIX[0]), MATRIX[1]))
_large("scatter", lambda x: call(x(*MATRIX), 1, x.indices(MATRIX[1], *MATRIX), 2.5))
_large("index_fill", lambda x: call(x(*MATRIX), 0, x.indices(MATRIX[0], 301), 2.5))
_large(f"{F}.group_norm", lambda x: call(x(*IMAGES), 3, x(6), x(6)), True)
_large(f"{F}.unfold {F}.avg_pool2d", lambda x: call(x(*IMAGES), 3, stride=2, padding=1), True)
_large(f"{F}.interpolate", lambda x: call(x(*IMAGES), None, 2.0, "bilinear"), True)
_large(
    f"{F}.scaled_dot_product_attention", lambda x: call(*(x(2, 3, 101, 16) for _ in "qkv")), True
)
_large("rnn_tanh", _layer(gates=1, states=1), True)
_large("gru", _layer(gates=3, states=1), True)
_large("lstm", _layer(gates=4, states=2), True)

_BESSEL = """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 spherical_bessel_j0 modified_bessel_k0
    modified_bessel_k1 scaled_modified_bessel_k0 scaled_modified_bessel_k1"""
_POLYNOMIALS = """chebyshev_polynomial_t hermite_polynomial_h hermite_polynomial_he
    laguerre_polynomial_l legendre_polynomial_p"""

_large(_in("special", _BESSEL), lambda x: call(x.uniform(MATRIX, 0.2, 30)), **_EACH)
_large(_in("special", _POLYNOMIALS), lambda x: call(x(*MATRIX), x.indices(6, *MATRIX)), **_EACH)
_large("Tensor.polygamma mvlgamma", lambda x: call(x.uniform(MATRIX, 1.2, 9), 2), **_EACH)
_large("gcd lcm", lambda x: call(x.indices(999, LARGE), x.indices(999, LARGE)))
_large("sgn", lambda x: call(x.but("complex64")(LARGE)), **_EACH)
_large(f"{F}.softshrink", lambda x: call(x(LARGE)), True, **_EACH)
_large(f"{F}.threshold", lambda x: call(x(LARGE), 0.25, -2.0), **_EACH)
_large(_in(F, "mse_loss smooth_l1_loss"), lambda x: call(x(*MATRIX), x(*MATRIX)), True)
_large(
    f"{F}.binary_cross_entropy_with_logits",
    lambda x: call(x(*MATRIX), x.uniform(MATRIX, 0, 1)),
    True,
)
_large(
    f"{F}.cross_entropy {F}.nll_loss",
    lambda x: call(x(*MATRIX), x.indices(MATRIX[1], MATRIX[0])),
    True,
)
_large(f"{F}.glu", lambda x: call(x(2, LARGE), 0), True)
_large(f"{F}.pad", lambda x: call(x(*IMAGES), (1, 2, 3, 4), "reflect"), True)
_large(
    "logical_and logical_or logical_xor equal",
    lambda x: call(x.indices(2, LARGE), x.indices(2, LARGE)),
)
_large("bincount unique", lambda x: call(x.indices(999, LARGE)))
_large("cumsum", lambda x: call(x.but("int32").integers(MATRIX, -9, 9), 1))
_large("multinomial", lambda x: call(x.uniform(MATRIX, 0, 1), 3, True), judged=Judged.SEEDED)
_large("linalg.lu", lambda x: call(dominant(x, 8009, 9, 9)))
_large(f"{F}.ctc_loss", _alignments, True)
_large("cummax cummin median", lambda x: call(x(*MATRIX), 1))
_large("cumprod logcumsumexp", lambda x: call(x.uniform(MATRIX, 0.99, 1.01), 1), True)
_large("searchsorted", lambda x: call(given(range(-3, 4)), x(LARGE)))
_large("isin", lambda x: call(x.indices(999, LARGE), x.indices(999, 7)))
_large("cdist", lambda x: call(x(MATRIX[0], WIDTH), x(MATRIX[1], WIDTH), 1.0), True)
_large("pdist", lambda x: call(x(MATRIX[0], WIDTH)), True)
_large("fft.fft fft.irfft", lambda x: call(x.but("complex64")(*MATRIX)))
_large("fft.rfft", lambda x: call(x(*MATRIX)))
_large("linalg.inv cholesky_inverse", lambda x: call(dominant(x, 2003, 5, 5)))
_large("linalg.solve", lambda x: call(dominant(x, 2003, 5, 5), x(2003, 5, 3)), True)
_large("slogdet", lambda x: call(dominant(x, 2003, 5, 5)), True)
_large(f"{F}.adaptive_max_pool2d", lambda x: call(x(*IMAGES), (17, 23)))
_large(f"{F}.grid_sample", lambda x: call(x(*IMAGES), x.uniform((2, 53, 59, 2), -1.1, 1.1)), True)
_large(
    f"{F}.grid_sample",
    lambda x: call(x(*IMAGES), x.uniform((2, 53, 59, 2), -1.1, 1.1), "bicubic", "reflection"),
    True,
)
_large(f"{F}.interpolate", lambda x: call(x.but("uint8")(*IMAGES), (97, 61), None, "bilinear"))
_large(
    f"{F}.interpolate",
    lambda x: call(x.but("uint8")(*IMAGES), (97, 61), None, "lanczos", antialias=True),
)


@cases(f"{F}.embedding_bag")
def _bags(draw: Draw, op: str) -> Cases:
    operands = draw.indices(MATRIX[0], LONG), draw(*MATRIX), given(range(0, LONG, 7), "int64")
    return rule("large", call(*operands, mode="sum"), call(*operands, mode="max"))


@cases("scatter_reduce")
def _extremes(draw: Draw, op: str) -> Cases:
    operands = draw(*MATRIX), 1, draw.indices(MATRIX[1], *MATRIX), draw(*MATRIX)
    return rule("large", call(*operands, "amax"), call(*operands, "amin"))
