// Whole sequences of an RNN, a GRU or an LSTM, forwards and backwards. The operands are
// those of the primitives in ops/nn/rnn_scans.py, contiguous.
//
// The weights are packed once. In each step a task takes a panel of hidden units: it multiplies the
// state before by that panel of each gate's weights, and applies the cell while the sums are in L1.
#include "kernels/common/lanes.h"
#include "kernels/common/staging.h"
#include "kernels/linalg/gemm.h"
#include "kernels/math/functions.h"

enum { MOST_GATES = 4, ROWS = 8 * TILE_ROWS, GATE = ROWS * PANEL_WIDTH };

typedef struct {
    int64_t steps, batch, width;
    bool relu;
} RecurrencePlan;

// `count` units of one sequence in one step.
typedef struct {
    const RecurrencePlan *plan;
    Real *const *data;
    int64_t step, row, unit, count;
} Units;

// The sum of gate `g` for unit `i` is sums[g * GATE + i].
typedef void (*Cell)(const Units *place, const Real *sums);

// Returns these units in operand `array`, which is (step, batch, parts * width).
INLINE Real *at(const Units *place, int array, int64_t step, int parts) {
    const RecurrencePlan *plan = place->plan;
    return place->data[array] + (step * plan->batch + place->row) * parts * plan->width +
           place->unit;
}

INLINE Real *now(const Units *place, int array, int parts) {
    return at(place, array, place->step, parts);
}

// Returns the state before this step, from its series or else the initial state.
INLINE Real *before(const Units *place, int series, int first) {
    return place->step ? at(place, series, place->step - 1, 1) : at(place, first, 0, 1);
}

// Steps through the units a vector at a time, which `get` reads and `put` writes.
#define EACH_UNIT \
    for (int64_t i = 0, lanes; (lanes = smaller(LANES, place->count - i)) > 0; i += LANES)
#define get(from) load_first((from) + i, lanes)
#define put(to, value) store_first((to) + i, value, lanes)

// Data: hs, x, h, weight.
static void rnn_cell(const Units *place, const Real *sums) {
    Real *h = now(place, 0, 1), *x = now(place, 1, 1);
    if (place->plan->relu) {
        EACH_UNIT put(h, vector_at_least(get(x) + get(sums), splat(0)));
    } else {
        EACH_UNIT put(h, vector_tanh(get(x) + get(sums)));
    }
}

// Data: dx, grad, slopes, weight.
static void rnn_cell_backward(const Units *place, const Real *sums) {
    Real *dx = now(place, 0, 1), *grad = now(place, 1, 1), *slopes = now(place, 2, 1);
    int blocks = place->plan->relu ? -1 : 0;  // Where relu is flat, not even a NaN passes.
    EACH_UNIT put(dx, vector_pick((get(slopes) == 0) & blocks, splat(0),
                                  (get(sums) + get(grad)) * get(slopes)));
}

// Data: hs, gates, x, h, weight, bias or NULL.
static void gru_cell(const Units *place, const Real *sums) {
    static const Real no_bias[PANEL_WIDTH];
    int64_t width = place->plan->width, to_next = place->data[5] ? width : 0;
    const Real *bias = to_next ? place->data[5] + place->unit : no_bias;
    Real *h = now(place, 0, 1), *gates = now(place, 1, 4), *x = now(place, 2, 3);
    Real *old = before(place, 0, 3);
    EACH_UNIT {
        Vector r = vector_sigmoid(get(x) + (get(sums) + get(bias)));
        Vector z = vector_sigmoid(get(x + width) + (get(sums + GATE) + get(bias + to_next)));
        Vector h_n = get(sums + 2 * GATE) + get(bias + 2 * to_next);
        Vector n = vector_tanh(get(x + 2 * width) + r * h_n);
        put(h, (1 - z) * n + z * get(old));
        put(gates, r), put(gates + width, z), put(gates + 2 * width, n),
            put(gates + 3 * width, h_n);
    }
}

// Data: dx, projected, dh; grad_hs, grad_gates, hs, gates, h, weight. `dh` carries from step to
// step, and a step -1 completes it.
static void gru_cell_backward(const Units *place, const Real *sums) {
    int64_t width = place->plan->width;
    Real *carried = at(place, 2, 0, 1);
    if (place->step == place->plan->steps - 1) memset(carried, 0, place->count * sizeof(Real));
    EACH_UNIT put(carried, get(carried) + get(sums));
    if (place->step < 0) return;
    Real *dx = now(place, 0, 3), *projected = now(place, 1, 3), *from_h = now(place, 3, 1);
    Real *from = now(place, 4, 4), *gates = now(place, 6, 4), *old = before(place, 5, 7);
    EACH_UNIT {
        Vector r = get(gates), z = get(gates + width), n = get(gates + 2 * width);
        Vector dh = get(carried) + get(from_h);
        Vector dn = (get(from + 2 * width) + dh * (1 - z)) * (1 - n * n);
        Vector dz = (get(from + width) + dh * (get(old) - n)) * z * (1 - z);
        Vector dr = (get(from) + dn * get(gates + 3 * width)) * r * (1 - r);
        put(dx, dr), put(projected, dr);
        put(dx + width, dz), put(projected + width, dz);
        put(dx + 2 * width, dn);
        put(projected + 2 * width, get(from + 3 * width) + dn * r);
        put(carried, dh * z);
    }
}

// Data: hs, cs, gates, x, h, c, weight.
static void lstm_cell(const Units *place, const Real *sums) {
    int64_t width = place->plan->width;
    Real *h = now(place, 0, 1), *c = now(place, 1, 1), *gates = now(place, 2, 4);
    Real *x = now(place, 3, 4), *old = before(place, 1, 5);
    EACH_UNIT {
        Vector in = vector_sigmoid(get(x) + get(sums));
        Vector forget = vector_sigmoid(get(x + width) + get(sums + GATE));
        Vector g = vector_tanh(get(x + 2 * width) + get(sums + 2 * GATE));
        Vector out = vector_sigmoid(get(x + 3 * width) + get(sums + 3 * GATE));
        Vector cell = forget * get(old) + in * g;
        put(c, cell), put(h, out * vector_tanh(cell));
        put(gates, in), put(gates + width, forget), put(gates + 2 * width, g),
            put(gates + 3 * width, out);
    }
}

// Data: dx, dc; grad_hs, grad_cs, grad_gates, cs, gates, c, weight. `dc` carries from step to step.
static void lstm_cell_backward(const Units *place, const Real *sums) {
    int64_t width = place->plan->width;
    Real *dx = now(place, 0, 4), *carried = at(place, 1, 0, 1), *from_h = now(place, 2, 1);
    Real *from_c = now(place, 3, 1), *from = now(place, 4, 4), *c = now(place, 5, 1);
    Real *gates = now(place, 6, 4), *old = before(place, 5, 7);
    if (place->step == place->plan->steps - 1) memset(carried, 0, place->count * sizeof(Real));
    EACH_UNIT {
        Vector in = get(gates), forget = get(gates + width), g = get(gates + 2 * width);
        Vector out = get(gates + 3 * width), squashed = vector_tanh(get(c)),
               dh = get(sums) + get(from_h);
        Vector dc = get(carried) + get(from_c) + dh * out * (1 - squashed * squashed);
        put(dx, (get(from) + dc * g) * (in * (1 - in)));
        put(dx + width, (get(from + width) + dc * get(old)) * (forget * (1 - forget)));
        put(dx + 2 * width, (get(from + 2 * width) + dc * in) * (1 - g * g));
        put(dx + 3 * width, (get(from + 3 * width) + dh * squashed) * (out * (1 - out)));
        put(carried, dc * forget);
    }
}

typedef struct {
    Units place;
    Cell cell;
    int gates;      // How many sums each unit has.
    int64_t depth;  // Of a sum.
    Matrix weight;  // depth x (gates * width)
    Real *packed;   // [panel][gate][depth][PANEL_WIDTH]
    Real *state;    // batch x depth: what this step multiplies. NULL stands for zeros.
} Scan;

INLINE Real *panel_of(const Scan *scan, int64_t panel, int gate) {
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
    _Alignas(CACHE_LINE) Real sums[MOST_GATES * GATE];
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
        scratch(SCRATCH_KERNEL, panels * scan->gates * scan->depth * PANEL_WIDTH * sizeof(Real));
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
    Real *const *arrays = (Real *const *)data;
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
    Real *const *arrays = (Real *const *)data;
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
    EXPORT_REAL(name)

SCAN(rnn_scan, forwards, rnn_cell, .gates = 1, .results = 1, .weight = 3, .state = 2)
SCAN(gru_scan, forwards, gru_cell, .gates = 3, .results = 2, .weight = 4, .state = 3)
SCAN(lstm_scan, forwards, lstm_cell, .gates = 4, .results = 3, .weight = 6, .state = 4,
     .projection = 7)
SCAN(rnn_scan_backward, backwards, rnn_cell_backward, .gates = 1, .results = 1, .weight = 3)
SCAN(gru_scan_backward, backwards, gru_cell_backward, .gates = 3, .results = 3, .weight = 8,
     .state = 1, .last_step = -1)
SCAN(lstm_scan_backward, backwards, lstm_cell_backward, .gates = 4, .results = 2, .weight = 8,
     .projection = 9)
