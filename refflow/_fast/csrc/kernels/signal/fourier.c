// Fourier transforms, one dim after another. Long signals are declined.
//
// A task gathers LANES lines into the lanes of a buffer, transforms them, and scatters them. A real
// signal of even length is read as half as many complex numbers, and its spectrum is recovered from
// theirs. An inverse transform is a forward one between two conjugations.
#include "butterflies.h"
#include "kernels/common/loops.h"

// SciPy is faster once the buffers outgrow the cache, and sooner if most lanes would be idle.
enum { LONGEST = 1 << 13, LONGEST_OF_FEW = 1 << 12 };

typedef enum { TO_COMPLEX, FROM_REAL, TO_REAL } Kind;

// The lines of one array. An element has 1 or 2 parts, and `stride` is in bytes.
typedef struct {
    char *data;
    int64_t count, parts, stride;
} Lines;

typedef struct {
    Kind kind;
    bool inverse, is_halved;
    int64_t n;
    Real scale;
    Lines result, x;
    Walk lines;
    Fourier fourier;
    Number *turns;  // If the length is halved, the roots of unity of the whole length.
} FourierPlan;

typedef Real Quad __attribute__((vector_size(4 * REAL_BYTES), aligned(REAL_BYTES), may_alias));
typedef LaneInt QuadNumbers __attribute__((vector_size(4 * REAL_BYTES)));

INLINE void transpose_quads(Real *const to[4], Real *const from[4]) {
    Quad rows[4], mixed[4];
    UNROLLED for (int i = 0; i < 4; i++) rows[i] = *(Quad *)from[i];
    UNROLLED for (int i = 0; i < 4; i += 2) {
        mixed[i] = SHUFFLE(QuadNumbers, rows[i], rows[i + 1], 0, 4, 1, 5);
        mixed[i + 1] = SHUFFLE(QuadNumbers, rows[i], rows[i + 1], 2, 6, 3, 7);
    }
    UNROLLED for (int i = 0; i < 2; i++) {
        *(Quad *)to[2 * i] = SHUFFLE(QuadNumbers, mixed[i], mixed[i + 2], 0, 1, 4, 5);
        *(Quad *)to[2 * i + 1] = SHUFFLE(QuadNumbers, mixed[i], mixed[i + 2], 2, 3, 6, 7);
    }
}

INLINE void move_real(Real *buffered, Real *stored, bool is_gather) {
    *(is_gather ? buffered : stored) = *(is_gather ? stored : buffered);
}

// Copies the lines that begin at `starts` to or from a buffer, which has a vector for each part.
INLINE void move_lines(Real *restrict buffer, const Lines *lines, Real *const *starts,
                       bool is_gather) {
    int64_t parts = lines->parts, count = lines->count, stride = lines->stride / REAL_BYTES,
            done = 0;
    bool are_neighbours = parts == 2;
    for (int lane = 1; lane < LANES; lane++) are_neighbours &= starts[lane] == starts[0] + 2 * lane;
    if (are_neighbours) {
        for (; done < count; done++) {
            Real *stored = starts[0] + done * stride, *buffered = buffer + 2 * done * LANES;
            __builtin_prefetch(stored + 8 * stride);
            _Pragma("GCC unroll 1") _Pragma("GCC ivdep") for (int lane = 0; lane < LANES; lane++) {
                move_real(buffered + lane, stored + 2 * lane, is_gather);
                move_real(buffered + LANES + lane, stored + 2 * lane + 1, is_gather);
            }
        }
    } else if (LANES >= 4 && stride == parts) {
        for (int64_t at = 0; at + 4 <= count * parts; at += 4, done += 4 >> (parts - 1)) {
            UNROLLED for (int lane = 0; lane + 4 <= LANES; lane += 4) {
                Real *stored[4], *buffered[4];
                UNROLLED for (int i = 0; i < 4; i++) stored[i] = starts[lane + i] + at,
                                                     buffered[i] = buffer + (at + i) * LANES + lane;
                is_gather ? transpose_quads(buffered, stored) : transpose_quads(stored, buffered);
            }
        }
    }
    for (; done < count; done++) {
        for (int part = 0; part < parts; part++) {
            UNROLLED for (int lane = 0; lane < LANES; lane++) {
                move_real(buffer + (done * parts + part) * LANES + lane,
                          starts[lane] + done * stride + part, is_gather);
            }
        }
    }
}

// Turns what was gathered into the complex signal that is transformed.
static void before_transform(const FourierPlan *plan, Buffers *buffers) {
    int64_t n = plan->n, half = n / 2;
    Numbers *x = buffers->data, *signal = buffers->spare;
    if (plan->kind == TO_REAL) {  // The bins that are their own mirror images count as real.
        x[0].im = splat(0);
        if (plan->is_halved) x[half].im = splat(0);
        for (int64_t k = 0; plan->is_halved && k < half; k++) {
            Numbers a = conjugate(x[k]), b = x[half - k];
            signal[k] = minus(plus(a, b), times_i(times(minus(a, b), plan->turns[k])));
        }
        for (int64_t k = 0; !plan->is_halved && k < n; k++)
            signal[k] = k <= half ? conjugate(x[k]) : x[n - k];
        exchange(buffers);
    } else if (plan->x.parts == 1 && !plan->is_halved) {
        for (int64_t k = 0; k < n; k++) signal[k] = (Numbers){((Vector *)x)[k]};
        exchange(buffers);
    } else if (plan->inverse) {
        for (int64_t k = 0; k < n; k++) x[k] = conjugate(x[k]);
    }
}

// Turns the transformed signal into what is scattered. A zero is never left negative.
static void after_transform(const FourierPlan *plan, Buffers *buffers) {
    int64_t n = plan->n, half = n / 2;
    Numbers *z = buffers->data, *result = buffers->spare;
    Real scale = plan->scale, signed_scale = plan->inverse ? -scale : scale;
    if (plan->kind == FROM_REAL && plan->is_halved) {
        z[half] = z[0], scale /= 2;
        for (int64_t k = 0; k <= half; k++) {
            Numbers a = z[k], b = conjugate(z[half - k]);
            Numbers sum = minus(plus(a, b), times_i(times(minus(a, b), plan->turns[k])));
            result[k] = (Numbers){sum.re * scale + 0, sum.im * scale + 0};
        }
    } else if (plan->kind == TO_REAL && !plan->is_halved) {
        for (int64_t k = 0; k < n; k++) ((Vector *)result)[k] = z[k].re * scale + 0;
    } else {
        for (int64_t k = 0; k < (plan->is_halved ? half : plan->result.count); k++)
            result[k] = (Numbers){z[k].re * scale + 0, z[k].im * signed_scale + 0};
    }
    if (plan->x.parts == 1) result[0].im = splat(0);
    if (plan->x.parts == 1 && n % 2 == 0) result[half].im = splat(0);
    exchange(buffers);
}

// The odd gap between the two buffers keeps them out of each other's cache sets.
static bool find_buffers(Buffers *buffers, const Fourier *fourier) {
    int64_t size = fourier->padded + 5;
    buffers->data = scratch(SCRATCH_PACKED_A, 2 * size * sizeof(Numbers));
    buffers->spare = buffers->data + size;
    return buffers->data;
}

// The last group of lines repeats its last line in the lanes that are left over.
static Status transform_groups(const void *context, Range groups) {
    const FourierPlan *plan = context;
    Buffers buffers;
    if (!find_buffers(&buffers, &plan->fourier)) return OUT_OF_MEMORY;
    Cursor cursor;
    seek(&cursor, &plan->lines, groups.begin * LANES);
    for (int64_t line = groups.begin * LANES; line < groups.end * LANES; line += LANES) {
        Real *targets[LANES], *sources[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            targets[lane] = (Real *)(plan->result.data + cursor.offset[0]);
            sources[lane] = (Real *)(plan->x.data + cursor.offset[1]);
            if (line + lane + 1 < plan->lines.count) advance(&cursor, &plan->lines);
        }
        move_lines((Real *)buffers.data, &plan->x, sources, true);
        before_transform(plan, &buffers);
        transform(&plan->fourier, &buffers);
        after_transform(plan, &buffers);
        move_lines((Real *)buffers.data, &plan->result, targets, false);
    }
    return DONE;
}

static Lines lines_of(const Array *array, int dim) {
    return (Lines){array->data, array->shape[dim], array->itemsize / REAL_BYTES,
                   array->strides[dim] * array->itemsize};
}

// Fills in the rest of a plan that has its kind, direction and scale. Returns false to decline.
static bool plan_dim(FourierPlan *plan, const Array *result, const Array *x, int dim) {
    plan->result = lines_of(result, dim), plan->x = lines_of(x, dim);
    plan->n = plan->kind == TO_REAL ? plan->result.count : plan->x.count;
    plan->is_halved = plan->kind != TO_COMPLEX && plan->n % 2 == 0;
    int64_t length = plan->n >> plan->is_halved;
    plan->fourier = (Fourier){length, padded_length(length)};
    Loops loops;
    loops_over(&loops, result, ~(1u << dim), (const Array *[]){result, x}, 2);
    coalesce(&loops, 0);
    start_walk(&plan->lines);
    return extend_walk(&plan->lines, loops.items, loops.count) &&
           plan->fourier.padded <= (2 * plan->lines.count > LANES ? LONGEST : LONGEST_OF_FEW);
}

static Status transform_dim(FourierPlan *plan) {
    int64_t padded = plan->fourier.padded;
    Buffers buffers;
    Number *tables = scratch(SCRATCH_KERNEL, (3 * padded + plan->n) * sizeof(Number));
    if (!tables || !find_buffers(&buffers, &plan->fourier)) return OUT_OF_MEMORY;
    prepare_fourier(&plan->fourier, tables, buffers);
    if (plan->is_halved) list_roots(plan->turns = tables + 3 * padded, plan->n);
    return parallel_for(divide_up(plan->lines.count, LANES), grain_for(4 * LANES * padded),
                        transform_groups, plan);
}

// Tensors: result, x. Attributes: dims, scale, inverse, and whether the spectrum is half of one.
// The last dim is transformed first, into the result, and the others follow in place.
static Status fourier(const Arguments *arguments) {
    const Array *result = tensor(arguments, 0), *x = tensor(arguments, 1);
    const Attribute *attributes = arguments->attributes, *dims = attributes;
    if (real_part(x->dtype) != REAL_DTYPE) return DECLINED;
    Kind kind = !attributes[3].integer ? TO_COMPLEX : is_complex(x->dtype) ? TO_REAL : FROM_REAL;
    for (int is_run = 0; is_run <= !arguments->dry_run; is_run++) {
        for (int64_t at = dims->count - 1; at >= 0; at--) {
            bool is_first = at == dims->count - 1;
            FourierPlan plan = {is_first ? kind : TO_COMPLEX, attributes[2].integer};
            plan.scale = is_first ? attributes[1].real : 1;
            if (!plan_dim(&plan, result, is_first ? x : result, dims->items[at])) return DECLINED;
            if (is_run && transform_dim(&plan) != DONE) return OUT_OF_MEMORY;
        }
    }
    return DONE;
}
EXPORT_REAL(fourier)

static Status to_complex(const Arguments *arguments) { return fourier(arguments); }
EXPORT_AS(REAL_BYTES == 4 ? "fourier_complex64" : "fourier_complex128", "", to_complex)
