"""Workloads large enough to fill a GPU, in float32 and bfloat16. They race only on one."""

from collections.abc import Callable
from functools import partial
from typing import Any

from racing.framework import torch
from racing.groups.models import RESNET_TRAINING, resnet50_training
from racing.groups.ops import ACCUMULATED, functional
from racing.kit import Kit
from racing.workload import Group, Trial

group = Group("gpu")

ROWS, IMAGES, HEADS = (8192, 2048), (128, 64, 56, 56), (8, 12, 1024, 64)
BFLOAT16 = 1e-2  # a little over two roundings to 8 bits


def in_both_dtypes(
    name: str, function: Callable[..., Any], *shapes: tuple[int, ...], tolerance: float = 1e-5
) -> None:
    def build(kit: Kit, dtype: str) -> Trial:
        operands = (kit.normal(*shape).to(getattr(torch, dtype)) for shape in shapes)
        return Trial(partial(function, *operands))

    for dtype, allowed in (("float32", tolerance), ("bfloat16", BFLOAT16)):
        group.add(f"{name}_{dtype}", tolerance=allowed, quick=True)(partial(build, dtype=dtype))


group.add("resnet50_train_b128", **RESNET_TRAINING, quick=True)(
    partial(resnet50_training, batch=128)
)
in_both_dtypes("matmul_4096", lambda x, y: x @ y, (4096, 4096), (4096, 4096))
in_both_dtypes(
    "conv3x3", functional("conv2d", padding=1), IMAGES, (64, 64, 3, 3), tolerance=ACCUMULATED
)
in_both_dtypes(
    "attention", functional("scaled_dot_product_attention", is_causal=True), *[HEADS] * 3
)
in_both_dtypes("add_broadcast", lambda x, y: x + y, IMAGES, (64, 1, 1))
in_both_dtypes("softmax", lambda x: x.softmax(-1), ROWS)
in_both_dtypes("layer_norm", functional("layer_norm", normalized_shape=ROWS[1:]), ROWS)
