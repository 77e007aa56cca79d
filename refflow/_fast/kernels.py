"""Which primitive runs which kernel."""

from __future__ import annotations

from refflow._fast import (
    convolution as convolutions,
    depthwise,
    matmul,
    normalization,
    placing,
    pointwise,
    sequences,
)
from refflow._fast.fast import Fast
from refflow.core.primitive import copy
from refflow.ops import (
    arithmetic,
    comparison,
    elementary,
    extrema,
    logic,
    reductions,
    rounding,
    selection,
    special,
)
from refflow.ops.matmul import _matmul
from refflow.ops.nn import activations, attention, convolution, linear, recurrences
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
backend.pointwise(logic._bitwise_and)
backend.pointwise(logic._bitwise_or)
backend.pointwise(logic._bitwise_xor)
backend.pointwise(logic._bitwise_not)
backend.pointwise(rounding._floor)
backend.pointwise(rounding._ceil)
backend.pointwise(rounding._trunc)
backend.pointwise(rounding._round)
backend.pointwise(selection._where)
backend.pointwise(selection._maximum)
backend.pointwise(selection._minimum)
backend.pointwise(selection._clamp)
backend.pointwise(special._erf)
backend.pointwise(special._erfc)
backend.pointwise(special._erfinv)
backend.pointwise(activations._relu)
backend.pointwise(activations._relu_backward)
backend.pointwise(activations._gelu)
backend.pointwise(activations._gelu_tanh)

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
backend.makers |= placing.MAKERS
backend.implements(_batch_statistics)(normalization.batch_statistics)
backend.implements(_batch_norm)(normalization.batch_norm)
backend.implements(_batch_norm_backward)(normalization.batch_norm_backward)
backend.implements(activations._softmax)(normalization.softmax)
backend.implements(activations._log_softmax)(normalization.log_softmax)
