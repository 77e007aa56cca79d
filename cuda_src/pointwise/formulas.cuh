// Pointwise formulas that are too long for a line of formulas.py.
#pragma once

#include "common/functions.cuh"
#include "random/philox.cuh"
#include "shared/formulas.h"

constexpr float64 PI = 3.141592653589793, ROOT_HALF = 0.7071067811865476;
constexpr float64 NORMAL_PEAK = 0.3989422804014327;  // 1 / sqrt(2 pi)

// The functions that shared/formulas.h is written in.
#define pick(condition, yes, no) ((condition) ? T(yes) : T(no))
#define at_least(x, limit) maximum<T>(x, limit)
#define at_most(x, limit) minimum<T>(x, limit)
#define decay(x) exp(x)
#define sigmoid(x) logistic<T>(x)

template <class T>
T angle(T x) {
    return x < 0 ? T(PI) : is_nan(x) ? x : 0;
}

template <class T>
T gelu_slope(T x) {
    return normcdf(x) + x * (exp(-x * x / 2) * T(NORMAL_PEAK));
}

template <class T>
T log_add_exp2(T x, T y) {
    return x == y ? x + 1 : maximum(x, y) + log1p(exp2(-fabs(x - y))) / T(LN_2);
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

template <class T>
T log_normal_cdf(T x) {
    if (x < -1) return log(erfcx(-x * T(ROOT_HALF)) / 2) - x * (x / 2);
    return log1p(-normcdf(-x));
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
