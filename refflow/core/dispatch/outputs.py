"""Writes an op's result to an existing tensor, for the in-place and `out=` forms.

A body with an `out` parameter passes the destination to its last primitive, which writes there
directly if the destination has the right shape and dtype. Otherwise the result is copied.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from enum import IntFlag
from typing import Any

from refflow.core.autograd import view_history
from refflow.core.autograd.nodes import ZeroDerivative
from refflow.core.dispatch.overlap import spans_overlap
from refflow.core.dispatch.primitive import copy, uninitialised
from refflow.core.state import thread
from refflow.core.tensor.dtypes import uint8
from refflow.core.tensor.metadata import dense
from refflow.core.tensor.promotion import can_cast
from refflow.core.tensor.tensor import Tensor, wrap

Form = Callable[..., Any]


class Out(IntFlag):
    """The requirements that an op places on its `out=` argument."""

    CASTS = 1  # The result is cast to the dtype of `out`, but never to a lower category.
    EXACT = 2  # `out` must have the result's dtype.
    DISJOINT = 4  # `out` must not overlap any input.
    FLAT = 8  # An `out` with the right number of elements is filled in order and keeps its shape.
    ANY = 16  # `out` may have any dtype, because every dtype can hold the result's values.


def assign(target: Tensor, result: Tensor) -> Tensor:
    """Finishes an in-place op by copying its result to `target`."""
    if result.shape != target.shape:
        raise RuntimeError(
            f"the result has shape {tuple(result.shape)}, but the tensor written to has shape "
            f"{tuple(target.shape)}"
        )
    _check_kind(result, target)
    return copy(target, result)


def record_zero_gradient(target: Tensor, other: Any) -> None:
    """Records that the result of an in-place comparison has a zero gradient for `other`."""
    is_recording = thread.grad_enabled and target.dtype.is_inexact
    if is_recording and isinstance(other, Tensor) and other._current_edge():
        view_history.check_recordable(target)
        node = ZeroDerivative((None, other._current_edge()), [other._desc])
        view_history.rebase(target, (node, 0), is_operand=False)
        # A new version makes the view refresh its node.
        target._counter.version += target._base is not None


def _check_kind(result: Tensor, target: Tensor) -> None:
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a {result.dtype.name} result cannot be cast to {target.dtype.name}")
    if result.device is not target.device and (result.ndim or result.device.type != "cpu"):
        raise RuntimeError(f"the result is on {result.device}, not on {target.device}")


def check_out(rules: Out, targets: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Runs the checks on `out=` that do not need the op's result."""
    if thread.grad_enabled and any(x.requires_grad for x in (*targets, *inputs)):
        raise RuntimeError("out= does not support autograd, but an argument requires grad")
    for target in targets if Out.DISJOINT in rules else ():
        if target._desc.is_dense and any(
            x._desc.is_dense and spans_overlap(x, target) for x in inputs
        ):
            raise RuntimeError(
                "out overlaps an input: some of their elements refer to a single memory "
                "location. Clone the input first."
            )


def fill_out(rules: Out, out: Any, returned: Any) -> Any:
    """Copies an op's results to `out`, which is resized if necessary, and returns `out`."""
    several = isinstance(returned, tuple)
    results, targets = (returned, out) if several else ([returned], [out])
    if not (
        isinstance(targets, tuple | list)
        and len(targets) == len(results)
        and all(isinstance(target, Tensor) for target in targets)
    ):
        wanted = f"a tuple of {len(results)} tensors" if several else "a tensor"
        raise TypeError(f"out must be {wanted}, not {type(out).__name__}")
    pairs = list(zip(results, targets, strict=True))
    if Out.ANY in rules:
        pairs = [(result.to(target.dtype), target) for result, target in pairs]
    for result, target in pairs:  # Check every destination before writing to any.
        _check_kind(result, target)
        if Out.EXACT in rules and result.dtype is not target.dtype:
            raise RuntimeError(
                f"out must have the result's dtype {result.dtype.name}, not {target.dtype.name}"
            )
    for result, target in pairs:
        if Out.FLAT in rules and target.numel() == result.numel() > 0:
            result = result.view(target.shape)
        if target.shape != result.shape:
            _resize(target, result)
        copy(target, result)
    return getattr(returned, "_make", tuple)(targets) if several else out


def _resize(target: Tensor, result: Tensor) -> None:
    meta = result._desc.replace(dtype=target.dtype, device=target.device, conj=False, neg=False)
    reserve(target, meta.nbytes)
    if target.numel():
        warnings.warn(
            f"out was resized from {tuple(target.shape)} to {tuple(result.shape)}", stacklevel=3
        )
    target._desc = meta


def reserve(tensor: Tensor, nbytes: int) -> None:
    """Grows the storage if necessary, so that it holds `nbytes` from the tensor's offset onward."""
    storage, needed = tensor._storage, tensor._offset + nbytes
    if not nbytes or needed <= storage.nbytes:
        return
    if storage.nbytes and (storage.loans or (storage.remote and storage.remote.is_lent)):
        raise RuntimeError(
            f"the storage cannot grow from {storage.nbytes} to {needed} bytes, because NumPy, "
            "another library or another process shares it. Clone the tensor first."
        )
    larger = uninitialised(dense([needed], uint8, tensor.device))
    if storage.nbytes:
        old = dense([storage.nbytes], uint8, tensor.device)
        wrap(larger._storage, 0, old).copy_(wrap(storage, 0, old))
    storage.adopt(larger._storage)


def reshape_in_place(target: Tensor, view: Tensor) -> Tensor:
    """Gives a tensor the shape and strides of one of its views, as `t_` does."""
    recorded = thread.grad_enabled and target.requires_grad
    if recorded:
        view_history.check_recordable(target)
    target._desc, target._offset = view._desc, view._offset
    target._counter.version += 1
    if recorded:  # The gradient passes through the earlier node, and so through its hooks.
        target._attach(view._edge)
        target._edge_version = target._counter.version
    return target
