"""Autograd for global tensors.

The engine passes gradients between local shards, which are plain tensors to it. These handlers
convert wherever a gradient crosses between the engine and the program.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from refflow.autograd.engine import check_seed, run_backward, run_grad
from refflow.autograd.function import Function, FunctionCtx, run_function
from refflow.core import random
from refflow.core.dispatch.primitive import copy
from refflow.core.tensor import Tensor
from refflow.distributed.sharding.handlers import handles
from refflow.distributed.sharding.spec import Shard, ShardingSpec
from refflow.distributed.sharding.tensor import (
    GlobalTensor,
    as_global_tensors,
    as_local_shards,
    from_shard,
    make_global,
    to_global_gradient,
    to_local_gradient,
)
from refflow.ops.rules.operands import constant
from refflow.ops.rules.result_meta import dense_like
from refflow.ops.shape.joining import stack
from refflow.transforms.vmap import Mapped, flatten_results, map_batch

Gradients = list[Tensor | None]


@handles(run_backward)
def _backward(outputs: list[Tensor], gradients: Gradients, *options: Any) -> None:
    seeds = _local_seeds("backward", outputs, gradients)
    with as_local_shards():
        run_backward(outputs, seeds, *options)


@handles(run_grad)
def _grad(
    outputs: list[Tensor], gradients: Gradients, inputs: list[Tensor], *options: Any
) -> Gradients:
    seeds = _local_seeds("grad", outputs, gradients)
    with as_local_shards():
        found = run_grad(outputs, seeds, inputs, *options)
    return _as_global(found, _specs(inputs))


def _local_seeds(caller: str, outputs: list[Tensor], gradients: Gradients) -> Gradients:
    """Checks each gradient against the logical shape of its output, and returns the shards."""
    seeds = list(gradients)
    for position, (output, seed) in enumerate(zip(outputs, gradients, strict=True)):
        if isinstance(output, GlobalTensor):
            output._refresh()
            check_seed(caller, position, output, seed)
            if seed is None:
                seeds[position] = copy(dense_like(output), constant(1, output.dtype))
            else:
                seeds[position] = to_local_gradient(seed, output._spec)
        elif isinstance(seed, GlobalTensor):
            raise RuntimeError(
                f"{caller}(): gradient {position} is global, but its output is local"
            )
    return seeds


def _as_global(grads: Sequence[Tensor | None], specs: Sequence[ShardingSpec | None]) -> Gradients:
    pairs = zip(grads, specs, strict=True)
    return [to_global_gradient(x, spec) if spec and x is not None else x for x, spec in pairs]


@handles(run_function)
def _function(function: type[Function], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return run_function(function, args, kwargs, GlobalCtx)


def _specs(values: Sequence[Any]) -> list[ShardingSpec | None]:
    return [x._spec if isinstance(x, GlobalTensor) else None for x in values]


class GlobalCtx(FunctionCtx):
    """The `ctx` of a custom `Function` on global tensors, whose `backward` gets global ones too."""

    def __init__(self, function: type[Function], args: Sequence[Any]) -> None:
        for x in args:
            if isinstance(x, GlobalTensor):
                x._refresh()
        super().__init__(function, args)
        self._arg_specs = _specs(args)

    def _record(self, args: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        self._result_specs, self._saved_specs = _specs(results), _specs(self._to_save)
        with as_local_shards():
            pairs = zip(super()._record(args, results), self._result_specs, strict=True)
        return [make_global(x, spec) if spec else x for x, spec in pairs]

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        pairs = zip(super().saved_tensors, self._saved_specs, strict=True)
        return tuple(
            from_shard(Shard(x, spec), x) if spec and x.is_local else x for x, spec in pairs
        )

    def _differentiate(self, grads: Sequence[Tensor | None]) -> tuple[Any, ...]:
        given = _as_global(grads, self._result_specs)
        with as_global_tensors():
            found = list(super()._differentiate(given))
            for at, (x, spec) in enumerate(zip(found, self._arg_specs, strict=False)):
                if spec and isinstance(x, Tensor) and self.needs_input_grad[at]:
                    found[at] = to_local_gradient(x.sum_to_size(spec.meta.shape), spec)
        return tuple(found)


@handles(map_batch)
def _map_in_a_loop(
    func: Callable[[list[Any]], Any],
    inputs: list[Any],
    dims: list[int | None],
    out_dims: Any,
    count: int,
    randomness: str,
) -> Mapped:
    """Runs `vmap` one sample at a time, since a batch mode would see only this rank's shards."""
    if not count:
        raise RuntimeError("vmap(): global tensors need at least one sample")
    state, rows = random.snapshot() if randomness == "same" else [], []
    for index in range(count):
        random.restore(state)
        sample = [x if dim is None else x[index] for x, dim in zip(inputs, dims, strict=True)]
        results, structure, result_dims = flatten_results(func(sample), out_dims)
        rows.append(results)
    columns = zip(zip(*rows, strict=True), result_dims, strict=True)
    return [xs[0] if dim is None else stack(xs, dim) for xs, dim in columns], structure, result_dims
