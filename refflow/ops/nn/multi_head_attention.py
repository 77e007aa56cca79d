"""Multi-head attention, with the projections before and after it."""

from __future__ import annotations

from collections.abc import Sequence

from refflow.core.dispatch.op import op
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.nn.attention import scaled_dot_product_attention, to_additive_mask
from refflow.ops.nn.dropout import functional_dropout
from refflow.ops.nn.images import append_zero_slice
from refflow.ops.nn.linear import linear
from refflow.ops.nn.padding import constant_pad_nd
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.operands import same_dtype
from refflow.ops.shape.joining import cat


@op("nn.functional.")
def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Projects the query, key and value, applies attention in each head, and projects the result.

    The operands are (length, batch, features), where the batch is optional. Here a bool mask is
    true where a query may *not* attend, and `is_causal` only promises that `attn_mask` is causal.
    `bias_k` and `bias_v`, and then zeros with `add_zero_attn`, are appended to the keys and values.
    With `need_weights` the weights are returned too, and a query whose keys are all masked gives
    NaN.
    """
    _check_heads(query, key, value, embed_dim_to_check, num_heads)
    if is_causal and attn_mask is None:
        raise RuntimeError("is_causal is a hint about attn_mask, which must be given too")
    is_batched = query.ndim == 3
    mask = _merged_mask(
        query,
        key if static_k is None else static_k.transpose(0, 1),
        num_heads,
        attn_mask,
        key_padding_mask,
    )
    operands = [x if is_batched else x.unsqueeze(1) for x in (query, key, value)]
    separate = [q_proj_weight, k_proj_weight, v_proj_weight] if use_separate_proj_weight else None
    q, k, v = _projected(operands, in_proj_weight, separate, in_proj_bias)
    if (bias_k is None) != (bias_v is None):
        raise AssertionError("bias_k and bias_v must be given together")
    if bias_k is not None and (static_k is not None or static_v is not None):
        raise AssertionError("bias_k and bias_v cannot be added to static_k or static_v")
    q = _heads(q, num_heads)
    k, v = _heads(k, num_heads, bias_k, static_k), _heads(v, num_heads, bias_v, static_v)
    if add_zero_attn:
        k, v = append_zero_slice(k, -2), append_zero_slice(v, -2)
    if mask is not None and mask.shape[-1] != k.shape[-2]:
        mask = constant_pad_nd(mask, (0, k.shape[-2] - mask.shape[-1]))

    p, weights = dropout_p if training else 0.0, None
    if need_weights:
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        if mask is not None:
            same_dtype(query=query, mask=mask)
        weights = functional_dropout((scores if mask is None else scores + mask).softmax(-1), p)
        y = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
        weights = weights if is_batched else weights.squeeze(0)
    elif is_causal and key_padding_mask is None:
        y = scaled_dot_product_attention(q, k, v, None, p, is_causal=True)
    else:
        y = scaled_dot_product_attention(q, k, v, mask, p)
    y = linear(y.permute(2, 0, 1, 3).flatten(2), out_proj_weight, out_proj_bias)
    return y if is_batched else y.squeeze(1), weights


def _check_heads(query: Tensor, key: Tensor, value: Tensor, features: int, heads: int) -> None:
    shapes = [tuple(each.shape) for each in (query, key, value)]
    if query.ndim not in (2, 3) or key.ndim != query.ndim or key.shape[:-1] != value.shape[:-1]:
        raise AssertionError(
            "query, key and value must all have 2 dims or all 3, and the last two the same "
            f"length and batch, but their shapes are {shapes}"
        )
    if query.shape[1:-1] != key.shape[1:-1]:
        raise RuntimeError(f"query, key and value must have one batch, not shapes {shapes}")
    if query.shape[-1] != features:
        raise AssertionError(f"expected {features} features, but query has shape {shapes[0]}")
    if heads < 1 or features % heads:
        raise AssertionError(f"the {features} features are not divisible by num_heads={heads}")


def _projected(
    operands: Sequence[Tensor],
    packed: Tensor | None,
    separate: Sequence[Tensor | None] | None,
    bias: Tensor | None,
) -> list[Tensor]:
    given = separate or (() if packed is None else packed.chunk(3))
    weights = [weight for weight in given if weight is not None]
    if len(weights) != 3:
        needed = "q_proj_weight, k_proj_weight and v_proj_weight" if separate else "in_proj_weight"
        raise AssertionError(f"needs {needed}, for the three projections")
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [linear(*each) for each in zip(operands, weights, biases, strict=True)]


def _heads(
    x: Tensor, heads: int, last: Tensor | None = None, static: Tensor | None = None
) -> Tensor:
    """Appends `last` to (length, batch, features), and splits the features into heads.

    The result is (batch, heads, length, features / heads).
    """
    batch, width = x.shape[1], x.shape[2] // heads
    if static is not None:
        if static.ndim != 3 or replace_dim(static.shape, 1) != (batch * heads, width):
            raise AssertionError(
                f"static_k and static_v must have shape ({batch * heads}, length, {width}), "
                f"not {tuple(static.shape)}"
            )
        return static.reshape(batch, heads, *static.shape[1:])
    if last is not None:
        x = cat([x, last.expand(1, batch, -1)])
    return x.reshape(x.shape[0], batch, heads, width).permute(1, 2, 0, 3)


def _merged_mask(
    query: Tensor, key: Tensor, heads: int, attn_mask: Tensor | None, padding: Tensor | None
) -> Tensor | None:
    """Merges both masks into one that is added to scores of shape (batch, heads, queries, keys)."""
    batch, pairs = query.shape[1:-1].numel(), (query.shape[0], key.shape[0])
    if attn_mask is not None:
        if attn_mask.shape not in (pairs, (batch * heads, *pairs)):
            raise (RuntimeError if attn_mask.ndim in (2, 3) else AssertionError)(
                f"attn_mask must have shape {pairs} or {(batch * heads, *pairs)}, "
                f"not {tuple(attn_mask.shape)}"
            )
        attn_mask = additive_mask("attn_mask", attn_mask, query.dtype)
        attn_mask = attn_mask.reshape(batch, heads, *pairs) if attn_mask.ndim == 3 else attn_mask
    if padding is None:
        return attn_mask
    if padding.shape != (wanted := (*query.shape[1:-1], key.shape[0])):
        raise AssertionError(
            f"key_padding_mask must have shape {wanted}, not {tuple(padding.shape)}"
        )
    padding = additive_mask("key_padding_mask", padding, query.dtype).reshape(
        batch, 1, 1, key.shape[0]
    )
    return padding if attn_mask is None else attn_mask + padding


def additive_mask(name: str, mask: Tensor, dtype: dtypes.dtype) -> Tensor:
    if mask.dtype is not dtypes.bool and not mask.is_floating_point():
        raise AssertionError(f"{name} must hold bools or floats, not {mask.dtype.name}")
    return mask if mask.is_floating_point() else to_additive_mask(mask, dtype)
