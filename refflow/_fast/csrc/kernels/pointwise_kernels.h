// The pointwise kernels, compiled once for each type T of each_type.h.
//
// Each is one expression in its operands `x`, `y` and `z` and its attributes `a` and `b`.

UNARY(neg, -x)
UNARY(sign, (x > 0 ? 1 : x < 0 ? -1 : 0))
UNARY(relu, x < 0 ? 0 : x)
BINARY(add, x + a * y)
BINARY(sub, x - a * y)
BINARY(mul, (x * y))
BINARY(maximum, maximum(x, y))
BINARY(minimum, minimum(x, y))
SELECTION(where, x ? y : z)

COMPARISON(eq, x == y)
COMPARISON(ne, x != y)
COMPARISON(lt, x < y)
COMPARISON(le, x <= y)
COMPARISON(gt, x > y)
COMPARISON(ge, x >= y)

#if FLOATING

UNARY(abs, fabs(x))
UNARY(floor, floor(x))
UNARY(ceil, ceil(x))
UNARY(sqrt, sqrt(x))
UNARY(rsqrt, 1 / sqrt(x))
UNARY(reciprocal, 1 / x)
UNARY(exp, exponential(x))
UNARY(log, logarithm(x))
UNARY(sin, sin(x))
UNARY(cos, cos(x))
UNARY(tanh, hyperbolic_tangent(x))
UNARY(sigmoid, sigmoid(x))
UNARY(erf, error_function(x))
UNARY(erfinv, inverse_error_function(x))
UNARY(gelu, gelu(x))
BINARY(div, x / y)
BINARY(pow, pow(x, y))

#else

UNARY(abs, x < 0 ? -x : x)
UNARY(bitwise_not, x ^ (BOOLEAN ? 1 : -1))
BINARY(bitwise_and, (x & y))
BINARY(bitwise_or, x | y)
BINARY(bitwise_xor, x ^ y)
BINARY(floor_divide, floored_quotient(x, y))
BINARY(trunc_divide, truncated_quotient(x, y))
BINARY(remainder, floored_remainder(x, y))
BINARY(pow, integer_power(x, y))

#endif
