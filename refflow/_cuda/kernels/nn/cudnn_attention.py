"""The kernels of attention: cuDNN's where it takes the call, and otherwise our own.

cuDNN gets 16-bit floats without dropout or a mask other than the causal one. Like PyTorch's GPU
kernels, and unlike ours, it rounds the weights to 16 bits before it multiplies them by the values.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow._cuda.kernels.nn import cudnn
from refflow._cuda.kernels.nn.attention import own_backward, own_forward
from refflow._cuda.kernels.table import backend
from refflow._cuda.runtime import driver, libraries
from refflow._cuda.runtime.launch import scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.state import process
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.nn.attention import _flash_attention, _flash_attention_backward

LEAST_QUERIES, MOST_FEATURES, FEATURE_STEP = 64, 128, 8
ROUNDINGS = 8  # By how many a first check may differ from our kernel.


@backend.implements(_flash_attention)
def attention(*metas: Any, like_query: bool, **options: Any) -> Kernel | None:
    own = own_forward(*metas, **options)
    return own and _preferred(own, metas, options, is_backward=False)


@backend.implements(_flash_attention_backward)
def attention_backward(*metas: Any, **options: Any) -> Kernel | None:
    own = own_backward(*metas, **options)
    if own is None or process.determinism.is_enabled:  # cuDNN adds atomically.
        return own
    return _preferred(own, metas, options, is_backward=True)


def _preferred(
    own: Kernel, metas: Sequence[Any], options: dict[str, Any], is_backward: bool
) -> Kernel:
    *tensors, mask, seed = metas
    query, key, _ = tensors[-3:]
    if (
        query.itemsize != 2
        or mask
        or seed
        or not all(_is_plain(x) for x in tensors if x.ndim == 4)
        or query.shape[2] < LEAST_QUERIES
        or query.numel * key.shape[2] < libraries.LEAST_PRODUCTS
        or driver.gpu().capability < (8, 0)
        or not cudnn.library.is_available()
    ):
        return own
    is_causal, group = options["is_causal"], min(query.shape[1] // key.shape[1], 2)

    def check() -> None:
        q, k = (dense((1, heads, 64, 64), query.dtype, query.device) for heads in (group, 1))
        logs = dense(q.shape[:3], dtypes.float32, q.device)
        fixed: dict[str, Any] = options | {"scale": 2**-4}
        grad, *operands = libraries.whole_numbers([q, q, k, k])
        small, ours = [q, logs, q, k, k], own_forward(q, logs, q, k, k, None, None, **fixed)
        if is_backward:
            assert ours
            ours(*(results := [scratch(q)(), scratch(logs)()]), *operands)
            small, operands = [q, k, k, q, *small], [grad, *results, *operands]
            ours = own_backward(*small, None, None, **fixed)  # type: ignore[arg-type, call-arg]
        assert ours
        theirs = graph_of(small, is_backward, fixed["scale"], is_causal)
        libraries.compare(ours, theirs, small[: theirs.results], operands, ROUNDINGS)

    theirs = graph_of(tensors, is_backward, options["scale"], is_causal)
    kind = "attention", is_backward, query.dtype, is_causal, group
    return cudnn.library.before(lambda: own, theirs, kind, check)


def _is_plain(x: TensorMeta) -> bool:
    *outer, inner = x.strides
    is_aligned = all(n and n % FEATURE_STEP == 0 for n in (*outer, x.shape[3]))
    return inner == 1 and is_aligned and x.shape[3] <= MOST_FEATURES


def graph_of(
    metas: Sequence[TensorMeta], is_backward: bool, scale: float, is_causal: bool
) -> cudnn.Graph:
    """cuDNN calls the `logsumexp` its statistics, and gives them a fourth dim."""
    metas = [x if x.ndim == 4 else dense((*x.shape, 1), x.dtype) for x in metas]
    options = {"attn_scale": scale, "use_causal_mask": is_causal}

    def forward(graph: Any, q: Any, k: Any, v: Any) -> Any:
        return graph.sdpa(q=q, k=k, v=v, generate_stats=True, **options)

    def backward(graph: Any, grad: Any, y: Any, logs: Any, q: Any, k: Any, v: Any) -> Any:
        return graph.sdpa_backward(q=q, k=k, v=v, o=y, dO=grad, stats=logs, **options)

    return cudnn.Graph(metas, 3, backward) if is_backward else cudnn.Graph(metas, 2, forward)
