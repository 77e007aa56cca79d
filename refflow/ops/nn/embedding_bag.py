"""The sum, the mean or the maximum of each of several bags of embeddings."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, decomposition, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array
from refflow.ops.nn.embedding import embedding, embedding_renorm_, padding_row
from refflow.ops.nn.images import append_zero_slice, positions
from refflow.ops.reductions.histograms import occurrences
from refflow.ops.rules.blocks import cat_pieces, narrow_to_piece, pieces
from refflow.ops.rules.kernels import widened_for
from refflow.ops.rules.operands import INTEGERS, same_dtype, widened
from refflow.ops.rules.result_meta import contiguous_like, dense_like

_MODES = ("sum", "mean", "max")


@op("nn.functional.embedding_bag")
def functional_embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Looks up bags of embeddings, and reduces each with "sum", "mean" or "max".

    A bag is a row of a 2-d `input`, or the part of a 1-d one between neighbouring `offsets`. With
    `include_last_offset`, the last offset only ends a bag. Indices equal to `padding_idx` are left
    out, and an empty bag gives zeros.
    """
    _check_bags(input, weight, mode, per_sample_weights)
    if mode == "max" and (scale_grad_by_freq or sparse):
        raise ValueError("mode 'max' takes neither scale_grad_by_freq nor sparse")
    starts, has_end = _offsets(input, offsets), include_last_offset and input.ndim == 1
    if max_norm is not None:
        embedding_renorm_(weight.detach(), input, max_norm, norm_type)
    scales = None if per_sample_weights is None else per_sample_weights.flatten()
    options = scale_grad_by_freq, _MODES.index(mode), sparse, scales, has_end, padding_idx
    return embedding_bag(weight, input.flatten(), starts, *options)[0]


@op()
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Reduces bags of a 1-d `indices`, with `mode` 0 for the sum, 1 the mean and 2 the maximum.

    It returns the result, the bag of each index, the size of each bag, and for the maximum the row
    of `weight` that each element came from. For the other modes the sizes are returned twice.
    """
    if mode not in range(len(_MODES)) or indices.ndim != 1 or offsets.ndim != 1:
        raise RuntimeError(
            "needs a mode of 0, 1 or 2 and vectors of indices and offsets, "
            f"not mode {mode} and shapes {tuple(indices.shape)} and {tuple(offsets.shape)}"
        )
    _check_bags(indices, weight, _MODES[mode], per_sample_weights)
    if indices.dtype.category not in INTEGERS or offsets.dtype.category not in INTEGERS:
        raise RuntimeError(
            "indices and offsets must be integers, "
            f"not {indices.dtype.name} and {offsets.dtype.name}"
        )
    if (total := offsets.numel() - include_last_offset) < 0:
        raise RuntimeError("include_last_offset needs at least one offset")
    indices, padding = indices.long(), padding_row(weight, padding_idx, RuntimeError)
    bags = _bag_of(
        dense_like(indices), indices, offsets, rows=len(weight), padding=padding, total=total
    )
    sizes = occurrences(bags, total + 1)[:total]

    if _MODES[mode] != "max" and not (sparse or scale_grad_by_freq):
        scales = None if per_sample_weights is None else widened(per_sample_weights)
        sums = _bag_sum(widened_for(_bag_sum, weight), indices, bags, scales, rows=total + 1)[
            :total
        ]
        result = sums / sizes.clamp(min=1).unsqueeze(1) if _MODES[mode] == "mean" else sums
        return result.to(weight.dtype, copy=True), bags, sizes.clone(), sizes.clone()

    def rows_in(table: Tensor, columns: slice) -> Tensor:
        piece = narrow_to_piece(table, 1, columns)
        rows = widened(embedding(piece, indices, -1, scale_grad_by_freq, sparse))
        return rows if per_sample_weights is None else rows * per_sample_weights.unsqueeze(1)

    def summed(columns: slice) -> Tensor:
        rows = rows_in(weight, columns)
        return rows.new_zeros(total + 1, rows.shape[1]).index_add(0, bags, rows)[:total]

    def sources_of_maxima(columns: slice) -> Tensor:
        rows = rows_in(weight.detach(), columns)
        meta = contiguous_like(bags, (total + 1, rows.shape[1]))
        winners = _bag_argmax(meta, rows, bags, total=total + 1)[:total]
        return append_zero_slice(indices, 0)[winners]

    width = weight.shape[1]
    room = (weight.numel() + len(indices) + total * width) // 8
    columns = [slice(0, width)] if sparse else pieces(weight, width, len(indices) * width, room)
    if _MODES[mode] == "max":
        sources = cat_pieces([*map(sources_of_maxima, columns)], 1)
        table = weight if len(weight) else append_zero_slice(weight, 0)
        maxima = table.gather(0, sources).where(sizes.unsqueeze(1) > 0, 0)
        return maxima, bags, sizes.clone(), sources
    result = cat_pieces([*map(summed, columns)], 1)
    if _MODES[mode] == "mean":
        result = result / sizes.clamp(min=1).unsqueeze(1)
    return result.to(weight.dtype, copy=True), bags, sizes.clone(), sizes.clone()


def _scales_gradient(grad: Tensor, table: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    return (grad.index_select(0, targets) * table.index_select(0, sources)).sum(1)


def _table_gradient(
    grad: Tensor, sources: Tensor, targets: Tensor, scales: Tensor | None, table_meta: TensorMeta
) -> Tensor:
    total: Tensor = _bag_sum(grad, targets, sources, scales, rows=table_meta.shape[0])
    return total


@decomposition(
    lambda table, *_, rows: contiguous_like(
        table, (rows, table.shape[1]), dtypes.accumulator(table.dtype)
    ),
    table=_table_gradient,
    scales=_scales_gradient,
)
def _bag_sum(
    table: Tensor, sources: Tensor, targets: Tensor, scales: Tensor | None, *, rows: int
) -> Tensor:
    """Adds each `scales[i] · table[sources[i]]` to row `targets[i]` of a matrix of zeros."""

    def of_columns(columns: slice) -> Tensor:
        terms = widened(narrow_to_piece(table, 1, columns).index_select(0, sources))
        terms = terms if scales is None else terms * scales.unsqueeze(1)
        return terms.new_zeros(rows, terms.shape[1]).index_add(0, targets, terms)

    width = table.shape[1]
    room = table.numel() + len(sources) + rows * width
    return cat_pieces([*map(of_columns, pieces(table, width, len(sources) * width, room))], 1)


def _check_bags(input: Tensor, weight: Tensor, mode: str, scales: Tensor | None) -> None:
    if weight.ndim != 2:
        raise ValueError(f"weight must be a matrix, not of shape {tuple(weight.shape)}")
    if mode not in _MODES:
        raise ValueError(f"mode must be 'sum', 'mean' or 'max', not {mode!r}")
    if scales is not None and scales.shape != input.shape:
        raise ValueError(
            f"per_sample_weights must have the shape {tuple(input.shape)} of input, "
            f"not {tuple(scales.shape)}"
        )
    if scales is not None and mode != "sum":
        raise NotImplementedError(f"per_sample_weights needs mode 'sum', not {mode!r}")
    if not weight.is_floating_point():
        raise RuntimeError(f"weight must hold floats, not {weight.dtype.name}")
    same_dtype(weight=weight, per_sample_weights=scales)


def _offsets(input: Tensor, offsets: Tensor | None) -> Tensor:
    """Returns where each bag starts in the flattened `input`."""
    if input.ndim == 2 and offsets is None:
        return positions(input.shape[0], input) * input.shape[1]
    if input.ndim != 1 or offsets is None or offsets.ndim != 1:
        shown = None if offsets is None else tuple(offsets.shape)
        raise ValueError(
            "input must be a matrix without offsets, or a vector with a vector of them, "
            f"but the shapes are {tuple(input.shape)} and {shown}"
        )
    return offsets


@primitive(Rounding.EXACT)
def _bag_of(indices: Array, offsets: Array, *, rows: int, padding: int, total: int) -> Array:
    """Returns the bag of each index.

    Those in no bag go into bag `total`, which is dropped later.
    """
    length, outside = len(indices), indices[(indices < 0) | (indices >= rows)]
    if outside.size:
        raise RuntimeError(f"index {outside[0]} is out of range for {rows} rows")
    if offsets[:1].any() or (np.diff(offsets.astype(np.int64), append=length) < 0).any():
        raise RuntimeError(f"offsets must rise from 0 to at most {length}, but are {offsets}")
    bags = np.searchsorted(offsets[1:], np.arange(length), side="right")
    return np.where(indices == padding, total, bags)


@primitive(Rounding.EXACT)
def _bag_argmax(rows: Array, bags: Array, *, total: int) -> Array:
    """Returns the first row with the largest value, for each bag and column.

    An empty bag gets one past the last row.
    """
    peaks = np.full((total, rows.shape[1]), -np.inf)
    np.maximum.at(peaks, bags, rows)
    wins = (rows == peaks[bags]) | (rows != rows)
    winners = np.full(peaks.shape, len(rows))
    np.minimum.at(winners, bags, np.where(wins, np.arange(len(rows))[:, None], len(rows)))
    return winners
