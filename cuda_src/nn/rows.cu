// Kernels that need totals of a whole row before they can write any of it. See teams.cuh; besides,
// rows.py defines BODY, the function below to run, WEIGHT and BIAS, an element `e`'s weight and
// bias, and IS_CENTRED, whether a norm subtracts the mean. A row is read once for each total, and
// all but the first time from the cache.
#include "reductions/teams.cuh"

template <class Total, class Term>
Total total_of(const Row &row, Total total, Term term) {
    row.each(row.member, row.members, row.length, [&](auto packs) {
#pragma unroll
        for (int lane = 0; lane < packs.COUNT; lane++) total = total + term(packs.lane(lane));
    });
    return row.join(total, [](Total a, Total b) { return a + b; });
}

template <class Formula>
void fill(const Row &row, Formula formula) {
    row.each(row.member, row.members, row.length, [&](auto packs) {
        decltype(packs.result) result;
#pragma unroll
        for (int lane = 0; lane < packs.COUNT; lane++) {
            store(result.lanes + lane, formula(packs.lane(lane)));
        }
        *reinterpret_cast<decltype(result) *>(packs.first.result.address) = result;
    });
}

// Each body is a template, so that only BODY needs its arrays to exist in an element.

template <class Row>
Exponentials<T> exponentials(const Row &row) {
    auto term = [](auto e) { return Exponentials<T>{*e.x, 1}; };
    auto total = total_of(row, Exponentials<T>::none(), term);
    total.sum += total.peak - total.peak;  // NaN, as it should be, where the peak is infinite
    return total;
}

template <class Row>
void softmax(const Row &row) {
    auto total = exponentials(row);
    fill(row, [&](auto e) { return exp(*e.x - total.peak) / total.sum; });
}

template <class Row>
void log_softmax(const Row &row) {
    auto total = exponentials(row);
    T logarithm = log(total.sum);
    fill(row, [&](auto e) { return *e.x - total.peak - logarithm; });
}

template <class Row>
void softmax_backward(const Row &row) {
    T expected = total_of(row, T(0), [](auto e) { return *e.grad * *e.y; });
    fill(row, [&](auto e) { return *e.y * (*e.grad - expected); });
}

template <class Row>
void log_softmax_backward(const Row &row) {
    T sum = total_of(row, T(0), [](auto e) { return *e.grad; });
    fill(row, [&](auto e) { return *e.grad - exp(*e.y) * sum; });
}

// A sample's class, or -1 if it is ignored, and its weight in the loss.
struct Sample {
    Offset chosen;
    T share;
};

template <class Row>
Sample sample_of(const Row &row) {
    int64 given = *row.at(0).target;
    if (given == int64(row.arguments.constants.ignored)) return {-1, 0};
    if (uint64(given) >= uint64(row.length)) {
        row.arguments.failure.report(given);
        return {-1, 0};
    }
    auto e = row.at(given);
    return {Offset(given), T(WEIGHT)};
}

// It writes each sample's loss and weight, and the two terms of its logsumexp for the gradient.
template <class Row>
void cross_entropy(const Row &row) {
    auto total = exponentials(row);
    if (!row.exists || row.member != 0) return;
    Sample sample = sample_of(row);
    T logarithm = log(total.sum);
    auto e = row.at(max(sample.chosen, Offset(0)));
    e.loss = sample.chosen < 0 ? 0 : -(*e.x - total.peak - logarithm) * sample.share;
    e.share = sample.share, e.peak = total.peak, e.log_sum = logarithm;
}

template <class Row>
void cross_entropy_backward(const Row &row) {
    if (!row.exists) return;
    Sample sample = sample_of(row);
    auto first = row.at(0);
    T grad = row.arguments.constants.is_mean ? *first.grad / *first.total : *first.grad;
    T slope = sample.chosen < 0 ? 0 : sample.share * grad;
    T peak = *first.peak, logarithm = *first.log_sum;
    fill(row, [&](auto e) {
        return exp(*e.x - peak - logarithm) * slope - (e.i == sample.chosen ? slope : 0);
    });
}

struct Normaliser {
    T mean, scale;

    T operator()(T x) const { return (x - mean) * scale; }
};

template <class Row>
Normaliser normaliser(const Row &row) {
    T n = row.length, mean = IS_CENTRED ? total_of(row, T(0), [](auto e) { return *e.x; }) / n : 0;
    T squares = total_of(row, T(0), [&](auto e) { return (*e.x - mean) * (*e.x - mean); });
    return {mean, 1 / sqrt(squares / n + T(row.arguments.constants.eps))};
}

// Layer, group or RMS normalisation.
template <class Row>
void normalise(const Row &row) {
    Normaliser normalised = normaliser(row);
    fill(row, [&](auto e) { return normalised(*e.x) * WEIGHT + BIAS; });
}

// It also writes each row's statistics, from which a reduction computes the parameters' gradients.
template <class Row>
void normalise_backward(const Row &row) {
    Normaliser normalised = normaliser(row);
    Pair<T> sums = total_of(row, Pair<T>{}, [&](auto e) {
        T weighted = *e.grad * WEIGHT;
        return pair(weighted, weighted * normalised(*e.x));
    });
    T shift = IS_CENTRED ? sums.first / row.length : 0, stretch = sums.second / row.length;
    fill(row, [&](auto e) {
        return (*e.grad * WEIGHT - shift - normalised(*e.x) * stretch) * normalised.scale;
    });
    if (row.exists && row.member == 0) {
        row.at(0).mean = normalised.mean;
        row.at(0).scale = normalised.scale;
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS, 1)
    KERNEL(const __grid_constant__ Arguments arguments) {
    for_each_row(arguments, [](const Row &row) { BODY(row); });
}
