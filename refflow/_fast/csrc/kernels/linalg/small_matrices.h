// Unblocked factorisations of column-major matrices of type T, which is a double or a complex one.
// On a small matrix they finish before LAPACK has checked its arguments.

// y -= factor x.
INLINE void JOIN(subtract, T)(T *restrict y, const T *restrict x, T factor, int count) {
    for (int i = 0; i < count; i++) y[i] -= TIMES(factor, x[i]);
}

// As getrf.
static void JOIN(eliminate, T)(T *a, int m, int n, int *pivots) {
    for (int k = 0; k < smaller(m, n); k++) {
        T *column = a + k * m;
        int best = k;
        for (int i = k + 1; i < m; i++) best = SIZE(column[i]) > SIZE(column[best]) ? i : best;
        pivots[k] = best + 1;
        if (column[best] == 0) continue;
        for (int j = 0; j < n; j++) {
            T upper = a[j * m + k];
            a[j * m + k] = a[j * m + best], a[j * m + best] = upper;
        }
        T pivot = column[k];
        for (int i = k + 1; i < m; i++) column[i] /= pivot;
        for (int j = k + 1; j < n; j++) {
            JOIN(subtract, T)(a + j * m + k + 1, column + k + 1, a[j * m + k], m - k - 1);
        }
    }
}

// As potrf for the lower triangle. Returns whether the matrix is positive definite.
static bool JOIN(factor_lower, T)(T *a, int n) {
    for (int k = 0; k < n; k++) {
        T *column = a + k * n;
        for (int j = 0; j < k; j++) {
            JOIN(subtract, T)(column + k, a + j * n + k, CONJUGATE(a[j * n + k]), n - k);
        }
        double square = column[k], root = sqrt(square);
        if (!(square > 0)) return false;
        column[k] = root;
        for (int i = k + 1; i < n; i++) column[i] /= root;
    }
    return true;
}

// As trsm.
static void JOIN(substitute, T)(const Triangle *system, const T *a, T *b) {
    int m = system->rows, n = system->columns, order = system->left ? m : n;
    bool goes_forward = system->left ? system->upper == system->adjoint : system->upper;
    for (int step = 0; step < order; step++) {
        int k = goes_forward ? step : order - 1 - step;
        int first = goes_forward ? k + 1 : 0, count = order - 1 - step;
        T pivot = system->unit      ? 1
                  : system->adjoint ? CONJUGATE(a[k * order + k])
                                    : a[k * order + k];
        if (!system->left) {
            for (int i = 0; i < m; i++) b[k * m + i] /= pivot;
            for (int j = first; j < first + count; j++) {
                JOIN(subtract, T)(b + j * m, b + k * m, a[j * order + k], m);
            }
            continue;
        }
        T factors[SMALL_MATRIX];
        for (int i = first; i < first + count; i++) {
            factors[i] = system->adjoint ? CONJUGATE(a[i * order + k]) : a[k * order + i];
        }
        for (T *column = b; column < b + n * m; column += m) {
            if (!system->unit) column[k] /= pivot;
            JOIN(subtract, T)(column + first, factors + first, column[k], count);
        }
    }
}
