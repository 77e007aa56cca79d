// Pointwise formulas that are too long for a line of kernels.py.
#pragma once

#include "functions.cuh"

constexpr float64 PI = 3.141592653589793, LN2 = 0.6931471805599453, ROOT_HALF = 0.7071067811865476;

template <class T>
T log_add_exp(T x, T y) {
    return x == y ? x + T(LN2) : maximum(x, y) + log1p(exp(-fabs(x - y)));
}

template <class T>
T log_add_exp2(T x, T y) {
    return x == y ? x + 1 : maximum(x, y) + log1p(exp2(-fabs(x - y))) / T(LN2);
}

template <class T>
T softplus(T x) {
    return maximum(x, T(0)) + log1p(exp(-fabs(x)));
}

template <class T>
T hard_sigmoid(T x) {
    return minimum(maximum((x + 3) / 6, T(0)), T(1));
}

// Lambert's fraction: tanh(x) = x / (1 + tail), where tail = x² / (3 + x² / (5 + ...)).
template <class T>
T tanh_shrink(T x) {
    if (!(fabs(x) < 1)) return x - tanh(x);
    T tail = 0;
#pragma unroll 1
    for (int odd = 21; odd > 1; odd -= 2) tail = x * x / (odd + tail);
    return x * tail / (1 + tail);
}

// Near 1/2 the quotient is nearly 1, and its logarithm would have few digits.
template <class T>
T logit(T p) {
    return p < T(0.25) ? log(p / (1 - p)) : log1p((2 * p - 1) / (1 - p));
}

template <class T>
T log_normal_cdf(T x) {
    if (x < -1) return log(erfcx(-x * T(ROOT_HALF)) / 2) - x * (x / 2);
    return log1p(-normcdf(-x));
}

template <class T>
T binary_cross_entropy(T p, T y, T lowest_log) {
    return -y * maximum(log(p), lowest_log) - (1 - y) * maximum(log1p(-p), lowest_log);
}

template <class T>
int exponent_of(T x) {
    int exponent;
    frexp(x, &exponent);
    return isfinite(x) ? exponent : 0;
}

template <class T>
T mantissa_of(T x) {
    int exponent;
    return frexp(x, &exponent);
}

// The whole part of `y` goes into the exponent, so that 2^y alone cannot overflow.
template <class T>
T times_power_of_two(T x, T y) {
    constexpr T BEYOND_EXPONENTS = 4096;
    if (!isfinite(y)) return ldexp(x, is_nan(y) ? 0 : int(copysign(BEYOND_EXPONENTS, y))) * exp2(y);
    T whole = trunc(y);
    return ldexp(x, int(fmin(fmax(whole, -BEYOND_EXPONENTS), BEYOND_EXPONENTS))) * exp2(y - whole);
}

// The neighbour of `x` among the numbers of type Narrow.
template <class Narrow, class T>
T next_after(T x, T y) {
    if constexpr (is_floating<Narrow>) {
        return x == y ? y : nextafter(x, y);
    } else {
        if (x == y || is_nan(x) || is_nan(y)) return x == y ? y : x + y;
        Narrow stepped;
        store(&stepped, x == 0 ? copysign(x, y) : x);
        stepped.bits += x == 0 || (x < y) == (x > 0) ? 1 : -1;
        return load(&stepped);
    }
}

// A count that is negative, or as large as the width, shifts everything out.
template <class T>
T shifted_left(T x, T y) {
    return uint64(y) < 8 * sizeof(T) ? uint64(x) << y : 0;
}

template <class T>
T shifted_right(T x, T y) {
    return uint64(y) < 8 * sizeof(T) ? x >> y : -(x < 0);
}

template <class T>
T common_divisor(T x, T y) {
    uint64 a = x < 0 ? 0 - uint64(x) : x, b = y < 0 ? 0 - uint64(y) : y;
    while (b) {
        uint64 rest = a % b;
        a = b, b = rest;
    }
    return a;
}

// Narrow integers multiply in 32 bits, so that they wrap only after the sign is dropped.
template <class T>
T common_multiple(T x, T y) {
    using Product = decltype(x * y);
    Product divisor = common_divisor<Product>(x, y);
    return magnitude(Product(uint64(divisor ? floored_quotient<Product>(x, divisor) : x) * y));
}
