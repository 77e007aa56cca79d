"""Workloads large enough to fill a GPU, in float32 and bfloat16. They race only on one."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from racing import steps
from racing.framework import torch
from racing.groups.models import RESNET_TRAINING
from racing.groups.ops import ACCUMULATED, functional
from racing.kit import Kit
from racing.nets import large, vision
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


class InBfloat16(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Any) -> Any:
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.model(x).float()


def training(name: str, make_model: Callable[[], Any], make_batch: Callable[[Kit], Any]) -> None:
    """Adds a step, eager and compiled, in float32 and under autocast. PyTorch's is always eager."""

    def build(kit: Kit, is_mixed: bool, is_compiled: bool) -> Trial:
        model = InBfloat16(make_model()) if is_mixed else make_model()
        optimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
        trial = steps.training(kit, model, optimizer, partial(make_batch, kit), graph=is_compiled)
        # Rounding to 8 bits changes a deep model's updates too much to compare more than losses.
        return replace(trial, state=dict) if is_mixed else trial

    for dtype, rules in ("float32", RESNET_TRAINING), ("bfloat16", {"tolerance": 3 * BFLOAT16}):
        for suffix, calls in ("", 2), ("_compiled", 4):
            group.add(f"{name}_{dtype}{suffix}", **rules, checked_calls=calls, quick=True)(
                partial(build, is_mixed=dtype == "bfloat16", is_compiled=bool(suffix))
            )


def images(kit: Kit, batch: int) -> tuple[Any, Any]:
    return kit.normal(batch, 3, 224, 224), kit.integers(1000, batch)


def text(kit: Kit) -> tuple[Any, Any]:
    return kit.integers(large.Gpt2.WORDS, 8, 1024), kit.integers(large.Gpt2.WORDS, 8 * 1024)


for size in (1, 16, 128):
    training(f"resnet50_train_b{size}", vision.resnet50, partial(images, batch=size))
training("gpt2_train", partial(large.Gpt2, dropout=0), text)  # The two sides' masks would differ.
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
