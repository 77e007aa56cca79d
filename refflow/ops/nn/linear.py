"""The fully connected layer."""

from __future__ import annotations

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.linalg.matmul import mismatch, rows
from refflow.ops.rules.batching import batching_rule, with_rank
from refflow.ops.rules.dims import broadcasts_to
from refflow.ops.rules.operands import COMPLEX, FLOATS, INTEGERS, require, same_dtype
from refflow.ops.rules.result_meta import contiguous_like


@op("nn.functional.")
def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Applies a fully connected layer: `input @ weight.T + bias`.

    It acts on the last dim of `input`. The bias is added before the result is rounded.

    >>> F.linear(refflow.tensor([[1.0, 2.0]]), refflow.tensor([[10.0, 1.0]]), refflow.tensor([0.5]))
    tensor([[12.5000]])
    """
    same_dtype(input=input, weight=weight, bias=bias)
    require(input.dtype, INTEGERS + FLOATS + COMPLEX)
    given, weights = input._desc.shape, weight._desc.shape
    if not given or len(weights) not in (1, 2) or given[-1] != weights[-1]:
        raise mismatch(input, weight.T)
    shape = given[:-1] + weights[:-1]
    if len(weights) == 2 and (bias is None or bias._desc.shape == weights[:1]):
        return _linear(contiguous_like(input, shape), input, weight, bias)
    if bias is not None and not broadcasts_to(bias.shape, shape):
        raise RuntimeError(f"bias of shape {tuple(bias.shape)} does not broadcast to shape {shape}")
    return input @ weight.t() if bias is None else input @ weight.t() + bias


@primitive(
    Rounding.SUM,
    linear_in=[("x", "bias"), ("weight", "bias")],
    x=lambda grad, weight: grad @ weight.conj(),
    weight=lambda grad, x: rows(grad).mT @ rows(x).conj(),
    bias=lambda grad: grad,
)
def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return x @ weight.T + (0 if bias is None else bias)


@batching_rule(_linear)
def _batched_linear(result: TensorMeta, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(weight) == 1 and (bias is None or len(bias) == 1):
        return _linear(result, x, weight[0], None if bias is None else bias[0])
    y = x.reshape(len(x), x.shape[1:-1].numel(), x.shape[-1]) @ weight.mT
    y = y.view(len(y), *result.shape[1:])
    return y if bias is None else y + with_rank(bias, result.ndim)
