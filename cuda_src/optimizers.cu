// One step of an optimizer for many parameters in one launch. optimizers.py defines these:
//
//   KERNEL    its name
//   STEP      the function below to apply
//   ELEMENT   the element type of all the tensors
//   BUFFERS   how many kinds of state the optimizer has
//   NUMBERS   how many numbers the step takes
//   CAPACITY  the most parameters in a launch
//   CHUNK     how many elements a block takes
//
// A parameter, its gradient and its buffers are dense and laid out alike. The formulas are those of
// refflow/ops/optimizer_steps.py.
#include "arrays.cuh"

using T = Wide<ELEMENT>;

struct Arguments {
    ELEMENT *result;  // always 0
    const float64 *numbers;
    int64 used;  // of the entries
    int64 is_nesterov;
    struct Entry {
        int64 first_block, count;
        ELEMENT *parameter, *grad, *buffers[BUFFERS];  // null for one that is switched off
    } entries[CAPACITY];
};

// A number, and what it leaves of 1. That difference is taken before rounding: 0.999 in float32
// has only four digits of it.
struct Rate {
    T own, rest;

    operator T() const { return own; }
    void track(T &mean, T latest) const { mean = own * mean + rest * latest; }
};

// One element's variables, and the numbers that are the optimizer's own.
struct Step {
    T p, g, buffers[3];
    bool has[3], is_nesterov;
    Rate numbers[8];
};

inline void sgd_step(Step &s) {
    Rate lr = s.numbers[0], momentum = s.numbers[1], dampening = s.numbers[2];
    T &velocity = s.buffers[0];
    if (s.has[0]) {
        velocity = momentum * velocity + dampening.rest * s.g;
        s.g = s.is_nesterov ? s.g + momentum * velocity : velocity;
    }
    s.p -= lr * s.g;
}

// The two averages that Adam and its kin keep.
inline void track_moments(Step &s) {
    s.numbers[1].track(s.buffers[0], s.g);
    s.numbers[2].track(s.buffers[1], s.g * s.g);
}

inline void adam_step(Step &s) {
    T lr = s.numbers[0], eps = s.numbers[3], correction1 = s.numbers[4], correction2 = s.numbers[5];
    track_moments(s);
    T m = s.buffers[0], v = s.buffers[1], &peak = s.buffers[2];
    if (s.has[2]) v = peak = maximum(peak, v);
    s.p -= lr * (m / correction1) / (sqrt(v / correction2) + eps);
}

inline void adamax_step(Step &s) {
    T lr = s.numbers[0], beta2 = s.numbers[2], eps = s.numbers[3], correction = s.numbers[4];
    T &m = s.buffers[0], &u = s.buffers[1];
    s.numbers[1].track(m, s.g);
    u = maximum(beta2 * u, fabs(s.g) + eps);
    s.p -= lr * (m / correction) / u;
}

inline void nadam_step(Step &s) {
    T lr = s.numbers[0], eps = s.numbers[3], of_slope = s.numbers[4], of_mean = s.numbers[5];
    T correction = s.numbers[6];
    track_moments(s);
    s.p -= lr * (of_slope * s.g + of_mean * s.buffers[0]) / (sqrt(s.buffers[1] / correction) + eps);
}

inline void radam_step(Step &s) {
    T lr = s.numbers[0], eps = s.numbers[3], correction = s.numbers[4], rectifier = s.numbers[5];
    track_moments(s);
    T scale = rectifier != 0 ? rectifier / (sqrt(s.buffers[1]) + eps) : 1;
    s.p -= lr * (s.buffers[0] / correction) * scale;
}

inline void adagrad_step(Step &s) {
    T lr = s.numbers[0], eps = s.numbers[1], &total = s.buffers[0];
    total += s.g * s.g;
    s.p -= lr * s.g / (sqrt(total) + eps);
}

inline void adadelta_step(Step &s) {
    Rate lr = s.numbers[0], rho = s.numbers[1], eps = s.numbers[2];
    T &v = s.buffers[0], &u = s.buffers[1];
    rho.track(v, s.g * s.g);
    T delta = s.g * sqrt(u + eps) / sqrt(v + eps);
    rho.track(u, delta * delta);
    s.p -= lr * delta;
}

inline void rmsprop_step(Step &s) {
    Rate lr = s.numbers[0], alpha = s.numbers[1], eps = s.numbers[2], momentum = s.numbers[3];
    T &v = s.buffers[0], &velocity = s.buffers[1], &m = s.buffers[2];
    alpha.track(v, s.g * s.g);
    if (s.has[2]) alpha.track(m, s.g);
    T move = s.g / (sqrt(s.has[2] ? v - m * m : v) + eps);
    if (s.has[1]) move = velocity = momentum * velocity + move;
    s.p -= lr * move;
}

inline void rprop_step(Step &s) {
    T slower = s.numbers[0], faster = s.numbers[1], smallest = s.numbers[2], largest = s.numbers[3];
    T &last = s.buffers[0], &size = s.buffers[1];
    auto sign = [](T x) { return x > 0 ? 1 : x < 0 ? -1 : x; };
    T agreement = sign(s.g) * sign(last);  // the product of two tiny slopes would underflow
    T factor = agreement > 0 ? faster : agreement < 0 ? slower : 1;
    size = minimum(maximum(size * factor, smallest), largest);
    last = agreement < 0 ? 0 : s.g;
    s.p -= sign(last) * size;
}

inline void asgd_step(Step &s) {
    Rate eta = s.numbers[0], lambd = s.numbers[1], mu = s.numbers[2];
    T &average = s.buffers[0];
    s.p -= eta * (lambd * s.p + s.g);
    average = mu.rest == 0 ? s.p : average + mu * (s.p - average);
}

extern "C" __global__ void __launch_bounds__(256)
    KERNEL(const __grid_constant__ Arguments arguments) {
    if (first_of_thread() == 0) store(arguments.result, 0);
    int low = 0;
    for (int high = arguments.used; high - low > 1;) {
        int middle = (low + high) / 2;
        (arguments.entries[middle].first_block <= blockIdx.x ? low : high) = middle;
    }
    const Arguments::Entry entry = arguments.entries[low];

    const float64 *numbers = arguments.numbers;
    T sign = numbers[0], decay = numbers[1], shrink = numbers[2];
    Step s = {};
    s.is_nesterov = arguments.is_nesterov;
#pragma unroll
    for (int n = 3; n < NUMBERS; n++) s.numbers[n - 3] = {T(numbers[n]), T(1 - numbers[n])};

    int64 begin = (blockIdx.x - entry.first_block) * CHUNK, end = min(begin + CHUNK, entry.count);
#pragma unroll 1
    for (int64 i = begin + threadIdx.x; i < end; i += blockDim.x) {
        s.p = load(entry.parameter + i);
        s.g = load(entry.grad + i);
#pragma unroll
        for (int b = 0; b < BUFFERS; b++) {
            if ((s.has[b] = entry.buffers[b])) s.buffers[b] = load(entry.buffers[b] + i);
        }
        s.g = decay != 0 ? sign * s.g + decay * s.p : sign * s.g;
        s.p *= shrink;
        STEP(s);
        store(entry.parameter + i, s.p);
#pragma unroll
        for (int b = 0; b < BUFFERS; b++) {
            if (s.has[b]) store(entry.buffers[b] + i, s.buffers[b]);
        }
    }
}
