"""Linear algebra, on the matrices in the last two dims."""

from refflow.ops.linalg import contraction, covariance, distances, inverse, products, vector_norms
