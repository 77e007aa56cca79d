"""The rarer special functions, which are formulas in what `pointwise/special.cuh` defines."""

from __future__ import annotations

from typing import Any

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.pointwise import bessel, gamma, polynomials


def special(primitive: Primitive, formula: str, takes_float64: bool = True) -> None:
    """Registers a formula. One that is not accurate enough for float64 leaves that to the host."""
    maker = Pointwise(primitive.name, primitive.operands, formula, is_special=True)

    def unless_float64(result: TensorMeta, *operands: TensorMeta, **numbers: Any) -> Kernel | None:
        return None if result.dtype is dtypes.float64 else maker(result, *operands, **numbers)

    backend.kernels[primitive] = maker if takes_float64 else unless_float64


special(gamma._digamma, "digamma(x)")
special(gamma._polygamma, "polygamma(x, n)")
special(gamma._mvlgamma, "multivariate_lgamma(x, p)")
special(gamma._zeta, "zeta(s, q, 0)")
special(gamma._igamma, "incomplete_gamma(a, x, false)", takes_float64=False)
special(gamma._igammac, "incomplete_gamma(a, x, true)", takes_float64=False)

special(bessel._i0e, "bessel_i(x, 0, true)")
special(bessel._i1e, "bessel_i(x, 1, true)")
special(bessel._modified_bessel_k0, "bessel_k(x, 0, false)")
special(bessel._modified_bessel_k1, "bessel_k(x, 1, false)")
special(bessel._scaled_modified_bessel_k0, "bessel_k(x, 0, true)")
special(bessel._scaled_modified_bessel_k1, "bessel_k(x, 1, true)")
special(bessel._bessel_j0, "bessel_wave(x, 0, false, false)", takes_float64=False)
special(bessel._bessel_j1, "bessel_wave(x, 1, false, false)", takes_float64=False)
special(bessel._bessel_y0, "bessel_wave(x, 0, true, false)", takes_float64=False)
special(bessel._bessel_y1, "bessel_wave(x, 1, true, false)", takes_float64=False)
special(bessel._spherical_bessel_j0, "x == 0 ? 1 : isinf(x) ? 0 : sin(float64(x)) / x")
special(bessel._airy_ai, "airy_for_float32(x)", takes_float64=False)

special(polynomials._chebyshev, "chebyshev(shifted ? 2. * x - 1 : x, n, slope, offset)")
special(polynomials._hermite, "RECURRENCE(n, 2. * x, 2. * x * p - 2 * k * q)")
special(polynomials._hermite_e, "RECURRENCE(n, x, x * p - k * q)")
special(polynomials._laguerre, "RECURRENCE(n, 1. - x, p + (k * (p - q) - x * p) / (k + 1))")
special(polynomials._legendre, "RECURRENCE(n, x, ((2 * k + 1) * x * p - k * q) / (k + 1))")
