// Cumulative sums and products, and `iota`. Data: result, input. Floats accumulate in float64.
#include "kernels/common/dtypes.h"
#include "kernels/common/lanes.h"
#include "lines.h"
#include "runtime/arguments.h"

// Computes a cumulative sum four floats at a time. Each group is summed first, so that only one
// addition in four waits for the running total. Returns how many elements it did.
INLINE int64_t add_up_groups(float *results, const float *xs, int64_t count, double *total) {
    int64_t done = 0;
#ifdef __AVX2__
    __m256d carry = _mm256_set1_pd(*total), nothing = _mm256_set1_pd(-0.);
    for (; done + 4 <= count; done += 4) {
        __m256d group = _mm256_cvtps_pd(_mm_loadu_ps(xs + done));
        group += _mm256_unpacklo_pd(nothing, group);
        __m256d pairs = _mm256_unpackhi_pd(group, group);
        __m256d swapped = _mm256_permute2f128_pd(pairs, pairs, 1);
        group += _mm256_blend_pd(nothing, swapped, 0xc);
        _mm_storeu_ps(results + done, _mm256_cvtpd_ps(group + carry));
        carry += pairs + swapped;
    }
    *total = carry[0];
#endif
    return done;
}

#define SCAN(name, T, Total, identity, operator, head_start)                                  \
    INLINE void name##_along_##T(const LinesPlan *plan, char *const *data, Bundle line) {     \
        T *results = (T *)data[0] + line.start;                                               \
        const T *xs = (const T *)data[1] + line.start;                                        \
        Total total = identity;                                                               \
        for (int64_t i = head_start; i < line.length; i++) results[i] = total operator xs[i]; \
    }                                                                                         \
                                                                                              \
    INLINE void name##_across_##T(const LinesPlan *plan, char *const *data, Bundle bundle) {  \
        T *results = (T *)data[0] + bundle.start;                                             \
        const T *xs = (const T *)data[1] + bundle.start;                                      \
        Total totals[BUNDLE];                                                                 \
        for (int64_t i = 0; i < bundle.width; i++) totals[i] = identity;                      \
        FOR_ROWS(bundle) _Pragma("GCC ivdep") for (int64_t i = 0; i < bundle.width; i++) {    \
            results[at + i] = totals[i] operator xs[at + i];                                  \
        }                                                                                     \
    }                                                                                         \
    LINES(name##_##T, 2, name##_along_##T, name##_across_##T)

SCAN(cumsum, float32, float64, -0., +=, add_up_groups(results, xs, line.length, &total))
SCAN(cumsum, float64, float64, -0., +=, 0)
SCAN(cumsum, int32, int32, 0, +=, 0)
SCAN(cumsum, int64, int64, 0, +=, 0)
SCAN(cumprod, float32, float64, 1, *=, 0)
SCAN(cumprod, float64, float64, 1, *=, 0)
SCAN(cumprod, int32, int32, 1, *=, 0)
SCAN(cumprod, int64, int64, 1, *=, 0)

static Status count_integers(const void *results, Range range) {
    for (int64_t i = range.begin; i < range.end; i++) ((int64 *)results)[i] = i;
    return DONE;
}

static Status count_reals(const void *results, Range range) {
    for (int64_t i = range.begin; i < range.end; i++) ((float64 *)results)[i] = i;
    return DONE;
}

// Tensors: the result.
static Status iota(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0);
    if (!is_contiguous(result) || (result->dtype != INT64 && result->dtype != FLOAT64)) {
        return DECLINED;
    }
    if (arguments->dry_run) return DONE;
    Task task = result->dtype == INT64 ? count_integers : count_reals;
    return parallel_for(result->numel, grain_for(1), task, result->data);
}
EXPORT(iota)
