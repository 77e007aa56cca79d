// What one step of a recurrent layer does besides its matrix product, with a thread for each unit
// of each sequence. rnn.py defines ELEMENT, the CELL to call, and how many TENSORS it
// takes.
//
// The state and the products pass from step to step in the wide type, so that 16-bit results are
// rounded once. The formulas are those of ops/nn/rnn_scans.py.
#include "common/functions.cuh"

using T = ELEMENT;
using W = Wide<T>;

struct Arguments {
    void *tensors[TENSORS];
    int64 time, is_first, option, batch, width;
    struct {
        int64 time, batch, unit;
    } strides[TENSORS];
};

// This thread's elements of a tensor: one in each gate, at this step or `back` steps before.
template <class Element>
struct Series {
    Element *now;
    int64 gate_stride, time_stride;

    W operator[](int gate) const { return load(now + gate * gate_stride); }
    W before() const { return load(now - time_stride); }
    void set(W value, int gate = 0) const { store(now + gate * gate_stride, value); }
};

struct Step {
    const Arguments &arguments;
    int64 sequence, unit;
    int taken = 0;

    // The tensors, one after the other.
    template <class Element = T>
    Series<Element> next() {
        auto strides = arguments.strides[taken];
        int64 offset =
            arguments.time * strides.time + sequence * strides.batch + unit * strides.unit;
        Element *first = static_cast<Element *>(arguments.tensors[taken++]);
        return {first + offset, arguments.width * strides.unit, strides.time};
    }

    // In the backward pass, the first step has no gradient from an earlier one.
    W handed(Series<W> state) const { return arguments.is_first ? 0 : state[0]; }

    void rnn() {
        auto hs = next();
        auto h = next<W>(), product = next<W>();
        W total = next()[0] + product[0];
        W state = arguments.option ? maximum(total, W(0)) : tanh(total);
        hs.set(state), h.set(state);
    }

    void rnn_backward() {
        auto dxs = next();
        auto dx = next<W>(), dh = next<W>();
        auto grad = next(), slopes = next();
        W found = arguments.option && slopes[0] == 0 ? W(0) : (handed(dh) + grad[0]) * slopes[0];
        dxs.set(found), dx.set(found);
    }

    void gru() {
        auto hs = next(), gates = next();
        auto h = next<W>(), product = next<W>();
        auto x = next();
        W r = logistic(x[0] + product[0]), z = logistic(x[1] + product[1]), h_n = product[2];
        W n = tanh(x[2] + r * h_n), state = (1 - z) * n + z * h[0];
        hs.set(state), h.set(state);
        gates.set(r, 0), gates.set(z, 1), gates.set(n, 2), gates.set(h_n, 3);
    }

    void gru_backward() {
        auto dxs = next(), of_products = next();
        auto of_product = next<W>(), kept = next<W>(), through_weight = next<W>();
        auto from_h = next(), from_gates = next(), hs = next(), gates = next(), first = next();
        W r = gates[0], z = gates[1], n = gates[2],
          before = arguments.time ? hs.before() : first[0];
        W dh = handed(kept) + handed(through_weight) + from_h[0];
        W dn = (from_gates[2] + dh * (1 - z)) * (1 - n * n);
        W dz = (from_gates[1] + dh * (before - n)) * z * (1 - z);
        W dr = (from_gates[0] + dn * gates[3]) * r * (1 - r);
        W dx[] = {dr, dz, dn}, projected[] = {dr, dz, from_gates[3] + dn * r};
        kept.set(dh * z);
        for (int gate = 0; gate < 3; gate++) {
            dxs.set(dx[gate], gate);
            of_products.set(projected[gate], gate), of_product.set(projected[gate], gate);
        }
    }

    // With the `option`, a projection comes between this `h` and the layer's.
    void lstm() {
        auto hs = next(), cs = next(), gates = next();
        auto h = next<W>(), c = next<W>(), product = next<W>();
        auto x = next();
        W i = logistic(x[0] + product[0]), f = logistic(x[1] + product[1]);
        W g = tanh(x[2] + product[2]), o = logistic(x[3] + product[3]);
        W cell = f * c[0] + i * g, state = o * tanh(cell);
        cs.set(cell), c.set(cell), h.set(state);
        if (!arguments.option) hs.set(state);
        gates.set(i, 0), gates.set(f, 1), gates.set(g, 2), gates.set(o, 3);
    }

    // With the `option`, `through_weight` has `from_h` in it, and has passed the projection.
    void lstm_backward() {
        auto dxs = next();
        auto dx = next<W>(), kept = next<W>(), through_weight = next<W>();
        auto from_h = next(), from_c = next(), from_gates = next();
        auto cs = next(), gates = next(), first = next();
        W i = gates[0], f = gates[1], g = gates[2], o = gates[3], squashed = tanh(cs[0]);
        W before = arguments.time ? cs.before() : first[0];
        W dh = arguments.option ? through_weight[0] : handed(through_weight) + from_h[0];
        W dc = handed(kept) + from_c[0] + dh * o * (1 - squashed * squashed);
        W of_gates[] = {dc * g, dc * before, dc * i, dh * squashed};
        W slopes[] = {i * (1 - i), f * (1 - f), 1 - g * g, o * (1 - o)};
        kept.set(dc * f);
        for (int gate = 0; gate < 4; gate++) {
            W found = (from_gates[gate] + of_gates[gate]) * slopes[gate];
            dxs.set(found, gate), dx.set(found, gate);
        }
    }

    void record() {
        auto series = next();
        series.set(next<W>()[0]);
    }

    void add_step() {
        auto total = next<W>();
        total.set(handed(total) + next()[0]);
    }

    void record_sum() {
        auto series = next();
        auto one = next<W>(), other = next<W>();
        series.set(one[0] + other[0]);
    }
};

extern "C" __global__ void KERNEL(const __grid_constant__ Arguments arguments) {
    int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (index >= arguments.batch * arguments.width) return;
    Step{arguments, index / arguments.width, index % arguments.width}.CELL();
}
