// Complex numbers, with the arithmetic and the special values of the NumPy reference.
#pragma once

#include "common/functions.cuh"

template <class R>
struct alignas(2 * sizeof(R)) Complex {
    R real, imag;

    Complex() = default;
    Complex(R real, R imag = 0) : real(real), imag(imag) {}
    template <class Other>
    explicit Complex(Complex<Other> z) : real(z.real), imag(z.imag) {}

    friend bool operator==(Complex a, Complex b) { return a.real == b.real && a.imag == b.imag; }
    friend bool operator!=(Complex a, Complex b) { return !(a == b); }
    friend Complex operator-(Complex a) { return {-a.real, -a.imag}; }
    friend Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imag + b.imag}; }
    friend Complex operator-(Complex a, Complex b) { return {a.real - b.real, a.imag - b.imag}; }

    // Products and quotients are computed in float64, where parts of float32 cannot overflow.
    friend Complex operator*(Complex a, Complex b) {
        float64 p = a.real, q = a.imag;
        return {R(p * b.real - q * b.imag), R(p * b.imag + q * b.real)};
    }

    // Smith's method: the divisor is scaled by its larger part.
    friend Complex operator/(Complex a, Complex b) {
        float64 p = a.real, q = a.imag, r = b.real, s = b.imag;
        if (r == 0 && s == 0) return {R(p / fabs(r)), R(q / fabs(r))};
        bool is_flat = fabs(r) >= fabs(s);
        float64 ratio = is_flat ? s / r : r / s;
        float64 scale = 1 / (is_flat ? r + s * ratio : s + r * ratio);
        if (is_flat) return {R((p + q * ratio) * scale), R((q - p * ratio) * scale)};
        return {R((p * ratio + q) * scale), R((q * ratio - p) * scale)};
    }

    friend R magnitude(Complex z) { return hypot(z.real, z.imag); }
    friend R angle(Complex z) { return atan2(z.imag, z.real); }
};

template <class R>
constexpr bool is_complex<Complex<R>> = true;

using complex64 = Complex<float32>;
using complex128 = Complex<float64>;

// An element of a tensor whose conjugate bit is set.
template <class Z>
struct Conjugated {
    Z stored;
};

template <class Z>
Z load(const Conjugated<Z> *from) {
    return {from->stored.real, -from->stored.imag};
}

// A cast to a real dtype drops the imaginary part.
template <class T, class R>
void store(T *to, Complex<R> z) {
    if constexpr (is_complex<T>) {
        *to = T(z);
    } else if constexpr (is_same<T, bool>) {
        *to = z != Complex<R>(0);
    } else {
        store(to, z.real);
    }
}
