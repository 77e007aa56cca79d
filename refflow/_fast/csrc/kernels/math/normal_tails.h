// The tails of the normal distribution and its inverse, on vectors of float64.
#pragma once

#include "short_names.h"

// exp(x^2) erfc(x). The exponential would magnify the rounding of x^2, so that is put back.
static Vector erfcx(Vector x) {
    Vector square = x * x, lost = pick(x < -27, 0, exact_multiply_add(x, x, -square));
    return EITHER(x < 26, exp(square) * erfc(x) * (1 + lost),
                  FIT(-0.5 / square, 1, 1, 3, 15, 105, 945, 10395, 135135) * (M_2_SQRTPI / 2) / x);
}

static Vector log_ndtr(Vector x) {
    return EITHER(x < -1, log(0.5 * erfcx(x * -M_SQRT1_2)) - 0.5 * x * x, log1p(-ndtr(-x)));
}

// The three rational functions of Wichura's algorithm AS 241, which is accurate to 16 digits.
INLINE Vector central_quantile(Vector r) {
    return FIT(r, 3.3871328727963665, 133.14166789178438, 1971.5909503065513, 13731.69376550946,
               45921.95393154987, 67265.7709270087, 33430.57558358813, 2509.0809287301227) /
           FIT(r, 1.0, 42.31333070160091, 687.1870074920579, 5394.196021424751, 21213.794301586597,
               39307.89580009271, 28729.085735721943, 5226.495278852854);
}

INLINE Vector near_quantile(Vector r) {
    return FIT(r, 1.4234371107496835, 4.630337846156546, 5.769497221460691, 3.6478483247632045,
               1.2704582524523684, 0.2417807251774506, 0.022723844989269184,
               0.0007745450142783414) /
           FIT(r, 1.0, 2.053191626637759, 1.6763848301838038, 0.6897673349851, 0.14810397642748008,
               0.015198666563616457, 0.0005475938084995345, 1.0507500716444169e-09);
}

INLINE Vector far_quantile(Vector r) {
    return FIT(r, 6.657904643501103, 5.463784911164114, 1.7848265399172913, 0.29656057182850487,
               0.026532189526576124, 0.0012426609473880784, 2.7115555687434876e-05,
               2.0103343992922881e-07) /
           FIT(r, 1.0, 0.599832206555888, 0.1369298809227358, 0.014875361290850615,
               0.0007868691311456133, 1.8463183175100548e-05, 1.421511758316446e-07,
               2.0442631033899397e-15);
}

INLINE Vector tail_quantile(Vector tail) {
    IntVector is_usual = tail > 0;
    Vector r = sqrt(-log(pick(is_usual, tail, 0.01)));
    Vector x = EITHER(r <= 5, near_quantile(r - 1.6), far_quantile(r - 5));
    return pick(is_usual, x, pick(tail == 0, INFINITY, NAN));
}

static Vector ndtri(Vector p) {
    Vector q = p - 0.5;
    return EITHER(fabs(q) <= 0.425, q * central_quantile(0.180625 - q * q),
                  copysign(tail_quantile(at_most(p, 1 - p)), q));
}
