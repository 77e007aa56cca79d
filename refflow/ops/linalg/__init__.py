"""Linear algebra, on the matrices in the last two dims."""

from refflow.ops.linalg import (
    cholesky,
    contraction,
    covariance,
    determinant,
    distances,
    eigen,
    inverse,
    ldl,
    least_squares,
    lu,
    matrix_norms,
    powers,
    products,
    qr,
    svd,
    triangular,
    vector_norms,
)
