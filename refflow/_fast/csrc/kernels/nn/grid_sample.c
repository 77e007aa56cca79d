// Bilinear sampling of images at the points of a grid, and its gradients.
//
// The four pixels around each of a run of points are located once, and serve every channel. A pixel
// outside the image is never read.
#include <tgmath.h>

#include "kernels/common/slices.h"

enum { RUN = 256 };

typedef struct {
    int64_t images, channels, height, width, points;
    bool aligned, in_pixels, confines, reflects;
} SamplingPlan;

typedef struct {
    int32_t offsets[4][RUN];  // Negative for a pixel outside the image.
    // For x and for y: how far each point lies past its first pixel, and that distance's slope.
    Real past[2][RUN], slopes[2][RUN];
} Corners;

static void locate(Corners *corners, const SamplingPlan *plan, const Real *grid, int64_t count) {
    int32_t firsts[2][RUN], sizes[2] = {plan->width, plan->height};
    for (int axis = 0; axis < 2; axis++) {
        Real size = sizes[axis], span = size - plan->aligned, mirror = plan->aligned ? 0 : -0.5;
        Real *positions = corners->past[axis], *slopes = corners->slopes[axis];
        Real shift = !plan->in_pixels, scale = plan->in_pixels ? 1 : span / 2;
        for (int64_t i = 0; i < count; i++) positions[i] = (grid[2 * i + axis] + shift) * scale;
        __asm__ volatile("" ::: "memory");  // A position decides a pixel, so it must not be fused.
        for (int64_t i = 0; i < count; i++) positions[i] += mirror, slopes[i] = scale;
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
        for (int64_t i = 0; i < count; i++) {
            Real below = floor(positions[i]);
            positions[i] -= below;
            firsts[axis][i] = (below >= -1) & (below < size) ? below : -2;
        }
    }
    for (int corner = 0; corner < 4; corner++) {
        for (int64_t i = 0; i < count; i++) {
            uint32_t x = firsts[0][i] + corner % 2, y = firsts[1][i] + corner / 2;
            bool is_inside = (x < (uint32_t)sizes[0]) & (y < (uint32_t)sizes[1]);
            corners->offsets[corner][i] = is_inside ? (int32_t)(y * sizes[0] + x) : -1;
        }
    }
}

INLINE Real pixel(const Real *plane, const Corners *corners, int corner, int64_t i) {
    int32_t offset = corners->offsets[corner][i];
    Real value = plane[offset < 0 ? 0 : offset];
    return offset < 0 ? 0 : value;
}

INLINE Real weight(const Corners *corners, int corner, int64_t i) {
    Real x = corners->past[0][i], y = corners->past[1][i];
    return (corner / 2 ? y : 1 - y) * (corner % 2 ? x : 1 - x);
}

// Data: result, images, grid. A task is a run of the points of one image.
static Status sample_runs(const void *context, Range runs) {
    const Call *call = context;
    const SamplingPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    int64_t each = divide_up(plan->points, RUN);
    for (int64_t run = runs.begin; run < runs.end; run++) {
        int64_t image = run / each, first = run % each * RUN,
                count = smaller(RUN, plan->points - first);
        Corners corners;
        locate(&corners, plan, data[2] + 2 * (image * plan->points + first), count);
        for (int64_t at = image * plan->channels; at < (image + 1) * plan->channels; at++) {
            const Real *plane = data[1] + at * plan->height * plan->width;
            Real *result = data[0] + at * plan->points + first;
            _Pragma("GCC ivdep") for (int64_t i = 0; i < count; i++) {
                Real sum = 0;
                _Pragma("GCC unroll 4") for (int corner = 0; corner < 4; corner++) {
                    sum += pixel(plane, &corners, corner, i) * weight(&corners, corner, i);
                }
                result[i] = sum;
            }
        }
    }
    return DONE;
}

static Status sample(const void *untyped, char *const *data) {
    const SamplingPlan *plan = untyped;
    return parallel_for(plan->images * divide_up(plan->points, RUN),
                        grain_for(8 * RUN * plan->channels), sample_runs, &(Call){plan, data});
}

enum { OF_IMAGES, OF_GRID, GRAD, IMAGES, GRID };

static Status differentiate_runs(const void *context, Range runs) {
    const Call *call = context;
    const SamplingPlan *plan = call->plan;
    Real *const *data = (Real *const *)call->data;
    int64_t each = divide_up(plan->points, RUN);
    for (int64_t run = runs.begin; run < runs.end; run++) {
        int64_t image = run / each, first = run % each * RUN,
                count = smaller(RUN, plan->points - first);
        Corners corners;
        locate(&corners, plan, data[GRID] + 2 * (image * plan->points + first), count);
        Real sums[4][RUN] = {0}, *result = data[OF_GRID] + 2 * (image * plan->points + first);
        for (int64_t at = image * plan->channels; at < (image + 1) * plan->channels; at++) {
            const Real *plane = data[IMAGES] + at * plan->height * plan->width;
            const Real *grad = data[GRAD] + at * plan->points + first;
            for (int corner = 0; corner < 4; corner++) {
                for (int64_t i = 0; i < count; i++)
                    sums[corner][i] += grad[i] * pixel(plane, &corners, corner, i);
            }
        }
        for (int64_t i = 0; i < count; i++) {
            Real x = corners.past[0][i], y = corners.past[1][i];
            Real across = (sums[1][i] - sums[0][i]) * (1 - y) + (sums[3][i] - sums[2][i]) * y;
            Real down = (sums[2][i] - sums[0][i]) * (1 - x) + (sums[3][i] - sums[1][i]) * x;
            result[2 * i] = corners.slopes[0][i] ? across * corners.slopes[0][i] : 0;
            result[2 * i + 1] = corners.slopes[1][i] ? down * corners.slopes[1][i] : 0;
        }
    }
    return DONE;
}

enum { CHANNELS_AT_ONCE = 8 };

// A task owns a few whole planes of one image, so no two threads add to the same pixel.
static Status spread_planes(const void *context, Range tasks) {
    const Call *call = context;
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
            locate(&corners, plan, data[GRID] + 2 * (image * plan->points + first), count);
            for (int64_t at = begin; at < begin + length(channels); at++) {
                Real *plane = data[OF_IMAGES] + at * area, outside = 0;
                const Real *grad = data[GRAD] + at * plan->points + first;
                for (int64_t i = 0; i < count; i++) {
                    _Pragma("GCC unroll 4") for (int corner = 0; corner < 4; corner++) {
                        int32_t offset = corners.offsets[corner][i];
                        *(offset < 0 ? &outside : plane + offset) +=
                            grad[i] * weight(&corners, corner, i);
                    }
                }
            }
        }
    }
    return DONE;
}

static Status differentiate(const void *untyped, char *const *data) {
    const SamplingPlan *plan = untyped;
    Call call = {plan, data};
    parallel_for(plan->images * divide_up(plan->points, RUN), grain_for(8 * RUN * plan->channels),
                 differentiate_runs, &call);
    return parallel_for(plan->images * divide_up(plan->channels, CHANNELS_AT_ONCE),
                        grain_for(8 * CHANNELS_AT_ONCE * plan->points), spread_planes, &call);
}

// The last tensors: images, grid. Attributes: padding, aligned.
static Status run_sampling(const Arguments *arguments, int results, Kernel kernel) {
    const Array *x = tensor(arguments, arguments->tensor_count - 2),
                *grid = tensor(arguments, arguments->tensor_count - 1);
    if (x->shape[2] * x->shape[3] > INT32_MAX || larger(x->shape[2], x->shape[3]) > 1 << 23)
        return DECLINED;
    const Attribute *padding = &arguments->attributes[0];
    SamplingPlan plan = {x->shape[0],
                         x->shape[1],
                         x->shape[2],
                         x->shape[3],
                         grid->shape[1] * grid->shape[2],
                         arguments->attributes[1].integer,
                         is_string(padding, "pixels"),
                         is_string(padding, "border") || is_string(padding, "reflection"),
                         is_string(padding, "reflection")};
    return run_contiguous_reals(arguments, results, kernel, &plan);
}

static Status bilinear_sample(const Arguments *arguments) {
    return run_sampling(arguments, 1, sample);
}
EXPORT_SLICED(bilinear_sample, "xxx", dims_before(1))

static Status bilinear_sample_backward(const Arguments *arguments) {
    return run_sampling(arguments, 2, differentiate);
}
EXPORT_SLICED(bilinear_sample_backward, "xxxxx", dims_before(1))
