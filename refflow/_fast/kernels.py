"""Which primitive runs which kernel."""

from __future__ import annotations

from functools import partial

from refflow._fast import fusions
from refflow._fast.draws import DrawingKernel, integer_attributes
from refflow._fast.fast import Fast
from refflow._fast.message import CKernel
from refflow.core.primitive import Primitive, copy
from refflow.ops import (
    arithmetic,
    comparison,
    creation,
    elementary,
    extrema,
    float_parts,
    gathering,
    indexing,
    integers,
    joining,
    logarithms,
    logic,
    optimizer_steps,
    random,
    reductions,
    rounding,
    sampling,
    scans,
    scattering,
    selection,
    sorting,
    special,
    ternary,
    trigonometry,
)
from refflow.ops.fusions import _chain, _layer
from refflow.ops.linalg import vector_norms
from refflow.ops.matmul import _matmul
from refflow.ops.nn import (
    activations,
    attention,
    average_pooling,
    blending,
    convolution,
    dropout,
    elementwise_losses,
    embedding,
    interpolation_taps,
    linear,
    losses,
    normalization,
    padding,
    patches,
    pooling,
    rectifiers,
    recurrences,
    sample_normalization,
    softmax,
)

backend = Fast("fast")
kernels = backend.kernels


def entry(primitive: Primitive, name: str | None = None) -> None:
    """Uses the entry point with the primitive's name, or another."""
    kernels[primitive] = CKernel(name or primitive.name)


def pointwise(primitive: Primitive, name: str | None = None) -> None:
    """Uses the loop with the primitive's name, or another. Attributes become its constants."""
    backend.links[primitive] = name or primitive.name
    kernels[primitive] = CKernel("pointwise", f"pointwise_{name or primitive.name}")


def division(primitive: Primitive) -> None:
    """As `pointwise`, but an integer divisor of 0 raises before anything is written."""
    kernels[primitive] = CKernel("division", f"pointwise_{primitive.name}")


def reduction(primitive: Primitive, name: str | None = None) -> None:
    """Uses a reduction of reduce_kernels.h, by default the one with the primitive's name."""
    kernels[primitive] = CKernel("reduce", f"reduction_{name or primitive.name}")


def along_lines(primitive: Primitive, planner: str = "map_lines") -> None:
    """Uses the kernel of lines.h that has the primitive's name."""
    kernels[primitive] = CKernel(planner, primitive.name)


pointwise(arithmetic._add)
pointwise(arithmetic._add_scaled)
pointwise(arithmetic._sub)
pointwise(arithmetic._mul)
pointwise(arithmetic._div)
pointwise(arithmetic._pow)
pointwise(arithmetic._neg)
pointwise(arithmetic._abs)
pointwise(arithmetic._sign)
pointwise(comparison._eq)
pointwise(comparison._ne)
pointwise(comparison._lt)
pointwise(comparison._le)
pointwise(comparison._gt)
pointwise(comparison._ge)
pointwise(elementary._reciprocal)
pointwise(elementary._sqrt)
pointwise(elementary._rsqrt)
pointwise(elementary._exp)
pointwise(elementary._expm1)
pointwise(elementary._log)
pointwise(elementary._log2)
pointwise(elementary._log1p)
pointwise(elementary._sin)
pointwise(elementary._cos)
pointwise(elementary._tanh)
pointwise(elementary._sigmoid)
pointwise(elementary._tanh_backward)
pointwise(elementary._sigmoid_backward)
pointwise(float_parts._signbit)
pointwise(float_parts._copysign)
pointwise(integers._left_shift)
pointwise(integers._right_shift)
pointwise(logarithms._exp2)
pointwise(logarithms._log10)
pointwise(logarithms._logaddexp)
pointwise(logarithms._xlogy)
pointwise(logarithms._xlog1py)
pointwise(logarithms._entr)
pointwise(logarithms._logit)
pointwise(logic._bitwise_and)
pointwise(logic._bitwise_or)
pointwise(logic._bitwise_xor)
pointwise(logic._bitwise_not)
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
pointwise(special._erf)
pointwise(special._erfc)
pointwise(special._erfinv)
pointwise(special._ndtr)
pointwise(ternary._lerp)
pointwise(ternary._addcmul)
pointwise(ternary._addcdiv)
pointwise(trigonometry._tan)
pointwise(trigonometry._asin)
pointwise(trigonometry._acos)
pointwise(trigonometry._atan)
pointwise(trigonometry._sinh)
pointwise(trigonometry._cosh)
pointwise(trigonometry._asinh)
pointwise(trigonometry._acosh)
pointwise(trigonometry._atanh)
pointwise(trigonometry._atan2)
pointwise(trigonometry._hypot)
pointwise(activations._relu)
pointwise(activations._relu_backward)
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
pointwise(rectifiers._leaky_relu)
pointwise(rectifiers._leaky_relu_backward)
pointwise(rectifiers._hardsigmoid)
pointwise(rectifiers._hardsigmoid_backward)
pointwise(rectifiers._hardswish)
pointwise(rectifiers._hardswish_backward)
pointwise(rectifiers._hardtanh, "clamp")
pointwise(rectifiers._hardtanh_backward)
pointwise(elementwise_losses._binary_cross_entropy)
pointwise(elementwise_losses._at_least, "maximum")

division(arithmetic._floor_divide)
division(arithmetic._trunc_divide)
division(arithmetic._remainder)
division(arithmetic._fmod)

reduction(reductions._sum)
reduction(reductions._mean)
reduction(reductions._prod)
reduction(reductions._any, "amax")  # of bools
reduction(reductions._all, "amin")
reduction(extrema._amax)
reduction(extrema._amin)
kernels[vector_norms._vector_norm] = CKernel("vector_norm", "reduction_norm1", "reduction_norm2")

along_lines(softmax._softmax)
along_lines(softmax._softmax_backward)
along_lines(softmax._log_softmax)
along_lines(softmax._log_softmax_backward)
along_lines(scans._cumsum)
along_lines(scans._cumprod)
along_lines(reductions._var, "reduce_lines")
along_lines(reductions._std, "reduce_lines")
along_lines(reductions._logsumexp, "reduce_lines")
kernels[extrema._argmax] = CKernel("argmax", "find_extreme")
kernels[extrema._argmin] = CKernel("argmin", "find_extreme")
kernels[sorting._argsort] = CKernel("argsort", "argsort")
kernels[sorting._leading] = CKernel("argsort", "argsort")
entry(creation._count_up)
kernels[joining._cat] = CKernel("cat", takes_empty=True)
entry(joining._flip)

entry(copy)
entry(_matmul)
entry(linear._linear)
entry(convolution._convolution)
entry(convolution._convolution_input)
entry(convolution._convolution_weight)
kernels[_chain] = CKernel("chain", attributes=partial(fusions.chain_attributes, backend.links))
kernels[_layer] = CKernel("layer", attributes=partial(fusions.layer_attributes, backend.links))

entry(normalization._batch_statistics)
entry(normalization._batch_norm)
entry(normalization._batch_norm_backward)
entry(sample_normalization._layer_norm)
entry(sample_normalization._layer_norm_backward)
entry(sample_normalization._rms_norm)
entry(sample_normalization._rms_norm_backward)
entry(sample_normalization._group_norm)
entry(sample_normalization._group_norm_backward)
entry(losses._nll)
entry(losses._nll_backward)

entry(gathering.take)
entry(gathering.take_along, "take")
entry(gathering.put)
entry(gathering.put_add)
entry(gathering._scatter, "put")
entry(gathering._scatter_add, "put_add")
entry(scattering._scatter_max, "put_max")
entry(scattering._scatter_min, "put_min")
entry(indexing._nonzero)
entry(embedding._one_hot)

entry(pooling._max_pool)
entry(pooling._max_pool_backward)
entry(patches._to_columns)
entry(patches._from_columns)
entry(blending._blend)
entry(blending._unblend)
entry(blending._window_sum)
entry(blending._window_spread)
entry(average_pooling._window_counts)
entry(average_pooling._cell_taps)
entry(interpolation_taps.nearest_sources)
for _resize in interpolation_taps.resize, interpolation_taps._resize_backward:
    kernels[_resize] = CKernel(_resize.name, attributes=lambda dim, resizing: (dim, *resizing))
entry(padding._padding_sources)
entry(padding._surround)

entry(attention._attention)
entry(attention._attention_backward)
entry(recurrences.rnn_scan)
entry(recurrences.rnn_scan_backward)
entry(recurrences.gru_scan)
entry(recurrences.gru_scan_backward)
entry(recurrences.lstm_scan)
entry(recurrences.lstm_scan_backward)

STEPS = [each for each in vars(optimizer_steps).values() if isinstance(each, Primitive)]
for _step in STEPS:
    kernels[_step] = CKernel("optimizer_step", _step.name, takes_empty=True)

for _draw in (
    random._uniform,
    random._normal,
    random._permutation,
    sampling._unit_draws,
    dropout._dropout_mask,
):
    kernels[_draw] = DrawingKernel(_draw.name)
kernels[random._integers] = DrawingKernel("integers", attributes=integer_attributes)
kernels[sampling._chosen] = CKernel("chosen", "pointwise_lt")
