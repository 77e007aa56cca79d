"""Autograd for global tensors.

The engine passes gradients between local shards, which are plain tensors to it. These handlers
convert wherever a gradient crosses between the engine and the program.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from refflow.autograd.engine import check_seed, run_backward, run_grad
from refflow.autograd.function import Function, FunctionCtx, run_function
from refflow.core.primitive import copy
from refflow.core.tensor import Tensor
from refflow.distributed.sharding.handlers import handles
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
from refflow.ops.rules.layouts import like
from refflow.ops.rules.operands import constant

Gradients = list[Tensor | None]


@handles(run_backward)
def _backward(outputs: list[Tensor], gradients: Gradients, *options: Any) -> None:
    seeds = _local_seeds("backward", outputs, gradients)
    with on_pieces():
        run_backward(outputs, seeds, *options)


@handles(run_grad)
def _grad(
    outputs: list[Tensor], gradients: Gradients, inputs: list[Tensor], *options: Any
) -> Gradients:
    seeds = _local_seeds("grad", outputs, gradients)
    with on_pieces():
        found = run_grad(outputs, seeds, inputs, *options)
    return _as_global(found, _spreads(inputs))


def _local_seeds(caller: str, outputs: list[Tensor], gradients: Gradients) -> Gradients:
    """Checks each gradient against the whole of its output, and returns this rank's part of it."""
    seeds = list(gradients)
    for position, (output, seed) in enumerate(zip(outputs, gradients, strict=True)):
        if isinstance(output, GlobalTensor):
            output._catch_up()
            check_seed(caller, position, output, seed)
            if seed is None:
                seeds[position] = copy(like(output), constant(1, output.dtype))
            else:
                seeds[position] = piece_of_gradient(seed, output._spread)
        elif isinstance(seed, GlobalTensor):
            raise RuntimeError(f"{caller}(): gradient {position} is global, but its output local")
    return seeds


def _as_global(grads: Sequence[Tensor | None], spreads: Sequence[Spread | None]) -> Gradients:
    pairs = zip(grads, spreads, strict=True)
    return [gradient_from(x, spread) if spread and x is not None else x for x, spread in pairs]


@handles(run_function)
def _function(function: type[Function], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run_function(function, args, kwargs, GlobalCtx)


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
        given = _as_global(grads, self._of_results)
        with on_wholes():
            found = list(super()._differentiate(given))
            for at, (x, spread) in enumerate(zip(found, self._of_args, strict=False)):
                if spread and isinstance(x, Tensor) and self.needs_input_grad[at]:
                    found[at] = piece_of_gradient(x.sum_to_size(spread.layout.shape), spread)
        return tuple(found)
