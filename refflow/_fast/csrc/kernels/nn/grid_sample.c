// Sampling images at the points of a grid, and its gradients.
//
// The pixels around each of a run of points are located once, and serve every channel. Along each
// axis there are 1, 2 or 4 of these taps, for nearest, bilinear and bicubic sampling. A pixel
// outside the image is never read.
#include <tgmath.h>

#include "kernels/common/slices.h"

enum { RUN = 256, MOST_TAPS = 4 };

typedef struct {
    int64_t images, channels, height, width, points;
    int taps;
    bool aligned, in_pixels, confines, reflects;
} SamplingPlan;

typedef struct {
    int32_t offsets[MOST_TAPS * MOST_TAPS][RUN];  // Negative for a pixel outside the image.
    // For x and for y: each tap's weight, how far each point lies past a pixel, and the slope of
    // that distance.
    Real weights[2][MOST_TAPS][RUN], past[2][RUN], slopes[2][RUN];
} Corners;

// Applies the padding mode to positions, and its derivative to their slopes.
static void confine(Real *restrict positions, Real *restrict slopes, const SamplingPlan *plan,
                    Real size, int64_t count) {
    Real span = size - plan->aligned, mirror = plan->aligned ? 0 : -0.5;
    for (int64_t i = 0; plan->reflects && span && i < count; i++) {
        Real offset = positions[i] - mirror, phase = fabs(offset);
        if (!(phase < 2 * span)) phase = fmod(phase, 2 * span);
        slopes[i] *= (offset < 0) == (phase < span) ? -1 : 1;
        positions[i] = (phase < span ? phase : 2 * span - phase) + mirror;
    }
    for (int64_t i = 0; plan->confines && i < count; i++) {
        Real position = positions[i];
        slopes[i] = (position <= 0) | (position >= size - 1) ? 0 : slopes[i];
        positions[i] = position <= 0 ? 0 : position >= size - 1 ? size - 1 : position;
    }
}

// The weight of a tap, for a point that lies `t` past its pixel. Four taps follow Keys's kernel.
INLINE Real weight_of(int taps, int tap, Real t) {
    if (taps < 4) return taps == 1 ? 1 : tap ? t : 1 - t;
    Real near = tap < 2 ? t : 1 - t, rest = tap < 2 ? 1 - t : t;
    return tap == 0 || tap == 3 ? -0.75f * near * rest * rest
                                : rest * (1 + near * (1 - 1.25f * near));
}

// The derivative of that weight.
INLINE Real slope_of(int taps, int tap, Real t) {
    if (taps < 4) return tap ? 1 : -1;
    Real near = tap < 2 ? t : 1 - t;
    Real slope =
        tap == 0 || tap == 3 ? -0.75f * (1 - near) * (1 - 3 * near) : near * (3.75f * near - 4.5f);
    return tap < 2 ? slope : -slope;
}

INLINE void locate(Corners *corners, const SamplingPlan *plan, const Real *grid, int64_t count,
                   int taps) {
    int32_t sources[2][MOST_TAPS][RUN], sizes[2] = {plan->width, plan->height};
    for (int axis = 0; axis < 2; axis++) {
        Real size = sizes[axis], mirror = plan->aligned ? 0 : -0.5;
        Real *positions = corners->past[axis], *slopes = corners->slopes[axis], below[RUN];
        Real shift = !plan->in_pixels, scale = plan->in_pixels ? 1 : (size - plan->aligned) / 2;
        for (int64_t i = 0; i < count; i++) positions[i] = (grid[2 * i + axis] + shift) * scale;
        __asm__ volatile("" ::: "memory");  // A position decides a pixel, so it must not be fused.
        for (int64_t i = 0; i < count; i++) positions[i] += mirror, slopes[i] = scale;
        if (taps < 4) confine(positions, slopes, plan, size, count);
        for (int64_t i = 0; i < count; i++) {
            below[i] = taps == 1 ? rint(positions[i]) : floor(positions[i]);
            positions[i] -= below[i];
        }
        _Pragma("GCC unroll 4") for (int tap = 0; tap < taps; tap++) {
            Real pixels[RUN], unused[RUN];
            for (int64_t i = 0; i < count; i++) {
                pixels[i] = below[i] + (tap - (taps == 4));
                corners->weights[axis][tap][i] = weight_of(taps, tap, positions[i]);
                if (taps == 4) unused[i] = 0;
            }
            if (taps == 4) confine(pixels, unused, plan, size, count);
            for (int64_t i = 0; i < count; i++)
                sources[axis][tap][i] = (pixels[i] >= 0) & (pixels[i] < size) ? pixels[i] : -1;
        }
    }
    for (int corner = 0; corner < taps * taps; corner++) {
        for (int64_t i = 0; i < count; i++) {
            int32_t x = sources[0][corner % taps][i], y = sources[1][corner / taps][i];
            corners->offsets[corner][i] = (x | y) < 0 ? -1 : y * sizes[0] + x;
        }
    }
}

INLINE Real pixel(const Real *plane, const Corners *corners, int corner, int64_t i) {
    int32_t offset = corners->offsets[corner][i];
    Real value = plane[offset < 0 ? 0 : offset];
    return offset < 0 ? 0 : value;
}

INLINE Real weight(const Corners *corners, int corner, int64_t i, int taps) {
    if (taps == 1) return 1;
    return corners->weights[1][corner / taps][i] * corners->weights[0][corner % taps][i];
}

// Defines the task `name`, which calls `name##_with` with a constant number of taps.
#define FOR_ANY_TAPS(name)                                   \
    static Status name(const void *context, Range range) {   \
        const Call *call = context;                          \
        int taps = ((const SamplingPlan *)call->plan)->taps; \
        return taps == 1   ? name##_with(call, range, 1)     \
               : taps == 2 ? name##_with(call, range, 2)     \
                           : name##_with(call, range, 4);    \
    }

// Data: result, images, grid. A task is a run of the points of one image.
INLINE Status sample_runs_with(const Call *call, Range runs, int taps) {
    const SamplingPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    int64_t each = divide_up(plan->points, RUN);
    for (int64_t run = runs.begin; run < runs.end; run++) {
        int64_t image = run / each, first = run % each * RUN,
                count = smaller(RUN, plan->points - first);
        Corners corners;
        locate(&corners, plan, data[2] + 2 * (image * plan->points + first), count, taps);
        for (int64_t at = image * plan->channels; at < (image + 1) * plan->channels; at++) {
            const Real *plane = data[1] + at * plan->height * plan->width;
            Real *result = data[0] + at * plan->points + first;
            _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) {
                Real sum = 0;
                _Pragma("GCC unroll 16") for (int corner = 0; corner < taps * taps; corner++) {
                    sum += pixel(plane, &corners, corner, i) * weight(&corners, corner, i, taps);
                }
                result[i] = sum;
            }
        }
    }
    return DONE;
}
FOR_ANY_TAPS(sample_runs)

static Status sample(const void *untyped, char *const *data) {
    const SamplingPlan *plan = untyped;
    return parallel_for(plan->images * divide_up(plan->points, RUN),
                        grain_for(8 * RUN * plan->channels), sample_runs, &(Call){plan, data});
}

enum { OF_IMAGES, OF_GRID, GRAD, IMAGES, GRID };

INLINE Status differentiate_runs_with(const Call *call, Range runs, int taps) {
    const SamplingPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    int64_t each = divide_up(plan->points, RUN);
    for (int64_t run = runs.begin; run < runs.end; run++) {
        int64_t image = run / each, first = run % each * RUN,
                count = smaller(RUN, plan->points - first);
        Corners corners;
        locate(&corners, plan, data[GRID] + 2 * (image * plan->points + first), count, taps);
        Real sums[MOST_TAPS * MOST_TAPS][RUN];
        Real *result = data[OF_GRID] + 2 * (image * plan->points + first);
        memset(sums, 0, taps * taps * sizeof *sums);
        for (int64_t at = image * plan->channels; at < (image + 1) * plan->channels; at++) {
            const Real *plane = data[IMAGES] + at * plan->height * plan->width;
            const Real *grad = data[GRAD] + at * plan->points + first;
            for (int corner = 0; corner < taps * taps; corner++) {
                for (int64_t i = 0; i < count; i++)
                    sums[corner][i] += grad[i] * pixel(plane, &corners, corner, i);
            }
        }
        for (int64_t i = 0; i < count; i++) {
            _Pragma("GCC unroll 4") for (int axis = 0; axis < 2; axis++) {
                Real total = 0, slope = corners.slopes[axis][i];
                _Pragma("GCC unroll 4") for (int other = 0; other < taps; other++) {
                    Real change = 0;
                    _Pragma("GCC unroll 4") for (int tap = 0; tap < taps; tap++) {
                        change += sums[axis ? tap * taps + other : other * taps + tap][i] *
                                  slope_of(taps, tap, corners.past[axis][i]);
                    }
                    total += change * corners.weights[1 - axis][other][i];
                }
                result[2 * i + axis] = slope && taps > 1 ? total * slope : 0;
            }
        }
    }
    return DONE;
}
FOR_ANY_TAPS(differentiate_runs)

enum { CHANNELS_AT_ONCE = 8 };

// A task owns a few whole planes of one image, so no two threads add to the same pixel.
INLINE Status spread_planes_with(const Call *call, Range tasks, int taps) {
    const SamplingPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    int64_t each = divide_up(plan->channels, CHANNELS_AT_ONCE), area = plan->height * plan->width;
    for (int64_t task = tasks.begin; task < tasks.end; task++) {
        int64_t image = task / each;
        Range channels = piece(plan->channels, each, task % each);
        int64_t begin = image * plan->channels + channels.begin;
        memset(data[OF_IMAGES] + begin * area, 0, length(channels) * area * sizeof(Real));
        for (int64_t first = 0; first < plan->points; first += RUN) {
            int64_t count = smaller(RUN, plan->points - first);
            Corners corners;
            locate(&corners, plan, data[GRID] + 2 * (image * plan->points + first), count, taps);
            for (int64_t at = begin; at < begin + length(channels); at++) {
                Real *plane = data[OF_IMAGES] + at * area, outside = 0;
                const Real *grad = data[GRAD] + at * plan->points + first;
                for (int64_t i = 0; i < count; i++) {
                    _Pragma("GCC unroll 16") for (int corner = 0; corner < taps * taps; corner++) {
                        int32_t offset = corners.offsets[corner][i];
                        *(offset < 0 ? &outside : plane + offset) +=
                            grad[i] * weight(&corners, corner, i, taps);
                    }
                }
            }
        }
    }
    return DONE;
}
FOR_ANY_TAPS(spread_planes)

static Status differentiate(const void *untyped, char *const *data) {
    const SamplingPlan *plan = untyped;
    Call call = {plan, data};
    parallel_for(plan->images * divide_up(plan->points, RUN), grain_for(8 * RUN * plan->channels),
                 differentiate_runs, &call);
    return parallel_for(plan->images * divide_up(plan->channels, CHANNELS_AT_ONCE),
                        grain_for(8 * CHANNELS_AT_ONCE * plan->points), spread_planes, &call);
}

// The last tensors: images, grid. Attributes: mode, padding, aligned.
static Status run_sampling(const Arguments *arguments, int results, Kernel kernel) {
    const Array *x = tensor(arguments, arguments->tensor_count - 2),
                *grid = tensor(arguments, arguments->tensor_count - 1);
    if (x->shape[2] * x->shape[3] > INT32_MAX || larger(x->shape[2], x->shape[3]) > 1 << 23)
        return DECLINED;
    const Attribute *mode = &arguments->attributes[0], *padding = mode + 1;
    SamplingPlan plan = {x->shape[0],
                         x->shape[1],
                         x->shape[2],
                         x->shape[3],
                         grid->shape[1] * grid->shape[2],
                         is_string(mode, "nearest")    ? 1
                         : is_string(mode, "bilinear") ? 2
                                                       : 4,
                         arguments->attributes[2].integer,
                         is_string(padding, "pixels"),
                         is_string(padding, "border") || is_string(padding, "reflection"),
                         is_string(padding, "reflection")};
    return run_contiguous_reals(arguments, results, kernel, &plan);
}

static Status sample_image(const Arguments *arguments) {
    return run_sampling(arguments, 1, sample);
}
EXPORT_SLICED(sample_image, "xxx", dims_before(1))

static Status sample_image_backward(const Arguments *arguments) {
    return run_sampling(arguments, 2, differentiate);
}
EXPORT_SLICED(sample_image_backward, "xxxxx", dims_before(1))
