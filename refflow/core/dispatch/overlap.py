"""Checks whether a tensor can be written to, given the memory that it shares with the operands."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from refflow.core.state import thread

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor


def check_writable(target: Tensor) -> None:
    if target._storage.read_only:
        raise RuntimeError("cannot write to a read-only tensor, such as one over a read-only array")
    if target._counter.is_inference and not thread.inference:
        raise RuntimeError(
            "an inference tensor cannot be updated in place outside inference mode; clone it first"
        )


def check_destination(target: Tensor, operands: Sequence[Tensor]) -> None:
    """Raises if several elements of `target` share memory, unless every operand is 0-d."""
    meta = target._desc
    if not meta.is_contiguous and meta.is_expanded and any([x._desc.ndim for x in operands]):
        raise RuntimeError(
            f"the tensor written to has strides {meta.strides}: several of its elements refer "
            "to a single memory location. Clone it first."
        )


def without_overlap(
    target: Tensor, operands: Sequence[Tensor], elementwise: bool, writes_part: bool
) -> list[Tensor]:
    """Returns the operands, with a copy of each one that the kernel would overwrite too early.

    An operand with exactly the elements of `target` needs no copy if the kernel is `elementwise`,
    or if it is the first operand of a kernel that `writes_part`. A partial overlap raises an error
    if both tensors are dense.
    """
    kept = []
    for position, x in enumerate(operands):
        is_same = _same_elements(x, target)
        if not spans_overlap(x, target) or (
            is_same and (elementwise or (writes_part and not position))
        ):
            kept.append(x)
        elif x._desc.is_dense and target._desc.is_dense and not is_same:
            raise RuntimeError(
                "an input and the tensor written to overlap: some of their elements refer to "
                "a single memory location. Clone the input first."
            )
        else:
            kept.append(x._snapshot())
    return kept


def spans_overlap(a: Tensor, b: Tensor) -> bool:
    start = max(a._offset, b._offset)
    end = min(a._offset + a._desc.nbytes, b._offset + b._desc.nbytes)
    return a._storage is b._storage and start < end


def _same_elements(a: Tensor, b: Tensor) -> bool:
    x, y = a._desc, b._desc
    if (a._offset, x.shape, x.itemsize) != (b._offset, y.shape, y.itemsize):
        return False
    return all([n == 1 or s == t for n, s, t in zip(x.shape, x.strides, y.strides, strict=True)])
