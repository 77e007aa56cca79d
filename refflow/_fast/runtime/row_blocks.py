"""Runs a composite op on a block of rows at a time, so that its temporaries stay small.

An op allows this with `@op(rows=...)`. It pays for large operands that have to be widened first,
or that pass through many temporaries because their dtype has no fused kernel. A call that records
a gradient runs whole, since it has to keep those temporaries.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from refflow.core.dispatch.op import Op
from refflow.core.dispatch.primitive import uninitialised
from refflow.core.state import current_thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import dense
from refflow.ops.rules.dims import replace_dim
from refflow.ops.rules.operands import widened
from refflow.ops.rules.result_meta import stride_order

_HALVES = (dtypes.float16, dtypes.bfloat16)
_DTYPES = (*_HALVES, dtypes.int32, dtypes.int64, dtypes.complex64, dtypes.complex128)
_BLOCK_ELEMENTS = 1 << 19
_FEWEST_ROWS = 4  # With fewer, the memory format of a block could be ambiguous.


class _Cut(NamedTuple):
    blocks: int
    stride: int
    dim: int


def run(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Returns the result of a call whose first operand is large, or None to run it whole."""
    thread, first = current_thread(), args[0]
    if first.dtype not in _DTYPES or thread.function_modes or thread.autocast:
        return None
    bound = op.signature.bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = bound.arguments
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    for x in tensors.values():
        is_recorded = thread.grad_enabled and x.requires_grad
        if is_recorded or x.dtype is not first.dtype or x.ndim != first.ndim or not x.is_cpu:
            return None
    if "reduction" in arguments and not _is_plain_loss(arguments, [*tensors.values()]):
        return None
    cut = _choose_cut([*tensors.values()], _free_dims(op, arguments, first.ndim))
    try:
        return _run_blocks(op, arguments, tensors, cut) if cut.blocks > 1 else None
    except (ArithmeticError, IndexError, RuntimeError, ValueError):
        return None  # The whole call raises again, and its message names the real shapes.


def _is_plain_loss(arguments: dict[str, Any], tensors: list[Tensor]) -> bool:
    """Returns whether the loss follows from those of its blocks, with no rounding but the last."""
    return (
        tensors[0].dtype in _HALVES
        and all(arguments.get(name) is None for name in ("weight", "size_average", "reduce"))
        and all(x.shape == tensors[0].shape for x in tensors)
    )


def _free_dims(op: Op, arguments: dict[str, Any], ndim: int) -> int:
    """Returns how many leading dims the op treats independently."""
    if op.rows < 0:
        return -op.rows
    dims = arguments.get("dim", ndim)
    dims = [dims] if isinstance(dims, int) else dims or [0]
    return min(ndim - op.rows, *(dim + ndim if dim < 0 else dim for dim in dims))


def _choose_cut(tensors: list[Tensor], free_dims: int) -> _Cut:
    """Chooses the outermost of the dims that give the most blocks. It never cuts the innermost."""
    first, best = tensors[0], _Cut(1, 0, 0)
    for dim, size in enumerate(first.shape[: max(free_dims, 0)]):
        blocks = min(first.numel() // _BLOCK_ELEMENTS, size // _FEWEST_ROWS)
        if dim == 0 and first.is_contiguous():
            blocks = min(first.numel() // _BLOCK_ELEMENTS, size)
        elif first.stride(dim) == 1:
            continue
        if all(x.shape[dim] == size for x in tensors):
            best = max(best, _Cut(blocks, first.stride(dim), dim))
    return best


def _run_blocks(op: Op, arguments: dict[str, Any], tensors: dict[str, Tensor], cut: _Cut) -> Tensor:
    first = next(iter(tensors.values()))
    size, reduction = first.shape[cut.dim], arguments.get("reduction")
    is_mean = reduction == "mean" or (reduction == "batchmean" and cut.dim == 0)
    result: Any = None
    for block in range(cut.blocks):
        start = size * block // cut.blocks
        rows = cut.dim, start, size * (block + 1) // cut.blocks - start
        operands = {name: x.narrow(*rows) for name, x in tensors.items()}
        if op.in_float32:
            operands = {name: widened(x) for name, x in operands.items()}
        part = op.body(**arguments | operands)
        if not part.ndim:
            term = part.double() * (rows[2] / size if is_mean else 1)
            result = term if result is None else result + term
            continue
        if result is None:
            dtype = first.dtype if first.dtype in _HALVES else part.dtype
            shape, order = (
                replace_dim(part.shape, cut.dim, size),
                stride_order(part.shape, [part._desc]),
            )
            result = uninitialised(dense(shape, dtype, part.device, order))
        result.narrow(*rows).copy_(part)
    whole: Tensor = result if result.ndim else result.to(first.dtype)
    return whole
