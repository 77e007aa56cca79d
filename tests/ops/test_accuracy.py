"""The reference against mpmath, over each function's whole range.

Run as a script, this rewrites the table in docs/accuracy.md.
"""

import math
import re
from collections.abc import Callable
from functools import cache, partial, reduce
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest

import refflow
from refflow.oracle.bounds.rounding import POINTWISE_ULPS

PAGE = Path(__file__).parents[2] / "docs" / "accuracy.md"
DTYPES = ("float32", "float64")
ALL, POSITIVE, UNIT, ODDS = (-math.inf, math.inf), (0, math.inf), (-1, 1), (0, 1)


class Function(NamedTuple):
    exact: Callable
    domains: tuple = (ALL,)  # for each operand an open interval, or a list of its values
    call: Callable | None = None  # by default, the op that it is named for
    density: int = 64  # of the points; lower where mpmath is slow


def of(exact, *domains, call=None, slow=False):
    return Function(exact, domains or (ALL,), call, 16 if slow or len(domains) > 1 else 64)


besselk = cache(mp.besselk)


def erfc(x):
    """Far out, mpmath's own runs into Python's floats; the tail is then far below any dtype's."""
    return mp.erfc(x) if abs(x) < 1e6 else 1 - mp.sign(x)


def erfcx(x):
    if x > 1e6:
        return (1 - 1 / (2 * x * x)) / (x * mp.sqrt(mp.pi))
    return mp.exp(x * x) * erfc(x)


def ndtr(x):
    return erfc(-x / mp.sqrt(2)) / 2


def log_ndtr(x):
    return mp.log1p(-ndtr(-x)) if x > 0 else mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2


def ndtri(p):
    if p >= 0.5:
        return 0 if p == 0.5 else -ndtri(1 - p)
    return mp.findroot(lambda x: log_ndtr(x) - mp.log(p), -mp.sqrt(-2 * mp.log(2 * p)))


def sigmoid(x):
    return 1 / (1 + mp.exp(-x))


def softplus(x):
    return max(x, 0) + mp.log1p(mp.exp(-abs(x)))


def elu(x, alpha=1):
    return x if x > 0 else alpha * mp.expm1(x)


def gelu_tanh(x):
    return x * sigmoid(2 * mp.sqrt(2 / mp.pi) * (x + mp.mpf("0.044715") * x**3))


def tanhshrink(x):
    with mp.workprec(2400):  # what cancels for the smallest float64
        return x - mp.tanh(x)


def lgamma(x):
    return mp.loggamma(x).real


def polygamma(n, x):
    """Below 0 by reflection, since mpmath would step there one by one."""
    if x > 0:
        return mp.psi(n, x)
    c = mp.cospi(x) / mp.sinpi(x)
    derivative_of_cot = [c, -(1 + c * c), 2 * c * (1 + c * c), -2 * (1 + c * c) * (1 + 3 * c * c)]
    return (-1) ** n * mp.psi(n, 1 - x) - mp.pi ** (n + 1) * derivative_of_cot[n]


def zeta(s, q):
    with mp.workprec(200 + int(s * max(mp.log(q, 2), 0))):  # mpmath's precision is absolute
        return mp.zeta(s, q)


def scaled(bessel, order, sign):
    return lambda x: bessel(order, x) * mp.exp(sign * abs(x))


def polynomial(name, coefficients):
    """Of degree 7, from its exact coefficients, the constant first."""
    call = partial(getattr(refflow.special, name), n=7)
    terms = list(enumerate(coefficients))
    domain = (-1e30, 1e30)  # beyond, a recurrence takes inf from inf
    exact = of(lambda x: sum(c * x**power for power, c in terms), domain, call=call)
    return {f"special.{name}, n=7": exact}


def laguerre_coefficients():
    with mp.workprec(120):
        return [(-1) ** k * mp.binomial(7, k) / mp.factorial(k) for k in range(8)]


SOME = [-300.0, -2.5, -1e-3, 1e-30, 0.75, 3.0, 1e30]
SHAPES = [1e-3, 0.2, 0.5, 1.0, 1.5, 3.25, 30.0, 250.0]
SELU_ALPHA, SELU_SCALE = "1.6732632423543772848170429916717", "1.0507009873554804934193349852946"
F = refflow.nn.functional

FUNCTIONS = {
    "sqrt": of(mp.sqrt, POSITIVE),
    "rsqrt": of(lambda x: 1 / mp.sqrt(x), POSITIVE),
    "pow": of(mp.power, POSITIVE, [-300.0, -2.5, 1e-3, 0.75, 3.0]),
    "hypot": of(mp.hypot, ALL, SOME),
    "exp": of(mp.exp),
    "exp2": of(lambda x: mp.exp(x * mp.ln2)),
    "expm1": of(mp.expm1),
    "ldexp": of(lambda x, y: x * 2**y, ALL, [-300.5, -2.5, 0.75, 200.0]),
    "log": of(mp.log, POSITIVE),
    "log2": of(lambda x: mp.log(x, 2), POSITIVE),
    "log10": of(mp.log10, POSITIVE),
    "log1p": of(mp.log1p, (-1, math.inf)),
    "logaddexp": of(lambda x, y: max(x, y) + softplus(-abs(x - y)), ALL, SOME),
    "logaddexp2": of(lambda x, y: max(x, y) + softplus(-abs(x - y) * mp.ln2) / mp.ln2, ALL, SOME),
    "xlogy": of(lambda x, y: x * mp.log(y), SOME, POSITIVE),
    "special.xlog1py": of(lambda x, y: x * mp.log1p(y), SOME, (-1, math.inf)),
    "special.entr": of(lambda x: -x * mp.log(x), POSITIVE),
    "sigmoid": of(sigmoid),
    "logit": of(lambda p: mp.log(p / (1 - p)), ODDS),
    **{name: of(getattr(mp, name)) for name in ["sin", "cos", "tan", "atan"]},
    **{name: of(getattr(mp, name)) for name in ["sinh", "cosh", "tanh", "asinh"]},
    **{name: of(getattr(mp, name), UNIT) for name in ["asin", "acos", "atanh", "erfinv"]},
    "acosh": of(mp.acosh, (1, math.inf)),
    "atan2": of(mp.atan2, ALL, SOME),
    "sinc": of(mp.sincpi),
    "erf": of(lambda x: mp.erf(x) if abs(x) < 10 else 1 - erfc(x)),
    "erfc": of(erfc),
    "special.erfcx": of(erfcx),
    "special.ndtr": of(ndtr),
    "special.log_ndtr": of(log_ndtr),
    "special.ndtri": of(ndtri, ODDS),
    "lgamma": of(lgamma),
    "mvlgamma, p=3": of(
        lambda x: 1.5 * mp.log(mp.pi) + sum(lgamma(x - i / 2) for i in range(3)),
        (1, math.inf),
        call=partial(refflow.mvlgamma, p=3),
    ),
    "digamma": of(partial(polygamma, 0)),
    **{
        f"polygamma, n={n}": of(partial(polygamma, n), call=partial(refflow.polygamma, n))
        for n in (1, 2, 3)
    },
    "igamma": of(lambda a, x: mp.gammainc(a, 0, x, regularized=True), SHAPES, (0, 1e5)),
    "igammac": of(lambda a, x: mp.gammainc(a, x, regularized=True), SHAPES, (0, 1e5)),
    "special.zeta": of(zeta, [1.001, 2.0, 7.5], (0, 1e12)),
    "i0": of(partial(mp.besseli, 0)),
    "special.i1": of(partial(mp.besseli, 1)),
    **{f"special.i{n}e": of(scaled(mp.besseli, n, -1)) for n in (0, 1)},
    **{f"special.bessel_j{n}": of(partial(mp.besselj, n)) for n in (0, 1)},
    **{f"special.bessel_y{n}": of(partial(mp.bessely, n), POSITIVE, slow=True) for n in (0, 1)},
    **{
        f"special.modified_bessel_k{n}": of(partial(besselk, n), POSITIVE, slow=True)
        for n in (0, 1)
    },
    **{
        f"special.scaled_modified_bessel_k{n}": of(scaled(besselk, n, 1), POSITIVE, slow=True)
        for n in (0, 1)
    },
    "special.spherical_bessel_j0": of(mp.sinc),
    "special.airy_ai": of(mp.airyai, (-1e9, math.inf)),  # below, an ulp is much of a wave
    **polynomial("chebyshev_polynomial_t", [0, -7, 0, 56, 0, -112, 0, 64]),
    **polynomial("chebyshev_polynomial_u", [0, -8, 0, 80, 0, -192, 0, 128]),
    **polynomial("chebyshev_polynomial_v", [1, -8, -24, 80, 80, -192, -64, 128]),
    **polynomial("chebyshev_polynomial_w", [-1, -8, 24, 80, -80, -192, 64, 128]),
    **polynomial("hermite_polynomial_h", [0, -1680, 0, 3360, 0, -1344, 0, 128]),
    **polynomial("hermite_polynomial_he", [0, -105, 0, 105, 0, -21, 0, 1]),
    **polynomial("laguerre_polynomial_l", laguerre_coefficients()),
    **polynomial("legendre_polynomial_p", [c / 16 for c in (0, -35, 0, 315, 0, -693, 0, 429)]),
    "nn.functional.gelu": of(lambda x: x * ndtr(x)),
    "nn.functional.gelu, tanh": of(gelu_tanh, call=partial(F.gelu, approximate="tanh")),
    "nn.functional.softplus": of(softplus, call=partial(F.softplus, threshold=math.inf)),
    "nn.functional.logsigmoid": of(lambda x: -softplus(-x)),
    "nn.functional.silu": of(lambda x: x * sigmoid(x)),
    "nn.functional.mish": of(lambda x: x * mp.tanh(softplus(x))),
    "nn.functional.elu": of(elu),
    "celu, alpha=0.3": of(lambda x: 0.3 * elu(x / 0.3), call=partial(refflow.celu, alpha=0.3)),
    "selu": of(lambda x: mp.mpf(SELU_SCALE) * elu(x, mp.mpf(SELU_ALPHA))),
    "nn.functional.tanhshrink": of(tanhshrink),
}


def points(domain, dtype, count):
    """Floats of every size, those of ordinary sizes, and those next to ½ and 1 and to overflow."""
    if isinstance(domain, list):
        return np.array(domain, dtype)
    info, random = np.finfo(dtype), np.random.default_rng(0)
    exponents = np.linspace(info.minexp - info.nmant, info.maxexp - 0.01, count)
    gaps = np.geomspace(info.eps, 0.3, count // 8)
    edge = math.log(info.max)
    sizes = [
        2**exponents,
        10 ** random.uniform(-9, 9, count // 2),
        *(random.uniform(0, end, count // 2) for end in (1, 8, 40)),
        *(centre + side * gaps for centre in (0.5, 1) for side in (-1, 1)),
        random.uniform(0.97 * edge, 1.06 * edge, count // 4),
    ]
    x = np.concatenate(sizes).astype(dtype)
    x = np.concatenate([x, -x])
    return np.unique(x[(domain[0] < x) & (x < domain[1]) & (x != 0)])


def ulp(value, dtype):
    info = np.finfo(dtype)
    return mp.ldexp(
        1, max(int(mp.floor(mp.log(abs(value) or info.tiny.item(), 2))), info.minexp) - info.nmant
    )


def truth_at(function, operands):
    """None at a pole, and outside the domain."""
    try:
        value = mp.mpmathify(function.exact(*operands))
    except (ValueError, ZeroDivisionError):
        return None
    return value.real if mp.isfinite(value) and not value.imag else None


def sensitivity(function, operands, truth, dtype):
    """|f′(x)| · ulp(x), summed over the operands."""
    total = 0
    for at, x in enumerate(operands):
        step = mp.sign(x) * ulp(x, dtype) / 1024
        moved = truth_at(function, [*operands[:at], x - step, *operands[at + 1 :]])
        total += 0 if moved is None else 1024 * abs(moved - truth)
    return total


class Worst(NamedTuple):
    ulps: float  # of the result
    score: float  # in the oracle's unit, which counts an ulp of each operand too; at least 0.5
    operands: tuple  # at which the score is reached
    count: int


def measure(name, dtype, function=None):
    function = function or FUNCTIONS[name]
    call = function.call or reduce(getattr, name.split("."), refflow)
    grids = np.meshgrid(*(points(domain, dtype, function.density) for domain in function.domains))
    columns = [grid.ravel() for grid in grids]
    with refflow.set_backend("reference"):
        results = call(*map(refflow.from_numpy, columns)).tolist()

    info, worst = np.finfo(dtype), Worst(0.0, 0.5, (), 0)
    with mp.workprec(120):
        for result, *given in zip(results, *(each.tolist() for each in columns), strict=True):
            operands = [mp.mpf(each) for each in given]
            if (truth := truth_at(function, operands)) is None:
                continue
            worst = worst._replace(count=worst.count + 1)
            if abs(truth) > float(info.max) and result == mp.sign(truth) * mp.inf:
                continue
            error = mp.inf if math.isnan(result) else abs(result - truth)
            if max(abs(truth), error) < float(info.tiny):  # subnormal results may lose digits
                continue
            unit = ulp(truth, dtype)
            worst = worst._replace(ulps=max(worst.ulps, float(error / unit)))
            if error / unit > worst.score:  # else the score cannot be a new worst
                score = float(error / (unit + sensitivity(function, operands, truth, dtype)))
                if score > worst.score:
                    worst = worst._replace(score=score, operands=tuple(given))
    return worst


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_reference_is_within_the_bound_that_the_oracle_assumes(name, dtype):
    worst = measure(name, dtype)
    assert worst.score <= POINTWISE_ULPS, worst
    assert worst.count >= 50


@pytest.mark.parametrize(
    ("exact", "naive"),
    [(mp.expm1, lambda x: x.exp() - 1), (ndtr, lambda x: (1 + (x / math.sqrt(2)).erf()) / 2)],
    ids=["near 0", "in a tail"],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_formula_that_cancels_is_caught(exact, naive, dtype):
    assert measure("", dtype, of(exact, call=naive)).score > POINTWISE_ULPS


@pytest.mark.parametrize("deviations", [4.1, 6, 30])
@pytest.mark.parametrize("a", [1.1e5, 1e6, 1e7])
def test_igamma_of_a_large_shape_is_right_in_its_lower_tail(a, deviations):
    x = a - deviations * math.sqrt(a)
    series = np.cumprod(x / (a + np.arange(1, 50_000))).sum() + 1
    with mp.workdps(40):
        exact = float(series * mp.exp(a * mp.log(x) - x - mp.loggamma(a + 1)))
    operands = [refflow.tensor(each, dtype=refflow.float64) for each in (a, x)]
    assert refflow.igamma(*operands).item() == pytest.approx(exact, rel=1e-12, abs=0)
    assert refflow.igammac(*operands).item() == pytest.approx(1 - exact, rel=0, abs=3e-16)


def test_the_page_has_a_row_for_each_function():
    table = PAGE.read_text(encoding="utf-8").rpartition("\n## ")[2]
    rows = re.findall(r"^\| `(.*?)` \|", table, re.MULTILINE)
    assert rows == list(FUNCTIONS)


def rewrite_page():
    rows = []
    for name in FUNCTIONS:
        figures = [figure for dtype in DTYPES for figure in measure(name, dtype)[:2]]
        rows.append(f"| `{name}` | {' | '.join(f'{each:.3g}' for each in figures)} |\n")
    text = PAGE.read_text(encoding="utf-8")
    PAGE.write_text(text[: text.rindex("---|\n") + 5] + "".join(rows), encoding="utf-8")


if __name__ == "__main__":
    rewrite_page()
