"""Every CUDA kernel. Formulas may call CUDA's mathematics and `cuda_src/functions.cuh`.

Operands arrive widened: 16-bit floats as float32. The result is rounded or wrapped as it is stored.
"""

from refflow._cuda.copies import copy_kernel
from refflow._cuda.table import backend, pointwise, reduction
from refflow.core.primitive import copy
from refflow.ops import (
    arithmetic,
    comparison,
    creation,
    elementary,
    extrema,
    logic,
    reductions,
    rounding,
    selection,
    special,
)
from refflow.ops.nn import activations

backend.implements(copy)(copy_kernel)
pointwise(creation._count_up, "index")

pointwise(arithmetic._add, "x + y")
pointwise(arithmetic._add_scaled, "x + alpha * y")
pointwise(arithmetic._sub, "x - y")
pointwise(arithmetic._mul, "x * y")
pointwise(arithmetic._div, "x / y")
pointwise(arithmetic._floor_divide, "floored_quotient(x, y)", divides=True)
pointwise(arithmetic._trunc_divide, "truncated_quotient(x, y)", divides=True)
pointwise(arithmetic._remainder, "floored_remainder(x, y)", divides=True)
pointwise(arithmetic._fmod, "truncated_remainder(x, y)", divides=True)
pointwise(arithmetic._pow, "power(x, y)")
pointwise(arithmetic._neg, "-x")
pointwise(arithmetic._abs, "magnitude(x)")
pointwise(arithmetic._sign, "(x > 0) - (x < 0)")

pointwise(comparison._eq, "x == y")
pointwise(comparison._ne, "x != y")
pointwise(comparison._lt, "x < y")
pointwise(comparison._le, "x <= y")
pointwise(comparison._gt, "x > y")
pointwise(comparison._ge, "x >= y")

pointwise(logic._bitwise_and, "x & y")
pointwise(logic._bitwise_or, "x | y")
pointwise(logic._bitwise_xor, "x ^ y")
pointwise(logic._bitwise_not, "complement(x)")

pointwise(selection._where, "condition ? x : y")
pointwise(selection._maximum, "maximum(x, y)")
pointwise(selection._minimum, "minimum(x, y)")
pointwise(selection._clamp, "minimum(maximum(x, low), high)")

pointwise(rounding._floor, "floor(x)")
pointwise(rounding._ceil, "ceil(x)")
pointwise(rounding._trunc, "trunc(x)")
pointwise(rounding._round, "rint(x)")

pointwise(elementary._reciprocal, "1 / x")
pointwise(elementary._sqrt, "sqrt(x)")
pointwise(elementary._rsqrt, "rsqrt(x)")
pointwise(elementary._exp, "exp(x)")
pointwise(elementary._expm1, "expm1(x)")
pointwise(elementary._log, "log(x)")
pointwise(elementary._log2, "log2(x)")
pointwise(elementary._log1p, "log1p(x)")
pointwise(elementary._sin, "sin(x)")
pointwise(elementary._cos, "cos(x)")
pointwise(elementary._tanh, "tanh(x)")
pointwise(elementary._sigmoid, "logistic(x)")

pointwise(special._erf, "erf(x)")
pointwise(special._erfc, "erfc(x)")
pointwise(special._erfinv, "erfinv(x)")

pointwise(activations._relu, "x < 0 ? 0 : x")
pointwise(activations._relu_backward, "result <= 0 ? 0 : grad")
pointwise(activations._gelu, "x * normcdf(x)")
pointwise(activations._gelu_tanh, "gelu_tanh(x)")

reduction(reductions._sum, "a + b", start="0")
reduction(reductions._mean, "a + b", start="0", finish="a / n")
reduction(reductions._prod, "a * b", start="1")
reduction(reductions._any, "a || b", start="false")
reduction(reductions._all, "a && b", start="true")

reduction(extrema._amax, "maximum(a, b)", start="lowest<T>()")
reduction(extrema._amin, "minimum(a, b)", start="highest<T>()")
_POSITION = {"term": "indexed(x, i)", "finish": "a.index"}
reduction(extrema._argmax, "winner(a, b, a.value > b.value)", "nowhere(lowest<T>())", **_POSITION)
reduction(extrema._argmin, "winner(a, b, a.value < b.value)", "nowhere(highest<T>())", **_POSITION)
