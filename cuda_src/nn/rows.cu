// Kernels that need totals of a whole row before they can write any of it. See teams.cuh; besides,
// normalization.py defines BODY, the function below to run, and WEIGHT and BIAS, an element `e`'s
// weight and bias. A row is read once for each total, and all but the first time from the cache.
#include "reductions/teams.cuh"

template <class Total, class Term>
Total total_of(const Row &row, Total total, Term term) {
    row.each(row.member, row.members, row.length, term,
             [&](Element, Total each) { total = total + each; });
    return row.join(total, [](Total a, Total b) { return a + b; });
}

template <class Formula>
void fill(const Row &row, Formula formula) {
    row.each(row.member, row.members, row.length, formula, [](auto e, T y) { e.result = y; });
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

struct Normaliser {
    T mean, scale;

    T operator()(T x) const { return (x - mean) * scale; }
};

template <class Row>
Normaliser normaliser(const Row &row) {
    T n = row.length, mean = total_of(row, T(0), [](auto e) { return *e.x; }) / n;
    T squares = total_of(row, T(0), [&](auto e) { return (*e.x - mean) * (*e.x - mean); });
    return {mean, 1 / sqrt(squares / n + T(row.arguments.constants.eps))};
}

template <class Row>
void layer_norm(const Row &row) {
    Normaliser normalised = normaliser(row);
    fill(row, [&](auto e) { return normalised(*e.x) * WEIGHT + BIAS; });
}

// It also writes each row's statistics, from which a reduction computes the parameters' gradients.
template <class Row>
void layer_norm_backward(const Row &row) {
    Normaliser normalised = normaliser(row);
    Pair<T> sums = total_of(row, Pair<T>{}, [&](auto e) {
        T weighted = *e.grad * WEIGHT;
        return pair(weighted, weighted * normalised(*e.x));
    });
    T shift = sums.first / row.length, stretch = sums.second / row.length;
    fill(row, [&](auto e) {
        return (*e.grad * WEIGHT - shift - normalised(*e.x) * stretch) * normalised.scale;
    });
    if (row.exists && row.member == 0) {
        row.at(0).mean = normalised.mean;
        row.at(0).scale = normalised.scale;
    }
}

extern "C" __global__ void __launch_bounds__(BLOCK_THREADS)
    KERNEL(const __grid_constant__ Arguments arguments) {
    for_each_row(arguments, [](const Row &row) { BODY(row); });
}
