// The pointwise kernels, compiled once for each type T of each_type.h.
//
// Each is one expression. NAMED lists its operands, and the other macros call them `x`, `y` and
// `z`. A number such as `alpha` is an operand like any other. Kernels that need a mathematical
// function are in function_kernels.h.

// clang-format off

UNARY(sign, (x > 0 ? 1 : x < 0 ? -1 : 0))
BINARY(add, x + y)
BINARY(mul, x * y)
BINARY(maximum, maximum(x, y))
BINARY(minimum, minimum(x, y))
BINARY(fmax, (x >= y) | (y != y) ? x : y)
BINARY(fmin, (x <= y) | (y != y) ? x : y)
NAMED(add_scaled, (x, y, alpha), x + alpha * y)
NAMED(clamp, (x, low, high), minimum(maximum(x, low), high))
SELECTION(where, x ? y : z)

COMPARISON(eq, x == y)
COMPARISON(ne, x != y)
COMPARISON(lt, x < y)
COMPARISON(le, x <= y)
COMPARISON(gt, x > y)
COMPARISON(ge, x >= y)
COMPARISON(logical_and, (x != 0) & (y != 0))
COMPARISON(logical_or, (x != 0) | (y != 0))
COMPARISON(logical_xor, (x != 0) ^ (y != 0))

#if !BOOLEAN
UNARY(neg, -x)
UNARY(relu, x < 0 ? 0 : x)
BINARY(sub, x - y)
NAMED(addcmul, (x, y, z, value), x + value * y * z)
NAMED(threshold, (x, limit, value), x <= limit ? value : x)
BINARY(heaviside, x == 0 ? y : x > 0)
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
UNARY(frac, x - trunc(x))
PREDICATE(signbit, copysign((T)1, x) < 0)
BINARY(copysign, copysign(x, y))
NAMED(lerp, (x, y, weight), fabs(weight) < 0.5f ? x + weight * (y - x) : y - (1 - weight) * (y - x))
NAMED(addcdiv, (x, y, z, value), x + value * y / z)
NAMED(relu_backward, (grad, result), result <= 0 ? 0 : grad)
NAMED(hardtanh_backward, (grad, x, low, high), (x <= low) | (x >= high) ? 0 : grad)
BINARY(div, x / y)
BINARY(trunc_divide, trunc(x / y))
PREDICATE(isinf, fabs(x) == INFINITY)
PREDICATE(isfinite, fabs(x) < INFINITY)
UNARY(mantissa, JOIN(mantissa_of, T)(x))
EXPONENT(exponent, JOIN(exponent_of, T)(x))
BINARY(nextafter, JOIN(next_after, T)(x, y))
NAMED(nan_to_num, (x, nan, high, low), x != x ? nan : x == INFINITY ? high : x == -INFINITY ? low : x)
NAMED(hardshrink, (x, width), fabs(x) <= width ? 0 : x)
NAMED(softshrink, (x, width), fabs(x) <= width ? 0 : x - copysign(width, x))
NAMED(shrink_backward, (grad, x, width), fabs(x) <= width ? 0 : grad)
NAMED(binary_cross_entropy_backward, (grad, p, y, least), grad * (p - y) / maximum(p * (1 - p), least))
BINARY(squared_error, (x - y) * (x - y))
NAMED(squared_error_backward, (grad, x, y), 2 * (x - y) * grad)
NAMED(smooth_l1, (x, y, width), SMOOTH_L1(x, y, width))
NAMED(smooth_l1_backward, (grad, x, y, width), SMOOTH_L1_BACKWARD(grad, x, y, width))
#else
UNARY(bitwise_not, x ^ (BOOLEAN ? 1 : -1))
BINARY(bitwise_and, x & y)
BINARY(bitwise_or, x | y)
BINARY(bitwise_xor, x ^ y)
#endif

#if !FLOATING && !BOOLEAN
UNARY(abs, x < 0 ? -x : x)
BINARY(floor_divide, floored_quotient(x, y))
BINARY(trunc_divide, truncated_quotient(x, y))
BINARY(remainder, floored_remainder(x, y))
BINARY(fmod, truncated_remainder(x, y))
BINARY(gcd, greatest_divisor(x, y))
BINARY(lcm, least_multiple(x, y, sizeof(T)))
BINARY(pow, integer_power(x, y))
#define BITS (8 * (int)sizeof(T))
BINARY(left_shift, (y >= 0) & (y < BITS) ? shifted(x, <<, y & (BITS - 1)) : 0)
BINARY(right_shift, (y >= 0) & (y < BITS) ? shifted(x, >>, y & (BITS - 1)) : x < 0 ? -1 : 0)
#undef BITS
#endif

// clang-format on
