"""What a graph's passes make of several primitives. No op calls these.

Each is a formula that says what its kernels must compute, and that runs where they decline.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from refflow.core.dispatch.primitive import Decomposition, Primitive, decomposition
from refflow.core.tensor import Tensor
from refflow.core.tensor.dtypes import dtype
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.ops.creation.from_data import tensor
from refflow.ops.nn.convolution import conv2d
from refflow.ops.rules.operands import widened
from refflow.ops.rules.result_meta import dense_like
from refflow.ops.rules.windows import Window
from refflow.ops.shape.broadcasting import broadcast_tensors


class Link(NamedTuple):
    """A pointwise primitive within a fusion."""

    primitive: Primitive
    dtype: dtype  # The dtype of its result.
    slots: tuple[int, ...]  # The slots of its operands.
    attributes: tuple[tuple[str, Any], ...] = ()

    def apply(self, like: TensorMeta, slots: Sequence[Tensor]) -> Tensor:
        operands, attributes = [slots[at] for at in self.slots], dict(self.attributes)
        if isinstance(self.primitive, Decomposition):
            result: Tensor = self.primitive(*operands, **attributes)
            return result
        return self.primitive(dense(like.shape, self.dtype, like.device), *operands, **attributes)

    def __repr__(self) -> str:
        arguments = [*(f"${at}" for at in self.slots), *(f"{x}={y}" for x, y in self.attributes)]
        return f"{self.primitive.name}({', '.join(arguments)})"


class Number(NamedTuple):
    value: float
    dtype: dtype

    def __repr__(self) -> str:
        return repr(self.value)


def _graph_only_meta(*operands: object, **attributes: object) -> NoReturn:
    raise TypeError("only a graph calls this primitive, and it states the result's layout")


@decomposition(_graph_only_meta)
def _chain(arrays: list[Tensor], *, numbers: tuple[Number, ...], links: tuple[Link, ...]) -> Tensor:
    """Runs the links in order. The slots are the arrays, the numbers and each link's result."""
    like = broadcast_tensors(*arrays)[0]._desc
    slots = [*arrays, *(tensor(x.value, dtype=x.dtype, device=like.device) for x in numbers)]
    for link in links:
        slots.append(link.apply(like, slots))
    return slots[-1]


@decomposition(lambda x, *_, **__: dense_like(x))
def _pointwise_batch_norm(
    x: Tensor, mean: Tensor, var: Tensor, weight: Tensor, bias: Tensor, *, eps: float
) -> Tensor:
    """Batch norm as a pointwise primitive, whose vectors broadcast along the channels."""
    return ((widened(x) - mean) * (var + eps).rsqrt() * weight + bias).to(x.dtype)


@decomposition(_graph_only_meta)
def _layer(
    x: Tensor,
    panels: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    *,
    window: Window,
    filters: int,
    numbers: tuple[Number, ...],
    activation: Link | None,
) -> Tensor:
    """Runs a convolution and its epilogue. `panels` is (panel, height, width, channel, filter)."""
    weight = panels.permute(0, 4, 3, 1, 2).flatten(0, 1)[:filters]
    y = conv2d(x, weight, bias, window.stride, window.padding, window.dilation)
    y = y if residual is None else y + residual
    return _chain.body([y], numbers=numbers, links=(activation,)) if activation else y
