"""The autograd node of the sparse ops that are not composites.

The gradient of a sparse tensor has the tensor's shape. It may be dense, or sparse with any pattern.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from refflow.core.autograd.nodes import Node, backward_name, unbroadcast
from refflow.core.autograd.saved import Saved, save, save_unpacked
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor

Result = TypeVar("Result", bound=Tensor)


class SparseNode(Node):
    """Calls `rule(grad, *saved)` for each input, and gives the result that input's layout."""

    takes_sparse = True

    def __init__(self, op: str, rules: Sequence[tuple[Tensor, Any]], saves: Sequence[Tensor]):
        super().__init__(tuple([x._current_edge() for x, _ in rules]))
        self.op = op
        self.rules = [(rule, x._desc, x.layout) for x, rule in rules]
        self.saved: list[Saved] | None = [_save(x) for x in saves]

    def name(self) -> str:
        return backward_name(self.op)

    def release(self) -> None:
        self.saved = None if self.saved else self.saved

    @property
    def is_released(self) -> bool:
        return self.saved is None

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        if self.saved is None:
            raise self.released()
        saved = [each.unpack(self) for each in self.saved]
        found: list[Tensor | None] = []
        for (rule, meta, layout), is_needed in zip(self.rules, needed, strict=True):
            grad = unbroadcast(rule(grads[0], *saved), meta) if is_needed else None
            if grad is not None and grad._is_sparse_layout and grad.layout is not layout:
                grad = (
                    grad.to_dense() if layout is layout.strided else grad.to_sparse(layout=layout)
                )
            found.append(grad)
        return found


def _save(x: Tensor) -> Saved:
    if not x._is_sparse_layout:
        return save(x)
    alias = x._alias()
    alias._edge = x._current_edge()
    return save_unpacked(alias, as_it_is=True)


def recorded(
    result: Result,
    op: str,
    *rules: tuple[Tensor, Callable[..., Tensor]],
    saves: Sequence[Tensor] = (),
) -> Result:
    """Gives a new result its history. Each rule is an input and the function for its gradient."""
    if any([x.requires_grad for x, _ in rules]) and is_grad_enabled() and result.dtype.is_inexact:
        result._base, result._edge = None, (SparseNode(op, rules, saves), 0)
    return result


def unchanged(grad: Tensor) -> Tensor:
    return grad
