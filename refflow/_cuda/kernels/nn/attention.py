"""Fused attention and its gradients, as the passes of `cuda_src/nn/attention.cu`."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from refflow._cuda.kernels.templates import loops
from refflow._cuda.runtime import driver
from refflow._cuda.runtime.arrivals import arrivals, arrivals_meta
from refflow._cuda.runtime.launch import Launcher, scratch
from refflow._cuda.runtime.source import PACK_BYTES, Source, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense

FORWARD, OF_QUERIES, OF_KEYS = "FORWARD", "OF_QUERIES", "OF_KEYS"
WARP_LINES, WARP_THREADS = 16, 32
LEAST_KEYS_PER_PART = 256  # With fewer, merging the parts takes longer than they do.
BLOCKS_PER_MULTIPROCESSOR = 4  # Keys are split until there are so many.
LARGEST_COUNT = 2**30
_MASK_TYPES = {dtypes.bool: 1, dtypes.float32: 2}  # Code 3 is the operands' type.


class Tiling(NamedTuple):
    """The definitions of the kernel that decide its registers and its shared memory."""

    warps: int
    others: int
    width: int
    sum_width: int

    def shared_bytes(self, name: str, dtype: dtypes.dtype, has_tensor_cores: bool) -> int:
        own, wide = WARP_LINES * self.warps, dtypes.accumulator(dtype).itemsize
        lines = own * (1 if name == FORWARD else 2) + 4 * self.others
        passage = 0 if has_tensor_cores else own * (self.others + 1)
        tiles = lines * (self.width * dtype.itemsize + PACK_BYTES)
        return tiles + (6 * self.others + passage) * wide


def tilings(name: str, dtype: dtypes.dtype, own: int, others: int, features: int) -> list[Tiling]:
    """Returns the tilings that fit the registers and suit the lengths, the best first."""
    width = max(32, 1 << (features - 1).bit_length())
    sum_width = min(width, 32 if dtype.itemsize == 8 else 128)
    most = 64 if dtype.itemsize == 2 and (name == FORWARD or width <= 64) else 32
    most //= 2 if name == OF_KEYS else 1
    return [
        Tiling(warps, lines, width, sum_width)
        for warps in (4, 2, 1)
        for lines in (64, 32, 16)
        if (warps == 1 or own > WARP_LINES) and lines <= most and (lines == 16 or others > 16)
    ]


def source(
    name: str, element: str, tiling: Tiling, has_dropout: bool = False, has_parts: bool = False
) -> Source:
    definitions: dict[str, object] = {key.upper(): n for key, n in tiling._asdict().items()}
    definitions |= {"ELEMENT": element, "PASS": name}
    definitions |= {"HAS_DROPOUT": int(has_dropout), "HAS_PARTS": int(has_parts)}
    return instantiate("nn/attention.cu", f"attention_{name.lower()}", definitions)


class _Pass:
    """A launch on two results, the query, key, value, gradient and mask, an array that is given,
    the arrivals and the seed. An absent tensor has a stand-in that is never read.
    """

    def __init__(
        self,
        name: str,
        metas: Sequence[TensorMeta],
        mask: TensorMeta | None,
        seed: TensorMeta | None,
        scale: float,
        is_causal: bool,
        dropout_p: float,
    ) -> None:
        self.name, self.metas, self.mask, self.seed = name, metas, mask, seed
        self.numbers, self.is_causal = struct.pack("2d", scale, dropout_p), is_causal
        self.query, self.key, self.value = query, key, value = metas[2:5]
        own, other = (key, query) if name == OF_KEYS else (query, key)
        gpu, features = driver.gpu(), max(key.shape[3], value.shape[3])
        has_tensor_cores = query.itemsize == 2 and gpu.capability >= (8, 0)
        self.tiling = None
        for tiling in tilings(name, query.dtype, own.shape[2], other.shape[2], features):
            self.shared_bytes = tiling.shared_bytes(name, query.dtype, has_tensor_cores)
            if self.shared_bytes + PACK_BYTES <= gpu.shared_bytes:
                self.tiling = tiling
                break
        else:
            return
        tiles = own.shape[0] * own.shape[1] * pieces(own.shape[2], WARP_LINES * tiling.warps)
        slabs = pieces(value.shape[3] if name == FORWARD else features, tiling.sum_width)
        wanted = BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // (tiles * slabs)
        parts = max(1, min(wanted, key.shape[2] // LEAST_KEYS_PER_PART)) if name == FORWARD else 1
        self.keys_per_part = pieces(pieces(key.shape[2], parts), tiling.others) * tiling.others
        self.grid = tiles, pieces(key.shape[2], self.keys_per_part), slabs
        if max(tiles, *query.shape, *key.shape) > LARGEST_COUNT:
            self.tiling = None

    @property
    def room_for_parts(self) -> TensorMeta | None:
        """Each thread leaves its sums, and two largest scores and totals."""
        if not self.tiling or self.grid[1] == 1:
            return None
        shape = (*self.grid, 4 + self.tiling.sum_width // 2, WARP_THREADS * self.tiling.warps)
        return dense(shape, dtypes.accumulator(self.query.dtype), self.query.device)

    def kernel(self, given: TensorMeta | None) -> Kernel:
        assert self.tiling
        query, key, value, mask = self.query, self.key, self.value, self.mask
        has_parts, pack = self.grid[1] > 1, PACK_BYTES // query.itemsize
        matrices = [x for at, x in enumerate(self.metas) if at != 1 or self.name == OF_KEYS]
        has_packs = all(
            x.strides[3] == 1 and not any(n % pack for n in (x.shape[3], *_strides(x)[:3]))
            for x in matrices
        )
        sizes = [self.is_causal, _MASK_TYPES.get(mask.dtype, 3) if mask else 0, has_packs]
        sizes += [query.shape[1], query.shape[1] // key.shape[1], query.shape[2], *key.shape[2:]]
        sizes += [value.shape[3], self.keys_per_part]
        arrays = [*self.metas, mask or query]
        strides = loops.words(*(n for x in arrays for n in _strides(x)))
        counters = arrivals_meta(query.device) if has_parts else query
        return Launcher(
            source(self.name, query.dtype.name, self.tiling, self.seed is not None, has_parts),
            self.grid,
            (WARP_THREADS * self.tiling.warps,),
            (*arrays, given or query, counters, self.seed or query),
            results=2,
            updated=(7, 8) if has_parts else (),
            constants=self.numbers + struct.pack("10i", *sizes) + strides,
            shared_bytes=self.shared_bytes,
            numbers_from=9,
        )


def _strides(meta: TensorMeta) -> list[int]:
    """Returns four strides, with 0 for a dim of size 1."""
    return [step // meta.itemsize for step in (*loops.steps(meta), 0)][:4]


def _heads_as_queries(x: TensorMeta, shared_heads: int) -> TensorMeta:
    """Views the one query of each head as a query of the head whose keys it shares."""
    group = x.shape[1] // shared_heads
    strides = x.strides[0], group * x.strides[1], x.strides[1], *x.strides[3:]
    return x.restrided((x.shape[0], shared_heads, group, *x.shape[3:]), strides)


def own_forward(
    result: TensorMeta,
    logsumexp: TensorMeta,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    seed: TensorMeta | None,
    *,
    scale: float,
    is_causal: bool,
    dropout_p: float,
) -> Kernel | None:
    if query.shape[2] == 1 and not is_causal and not seed:  # Then each key is read only once.
        heads = key.shape[1]
        result, query = _heads_as_queries(result, heads), _heads_as_queries(query, heads)
        mask = mask and _heads_as_queries(mask, heads)
    metas = result, logsumexp, query, key, value, query
    forward = _Pass(FORWARD, metas, mask, seed, scale, is_causal, dropout_p)
    if not forward.tiling:
        return None
    room = forward.room_for_parts
    launch, new_room = forward.kernel(room), room and scratch(room)

    def kernel(y: Tensor, logs: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> None:
        shared = (new_room(), arrivals(q.device)) if new_room else (q, q)
        launch(y, logs, q, k, v, q, rest[0] if mask else q, *shared, rest[-1] if seed else q)

    return kernel


def own_backward(
    of_query: TensorMeta,
    of_key: TensorMeta,
    of_value: TensorMeta,
    grad: TensorMeta,
    result: TensorMeta,
    logsumexp: TensorMeta,
    query: TensorMeta,
    key: TensorMeta,
    value: TensorMeta,
    mask: TensorMeta | None,
    seed: TensorMeta | None,
    *,
    scale: float,
    is_causal: bool,
    dropout_p: float,
) -> Kernel | None:
    statistics = dense((*logsumexp.shape, 3), logsumexp.dtype, logsumexp.device)
    operands, options = (query, key, value, grad), (mask, seed, scale, is_causal, dropout_p)
    first = _Pass(OF_QUERIES, (of_query, statistics, *operands), *options)
    second = _Pass(OF_KEYS, (of_key, of_value, *operands), *options)
    if not (first.tiling and second.tiling and logsumexp.is_contiguous):
        return None
    for_queries, for_keys = first.kernel(logsumexp), second.kernel(statistics)
    new_statistics = scratch(statistics)

    def kernel(*tensors: Tensor) -> None:
        dq, dk, dv, grad, _, logs, q, k, v, *rest = tensors
        operands, last = (q, k, v, grad, rest[0] if mask else q), (q, rest[-1] if seed else q)
        for_queries(dq, found := new_statistics(), *operands, logs, *last)
        for_keys(dk, dv, *operands, found, *last)

    return kernel
