"""What is counted of a step, by the same rules for both frameworks.

A launch moves each of its tensors once, and twice one that it both reads and writes. So whatever a
kernel reads again is taken to come from the cache. An index reads or writes only what it selects.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)  # by kernel
    nbytes: Counter[str] = field(default_factory=Counter)
    product_bytes: int = 0  # of matrix products, convolutions and attention
    op_bytes: int = 0  # if each of PyTorch's ops were a single pass
    flops_on_tensor_cores: int = 0
    other_flops: int = 0
    peak: int = 0
    reserved: int = 0
    waits: int = 0

    def add_launch(self, name: str, nbytes: int) -> None:
        self.launches[name] += 1
        self.nbytes[name] += nbytes

    def add_flops(self, flops: int, on_tensor_cores: bool) -> None:
        if on_tensor_cores:
            self.flops_on_tensor_cores += flops
        else:
            self.other_flops += flops


def bytes_of(tensors: Iterable[Any]) -> int:
    """Returns the bytes of the tensors' elements. One that is broadcast counts once."""
    return sum(
        x.element_size() * prod(n for n, step in zip(x.shape, x.stride(), strict=True) if step)
        for x in {id(x): x for x in tensors}.values()
    )
