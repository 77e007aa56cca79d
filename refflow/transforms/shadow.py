"""Values that accompany a tensor under a transform: its batch of samples, or its tangent."""

from __future__ import annotations

from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta


class Shadow:
    """A tensor that mirrors the memory of another one, with or without a leading batch dim.

    Every view of the mirrored tensor has its counterpart at the same position in `values`. So
    views need no batching or forward rules, and a write through one is seen by all the others.
    """

    def __init__(self, values: Tensor, meta: TensorMeta, offset: int) -> None:
        self.values, self.meta, self.offset = values, meta, offset

    def is_whole(self, x: Tensor) -> bool:
        """Whether `x` is the mirrored tensor itself, and not some other view of its memory."""
        return x._offset == self.offset and x._desc.equals(self.meta)

    def counterpart(self, x: Tensor) -> Tensor:
        """Returns the view of `values` that corresponds to the view `x` of the mirrored tensor."""
        if self.is_whole(x):
            return self.values
        self.match_strides()
        batch = self.values.ndim - self.meta.ndim
        distances = [n * self.values.itemsize for n in self.values.stride()[:batch]]
        if any(n % x.itemsize for n in distances):
            raise RuntimeError(f"vmap(): the samples are not aligned for a view as {x.dtype.name}")
        steps = [n // x.itemsize for n in distances]
        meta = x._desc.replace((*self.values.shape[:batch], *x.shape), (*steps, *x.stride()))
        return self.values._window(meta, x._offset - self.offset if x.numel() else 0)

    def match_strides(self, always_copy: bool = False) -> None:
        """Copies `values` unless their elements lie in memory as those of the mirrored
        tensor do.
        """
        found, wanted = self.values._desc, self.meta
        batch = found.ndim - wanted.ndim
        steps = zip(wanted.shape, found.strides[batch:], wanted.strides, strict=True)
        is_alike = all(size == 1 or a == b for size, a, b in steps)
        if always_copy or not is_alike or (found.conj, found.neg) != (wanted.conj, wanted.neg):
            span = wanted.span.numel
            memory = self.values.new_empty(*found.shape[:batch], span)
            meta = wanted.replace(found.shape, (*[span] * batch, *wanted.strides))
            copied = memory._window(meta, 0)
            copied._forget_base()
            self.values = copied.copy_(self.values)
