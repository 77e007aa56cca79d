"""Batches of sequences of different lengths, either padded to the longest or packed."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from refflow.core.dispatch.function_modes import exportable
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.tensor import from_array
from refflow.ops.nn.images import table
from refflow.ops.nn.rnn import packed_places, packed_sizes
from refflow.ops.shape.joining import cat

__all__ = [
    "PackedSequence",
    "invert_permutation",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "unpack_sequence",
    "unpad_sequence",
]


class _Fields(NamedTuple):
    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None
    unsorted_indices: Tensor | None


class PackedSequence(_Fields):
    """Holds step 0 of every sequence, then step 1 of those that have one, and so on.

    Sequences are ordered from longest to shortest. `batch_sizes` counts the rows of each step, and
    stays on the host. `sorted_indices` gives each sequence's original position, or is None if they
    were sorted already.
    """

    def __new__(
        cls,
        data: Any,
        batch_sizes: Tensor | None = None,
        sorted_indices: Tensor | None = None,
        unsorted_indices: Tensor | None = None,
    ) -> Self:
        # Code that rebuilds arbitrary tuples passes the fields as one iterable.
        if batch_sizes is None:
            if isinstance(data, Tensor):
                raise AssertionError("a PackedSequence needs batch_sizes")
            return cls(*data)
        if not batch_sizes.is_cpu:
            raise ValueError(f"batch_sizes must be on the cpu, not on {batch_sizes.device}")
        if unsorted_indices is None:
            unsorted_indices = invert_permutation(sorted_indices)
        return super().__new__(cls, data, batch_sizes, sorted_indices, unsorted_indices)

    def _holding(self, data: Tensor) -> Self:
        if data is self.data:
            return self
        orders = (None if each is None else each.to(data.device) for each in self[2:])
        return type(self)(data, self.batch_sizes, *orders)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """Converts the data as `Tensor.to` does. The indices follow it to its device."""
        return self._holding(self.data.to(*args, **kwargs))

    def cuda(self, *args: Any, **kwargs: Any) -> Self:
        return self._holding(self.data.cuda(*args, **kwargs))

    def cpu(self, *args: Any, **kwargs: Any) -> Self:
        return self._holding(self.data.cpu(*args, **kwargs))

    def pin_memory(self) -> Self:
        return self._holding(self.data.pin_memory())

    def is_pinned(self) -> bool:
        return self.data.is_pinned()

    @property
    def is_cuda(self) -> bool:
        return self.data.is_cuda

    def double(self) -> Self:
        return self.to(dtypes.float64)

    def float(self) -> Self:
        return self.to(dtypes.float32)

    def half(self) -> Self:
        return self.to(dtypes.float16)

    def long(self) -> Self:
        return self.to(dtypes.int64)

    def int(self) -> Self:
        return self.to(dtypes.int32)

    def short(self) -> Self:
        return self.to(dtypes.int16)

    def char(self) -> Self:
        return self.to(dtypes.int8)

    def byte(self) -> Self:
        return self.to(dtypes.uint8)


def invert_permutation(permutation: Tensor | None) -> Tensor | None:
    return None if permutation is None else permutation.argsort()


@exportable
def pack_padded_sequence(
    input: Tensor,
    lengths: Tensor | Sequence[int],
    batch_first: bool = False,
    enforce_sorted: bool = True,
) -> PackedSequence:
    """Packs a padded (time, batch, ...) tensor. With `enforce_sorted`, lengths must decrease."""
    x = input.transpose(0, 1) if batch_first else input
    counts = np.array(lengths.tolist() if isinstance(lengths, Tensor) else lengths, np.int64)
    if x.ndim < 2 or not x.numel() or counts.shape != x.shape[1:2]:
        raise RuntimeError(
            f"input must not be empty, and needs one length for each sequence, but it has shape "
            f"{tuple(input.shape)} and lengths is {counts.tolist()}"
        )
    if counts.min() < 1 or counts.max() > x.shape[0]:
        raise RuntimeError(
            f"each length must be above 0 and at most {x.shape[0]}, not {counts.tolist()}"
        )
    if enforce_sorted and (np.diff(counts) > 0).any():
        raise RuntimeError(
            f"lengths {counts.tolist()} must be sorted, longest first, unless enforce_sorted=False"
        )
    order = np.argsort(-counts, kind="stable")
    sizes = (np.arange(counts.max())[:, None] < counts).sum(1)
    time, rank = packed_places(sizes)
    data = x.flatten(0, 1).index_select(0, table(time * len(counts) + order[rank], x))
    return PackedSequence(data, from_array(sizes), None if enforce_sorted else table(order, x))


@exportable
def pad_packed_sequence(
    sequence: PackedSequence,
    batch_first: bool = False,
    padding_value: float = 0.0,
    total_length: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns the padded batch and its lengths, in the order from before it was packed."""
    data, batch_sizes, _, order = sequence
    sizes = packed_sizes(data, batch_sizes)
    steps, batch = len(sizes) if total_length is None else total_length, int(sizes[0])
    if steps < len(sizes):
        raise ValueError(
            f"total_length is {steps}, but the longest sequence has {len(sizes)} steps"
        )
    time, rank = packed_places(sizes)
    padded = data.new_full((steps * batch, *data.shape[1:]), padding_value)
    places, lengths = table(time * batch + rank, data), from_array(np.bincount(rank))
    padded = padded.index_copy(0, places, data).unflatten(0, (steps, batch))
    padded = padded.transpose(0, 1) if batch_first else padded
    if order is None:
        return padded, lengths
    return padded.index_select(0 if batch_first else 1, order), lengths[order.cpu()]


def pad_sequence(
    sequences: Iterable[Tensor],
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    """Pads and stacks tensors that differ only in dim 0. The result has the first one's dtype."""
    if not isinstance(sequences, Iterable):
        raise RuntimeError(f"sequences must be iterable, not {type(sequences).__name__}")
    parts = list(sequences)
    if not parts:
        raise RuntimeError("there are no sequences to pad")
    if padding_side not in ("left", "right"):
        raise RuntimeError(f"padding_side must be 'left' or 'right', not {padding_side!r}")
    lengths = np.array([part.size(0) for part in parts])[:, None]
    steps, batch, first = int(lengths.max()), len(parts), parts[0]
    times = np.arange(steps)
    sequence, time = np.nonzero((times if padding_side == "right" else times[::-1]) < lengths)
    places = sequence * steps + time if batch_first else time * batch + sequence
    padded = first.new_full((steps * batch, *first.shape[1:]), padding_value)
    padded = padded.index_copy(0, table(places, first), cat([part.to(first) for part in parts]))
    return padded.unflatten(0, (batch, steps) if batch_first else (steps, batch))


def unpad_sequence(
    padded_sequences: Tensor, lengths: Tensor, batch_first: bool = False
) -> list[Tensor]:
    """Returns a copy of each sequence, cut to its length."""
    parts = padded_sequences.unbind(0 if batch_first else 1)
    return [part[: int(length)].clone() for part, length in zip(parts, lengths, strict=True)]


def pack_sequence(sequences: Sequence[Tensor], enforce_sorted: bool = True) -> PackedSequence:
    lengths = [sequence.size(0) for sequence in sequences]
    return pack_padded_sequence(pad_sequence(sequences), lengths, enforce_sorted=enforce_sorted)


def unpack_sequence(packed_sequences: PackedSequence) -> list[Tensor]:
    return unpad_sequence(*pad_packed_sequence(packed_sequences))
