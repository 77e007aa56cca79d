"""A custom `Function` on global tensors: its `backward` is given those too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.autograd.function import Function, FunctionCtx
from refflow.core.tensor import Tensor
from refflow.distributed.sharding.spreads import Piece, Spread
from refflow.distributed.sharding.tensor import (
    GlobalTensor,
    dress,
    global_from,
    gradient_from,
    on_pieces,
    on_wholes,
    piece_of_gradient,
)


def _spreads(values: Sequence[Any]) -> list[Spread | None]:
    return [x._spread if isinstance(x, GlobalTensor) else None for x in values]


class GlobalCtx(FunctionCtx):
    def __init__(self, function: type[Function], args: Sequence[Any]) -> None:
        for x in args:
            if isinstance(x, GlobalTensor):
                x._catch_up()
        super().__init__(function, args)
        self._of_args = _spreads(args)

    def _record(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        self._of_results, self._of_saved = _spreads(results), _spreads(self._to_save)
        with on_pieces():
            pairs = zip(super()._record(args, results), self._of_results, strict=True)
        return [dress(x, spread) if spread else x for x, spread in pairs]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        pairs = zip(super().saved_tensors, self._of_saved, strict=True)
        return tuple(
            global_from(Piece(x, spread), x) if spread and x.is_local else x for x, spread in pairs
        )

    def _differentiate(self, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
        pairs = zip(grads, self._of_results, strict=True)
        given = [gradient_from(x, spread) if spread and x is not None else x for x, spread in pairs]
        with on_wholes():
            found = list(super()._differentiate(given))
            for at, (x, spread) in enumerate(zip(found, self._of_args, strict=False)):
                if spread and isinstance(x, Tensor) and self.needs_input_grad[at]:
                    found[at] = piece_of_gradient(x.sum_to_size(spread.layout.shape), spread)
        return tuple(found)
