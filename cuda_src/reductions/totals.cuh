// Totals that need more than one number, each with the `+` that combines two.
#pragma once

#include "common/functions.cuh"

template <class T>
struct Pair {
    T first, second;

    Pair operator+(Pair other) const { return {first + other.first, second + other.second}; }
};

template <class T>
Pair<T> pair(T first, T second) {
    return {first, second};
}

// The sums of the deviations from a centre, and of their squares. They are float64 and the centre
// lies among the data, so that the variance does not cancel.
struct Moments {
    float64 sum, squares;

    static float64 usable(float64 centre) { return isfinite(centre) ? centre : 0; }
    static Moments of(float64 x, float64 centre) {
        float64 deviation = x - usable(centre);
        return {deviation, deviation * deviation};
    }
    Moments operator+(Moments other) const { return {sum + other.sum, squares + other.squares}; }
    float64 mean(float64 centre, int64 n) const { return usable(centre) + sum / n; }
    // The sum of the squared deviations from the mean.
    float64 spread(int64 n) const {
        if (n == 0 || (isinf(squares) && isfinite(sum))) return squares;
        return maximum(squares - sum * (sum / n), 0.0);
    }
};

// The sum of exp(x), as exp(peak) * sum.
template <class T>
struct Exponentials {
    T peak, sum;

    static Exponentials none() { return {lowest<T>(), 0}; }
    Exponentials operator+(Exponentials other) const {
        Exponentials high = peak < other.peak ? other : *this;
        Exponentials low = peak < other.peak ? *this : other;
        T ratio = low.peak == high.peak ? 1 : exp(low.peak - high.peak);
        return {high.peak, high.sum + low.sum * ratio};
    }
    T logarithm() const { return peak + log(sum); }
};

// The sum of |x|^order, as unit^order * sum. The unit is a power of 2, so that scaling is exact.
struct Powers {
    float64 unit, sum;

    static float64 raised(float64 x, float64 order) { return order == 2 ? x * x : pow(x, order); }
    static Powers none(float64 order) { return {order > 0 ? 0 : highest<float64>(), 0}; }
    static Powers of(float64 x, float64 order) {
        if (x == 0 || !isfinite(x)) return {fabs(x), 1};
        int exponent;
        float64 mantissa = frexp(fabs(x), &exponent);
        return {ldexp(0.5, exponent), raised(2 * mantissa, order)};
    }
    Powers plus(Powers other, float64 order) const {
        bool leads = order > 0 ? unit > other.unit : unit < other.unit;
        Powers high = leads ? *this : other, low = leads ? other : *this;
        float64 ratio = low.unit == high.unit ? 1 : raised(low.unit / high.unit, order);
        return {high.unit, high.sum + low.sum * ratio};
    }
    float64 root(float64 order) const {
        return unit * (order == 2 ? sqrt(sum) : pow(sum, 1 / order));
    }
};
