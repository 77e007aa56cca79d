"""Non-maximum suppression, which drops the boxes that overlap a better one."""

from __future__ import annotations

import numpy as np

from refflow.core.dispatch.op import op
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.rules.operands import FLOATS, require, same_dtype, widened
from refflow.ops.rules.result_meta import contiguous_like


@op("vision.")
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Returns the indices of the boxes that no better box suppresses, by falling score.

    Each row of `boxes` is (x1, y1, x2, y2). A box that is kept suppresses every later one whose
    intersection over union with it exceeds `iou_threshold`. Of equal scores, the first is better.

    >>> boxes = refflow.tensor([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]])
    >>> refflow.vision.nms(boxes, refflow.tensor([0.7, 0.9, 0.8]), 0.5)
    tensor([1, 2])
    """
    if boxes.shape[1:] != (4,) or scores.shape != boxes.shape[:1]:
        raise RuntimeError(
            "boxes must have the shape (n, 4) and scores (n,), "
            f"not {tuple(boxes.shape)} and {tuple(scores.shape)}"
        )
    require(boxes.dtype, FLOATS, "boxes")
    same_dtype(boxes=boxes, scores=scores)
    order = scores.detach().argsort(descending=True, stable=True)
    ranked = widened(boxes.detach())[order]
    mask = contiguous_like(order, order.shape, dtypes.bool)
    return order[_unsuppressed(mask, ranked, threshold=float(iou_threshold))]


@primitive(Rounding.EXACT)
def _unsuppressed(boxes: Array, *, threshold: float) -> Array:
    """Marks which of the ranked boxes are kept. The overlap is computed in their own dtype."""
    starts, ends = boxes[:, :2], boxes[:, 2:]
    areas, is_kept = (ends - starts).prod(1), np.ones(len(boxes), bool)
    for i in range(len(boxes)):
        if is_kept[i]:
            later = slice(i + 1, None)
            sides = np.minimum(ends[i], ends[later]) - np.maximum(starts[i], starts[later])
            shared = np.maximum(sides, 0).prod(1)
            is_kept[later] &= ~(shared / (areas[i] + areas[later] - shared) > np.float64(threshold))
    return is_kept
