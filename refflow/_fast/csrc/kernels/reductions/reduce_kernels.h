// The reductions, compiled once for each type T of each_type.h.
//
// REDUCTION(name, the accumulator's type, its first value, the term that an element `x` gives,
//           two accumulators `a` and `b` combined, the result from `a` and the `count` of terms)
//
// TUNED_REDUCTION also names the two folds that stand in for the general ones in float32.

TUNED_REDUCTION(amax, largest_along, PART(amax, across), T, LOWEST, x, maximum(a, b), a)
TUNED_REDUCTION(amin, smallest_along, PART(amin, across), T, HIGHEST, x, minimum(a, b), a)

#if FLOATING
TUNED_REDUCTION(sum, floats_along, floats_across, float64, 0, x, a + b, a)
TUNED_REDUCTION(mean, floats_along, floats_across, float64, 0, x, a + b, a / count)
REDUCTION(norm1, float64, 0, fabs(x), a + b, a)
REDUCTION(nansum, float64, 0, x == x ? x : 0, a + b, a)
// Only 0 has a square of 0 here, so a sum whose terms underflowed can be told from that of zeros.
TUNED_REDUCTION(norm2, squares_along, squares_across, float64, 0,
                (float64)x *x + (x != 0 ? 0x1p-1000 : 0), a + b,
                a > 0 && a < 0x1p-900 ? NAN : sqrt(a))
REDUCTION(prod, float64, 1, x, (a * b), a)
#elif !BOOLEAN
REDUCTION(sum, T, 0, x, a + b, a)
REDUCTION(prod, T, 1, x, (a * b), a)
#endif
