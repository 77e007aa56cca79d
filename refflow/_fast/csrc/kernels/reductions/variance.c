// The variance and the standard deviation of lines. Data: result, input.
#include "lines.h"
#include "moments.h"

INLINE void spread_along(bool root, const LinesPlan *plan, char *const *data, Bundle line) {
    double variance = moments_of((Real *)data[1] + line.start, line.length, (Upcoming){0}).squares /
                      plan->freedom;
    ((Real *)data[0])[line.number] = root ? sqrt(variance) : variance;
}

INLINE void spread_across(bool root, const LinesPlan *plan, char *const *data, Bundle bundle) {
    const Real *xs = (Real *)data[1] + bundle.start;
    double pivots[BUNDLE], plain[BUNDLE] = {0}, squares[BUNDLE] = {0};
    for (int64_t i = 0; i < bundle.width; i++) pivots[i] = xs[i];
    if (PIVOTS_ON_MEAN) {
        FOR_ROWS(bundle) for (int64_t i = 0; i < bundle.width; i++) plain[i] += xs[at + i] - xs[i];
    }
    for (int64_t i = 0; i < bundle.width; i++) {
        pivots[i] = pivot_from(pivots[i] + plain[i] / bundle.length), plain[i] = 0;
    }
    FOR_ROWS(bundle) for (int64_t i = 0; i < bundle.width; i++) {
        double deviation = xs[at + i] - pivots[i];
        plain[i] += deviation;
        squares[i] += deviation * deviation;
    }
    for (int64_t i = 0; i < bundle.width; i++) {
        Moments moments = moments_from((Sums){plain[i], squares[i]}, pivots[i], bundle.length);
        double variance = moments.squares / plan->freedom;
        ((Real *)data[0])[bundle.number + i] = root ? sqrt(variance) : variance;
    }
}

#define var_along(...) spread_along(false, __VA_ARGS__)
#define var_across(...) spread_across(false, __VA_ARGS__)
LINES(JOIN(var, REAL_NAME), 1, var_along, var_across)

#define std_along(...) spread_along(true, __VA_ARGS__)
#define std_across(...) spread_across(true, __VA_ARGS__)
LINES(JOIN(std, REAL_NAME), 1, std_along, std_across)
