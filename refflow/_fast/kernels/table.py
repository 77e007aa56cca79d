"""The table that says which C kernel runs each primitive."""

from __future__ import annotations

from functools import partial
from typing import Any

from refflow._fast.kernels import fusions
from refflow._fast.kernels.draws import (
    DrawingKernel,
    RejectionKernel,
    integer_attributes,
    normal_attributes,
)
from refflow._fast.kernels.fourier import FourierKernel
from refflow._fast.kernels.lapack import LapackKernel
from refflow._fast.runtime.fast_backend import Fast
from refflow._fast.runtime.message import CKernel
from refflow.core.dispatch.primitive import Primitive, copy
from refflow.ops import optimizer_steps
from refflow.ops.creation import ranges
from refflow.ops.fusions import _chain, _layer
from refflow.ops.indexing import masks, primitives, scatter
from refflow.ops.linalg import (
    cholesky,
    determinant,
    distances,
    eigen,
    inverse,
    lu,
    qr,
    svd,
    triangular,
    vector_norms,
)
from refflow.ops.linalg.matmul import _matmul, _vector_product
from refflow.ops.nn import (
    activations,
    attention,
    convolution,
    dropout,
    embedding,
    embedding_bag,
    grid_sample,
    interpolation,
    interpolation_taps,
    linear,
    padding,
    patches,
    relu,
    resampling,
    rnn_scans,
    softmax,
)
from refflow.ops.nn.losses import classification, ctc, elementwise_losses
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
    cumulative,
    extrema,
    histograms,
    order_statistics,
    searching,
    sorting,
    sums,
    variance,
)
from refflow.ops.shape import diagonals, flipping, joining
from refflow.ops.signal import fft_primitives
from refflow.ops.sparse.products import _spmm
from refflow.ops.vision import nms, roi_pooling

backend = Fast("fast")
kernels = backend.kernels


def entry(primitive: Primitive, name: str | None = None) -> None:
    """Registers a C entry point, by default the one with the primitive's name."""
    kernels[primitive] = CKernel(name or primitive.name)


def real_entry(primitive: Primitive, chooser: str = "by_precision", **options: Any) -> None:
    """Registers the C entry point of the same name, which has float32 and float64 versions.

    `chooser` is the entry point of precision.c that chooses between them.
    """
    kernels[primitive] = CKernel(chooser, primitive.name, **options)


def pointwise(primitive: Primitive, name: str | None = None) -> None:
    """Registers a pointwise loop, by default the one with the primitive's name.

    The primitive's attributes are passed to the loop as constants.
    """
    backend.links[primitive] = name or primitive.name
    kernels[primitive] = CKernel(
        "pointwise", f"pointwise_{name or primitive.name}", takes_conjugates=True
    )


def operator(primitive: Primitive) -> None:
    """Registers a pointwise loop that also has a version in by_number.c."""
    name = backend.links[primitive] = primitive.name
    loops = f"pointwise_{name}", f"by_number_{name}"
    kernels[primitive] = CKernel("arithmetic", *loops, takes_conjugates=True)


def checked_division(primitive: Primitive) -> None:
    """Registers a pointwise loop that checks for an integer divisor of 0 before it writes."""
    kernels[primitive] = CKernel("division", f"pointwise_{primitive.name}")


def reduction(primitive: Primitive, name: str | None = None) -> None:
    """Registers a reduction of reduce_kernels.h, by default the one with the primitive's name."""
    kernels[primitive] = CKernel("reduce", f"reduction_{name or primitive.name}")


def along_lines(primitive: Primitive, planner: str = "map_lines") -> None:
    """Registers the kernel of lines.h that has the primitive's name."""
    kernels[primitive] = CKernel(planner, primitive.name)


operator(arithmetic._add)
pointwise(arithmetic._add_scaled)
operator(arithmetic._sub)
operator(arithmetic._mul)
operator(division._div)
pointwise(powers._pow)
pointwise(arithmetic._neg)
pointwise(arithmetic._abs)
pointwise(arithmetic._sign)
pointwise(comparison._eq)
pointwise(comparison._ne)
pointwise(comparison._lt)
pointwise(comparison._le)
pointwise(comparison._gt)
pointwise(comparison._ge)
pointwise(powers._reciprocal)
pointwise(powers._sqrt)
pointwise(powers._rsqrt)
pointwise(exponentials._exp)
pointwise(exponentials._expm1)
pointwise(logarithms._log)
pointwise(logarithms._log2)
pointwise(logarithms._log1p)
pointwise(trigonometry._sin)
pointwise(trigonometry._cos)
pointwise(hyperbolic._tanh)
pointwise(exponentials._sigmoid)
pointwise(hyperbolic._tanh_backward)
pointwise(exponentials._sigmoid_backward)
pointwise(float_parts._signbit)
pointwise(float_parts._copysign)
pointwise(bitwise._left_shift)
pointwise(bitwise._right_shift)
pointwise(exponentials._exp2)
pointwise(logarithms._log10)
pointwise(logarithms._logaddexp)
pointwise(logarithms._xlogy)
pointwise(logarithms._xlog1py)
pointwise(logarithms._entr)
pointwise(logarithms._logit)
pointwise(bitwise._bitwise_and)
pointwise(bitwise._bitwise_or)
pointwise(bitwise._bitwise_xor)
pointwise(bitwise._bitwise_not)
pointwise(rounding._floor)
pointwise(rounding._ceil)
pointwise(rounding._trunc)
pointwise(rounding._round)
pointwise(rounding._frac)
pointwise(selection._heaviside)
pointwise(selection._where)
pointwise(selection._maximum)
pointwise(selection._minimum)
pointwise(selection._clamp)
pointwise(error_functions._erf)
pointwise(error_functions._erfc)
pointwise(error_functions._erfinv)
pointwise(error_functions._ndtr)
pointwise(ternary._lerp)
pointwise(ternary._addcmul)
pointwise(ternary._addcdiv)
pointwise(trigonometry._tan)
pointwise(trigonometry._asin)
pointwise(trigonometry._acos)
pointwise(trigonometry._atan)
pointwise(hyperbolic._sinh)
pointwise(hyperbolic._cosh)
pointwise(hyperbolic._asinh)
pointwise(hyperbolic._acosh)
pointwise(hyperbolic._atanh)
pointwise(trigonometry._atan2)
pointwise(trigonometry._hypot)
pointwise(relu._relu)
pointwise(relu._relu_backward)
pointwise(activations._tanhshrink)
pointwise(activations._gelu)
pointwise(activations._gelu_backward)
pointwise(activations._gelu_tanh)
pointwise(activations._gelu_tanh_backward)
pointwise(activations._softplus)
pointwise(activations._softplus_backward)
pointwise(activations._logsigmoid)
pointwise(activations._logsigmoid_backward)
pointwise(activations._elu)
pointwise(activations._elu_backward)
pointwise(activations._silu)
pointwise(activations._silu_backward)
pointwise(activations._mish)
pointwise(activations._mish_backward)
pointwise(relu._leaky_relu)
pointwise(relu._leaky_relu_backward)
pointwise(relu._hardsigmoid)
pointwise(relu._hardsigmoid_backward)
pointwise(relu._hardswish)
pointwise(relu._hardswish_backward)
pointwise(relu._hardtanh, "clamp")
pointwise(relu._hardtanh_backward)
pointwise(elementwise_losses._binary_cross_entropy)
pointwise(elementwise_losses._at_least, "maximum")
pointwise(arithmetic._sgn)
pointwise(comparison._isinf)
pointwise(comparison._isfinite)
pointwise(complex_numbers._angle)
pointwise(complex_numbers._from_parts)
pointwise(division._gcd)
pointwise(division._lcm)
pointwise(float_parts._nan_to_num)
pointwise(float_parts._ldexp)
pointwise(logarithms._logaddexp2)
pointwise(selection._fmax)
pointwise(selection._fmin)
pointwise(trigonometry._sinc)
pointwise(relu._hardshrink)
pointwise(relu._softshrink)
pointwise(relu._shrink_backward)
pointwise(relu._threshold)
pointwise(elementwise_losses._squared_error)
pointwise(elementwise_losses._squared_error_backward)
pointwise(elementwise_losses._smooth_l1)
pointwise(elementwise_losses._smooth_l1_backward)
pointwise(elementwise_losses._logistic_loss)
pointwise(elementwise_losses._logistic_slope)
pointwise(elementwise_losses._binary_cross_entropy_backward)
pointwise(activations._gated)
pointwise(activations._gate_backward)
pointwise(bitwise._logical_and)
pointwise(bitwise._logical_or)
pointwise(bitwise._logical_xor)
pointwise(float_parts._mantissa)
kernels[float_parts._exponent] = CKernel("pointwise", "pointwise_exponent")
kernels[float_parts._nextafter] = CKernel(
    "pointwise", "pointwise_nextafter", attributes=lambda dtype: ()
)
kernels[comparison._all_equal] = CKernel("all_equal", "pointwise_ne")

pointwise(gamma._lgamma)
pointwise(gamma._digamma)
pointwise(gamma._polygamma)
pointwise(gamma._mvlgamma)
pointwise(gamma._zeta)
kernels[gamma._igamma] = CKernel("pointwise_if_finite", "pointwise_igamma")
kernels[gamma._igammac] = CKernel("pointwise_if_finite", "pointwise_igammac")
pointwise(error_functions._erfcx)
pointwise(error_functions._log_ndtr)
pointwise(error_functions._ndtri)
pointwise(bessel._i0)
pointwise(bessel._i0e)
pointwise(bessel._i1)
pointwise(bessel._i1e)
pointwise(bessel._modified_bessel_k0)
pointwise(bessel._modified_bessel_k1)
pointwise(bessel._scaled_modified_bessel_k0)
pointwise(bessel._scaled_modified_bessel_k1)
pointwise(bessel._bessel_j0)
pointwise(bessel._bessel_j1)
pointwise(bessel._bessel_y0)
pointwise(bessel._bessel_y1)
pointwise(bessel._spherical_bessel_j0)
pointwise(bessel._airy_ai)
pointwise(polynomials._chebyshev)
pointwise(polynomials._hermite)
pointwise(polynomials._hermite_e)
pointwise(polynomials._laguerre)
pointwise(polynomials._legendre)

checked_division(division._floor_divide)
checked_division(division._trunc_divide)
checked_division(division._remainder)
checked_division(division._fmod)

reduction(sums._sum)
reduction(sums._integer_sum, "sum")
reduction(sums._nansum)
reduction(sums._mean)
reduction(classification._mean_loss, "mean")
reduction(sums._prod)
reduction(sums._any, "amax")  # The operand is bool.
reduction(sums._all, "amin")
reduction(extrema._amax)
reduction(extrema._amin)
kernels[vector_norms._vector_norm] = CKernel("vector_norm", "reduction_norm1", "reduction_norm2")

along_lines(softmax._softmax)
along_lines(softmax._softmax_backward)
along_lines(softmax._log_softmax)
along_lines(softmax._log_softmax_backward)
along_lines(cumulative._cumsum)
along_lines(cumulative._cumprod)
along_lines(cumulative._logcumsumexp, "map_lines_if_real_or_finite")
kernels[cumulative._integer_cumsum] = CKernel("map_lines_widened", "cumsum")
along_lines(distributions._running_sum, "map_rows")
along_lines(cumulative._discounted_tail, "map_lines_if_finite")
along_lines(cumulative._cumprod_backward, "map_lines_if_finite")
along_lines(cumulative._argcummax, "argsort")
along_lines(order_statistics._index_of_rank, "index_of_rank")
along_lines(variance._var, "reduce_lines")
along_lines(variance._std, "reduce_lines")
along_lines(sums._logsumexp, "reduce_lines")
kernels[extrema._argmax] = CKernel("argmax", "find_extreme")
kernels[extrema._argmin] = CKernel("argmin", "find_extreme")
kernels[sorting._argsort] = CKernel("argsort", "argsort")
kernels[sorting._topk_indices] = CKernel("argsort", "argsort")
kernels[searching._bisect] = CKernel("bisect", "bisect")
kernels[searching._isin] = CKernel("isin", "isin")
entry(histograms._occurrences)
entry(ranges._iota)
entry(ranges._evenly_spaced)
kernels[joining._cat] = CKernel("cat", takes_empty=True)
entry(flipping._flip)
entry(diagonals._band)

kernels[copy] = CKernel("copy", takes_conjugates=True)
backend.links[copy] = ""  # Within a chain, a cast needs no loop of its own.
kernels[_matmul] = CKernel("matmul", "pointwise_mul", takes_conjugates=True)
kernels[_vector_product] = CKernel("vector_product", "pointwise_mul", takes_conjugates=True)
entry(_spmm)
kernels[linear._linear] = CKernel("linear", "pointwise_mul", takes_conjugates=True)
real_entry(convolution._convolution, "exact_sums")
real_entry(convolution._convolution_input, "exact_sums")
real_entry(convolution._convolution_weight, "exact_sums")
kernels[_chain] = CKernel("chain", attributes=partial(fusions.chain_attributes, backend.links))
kernels[_layer] = CKernel("layer", attributes=partial(fusions.layer_attributes, backend.links))

for _solver in (
    lu._lu_factor,
    lu._checked_lu,
    inverse._inv,
    inverse._solve,
    inverse._checked_inv,
    inverse._checked_solve,
    determinant._det,
    determinant._slogdet,
    triangular._solve_triangular,
    cholesky._cholesky,
    cholesky._cholesky_solve,
    cholesky._cholesky_inverse,
    qr._qr,
    qr._geqrf,
    eigen._eigh,
    eigen._eigvalsh,
    eigen._eig,
    eigen._eigvals,
    svd._svd,
    svd._svdvals,
):
    kernels[_solver] = LapackKernel(_solver.name)
for _transform in fft_primitives._dft, fft_primitives._real_dft, fft_primitives._inverse_real_dft:
    kernels[_transform] = FourierKernel()
entry(lu._pivots_to_order)
real_entry(distances._cdist)
real_entry(distances._cdist_backward)

real_entry(batch_norm._batch_statistics)
real_entry(batch_norm._batch_norm)
real_entry(batch_norm._batch_norm_backward)
real_entry(layer_norm._layer_norm)
real_entry(layer_norm._layer_norm_backward)
real_entry(layer_norm._rms_norm)
real_entry(layer_norm._rms_norm_backward)
real_entry(group_norm._group_norm)
real_entry(group_norm._group_norm_backward)
real_entry(classification._nll)
real_entry(classification._nll_backward)
real_entry(classification._cross_entropy)
real_entry(classification._cross_entropy_backward)
entry(ctc._log_likelihood)
entry(ctc._log_likelihood_backward, "log_likelihood")

entry(primitives.index_read)
entry(primitives.gather_along, "index_read")
entry(primitives.index_write)
entry(primitives.index_accumulate)
entry(scatter._scatter, "index_write")
entry(scatter._scatter_add, "index_accumulate")
entry(scatter._scatter_max)
entry(scatter._scatter_min)
entry(masks._nonzero)
entry(embedding._one_hot)
entry(embedding_bag._bag_of)
real_entry(embedding_bag._bag_sum)
real_entry(embedding_bag._bag_argmax)

real_entry(max_pooling._max_pool, "exact_selection")
real_entry(max_pooling._max_pool_backward, attributes=lambda size, window: [size])
real_entry(adaptive_max_pooling._box_argmax)
real_entry(grid_sample._sample_image)
real_entry(grid_sample._sample_image_backward)
entry(interpolation._resample_bytes)
kernels[interpolation._resize_bytes] = CKernel(
    "resize_bytes", attributes=lambda dim, resizing: (dim, *resizing)
)
real_entry(patches._im2col)
real_entry(patches._col2im)

real_entry(nms._unsuppressed)
real_entry(roi_pooling._sum_taps)
real_entry(roi_pooling._sum_taps_backward)
real_entry(roi_pooling._bin_argmax)
real_entry(resampling._resample)
real_entry(resampling._resample_backward)
real_entry(resampling._window_sum, "exact_sums")
real_entry(resampling._window_sum_backward)
entry(average_pooling._window_counts)
entry(average_pooling.cell_taps)
entry(interpolation_taps.nearest_sources)
for _resize in interpolation_taps.resize, interpolation_taps._resize_backward:
    real_entry(_resize, attributes=lambda dim, resizing: (dim, *resizing))
entry(padding._padding_sources)
entry(padding._constant_pad)
entry(padding._edge_pad)
kernels[padding._edge_pad_backward] = CKernel("edge_pad_backward", "pointwise_add")

real_entry(attention._attention)
real_entry(attention._attention_backward)
real_entry(rnn_scans.rnn_scan)
real_entry(rnn_scans.rnn_scan_backward)
real_entry(rnn_scans.gru_scan)
real_entry(rnn_scans.gru_scan_backward)
real_entry(rnn_scans.lstm_scan)
real_entry(rnn_scans.lstm_scan_backward)

STEPS = [each for each in vars(optimizer_steps).values() if isinstance(each, Primitive)]
for _step in STEPS:
    kernels[_step] = CKernel("optimizer_step", _step.name, takes_empty=True)

for _draw in (
    uniform_and_normal._uniform,
    uniform_and_normal._permutation,
    distributions._unit_draws,
    dropout._dropout_mask,
):
    kernels[_draw] = DrawingKernel(_draw.name)
kernels[uniform_and_normal._normal] = RejectionKernel("normal", attributes=normal_attributes)
kernels[uniform_and_normal._integers] = DrawingKernel("integers", attributes=integer_attributes)
kernels[standard_gamma._log_gamma_draws] = RejectionKernel(
    "log_gamma_draws", attributes=lambda generator, spare: (generator, spare)
)
kernels[distributions._bernoulli] = CKernel("bernoulli", "pointwise_lt")
