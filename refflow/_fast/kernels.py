"""Which primitive runs which kernel."""

from __future__ import annotations

from functools import partial

from refflow._fast import (
    convolution as convolutions,
    copies,
    depthwise,
    fusions,
    lines,
    matmul,
    normalization,
    placing,
    pointwise,
    sequences,
)
from refflow._fast.fast import Fast
from refflow._fast.reductions import vector_norm
from refflow.core.primitive import copy
from refflow.ops import (
    arithmetic,
    comparison,
    creation,
    elementary,
    extrema,
    float_parts,
    integers,
    joining,
    logarithms,
    logic,
    reductions,
    rounding,
    scans,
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
    convolution,
    elementwise_losses,
    linear,
    rectifiers,
    recurrences,
    sample_normalization,
    softmax,
)
from refflow.ops.nn.normalization import _batch_norm, _batch_norm_backward, _batch_statistics

backend = Fast("fast")

backend.pointwise(arithmetic._add)
backend.pointwise(arithmetic._add_scaled)
backend.pointwise(arithmetic._sub)
backend.pointwise(arithmetic._mul)
backend.pointwise(arithmetic._div)
backend.pointwise(arithmetic._pow)
backend.pointwise(arithmetic._neg)
backend.pointwise(arithmetic._abs)
backend.pointwise(arithmetic._sign)
backend.pointwise(comparison._eq)
backend.pointwise(comparison._ne)
backend.pointwise(comparison._lt)
backend.pointwise(comparison._le)
backend.pointwise(comparison._gt)
backend.pointwise(comparison._ge)
backend.pointwise(elementary._reciprocal)
backend.pointwise(elementary._sqrt)
backend.pointwise(elementary._rsqrt)
backend.pointwise(elementary._exp)
backend.pointwise(elementary._expm1)
backend.pointwise(elementary._log)
backend.pointwise(elementary._log2)
backend.pointwise(elementary._log1p)
backend.pointwise(elementary._sin)
backend.pointwise(elementary._cos)
backend.pointwise(elementary._tanh)
backend.pointwise(elementary._sigmoid)
backend.pointwise(elementary._tanh_backward)
backend.pointwise(elementary._sigmoid_backward)
backend.pointwise(float_parts._signbit)
backend.pointwise(float_parts._copysign)
backend.pointwise(integers._left_shift)
backend.pointwise(integers._right_shift)
backend.pointwise(logarithms._exp2)
backend.pointwise(logarithms._log10)
backend.pointwise(logarithms._logaddexp)
backend.pointwise(logarithms._xlogy)
backend.pointwise(logarithms._xlog1py)
backend.pointwise(logarithms._entr)
backend.pointwise(logarithms._logit)
backend.pointwise(logic._bitwise_and)
backend.pointwise(logic._bitwise_or)
backend.pointwise(logic._bitwise_xor)
backend.pointwise(logic._bitwise_not)
backend.pointwise(rounding._floor)
backend.pointwise(rounding._ceil)
backend.pointwise(rounding._trunc)
backend.pointwise(rounding._round)
backend.pointwise(rounding._frac)
backend.pointwise(selection._heaviside)
backend.pointwise(selection._where)
backend.pointwise(selection._maximum)
backend.pointwise(selection._minimum)
backend.pointwise(selection._clamp)
backend.pointwise(special._erf)
backend.pointwise(special._erfc)
backend.pointwise(special._erfinv)
backend.pointwise(special._ndtr)
backend.pointwise(ternary._lerp)
backend.pointwise(ternary._addcmul)
backend.pointwise(ternary._addcdiv)
backend.pointwise(trigonometry._tan)
backend.pointwise(trigonometry._asin)
backend.pointwise(trigonometry._acos)
backend.pointwise(trigonometry._atan)
backend.pointwise(trigonometry._sinh)
backend.pointwise(trigonometry._cosh)
backend.pointwise(trigonometry._asinh)
backend.pointwise(trigonometry._acosh)
backend.pointwise(trigonometry._atanh)
backend.pointwise(trigonometry._atan2)
backend.pointwise(trigonometry._hypot)
backend.pointwise(activations._relu)
backend.pointwise(activations._relu_backward)
backend.pointwise(activations._gelu)
backend.pointwise(activations._gelu_backward)
backend.pointwise(activations._gelu_tanh)
backend.pointwise(activations._gelu_tanh_backward)
backend.pointwise(activations._softplus)
backend.pointwise(activations._softplus_backward)
backend.pointwise(activations._logsigmoid)
backend.pointwise(activations._logsigmoid_backward)
backend.pointwise(activations._elu)
backend.pointwise(activations._elu_backward)
backend.pointwise(activations._silu)
backend.pointwise(activations._silu_backward)
backend.pointwise(activations._mish)
backend.pointwise(activations._mish_backward)
backend.pointwise(rectifiers._leaky_relu)
backend.pointwise(rectifiers._leaky_relu_backward)
backend.pointwise(rectifiers._hardsigmoid)
backend.pointwise(rectifiers._hardsigmoid_backward)
backend.pointwise(rectifiers._hardswish)
backend.pointwise(rectifiers._hardswish_backward)
backend.pointwise(rectifiers._hardtanh, "clamp")
backend.pointwise(rectifiers._hardtanh_backward)
backend.pointwise(elementwise_losses._binary_cross_entropy)
backend.pointwise(elementwise_losses._at_least, "maximum")

backend.division(arithmetic._floor_divide)
backend.division(arithmetic._trunc_divide)
backend.division(arithmetic._remainder)
backend.division(arithmetic._fmod)

backend.reduction(reductions._sum)
backend.reduction(reductions._mean)
backend.reduction(reductions._prod)
backend.reduction(reductions._any, "amax")  # of bools
backend.reduction(reductions._all, "amin")
backend.reduction(extrema._amax)
backend.reduction(extrema._amin)
backend.implements(vector_norms._vector_norm)(vector_norm)

backend.along_lines(softmax._softmax)
backend.along_lines(softmax._softmax_backward)
backend.along_lines(softmax._log_softmax)
backend.along_lines(softmax._log_softmax_backward)
backend.along_lines(scans._cumsum)
backend.along_lines(scans._cumprod)
backend.along_lines(reductions._var, lines.reducing)
backend.along_lines(reductions._std, lines.reducing)
backend.along_lines(reductions._logsumexp, lines.reducing)
backend.implements(extrema._argmax)(partial(lines.find_extreme, largest=True))
backend.implements(extrema._argmin)(partial(lines.find_extreme, largest=False))
backend.implements(sorting._argsort)(lines.argsort)
backend.implements(sorting._leading)(lines.argsort)
backend.implements(creation._count_up)(lines.count_up)
backend.implements(joining._cat)(copies.cat)
backend.implements(joining._flip)(copies.flip)

backend.implements(copy)(pointwise.copy_kernel)
backend.implements(attention._attention)(sequences.attention)
backend.implements(attention._attention_backward)(sequences.attention_backward)
for _scan, _results in {
    recurrences.rnn_scan: 1,
    recurrences.gru_scan: 2,
    recurrences.lstm_scan: 3,
    recurrences.rnn_scan_backward: 1,
    recurrences.gru_scan_backward: 3,
    recurrences.lstm_scan_backward: 2,
}.items():
    backend.implements(_scan)(sequences.scan(_scan.name, _results))
backend.implements(_matmul)(matmul.matmul)
backend.implements(linear._linear)(matmul.linear)
backend.implements(convolution._convolution)(convolutions.convolution)
backend.implements(convolution._convolution_input)(convolutions.convolution_input)
backend.implements(convolution._convolution_weight)(convolutions.convolution_weight)
backend.prefers(convolution._convolution, depthwise.convolution)
backend.prefers(convolution._convolution_input, depthwise.convolution_input)
backend.prefers(convolution._convolution_weight, depthwise.convolution_weight)
backend.implements(_chain)(partial(fusions.chain, backend.links))
backend.implements(_layer)(partial(fusions.layer, backend.links))
backend.makers |= placing.MAKERS
backend.implements(_batch_statistics)(normalization.batch_statistics)
backend.implements(_batch_norm)(normalization.batch_norm)
backend.implements(_batch_norm_backward)(normalization.batch_norm_backward)
backend.implements(sample_normalization._layer_norm)(normalization.layer_norm)
backend.implements(sample_normalization._layer_norm_backward)(normalization.layer_norm_backward)
backend.implements(sample_normalization._rms_norm)(normalization.rms_norm)
backend.implements(sample_normalization._rms_norm_backward)(normalization.rms_norm_backward)
backend.implements(sample_normalization._group_norm)(normalization.group_norm)
backend.implements(sample_normalization._group_norm_backward)(normalization.group_norm_backward)
