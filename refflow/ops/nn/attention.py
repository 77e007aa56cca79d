"""Attention: each query averages the values, weighted by how well it matches their keys."""

from __future__ import annotations

import math
from typing import Any

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import copy, decomposition
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.nn.dropout import dropout
from refflow.ops.nn.images import positions
from refflow.ops.nn.seeded_dropout import draw_seed, may_use_seed, seeded_dropout
from refflow.ops.rules.dims import broadcast_all, broadcasts_to, replace_dim
from refflow.ops.rules.kernels import has_kernel
from refflow.ops.rules.operands import FLOATS, require, same_dtype, widened
from refflow.ops.rules.result_meta import contiguous_like, dense_like


@op("nn.functional.")
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes `dropout(softmax(query @ keyᵀ · scale + attn_mask)) @ value`.

    The last two dims are the sequence and the features, and `scale` defaults to `1 / √features`. A
    bool mask is true where a query may attend to a key. With `is_causal`, query `i` attends to the
    keys up to `i`. A query whose keys are all masked gives zeros. With `enable_gqa`, each head of
    `key` and `value` is shared by several heads of `query`.

    >>> query = key = refflow.zeros(2, 4)
    >>> value = refflow.tensor([[2.0], [4.0]])
    >>> F.scaled_dot_product_attention(query, key, value, is_causal=True)
    tensor([[2.],
            [3.]])
    """
    _check(query, key, value, attn_mask)
    scale = max(query._desc.shape[-1], 1) ** -0.5 if scale is None else scale
    is_fused = _may_fuse(query, key, value, attn_mask, dropout_p)
    is_grouped = enable_gqa and is_fused and _share_heads(query, key, value)
    if enable_gqa and not is_grouped:
        if not (is_causal or dropout_p) and _may_attend_in_groups(query, key, value, attn_mask):
            return _attend_in_groups(query, key, value, attn_mask, scale)
        key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    are_alike = _are_alike(query, key, value, is_grouped)
    is_plain = not dropout_p and are_alike
    if is_causal and attn_mask is not None and not is_plain:
        raise RuntimeError("attn_mask cannot be given with is_causal, for these operands")
    if is_fused:
        # With dropout, PyTorch's result is contiguous on the CPU but like the query on a GPU.
        like_query = (is_plain or (are_alike and query.is_cuda)) and not query.is_contiguous()
        fixed = {"scale": scale, "is_causal": is_causal, "like_query": like_query}
        return _as_flash_attention(query, key, value, attn_mask, is_grouped, dropout_p, fixed)
    if dropout_p > 0:
        weights = dropout(_weights(query, key, attn_mask, scale, is_causal), dropout_p, True)
        return (weights @ value.to(weights.dtype)).to(query.dtype)
    # With the strides of `query`, heads that were transposed out of the features can be viewed back
    # into them.
    like_query = is_plain and not query.is_contiguous()
    options = {"scale": scale, "is_causal": is_causal, "like_query": like_query}
    y: Tensor = _attention(query, key, value, attn_mask, **options)
    return y


def _may_attend_in_groups(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Returns whether the queries of a group of heads are adjacent, and all have one mask."""
    return (
        _are_alike(query, key, value, is_grouped=True)
        and query.is_contiguous()
        and _share_heads(query, key, value)
        and (mask is None or all(size == 1 for size in mask._desc.shape[-3:-1]))
    )


def _attend_in_groups(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """Treats the heads that share a key as that key's queries, so that it is read only once."""
    batch, heads, length, features = query._desc.shape
    groups = key._desc.shape[1]
    queries = query.view(batch, groups, heads // groups * length, features)
    y: Tensor = _attention(
        queries, key, value, mask, scale=scale, is_causal=False, like_query=False
    )
    return y.view(batch, heads, length, features)


def _scores(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> Tensor:
    """Returns the scores, in at least float32. Those that are hidden are -inf."""
    q, k = widened(query), widened(key)
    scores = (q * scale) @ k.mT
    if mask is not None:
        _check_mask(mask, tuple(scores.shape))
        scores = scores.where(mask, -math.inf) if mask.dtype is dtypes.bool else scores + mask
    if is_causal:
        queries, keys = (positions(size, q) for size in scores.shape[-2:])
        scores = scores.masked_fill(keys > queries.unsqueeze(1), -math.inf)
    return scores


def _weights(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, is_causal: bool
) -> Tensor:
    scores = _scores(query, key, mask, scale, is_causal)
    is_hidden = scores == -math.inf
    sees_nothing = is_hidden.all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(is_hidden, 0)


def _check_mask(mask: Tensor, scores: tuple[int, ...]) -> None:
    if not broadcasts_to(mask.shape, scores):
        raise RuntimeError(
            f"attn_mask of shape {tuple(mask.shape)} does not broadcast to the scores' "
            f"shape {scores}"
        )


def _score_gradient(
    grad: Tensor, weights: Tensor, value: Tensor, factors: Tensor | None = None
) -> Tensor:
    """`factors` are those by which dropout has multiplied the weights."""
    grad_weights = widened(grad) @ widened(value).mT
    grad_weights = grad_weights if factors is None else grad_weights * factors
    mean = (grad_weights * weights).sum(-1, keepdim=True)
    # A NaN query, for example, must not give a NaN gradient to a masked key.
    is_shielded = (weights == 0) & ~mean.isfinite()
    return (weights * (grad_weights - mean)).masked_fill(is_shielded, 0)


def _gradient_metas(
    grad: Tensor, *operands: Tensor, **attributes: object
) -> tuple[TensorMeta, ...]:
    """Describes the gradients of the query, key and value, each with the batch dims of
    the result.
    """
    batch = grad._desc.shape[:-2]
    return tuple([contiguous_like(x, batch + x._desc.shape[-2:]) for x in operands[:3]])


@decomposition(_gradient_metas)
def _attention_backward(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scale: float,
    is_causal: bool,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, key and value. It recomputes the weights."""
    weights = _weights(query, key, mask, scale, is_causal)
    g, q, k = map(widened, (grad, query, key))
    grad_products = _score_gradient(grad, weights, value) * scale
    found = grad_products @ k, grad_products.mT @ q, weights.mT @ g
    return tuple(each.to(query.dtype) for each in found)


def _attention_gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float,
    is_causal: bool,
    needs: set[str],
) -> tuple[Tensor | None, ...]:
    found = _attention_backward(grad, query, key, value, mask, scale=scale, is_causal=is_causal)
    if "mask" not in needs:
        return *found, None
    return *found, _score_gradient(grad, _weights(query, key, mask, scale, is_causal), value)


def _attention_meta(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *, like_query: bool, **_: object
) -> TensorMeta:
    q, k, v = query._desc.shape, key._desc.shape, value._desc.shape
    batch = broadcast_all([q[:-2], k[:-2]])
    if mask is not None:
        _check_mask(mask, (*batch, q[-2], k[-2]))
    batch = broadcast_all([batch, v[:-2]])
    return dense_like(query) if like_query else contiguous_like(query, (*batch, q[-2], v[-1]))


@decomposition(_attention_meta, gradients=_attention_gradients)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scale: float,
    is_causal: bool,
    like_query: bool,
) -> Tensor:
    weights = _weights(query, key, mask, scale, is_causal)
    y = weights @ value.to(weights.dtype)
    return copy(dense_like(query), y) if like_query else y.to(query.dtype)


def _may_fuse(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float
) -> bool:
    if not has_kernel(_flash_attention, query) or not (query.numel() and key.numel()):
        return False
    if not value.numel() or (mask is not None and mask.requires_grad):
        return False
    return dropout_p == 0 or (0 < dropout_p < 1 and may_use_seed(query))


def _share_heads(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """Returns whether each head of the key and of the value serves the same heads of the query."""
    return key.size(-3) == value.size(-3) and query.size(-3) % key.size(-3) == 0


def _as_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_grouped: bool,
    dropout_p: float,
    fixed: dict[str, Any],
) -> Tensor:
    """Broadcasts the operands, and gives each the dims (batch, heads, length, features)."""
    q, k, v = query._desc.shape, key._desc.shape, value._desc.shape
    others = [(*each[:-3], q[-3]) if is_grouped else each[:-2] for each in (k, v)]
    if mask is not None:
        _check_mask(mask, (*broadcast_all([q[:-2], others[0]]), q[-2], k[-2]))
    batch = broadcast_all([q[:-2], *others])
    shared = (*batch[:-1], k[-3]) if is_grouped else batch

    def with_4_dims(x: Tensor, shape: tuple[int, ...]) -> Tensor:
        x = x if x._desc.shape == shape else x.expand(shape)
        return x if len(shape) == 4 else x.reshape(-1, *(1, *shape)[-3:])

    y: Tensor = _flash_attention(
        with_4_dims(query, batch + q[-2:]),
        with_4_dims(key, shared + k[-2:]),
        with_4_dims(value, shared + v[-2:]),
        None if mask is None else with_4_dims(mask, (*batch, q[-2], k[-2])),
        draw_seed(query) if dropout_p else None,
        dropout_p=dropout_p,
        **fixed,
    )[0]
    return y if len(batch) == 2 else y.view(batch + y._desc.shape[-2:])


def _dropout_factors(weights: Tensor, seed: Tensor, p: float) -> Tensor:
    """Four neighbouring words go to two queries and two keys that lie 8 apart, as in a kernel."""
    batch, heads, queries, keys = weights.shape
    down, across = -(-queries // 16), -(-keys // 16)
    factors = seeded_dropout(weights.new_ones(batch, heads, down, 8, across, 8, 2, 2), seed, p)
    tiled = factors.permute(0, 1, 2, 6, 3, 4, 7, 5).reshape(batch, heads, 16 * down, 16 * across)
    return tiled[..., :queries, :keys]


@decomposition(lambda grad, result, logsumexp, *inputs, **_: tuple(map(dense_like, inputs[:3])))
def _flash_attention_backward(
    grad: Tensor,
    result: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    *,
    scale: float,
    is_causal: bool,
    dropout_p: float,
) -> tuple[Tensor, ...]:
    """Returns the gradients of the query, key and value. Only kernels use the two results."""
    k, v = _repeat_heads(key, query), _repeat_heads(value, query)
    weights = _weights(query, k, mask, scale, is_causal)
    factors = None if seed is None else _dropout_factors(weights, seed, dropout_p)
    grad_products = _score_gradient(grad, weights, v, factors) * scale
    dropped = weights if factors is None else weights * factors
    shared = grad_products.mT @ widened(query), dropped.mT @ widened(grad)
    found = grad_products @ widened(k), *(x.unflatten(1, (key.shape[1], -1)).sum(2) for x in shared)
    return tuple(each.to(query.dtype) for each in found)


def _flash_attention_metas(
    query: Tensor, key: Tensor, value: Tensor, *others: object, like_query: bool, **_: object
) -> tuple[TensorMeta, TensorMeta]:
    rows = query._desc.shape[:3]
    y = dense_like(query) if like_query else contiguous_like(query, (*rows, value.shape[3]))
    return y, contiguous_like(query, rows, dtypes.accumulator(query.dtype))


@decomposition(
    _flash_attention_metas,
    gradients=lambda grad, results, query, key, value, mask, seed, scale, is_causal, dropout_p: (
        *_flash_attention_backward(
            grad,
            *(*results, query, key, value, mask, seed),
            scale=scale,
            is_causal=is_causal,
            dropout_p=dropout_p,
        ),
        None,
        None,
    ),
)
def _flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    seed: Tensor | None,
    *,
    scale: float,
    is_causal: bool,
    dropout_p: float,
    like_query: bool,
) -> tuple[Tensor, Tensor]:
    """Attention with grouped heads and dropout. It also returns each query's `logsumexp`."""
    key, value = _repeat_heads(key, query), _repeat_heads(value, query)
    weights = _weights(query, key, mask, scale, is_causal)
    weights = weights if seed is None else weights * _dropout_factors(weights, seed, dropout_p)
    y = weights @ widened(value)
    logsumexp = _scores(query.detach(), key.detach(), mask, scale, is_causal).logsumexp(-1)
    return copy(dense_like(query), y) if like_query else y.to(query.dtype), logsumexp


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    same_dtype(query=query, key=key, value=value)
    shapes = q, k, v = [query._desc.shape, key._desc.shape, value._desc.shape]
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise RuntimeError(
            f"query, key and value must be (..., L, E), (..., S, E) and (..., S, V), not {shapes}"
        )
    if mask is not None and mask.dtype not in (dtypes.bool, dtypes.float32, query.dtype):
        raise RuntimeError(
            f"attn_mask must be bool, float32 or {query.dtype.name}, not {mask.dtype.name}"
        )
    require(query.dtype, FLOATS, "query")


def _are_alike(query: Tensor, key: Tensor, value: Tensor, is_grouped: bool) -> bool:
    """Returns whether all are (batch, heads, length, features), and differ only in length.

    Their last dims must be contiguous.
    """
    first, shared = query._desc.shape, 1 if is_grouped else 2
    for x in query, key, value:
        own = x._desc
        if own.ndim != 4 or not own.numel or own.strides[3] != 1:
            return False
        if own.shape[:shared] != first[:shared] or own.shape[3] != first[3]:
            return False
    return True


def _repeat_heads(x: Tensor, query: Tensor) -> Tensor:
    """Repeats each head of `x` for the query heads that share it."""
    heads, wanted = x.size(-3), query.size(-3)
    if heads == wanted:
        return x
    if not heads or wanted % heads:
        raise RuntimeError(f"the {heads} heads of key or value do not divide the {wanted} of query")
    grouped = contiguous_like(x, replace_dim(x.shape, x.ndim - 3, heads, wanted // heads))
    return copy(grouped, x.unsqueeze(-3)).view(replace_dim(x.shape, x.ndim - 3, wanted))


def to_additive_mask(blocked: Tensor, dtype: dtypes.dtype) -> Tensor:
    """Converts a bool mask to one that is added to the scores: -inf where true, else 0."""
    return blocked.new_zeros(blocked.shape, dtype=dtype).masked_fill(blocked, -math.inf)
