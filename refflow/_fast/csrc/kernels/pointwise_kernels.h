// The pointwise kernels, compiled once for each type T of each_type.h.
//
// Each is one expression in its operands `x`, `y` and `z`. A number such as `alpha` is an operand
// like any other.

UNARY(sign, (x > 0 ? 1 : x < 0 ? -1 : 0))
BINARY(add, x + y)
BINARY(mul, (x * y))
BINARY(maximum, maximum(x, y))
BINARY(minimum, minimum(x, y))
TERNARY(add_scaled, x + z * y)
TERNARY(clamp, minimum(maximum(x, y), z))
SELECTION(where, x ? y : z)

COMPARISON(eq, x == y)
COMPARISON(ne, x != y)
COMPARISON(lt, x < y)
COMPARISON(le, x <= y)
COMPARISON(gt, x > y)
COMPARISON(ge, x >= y)

#if !BOOLEAN
UNARY(neg, -x)
UNARY(relu, x < 0 ? 0 : x)
BINARY(sub, x - y)
#endif

#if FLOATING
UNARY(abs, fabs(x))
UNARY(floor, floor(x))
UNARY(ceil, ceil(x))
UNARY(trunc, trunc(x))
UNARY(round, rint(x))
UNARY(sqrt, sqrt(x))
UNARY(rsqrt, 1 / sqrt(x))
UNARY(reciprocal, 1 / x)
UNARY(exp, exponential(x))
UNARY(expm1, expm1(x))
UNARY(log, logarithm(x))
UNARY(log2, log2(x))
UNARY(log1p, log1p(x))
UNARY(sin, sin(x))
UNARY(cos, cos(x))
UNARY(tanh, hyperbolic_tangent(x))
UNARY(sigmoid, sigmoid(x))
UNARY(erf, error_function(x))
UNARY(erfc, complementary_error_function(x))
UNARY(erfinv, inverse_error_function(x))
UNARY(gelu, gelu(x))
UNARY(gelu_tanh, gelu_by_tanh(x))
BINARY(relu_backward, y <= 0 ? 0 : x)
BINARY(div, x / y)
BINARY(floor_divide, JOIN(floored_quotient, T)(x, y))
BINARY(trunc_divide, trunc(x / y))
BINARY(remainder, JOIN(floored_remainder, T)(x, y))
BINARY(fmod, fmod(x, y))
BINARY(pow, pow(x, y))
#else
UNARY(bitwise_not, x ^ (BOOLEAN ? 1 : -1))
BINARY(bitwise_and, (x & y))
BINARY(bitwise_or, x | y)
BINARY(bitwise_xor, x ^ y)
#endif

#if !FLOATING && !BOOLEAN
UNARY(abs, x < 0 ? -x : x)
BINARY(floor_divide, floored_quotient(x, y))
BINARY(trunc_divide, truncated_quotient(x, y))
BINARY(remainder, floored_remainder(x, y))
BINARY(fmod, truncated_remainder(x, y))
BINARY(pow, integer_power(x, y))
#endif
