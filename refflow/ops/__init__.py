"""The semantics: every op, with its checks, its mathematics and its gradient.

Importing a file registers its ops, and `refflow`'s namespaces are filled from that registry.
"""

from refflow.ops.creation import conversion, factories, from_data, options, ranges, storages
from refflow.ops.deprecated import loss_functions, operators, tensor_types
from refflow.ops.indexing import gather, masks, primitives, scatter, subscripts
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
    matmul,
    matrices,
    matrix_norms,
    matrix_powers,
    products,
    qr,
    scaled_matmul,
    svd,
    triangular,
    vector_norms,
)
from refflow.ops.nn import (
    activations,
    attention,
    convolution,
    dropout,
    embedding,
    embedding_bag,
    grid_sample,
    images,
    interpolation,
    interpolation_taps,
    linear,
    multi_head_attention,
    padding,
    patches,
    relu,
    resampling,
    rnn,
    rnn_scans,
    softmax,
    transposed_convolution,
)
from refflow.ops.nn.losses import classification, ctc, elementwise_losses, margin
from refflow.ops.nn.normalization import batch_norm, group_norm, layer_norm
from refflow.ops.nn.pooling import adaptive_max_pooling, average_pooling, max_pooling
from refflow.ops.pointwise import (
    arithmetic,
    bessel,
    bitwise,
    comparison,
    complex_numbers,
    division,
    error_functions,
    exponentials,
    float_parts,
    gamma,
    hyperbolic,
    logarithms,
    polynomials,
    powers,
    rounding,
    selection,
    ternary,
    trigonometry,
)
from refflow.ops.random import distributions, standard_gamma, uniform_and_normal
from refflow.ops.reductions import (
    calculus,
    cumulative,
    extrema,
    histograms,
    masked,
    order_statistics,
    searching,
    segments,
    sorting,
    sums,
    variance,
)
from refflow.ops.shape import (
    broadcasting,
    diagonals,
    flipping,
    grids,
    joining,
    queries,
    repeating,
    resizing,
    slicing,
    splitting,
    transposing,
    view_copies,
    views,
)
from refflow.ops.signal import fft, fft_primitives, stft, windows
from refflow.ops.vision import deform_conv, nms, roi_pooling

# The sparse forms are registered for the ops above, so they come last.
# isort: split
from refflow.ops.sparse import (
    conversion as sparse_conversion,
    pointwise as sparse_pointwise,
    products as sparse_products,
    reductions as sparse_reductions,
    shape as sparse_shape,
)
