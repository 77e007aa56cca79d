// Arithmetic and elementary functions on vectors of complex numbers with float64 parts.
//
// The formulas hold for finite operands whose squares neither overflow nor underflow. Those of the
// inverse functions are Kahan's, which get the branch cuts right from the signs of zeros.
#pragma once

#include "short_names.h"

typedef struct {
    Vector re, im;
} Complex;

#define COMPLEX_FUNCTION static __attribute__((noinline)) Complex

INLINE Complex complex_add(Complex a, Complex b) { return (Complex){a.re + b.re, a.im + b.im}; }
INLINE Complex complex_sub(Complex a, Complex b) { return (Complex){a.re - b.re, a.im - b.im}; }
INLINE Complex scaled(Complex z, Vector by) { return (Complex){z.re * by, z.im * by}; }
INLINE Complex times_i(Complex z) { return (Complex){-z.im, z.re}; }
INLINE Complex over_i(Complex z) { return (Complex){z.im, -z.re}; }
INLINE Complex one_plus(Complex z) { return (Complex){1 + z.re, z.im}; }
INLINE Complex one_minus(Complex z) { return (Complex){1 - z.re, -z.im}; }
INLINE Vector squared_abs(Complex z) { return z.re * z.re + z.im * z.im; }

INLINE Complex complex_pick(IntVector mask, Complex yes, Complex no) {
    return (Complex){pick(mask, yes.re, no.re), pick(mask, yes.im, no.im)};
}

// Hiding a product keeps it out of a fused multiply-add, with which z conj(z) would not be real.
INLINE Vector rounded_product(Vector a, Vector b) {
    Vector product = a * b;
#if defined(X86)
    __asm__("" : "+v"(product));
#elif defined(NEON)
    __asm__("" : "+w"(product));
#endif
    return product;
}

INLINE Complex complex_mul(Complex a, Complex b) {
    return (Complex){rounded_product(a.re, b.re) - rounded_product(a.im, b.im),
                     rounded_product(a.re, b.im) + rounded_product(a.im, b.re)};
}

// Smith's method, which divides by the larger part of the divisor.
INLINE Complex complex_div(Complex a, Complex b) {
    IntVector is_flat = fabs(b.re) >= fabs(b.im);
    a = complex_pick(is_flat, a, over_i(a)), b = complex_pick(is_flat, b, over_i(b));
    Vector ratio = pick(b.re == 0, 0, b.im / b.re), size = b.re + b.im * ratio;
    if (in_any_lane(b.re == 0)) size = pick((b.re == 0) & (b.im == 0), 0, size + b.im * 0);
    Complex turned = {a.re + a.im * ratio, a.im - a.re * ratio};
    turned = complex_pick(size == 0, a, turned);
    return (Complex){turned.re / size, turned.im / size};
}

INLINE Complex complex_reciprocal(Complex z) { return complex_div((Complex){splat(1)}, z); }

INLINE Complex complex_exp(Complex z) { return scaled((Complex){cos(z.im), sin(z.im)}, exp(z.re)); }

COMPLEX_FUNCTION complex_expm1(Complex z) {
    Vector sine = sin(0.5 * z.im), cosine = cos(0.5 * z.im), versine = 2 * sine * sine;
    return (Complex){expm1(z.re) * (1 - versine) - versine, exp(z.re) * (2 * sine * cosine)};
}

COMPLEX_FUNCTION complex_log(Complex z) {
    Vector high = at_least(fabs(z.re), fabs(z.im)), low = at_most(fabs(z.re), fabs(z.im));
    Vector square = squared_abs(z);
    Vector size = EITHER((square > 0.5) & (square < 2), log1p((high - 1) * (high + 1) + low * low),
                         log(square));
    return (Complex){0.5 * size, atan2(z.im, z.re)};
}

COMPLEX_FUNCTION complex_log1p(Complex z) {
    Vector square = squared_abs(one_plus(z));
    Vector size = EITHER(square > 0.5, log1p(z.re * (2 + z.re) + z.im * z.im), log(square));
    return (Complex){0.5 * size, atan2(z.im, 1 + z.re)};
}

INLINE Complex complex_sqrt(Complex z) {
    Vector high = sqrt(0.5 * (fabs(z.re) + sqrt(squared_abs(z))));
    Vector low = pick(high == 0, 0, fabs(z.im) / (2 * high));
    return (Complex){pick(z.re < 0, low, high), copysign(pick(z.re < 0, high, low), z.im)};
}

COMPLEX_FUNCTION complex_sinh(Complex z) {
    Vector growth = sinh(z.re);
    return (Complex){growth * cos(z.im), sqrt(1 + growth * growth) * sin(z.im)};
}

COMPLEX_FUNCTION complex_cosh(Complex z) {
    Vector growth = sinh(z.re);
    return (Complex){sqrt(1 + growth * growth) * cos(z.im), growth * sin(z.im)};
}

COMPLEX_FUNCTION complex_tanh(Complex z) {
    Vector tangent = tan(z.im), beta = 1 + tangent * tangent, growth = sinh(z.re);
    Vector divisor = 1 + beta * growth * growth;
    return (Complex){beta * sqrt(1 + growth * growth) * growth / divisor, tangent / divisor};
}

COMPLEX_FUNCTION complex_asin(Complex z) {
    Complex a = complex_sqrt(one_minus(z)), b = complex_sqrt(one_plus(z));
    return (Complex){atan2(z.re, a.re * b.re - a.im * b.im), asinh(a.re * b.im - a.im * b.re)};
}

COMPLEX_FUNCTION complex_acos(Complex z) {
    Complex a = complex_sqrt(one_minus(z)), b = complex_sqrt(one_plus(z));
    return (Complex){2 * atan2(a.re, b.re), asinh(b.re * a.im - b.im * a.re)};
}

INLINE Complex complex_acosh(Complex z) {
    Complex angle = complex_acos(z);
    return (Complex){fabs(angle.im), copysign(angle.re, z.im)};
}

COMPLEX_FUNCTION complex_atanh(Complex z) {
    Vector x = fabs(z.re), square = z.im * z.im;
    return (Complex){copysign(0.25 * log1p(4 * x / ((1 - x) * (1 - x) + square)), z.re),
                     0.5 * atan2(2 * z.im, (1 - x) * (1 + x) - square)};
}

// One formula for each sign, so that neither tail overflows.
COMPLEX_FUNCTION complex_sigmoid(Complex z) {
    IntVector is_low = z.re < 0;
    Complex e = complex_exp(scaled(z, pick(is_low, 1, -1)));
    return complex_div(complex_pick(is_low, e, (Complex){splat(1)}), one_plus(e));
}

// A small whole exponent is multiplied out, which keeps the powers of whole numbers exact.
COMPLEX_FUNCTION complex_pow(Complex z, Complex w) {
    IntVector is_whole = (w.im == 0) & (rint(w.re) == w.re) & (fabs(w.re) < 100);
    IntVector bits = __builtin_convertvector(pick(is_whole, fabs(w.re), 0), IntVector);
    Complex power = {splat(1)};
    for (Complex base = z; in_any_lane(bits != 0); bits >>= 1, base = complex_mul(base, base)) {
        power = complex_pick((bits & 1) == 1, complex_mul(power, base), power);
    }
    if (in_any_lane(w.re < 0)) power = complex_pick(w.re < 0, complex_reciprocal(power), power);
    if (in_any_lane(~is_whole)) {
        power = complex_pick(is_whole, power, complex_exp(complex_mul(w, complex_log(z))));
    }
    IntVector is_zero = (z.re == 0) & (z.im == 0) & ((w.re != 0) | (w.im != 0));
    Vector at_zero = pick(w.re > 0, 0, NAN);
    return complex_pick(is_zero, (Complex){at_zero, at_zero}, power);
}
