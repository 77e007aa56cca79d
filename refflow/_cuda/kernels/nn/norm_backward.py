"""The kernel of `cuda_src/nn/norm_backward.cu`, which reads a norm's rows only once."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from math import isqrt

from refflow._cuda.kernels.templates.teams import WARP_THREADS, power_of_two
from refflow._cuda.runtime import driver
from refflow._cuda.runtime.arrivals import arrivals, arrivals_meta
from refflow._cuda.runtime.launch import Launcher, if_aligned, scratch
from refflow._cuda.runtime.source import BLOCK_THREADS, PACK_BYTES, Source, instantiate, pieces
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import TensorMeta, dense

MOST_PACKS = 4  # For each thread. More would not stay in registers.
RESIDENT_BLOCKS = 2  # At most so many fit a multiprocessor's registers.


def source(name: str, types: Sequence[str], packs: int) -> Source:
    """`types` are those of the rows, the weight and its gradient. A row has so many `packs`."""
    members = _members(packs)
    definitions: dict[str, object] = {
        **dict(zip(("ELEMENT", "WEIGHT", "PARAMETER"), types, strict=True)),
        "IS_CENTRED": int(name != "rms_norm"),
        "MEMBERS": members,
        "PACKS": pieces(packs, members),
    }
    return instantiate("nn/norm_backward.cu", f"{name}_backward", definitions)


def _members(packs: int) -> int:
    return max(power_of_two(pieces(packs, MOST_PACKS)), WARP_THREADS)


def in_one_pass(
    name: str,
    results: Sequence[TensorMeta],
    operands: Sequence[TensorMeta],
    eps: float,
    otherwise: Callable[[], Kernel],
) -> Kernel:
    """Returns this kernel for dense rows of whole packs that fill a warp and fit a block."""
    (of_x, of_weight, *_), (grad, x, weight), metas = results, operands, [*results, *operands]
    packs, rest = divmod(weight.numel * x.itemsize, PACK_BYTES)
    if (
        rest
        or not WARP_THREADS <= packs <= MOST_PACKS * BLOCK_THREADS
        or not all(each.is_contiguous and each.numel for each in metas)
        or not of_x.dtype is grad.dtype is x.dtype is not dtypes.float64
    ):
        return otherwise()
    rows, members = x.numel // weight.numel, _members(packs)
    teams = BLOCK_THREADS // members
    blocks = min(pieces(rows, teams), RESIDENT_BLOCKS * driver.gpu().multiprocessors)
    grid = isqrt(blocks), blocks // isqrt(blocks)
    partials = dense((*grid, len(results) - 1, weight.numel), dtypes.float32, x.device)
    launch = Launcher(
        source(name, [each.dtype.name for each in (x, weight, of_weight)], packs),
        grid,
        (members, teams),
        [*metas, partials, arrivals_meta(x.device)],
        results=len(results),
        updated=(len(metas), len(metas) + 1),
        constants=struct.pack("2qd", rows, weight.numel, eps),
    )
    new_partials = scratch(partials)
    return if_aligned(
        lambda *tensors: launch(*tensors, new_partials(), arrivals(x.device)),
        [0, *range(len(results), len(metas))],
        otherwise,
    )
