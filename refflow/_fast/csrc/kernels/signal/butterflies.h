// The discrete Fourier transform of LANES signals at once, with one signal in each lane.
//
// Stockham's algorithm makes one pass for each prime factor of the length, back and forth between
// two buffers, and needs no reordering. A length with a large prime factor is turned into a
// convolution of a more convenient length, by Bluestein's method.
#pragma once

#include <math.h>

#include "kernels/common/lanes.h"

enum { LARGEST_RADIX = 61 };

typedef struct {
    Real re, im;
} Number;

typedef struct {
    Vector re, im;
} Numbers;

INLINE Numbers plus(Numbers a, Numbers b) { return (Numbers){a.re + b.re, a.im + b.im}; }
INLINE Numbers minus(Numbers a, Numbers b) { return (Numbers){a.re - b.re, a.im - b.im}; }
INLINE Numbers times_i(Numbers z) { return (Numbers){-z.im, z.re}; }
INLINE Numbers conjugate(Numbers z) { return (Numbers){z.re, -z.im}; }

INLINE Numbers times(Numbers z, Number w) {
    return (Numbers){z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re};
}

// Returns exp(-2 pi i k / n). Whole quarter turns are taken out first, so that they are exact.
static Number root_of_unity(int64_t k, int64_t n) {
    int64_t quarters = (4 * k + n / 2) / n;
    double angle = M_PI_2 * (4 * k - quarters * n) / n;
    Number root = {cos(angle), -sin(angle)};
    if (quarters & 1) root = (Number){root.im, -root.re};
    return quarters & 2 ? (Number){-root.re, -root.im} : root;
}

// Lists all n-th roots of unity. Most follow from the first few by symmetry.
static void list_roots(Number *roots, int64_t n) {
    for (int64_t k = 0; k < n; k++) {
        if (2 * k > n) {
            roots[k] = (Number){roots[n - k].re, -roots[n - k].im};
        } else if (n % 2 == 0 && 4 * k > n) {
            roots[k] = (Number){-roots[n / 2 - k].re, roots[n / 2 - k].im};
        } else if (n % 4 == 0 && 8 * k > n) {
            roots[k] = (Number){-roots[n / 4 - k].im, -roots[n / 4 - k].re};
        } else {
            roots[k] = root_of_unity(k, n);
        }
    }
}

// Transforms `radix` inputs, which lie `apart` from each other. `roots` is read at multiples of it.
INLINE void butterfly(Numbers *out, const Numbers *in, int64_t apart, int radix,
                      const Number *roots) {
    if (radix == 2) {
        out[0] = plus(in[0], in[apart]), out[1] = minus(in[0], in[apart]);
    } else if (radix == 4) {
        Numbers a = plus(in[0], in[2 * apart]), b = plus(in[apart], in[3 * apart]);
        Numbers c = minus(in[0], in[2 * apart]), d = times_i(minus(in[apart], in[3 * apart]));
        out[0] = plus(a, b), out[1] = minus(c, d), out[2] = minus(a, b), out[3] = plus(c, d);
    } else {  // Inputs j and radix - j have conjugate weights, and so have such outputs.
        Numbers sums[LARGEST_RADIX / 2 + 1], gaps[LARGEST_RADIX / 2 + 1];
        out[0] = in[0];
        for (int j = 1; 2 * j < radix; j++) {
            Numbers a = in[j * apart], b = in[(radix - j) * apart];
            sums[j] = plus(a, b), gaps[j] = minus(a, b), out[0] = plus(out[0], sums[j]);
        }
        for (int k = 1; 2 * k < radix; k++) {
            Numbers even = in[0], odd = {0};
            for (int j = 1, turn = k; 2 * j < radix;
                 j++, turn += turn + k < radix ? k : k - radix) {
                Number w = roots[turn * apart];
                even.re += sums[j].re * w.re, even.im += sums[j].im * w.re;
                odd.re += gaps[j].re * w.im, odd.im += gaps[j].im * w.im;
            }
            out[k] = plus(even, times_i(odd)), out[radix - k] = minus(even, times_i(odd));
        }
    }
}

// One pass. `done` is the product of the radices of the passes before it.
INLINE void pass(Numbers *restrict to, const Numbers *restrict from, int64_t n, int64_t done,
                 int radix, const Number *restrict roots) {
    int64_t apart = n / radix;
    for (int64_t first = 0; first < apart; first += done) {
        for (int64_t i = 0; i < done; i++) {
            Numbers out[LARGEST_RADIX], *target = to + first * radix + i;
            butterfly(out, from + first + i, apart, radix, roots);
            target[0] = out[0];
            for (int k = 1; k < radix; k++)
                target[k * done] = first ? times(out[k], roots[first * k]) : out[k];
        }
    }
}

// Returns the radix of the next pass over a length, or 0 if its prime factors are all too large.
INLINE int next_radix(int64_t length) {
    if (length % 4 == 0) return 4;
    for (int radix = 2; radix <= LARGEST_RADIX; radix++) {
        if (length % radix == 0) return radix;
    }
    return 0;
}

// The signals, and a spare buffer of the same size. They change places with each pass.
typedef struct {
    Numbers *data, *spare;
} Buffers;

INLINE void exchange(Buffers *buffers) { *buffers = (Buffers){buffers->spare, buffers->data}; }

static void run_passes(Buffers *buffers, int64_t n, const Number *roots) {
    for (int64_t done = 1, radix; done < n; done *= radix, exchange(buffers)) {
        Numbers *to = buffers->spare, *from = buffers->data;
        switch (radix = next_radix(n / done)) {  // A constant radix unrolls the butterfly.
            case 2:
                pass(to, from, n, done, 2, roots);
                break;
            case 3:
                pass(to, from, n, done, 3, roots);
                break;
            case 4:
                pass(to, from, n, done, 4, roots);
                break;
            case 5:
                pass(to, from, n, done, 5, roots);
                break;
            case 7:
                pass(to, from, n, done, 7, roots);
                break;
            default:
                pass(to, from, n, done, radix, roots);
        }
    }
}

// Returns the length over which the passes run: `n` itself, or that of Bluestein's convolution.
static int64_t padded_length(int64_t n) {
    int64_t rest = n, best = INT64_MAX;
    while (rest > 1 && next_radix(rest)) rest /= next_radix(rest);
    if (rest == 1) return n;
    static const int odd_parts[] = {1, 3, 5, 9, 15};
    for (int i = 0; i < 5; i++) {
        int64_t length = odd_parts[i];
        while (length < 2 * n - 1) length *= 2;
        best = smaller(best, length);
    }
    return best;
}

typedef struct {
    int64_t n, padded;
    Number *roots;  // Those of the padded length.
    Number *chirp,
        *filter;  // For Bluestein: exp(-pi i k^2 / n), and the spectrum of its conjugate.
} Fourier;

// Fills the tables, which need room for three times the padded length.
static void prepare_fourier(Fourier *fourier, Number *tables, Buffers buffers) {
    int64_t n = fourier->n, padded = fourier->padded;
    fourier->roots = tables, fourier->chirp = tables + padded,
    fourier->filter = tables + 2 * padded;
    list_roots(fourier->roots, padded);
    if (padded == n) return;
    memset(buffers.data, 0, padded * sizeof(Numbers));
    for (int64_t k = 0; k < n; k++) {
        Number chirp = fourier->chirp[k] = root_of_unity(k * k % (2 * n), 2 * n);
        buffers.data[k] = buffers.data[k ? padded - k : 0] =
            (Numbers){splat(chirp.re), splat(-chirp.im)};
    }
    run_passes(&buffers, padded, fourier->roots);
    for (int64_t k = 0; k < padded; k++)
        fourier->filter[k] =
            (Number){buffers.data[k].re[0] / padded, buffers.data[k].im[0] / padded};
}

static void transform(const Fourier *fourier, Buffers *buffers) {
    int64_t n = fourier->n, padded = fourier->padded;
    if (padded == n) return run_passes(buffers, n, fourier->roots);
    for (int64_t k = 0; k < n; k++) buffers->data[k] = times(buffers->data[k], fourier->chirp[k]);
    memset(buffers->data + n, 0, (padded - n) * sizeof(Numbers));
    run_passes(buffers, padded, fourier->roots);
    for (int64_t k = 0; k < padded; k++)
        buffers->data[k] = conjugate(times(buffers->data[k], fourier->filter[k]));
    run_passes(buffers, padded, fourier->roots);
    for (int64_t k = 0; k < n; k++)
        buffers->data[k] = times(conjugate(buffers->data[k]), fourier->chirp[k]);
}
