"""The layer that mixes the groups of a grouped convolution."""

from __future__ import annotations

from refflow.core.tensor import Tensor
from refflow.nn import functional
from refflow.nn.modules.module import Module


class ChannelShuffle(Module):
    """Interleaves the groups of channels."""

    _shown = ("groups",)

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return functional.channel_shuffle(input, self.groups)
