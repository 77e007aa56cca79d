"""The ops behind `torchvision.ops`, which pass their arguments on to `refflow.vision`."""

from __future__ import annotations

from typing import Any

from refflow import vision
from refflow.compat.supplied.operators import Kernel
from refflow.core.tensor import Tensor


def _roi_align(x: Tensor, rois: Tensor, scale: float, height: int, width: int, *rest: Any) -> Any:
    return vision.roi_align(x, rois, (height, width), scale, *rest)


def _roi_pool(x: Tensor, rois: Tensor, scale: float, height: int, width: int) -> Any:
    return vision.roi_pool(x, rois, (height, width), scale, return_indices=True)


def _deform_conv2d(
    x: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *numbers: int
) -> Tensor:
    """The numbers are three pairs, two counts of groups that the shapes imply, and a flag."""
    stride, padding, dilation, uses_mask = numbers[0:2], numbers[2:4], numbers[4:6], numbers[8]
    return vision.deform_conv2d(
        x, offset, weight, bias, stride, padding, dilation, mask if uses_mask else None
    )


OPS: dict[str, Kernel] = {
    "torchvision::_cuda_version": lambda: -1,
    "torchvision::deform_conv2d": _deform_conv2d,
    "torchvision::nms": vision.nms,
    "torchvision::roi_align": _roi_align,
    "torchvision::roi_pool": _roi_pool,
}
