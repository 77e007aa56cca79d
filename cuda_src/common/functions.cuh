// The functions that formulas use besides CUDA's own. T is the type that arithmetic is done in.
#pragma once

#include "common/prelude.cuh"
#include "shared/constants.h"

template <class T>
bool is_nan(T x) {
    return x != x;
}

// Unlike fmax and fmin, these two propagate NaN.
template <class T>
T maximum(T x, T y) {
    return x > y || is_nan(x) ? x : y;
}

template <class T>
T minimum(T x, T y) {
    return x < y || is_nan(x) ? x : y;
}

template <class T>
T highest() {
    if constexpr (is_floating<T>) {
        return __int_as_float(0x7f800000);  // infinity
    } else {
        bool is_signed = T(-1) < 0;
        return T(~0ull >> (64 - 8 * sizeof(T) + is_signed));
    }
}

template <class T>
T lowest() {
    return T(-1) < 0 ? -highest<T>() - 1 : 0;
}

template <class T>
T magnitude(T x) {
    if constexpr (is_floating<T>) {
        return fabs(x);
    } else {
        // Signed overflow is undefined, but unsigned arithmetic wraps.
        return x < 0 ? 0 - uint64(x) : x;
    }
}

template <class T>
T complement(T x) {
    return is_same<T, bool> ? !x : ~x;
}

// The sigmoid, with one formula for each sign so that neither tail overflows.
template <class T>
T logistic(T x) {
    T small = exp(-fabs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

// (1 + tanh(u)) / 2 equals logistic(2u), which stays accurate in the lower tail.
template <class T>
T gelu_tanh(T x) {
    return x * logistic(T(GELU_SCALE) * (x + T(GELU_CUBIC) * x * x * x));
}

// Division. An integer divisor is never zero here: see IS_VALID in pointwise.cu.

template <class T>
T truncated_remainder(T x, T y) {
    if constexpr (is_floating<T>) {
        return fmod(x, y);
    } else {
        // In C++, the lowest integer modulo -1 is undefined.
        return y < 0 && y == T(-1) ? 0 : x % y;
    }
}

template <class T>
T truncated_quotient(T x, T y) {
    if constexpr (is_floating<T>) {
        return trunc(x / y);
    } else {
        return y < 0 && y == T(-1) ? 0 - uint64(x) : x / y;
    }
}

// Whether a division that left `rest` was rounded up by its truncation.
template <class T>
bool was_rounded_up(T rest, T y) {
    return rest != 0 && (rest < 0) != (y < 0);
}

template <class T>
T floored_remainder(T x, T y) {
    T rest = truncated_remainder(x, y);
    return was_rounded_up(rest, y) ? rest + y : rest;
}

template <class T>
T floored_quotient(T x, T y) {
    T rest = truncated_remainder(x, y);
    if constexpr (is_floating<T>) {
        // floor(x / y) would be too large where that division rounds up to a whole number.
        if (y == 0) return x / y;
        T nearly_whole = (x - rest) / y - was_rounded_up(rest, y);
        if (nearly_whole == 0) return copysign(T(0), x / y);
        T below = floor(nearly_whole);
        return nearly_whole - below > T(0.5) ? below + 1 : below;
    } else {
        return truncated_quotient(x, y) - was_rounded_up(rest, y);
    }
}

// x^n by squaring, or NaN if a product on the way had to be rounded.
inline float64 exact_power(float64 x, int n) {
    auto times = [](float64 a, float64 b) { return fma(a, b, -(a * b)) == 0 ? a * b : nan(""); };
    float64 result = 1;
    for (float64 square = x; n; n /= 2, square = times(square, square)) {
        if (n % 2) result = times(result, square);
    }
    return result;
}

// In float64 CUDA's pow misses powers that the dtype holds: 3^1 is 2.9999999999999996, which a cast
// to an integer makes 2. So square roots and whole powers are first tried another way.
inline float64 power(float64 x, float64 y) {
    if (y == 0.5 && x > 0) return sqrt(x);
    if (y == trunc(y) && fabs(y) < 1024) {
        float64 exact = exact_power(x, int(fabs(y)));
        // Near the subnormals, the rounding error that `exact_power` looks for is itself lost.
        if (fabs(exact) > 0x1p-900) return y < 0 ? 1 / exact : exact;
    }
    return pow(x, y);
}

template <class T>
T power(T x, T y) {
    if constexpr (is_floating<T>) {
        return pow(x, y);
    } else {
        if (y < 0 && magnitude(x) != 1) return 0;  // 1 / x ** n truncates to 0
        uint64 result = 1, square = x;
        for (uint64 exponent = y < 0 ? y & 1 : y; exponent; exponent /= 2, square *= square) {
            if (exponent % 2) result *= square;
        }
        return result;
    }
}

// For argmax and argmin: a value together with its index.

template <class T>
struct Indexed {
    T value;
    int64 index;
};

template <class T>
Indexed<T> indexed(T value, int64 index) {
    return {value, index};
}

// A start value that loses against every element, even one of the same value.
template <class T>
Indexed<T> nowhere(T value) {
    return {value, highest<int64>()};
}

// NaN beats every number, and of equal values the first wins.
template <class T>
Indexed<T> winner(Indexed<T> a, Indexed<T> b, bool a_is_better) {
    bool is_tie = a.value == b.value || (is_nan(a.value) && is_nan(b.value));
    return (is_tie ? a.index < b.index : a_is_better || is_nan(a.value)) ? a : b;
}
