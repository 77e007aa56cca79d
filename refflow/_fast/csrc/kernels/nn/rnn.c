// Whole float32 sequences of an RNN, a GRU or an LSTM, forwards and backwards. The operands are
// those of the primitives in ops/nn/rnn_scans.py, contiguous.
//
// The weights are packed once. In each step a task takes a panel of hidden units: it multiplies the
// state before by that panel of each gate's weights, and applies the cell while the sums are in L1.
#include "kernels/common/staging.h"
#include "kernels/linalg/gemm.h"
#include "kernels/math/elementary.h"

enum { MOST_GATES = 4, ROWS = 8 * TILE_ROWS, GATE = ROWS * PANEL_WIDTH };

typedef struct {
    int64_t steps, batch, width;
    bool relu;
} RecurrencePlan;

// `count` units of one sequence in one step.
typedef struct {
    const RecurrencePlan *plan;
    float *const *data;
    int64_t step, row, unit, count;
} Units;

// The sum of gate `g` for unit `i` is sums[g * GATE + i].
typedef void (*Cell)(const Units *place, const float *sums);

// Returns these units in operand `array`, which is (step, batch, parts * width).
INLINE float *at(const Units *place, int array, int64_t step, int parts) {
    const RecurrencePlan *plan = place->plan;
    return place->data[array] + (step * plan->batch + place->row) * parts * plan->width +
           place->unit;
}

INLINE float *now(const Units *place, int array, int parts) {
    return at(place, array, place->step, parts);
}

// Returns the state before this step, from its series or else the initial state.
INLINE float *before(const Units *place, int series, int first) {
    return place->step ? at(place, series, place->step - 1, 1) : at(place, first, 0, 1);
}

#define EACH_UNIT _Pragma("GCC ivdep") for (int64_t i = 0, n_ = place->count; i < n_; i++)

// Data: hs, x, h, weight.
static void rnn_cell(const Units *place, const float *sums) {
    float *h = now(place, 0, 1), *x = now(place, 1, 1);
    if (place->plan->relu) {
        EACH_UNIT h[i] = x[i] + sums[i] < 0 ? 0 : x[i] + sums[i];
    } else {
        EACH_UNIT h[i] = tanh_float32(x[i] + sums[i]);
    }
}

// Data: dx, grad, slopes, weight.
static void rnn_cell_backward(const Units *place, const float *sums) {
    float *dx = now(place, 0, 1), *grad = now(place, 1, 1), *slopes = now(place, 2, 1);
    bool relu = place->plan->relu;
    EACH_UNIT dx[i] = relu && slopes[i] == 0 ? 0 : (sums[i] + grad[i]) * slopes[i];
}

// Data: hs, gates, x, h, weight, bias or NULL.
static void gru_cell(const Units *place, const float *sums) {
    static const float no_bias[PANEL_WIDTH];
    int64_t width = place->plan->width, to_next = place->data[5] ? width : 0;
    const float *bias = to_next ? place->data[5] + place->unit : no_bias;
    float *h = now(place, 0, 1), *gates = now(place, 1, 4), *x = now(place, 2, 3);
    float *old = before(place, 0, 3);
    EACH_UNIT {
        float r = sigmoid_float32(x[i] + (sums[i] + bias[i]));
        float z = sigmoid_float32(x[width + i] + (sums[GATE + i] + bias[to_next + i]));
        float h_n = sums[2 * GATE + i] + bias[2 * to_next + i];
        float n = tanh_float32(x[2 * width + i] + r * h_n);
        h[i] = (1 - z) * n + z * old[i];
        gates[i] = r, gates[width + i] = z, gates[2 * width + i] = n, gates[3 * width + i] = h_n;
    }
}

// Data: dx, projected, dh; grad_hs, grad_gates, hs, gates, h, weight. `dh` carries from step to
// step, and a step -1 completes it.
static void gru_cell_backward(const Units *place, const float *sums) {
    int64_t width = place->plan->width;
    float *carried = at(place, 2, 0, 1);
    if (place->step == place->plan->steps - 1) memset(carried, 0, place->count * sizeof(float));
    EACH_UNIT carried[i] += sums[i];
    if (place->step < 0) return;
    float *dx = now(place, 0, 3), *projected = now(place, 1, 3), *from_h = now(place, 3, 1);
    float *from = now(place, 4, 4), *gates = now(place, 6, 4), *old = before(place, 5, 7);
    EACH_UNIT {
        float r = gates[i], z = gates[width + i], n = gates[2 * width + i];
        float dh = carried[i] + from_h[i];
        float dn = (from[2 * width + i] + dh * (1 - z)) * (1 - n * n);
        float dz = (from[width + i] + dh * (old[i] - n)) * z * (1 - z);
        float dr = (from[i] + dn * gates[3 * width + i]) * r * (1 - r);
        dx[i] = projected[i] = dr;
        dx[width + i] = projected[width + i] = dz;
        dx[2 * width + i] = dn;
        projected[2 * width + i] = from[3 * width + i] + dn * r;
        carried[i] = dh * z;
    }
}

// Data: hs, cs, gates, x, h, c, weight.
static void lstm_cell(const Units *place, const float *sums) {
    int64_t width = place->plan->width;
    float *h = now(place, 0, 1), *c = now(place, 1, 1), *gates = now(place, 2, 4);
    float *x = now(place, 3, 4), *old = before(place, 1, 5);
    EACH_UNIT {
        float in = sigmoid_float32(x[i] + sums[i]);
        float forget = sigmoid_float32(x[width + i] + sums[GATE + i]);
        float g = tanh_float32(x[2 * width + i] + sums[2 * GATE + i]);
        float out = sigmoid_float32(x[3 * width + i] + sums[3 * GATE + i]);
        float cell = forget * old[i] + in * g;
        c[i] = cell, h[i] = out * tanh_float32(cell);
        gates[i] = in, gates[width + i] = forget, gates[2 * width + i] = g,
        gates[3 * width + i] = out;
    }
}

// Data: dx, dc; grad_hs, grad_cs, grad_gates, cs, gates, c, weight. `dc` carries from step to step.
static void lstm_cell_backward(const Units *place, const float *sums) {
    int64_t width = place->plan->width;
    float *dx = now(place, 0, 4), *carried = at(place, 1, 0, 1), *from_h = now(place, 2, 1);
    float *from_c = now(place, 3, 1), *from = now(place, 4, 4), *c = now(place, 5, 1);
    float *gates = now(place, 6, 4), *old = before(place, 5, 7);
    if (place->step == place->plan->steps - 1) memset(carried, 0, place->count * sizeof(float));
    EACH_UNIT {
        float in = gates[i], forget = gates[width + i], g = gates[2 * width + i];
        float out = gates[3 * width + i], squashed = tanh_float32(c[i]), dh = sums[i] + from_h[i];
        float dc = carried[i] + from_c[i] + dh * out * (1 - squashed * squashed);
        dx[i] = (from[i] + dc * g) * (in * (1 - in));
        dx[width + i] = (from[width + i] + dc * old[i]) * (forget * (1 - forget));
        dx[2 * width + i] = (from[2 * width + i] + dc * in) * (1 - g * g);
        dx[3 * width + i] = (from[3 * width + i] + dh * squashed) * (out * (1 - out));
        carried[i] = dc * forget;
    }
}

typedef struct {
    Units place;
    Cell cell;
    int gates;      // How many sums each unit has.
    int64_t depth;  // Of a sum.
    Matrix weight;  // depth x (gates * width)
    float *packed;  // [panel][gate][depth][PANEL_WIDTH]
    float *state;   // batch x depth: what this step multiplies. NULL stands for zeros.
} Scan;

INLINE float *panel_of(const Scan *scan, int64_t panel, int gate) {
    return scan->packed + (panel * scan->gates + gate) * scan->depth * PANEL_WIDTH;
}

static Status pack_weights(const void *context, Range panels) {
    const Scan *scan = context;
    int64_t width = scan->place.plan->width;
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        for (int gate = 0; gate < scan->gates; gate++) {
            int64_t unit = panel * PANEL_WIDTH;
            pack_matrix((Panels){panel_of(scan, panel, gate), 0, PANEL_WIDTH},
                        submatrix(scan->weight, 0, gate * width + unit), scan->depth,
                        smaller(PANEL_WIDTH, width - unit));
        }
    }
    return DONE;
}

static Status advance_units(const void *context, Range panels) {
    const Scan *scan = context;
    Units place = scan->place;
    _Alignas(CACHE_LINE) float sums[MOST_GATES * GATE];
    for (int i = 0; !scan->state && i < GATE; i++) sums[i] = 0;
    for (int64_t panel = panels.begin; panel < panels.end; panel++) {
        place.unit = panel * PANEL_WIDTH;
        place.count = smaller(PANEL_WIDTH, place.plan->width - place.unit);
        for (int64_t first = 0; first < place.plan->batch; first += ROWS) {
            int64_t rows = smaller(ROWS, place.plan->batch - first);
            for (int gate = 0; scan->state && gate < scan->gates; gate++) {
                Matrix state = {scan->state + first * scan->depth, scan->depth, 1};
                multiply_panel(sums + gate * GATE, PANEL_WIDTH, state, panel_of(scan, panel, gate),
                               PANEL_WIDTH, rows, scan->depth, false);
            }
            for (place.row = first; place.row < first + rows; place.row++) {
                scan->cell(&place, sums + (place.row - first) * PANEL_WIDTH);
            }
        }
    }
    return DONE;
}

static void for_panels(const Scan *scan, Task task) {
    const RecurrencePlan *plan = scan->place.plan;
    int64_t grain =
        grain_for(larger(plan->batch, 4) * scan->gates * scan->depth * PANEL_WIDTH / LANES);
    parallel_for(divide_up(plan->width, PANEL_WIDTH), grain, task, scan);
}

static bool prepare(Scan *scan) {
    int64_t panels = divide_up(scan->place.plan->width, PANEL_WIDTH);
    scan->packed =
        scratch(SCRATCH_KERNEL, panels * scan->gates * scan->depth * PANEL_WIDTH * sizeof(float));
    if (scan->packed) for_panels(scan, pack_weights);
    return scan->packed;
}

// A cell, and where its arrays are among the tensors.
typedef struct {
    Cell cell;
    int gates, results, weight;
    int state;       // Forwards, the first state. Backwards, what a step passes to the one before.
    int last_step;   // Backwards.
    int projection;  // An LSTM's projection, for which the kernel declines. 0 for other cells.
} Recurrence;

typedef struct {
    RecurrencePlan plan;
    const Recurrence *recurrence;
} Job;

// The first array is the series of states.
static Status forwards(const void *untyped, char *const *data) {
    const RecurrencePlan *plan = &((const Job *)untyped)->plan;
    const Recurrence *own = ((const Job *)untyped)->recurrence;
    float *const *arrays = (float *const *)data;
    Scan scan = {
        {plan, arrays}, own->cell, own->gates, plan->width, {arrays[own->weight], 1, plan->width}};
    if (!prepare(&scan)) return OUT_OF_MEMORY;
    for (; scan.place.step < plan->steps; scan.place.step++) {
        scan.state = before(&scan.place, 0, own->state);
        for_panels(&scan, advance_units);
    }
    return DONE;
}

// Each step multiplies the gradients that the step after it wrote.
static Status backwards(const void *untyped, char *const *data) {
    const RecurrencePlan *plan = &((const Job *)untyped)->plan;
    const Recurrence *own = ((const Job *)untyped)->recurrence;
    float *const *arrays = (float *const *)data;
    Scan scan = {{plan, arrays},
                 own->cell,
                 1,
                 own->gates * plan->width,
                 {arrays[own->weight], plan->width, 1}};
    if (!prepare(&scan)) return OUT_OF_MEMORY;
    for (scan.place.step = plan->steps - 1; scan.place.step >= own->last_step; scan.place.step--) {
        for_panels(&scan, advance_units);
        if (scan.place.step >= 0) scan.state = now(&scan.place, own->state, own->gates);
    }
    return DONE;
}

// Attributes: for an RNN, relu.
static Status run_scan(const Arguments *arguments, Kernel kernel, const Recurrence *recurrence) {
    if (recurrence->projection && tensor(arguments, recurrence->projection)) return DECLINED;
    const int64_t *shape = tensor(arguments, 0)->shape;
    bool relu = arguments->attribute_count && arguments->attributes[0].integer;
    Job job = {{shape[0], shape[1], tensor(arguments, recurrence->weight)->shape[1], relu},
               recurrence};
    return run_contiguous_reals(arguments, recurrence->results, kernel, &job);
}

#define SCAN(name, kernel, ...)                                         \
    static Status name(const Arguments *arguments) {                    \
        return run_scan(arguments, kernel, &(Recurrence){__VA_ARGS__}); \
    }                                                                   \
    EXPORT(name)

SCAN(rnn_scan, forwards, rnn_cell, .gates = 1, .results = 1, .weight = 3, .state = 2)
SCAN(gru_scan, forwards, gru_cell, .gates = 3, .results = 2, .weight = 4, .state = 3)
SCAN(lstm_scan, forwards, lstm_cell, .gates = 4, .results = 3, .weight = 6, .state = 4,
     .projection = 7)
SCAN(rnn_scan_backward, backwards, rnn_cell_backward, .gates = 1, .results = 1, .weight = 3)
SCAN(gru_scan_backward, backwards, gru_cell_backward, .gates = 3, .results = 3, .weight = 8,
     .state = 1, .last_step = -1)
SCAN(lstm_scan_backward, backwards, lstm_cell_backward, .gates = 4, .results = 2, .weight = 8,
     .projection = 9)
