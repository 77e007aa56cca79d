// The reductions, compiled once for each type T of each_type.h.
//
// REDUCTION(name, the accumulator's type, its first value, the term that an element `x` gives,
//           two accumulators `a` and `b` combined, the result from `a` and the `count` of terms)

REDUCTION(amax, T, LOWEST, x, maximum(a, b), a)
REDUCTION(amin, T, HIGHEST, x, minimum(a, b), a)

#if FLOATING
REDUCTION(sum, float64, 0, x, a + b, a)
REDUCTION(mean, float64, 0, x, a + b, a / count)
REDUCTION(prod, float64, 1, x, (a * b), a)
#elif !BOOLEAN
REDUCTION(sum, T, 0, x, a + b, a)
REDUCTION(prod, T, 1, x, (a * b), a)
#endif
