"""Runs the trace of an op on local shards, one primitive at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Decomposition, Rounding
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.trees import replace_tensors, tensors_in
from refflow.distributed.sharding import local_compute
from refflow.distributed.sharding.gathered_views import prepare_write, write, write_back
from refflow.distributed.sharding.propagation import select_strategy
from refflow.distributed.sharding.redistribution import redistribute_shard
from refflow.distributed.sharding.spec import BROADCAST, Mesh, NdSbp, Shard, ShardingSpec
from refflow.distributed.sharding.tracing import Trace, trace
from refflow.ops.nn.losses import classification
from refflow.transforms import signatures


def trace_on_shards(
    body: Callable[..., Any], args: Any, kwargs: Any, inputs: list[Shard]
) -> Trace | None:
    """Traces `body` for the logical tensors of these shards. Returns None if it needs values."""
    is_recorded = is_grad_enabled()
    logical = [(x.spec.meta, is_recorded and x.local.requires_grad) for x in inputs]
    return trace(body, args, kwargs, logical)


def run(
    recorded: Trace, inputs: list[Shard], mesh: Mesh, preferred: NdSbp | None = None
) -> list[Shard]:
    """Returns the shards of the op's results. A result that is an input is that same `Shard`.

    `preferred` is the sbp that the caller will convert the result to, if any.
    """
    values = dict(enumerate(inputs))
    for register, constant in recorded.constants.items():
        values[register] = Shard(constant, ShardingSpec.broadcast(mesh, constant._desc))
    for call, operands, results, target in recorded.instructions:
        shards = [values[register] for register in operands]
        if target is not None:
            _run_in_place(call, values[target], shards)
        else:
            made = _run_call(call, shards, mesh, preferred if results == recorded.outputs else None)
            values.update(zip(results, made, strict=True))
    roots = [recorded.root(register) for register in recorded.outputs]
    for register, root in zip(recorded.outputs, roots, strict=True):
        if root >= recorded.inputs and roots.count(root) == 1:  # No other live tensor aliases it.
            values[register] = values[register]._replace(origin=None)
            values[register].local._forget_base()
    return [values[register] for register in recorded.outputs]


def _run_in_place(call: Call, target: Shard, operands: list[Shard]) -> Shard:
    """Computes the result in a temporary and copies it to `target`.

    An operand that shares the target's memory is cloned first, because autograd may save it.
    """
    prepare_write(target)
    if is_grad_enabled() and any(x.local.requires_grad for x in operands):
        storage = target.local._storage
        operands = [
            x._replace(local=x.local.clone()) if x.local._storage is storage else x
            for x in operands
        ]
    value = _run_call(call, operands, target.spec.mesh, target.spec.nd_sbp, True)[0]
    if target.spec.meta.is_expanded:  # Only a fill may write to such a tensor.
        once = tuple(slice(None if stride else 1) for stride in target.local._desc.strides)
        target.local[once].copy_(redistribute_shard(value, target.spec).local[once])
        write_back(target)
    else:
        write(target, value)
    return target


def _run_call(
    call: Call,
    operands: list[Shard],
    mesh: Mesh,
    preferred: NdSbp | None,
    any_strides: bool = False,
) -> list[Shard]:
    current = tuple(x.spec.nd_sbp for x in operands)
    is_sharded = any(sbp != BROADCAST for nd_sbp in current for sbp in nd_sbp)
    if is_sharded and (formula := _decomposition(call)):
        arguments = call.group(x.local for x in operands)
        if recorded := trace_on_shards(formula, arguments, dict(call.attributes), operands):
            return run(recorded, operands, mesh, preferred)
    strategy = select_strategy(call, mesh, current, preferred)
    for position in call.mutated:
        prepare_write(operands[position])
    moved = [
        redistribute_shard(x, spec) for x, spec in zip(operands, strategy.operands, strict=True)
    ]
    flat = [x.local for x in moved]
    if mesh.has_this_rank:
        results = local_compute.run(call, strategy, flat, any_strides)
    else:
        results = local_compute.run_outside_mesh(call, flat)
    for position in call.mutated:
        write_back(moved[position])
    origin = moved[0].origin if call.primitive.is_view else None
    return [Shard(*pair, origin) for pair in zip(results, strategy.results, strict=True)]


def _decomposition(call: Call) -> Callable[..., Any] | None:
    """Returns a formula in other ops that shards better than this primitive, or None."""
    if call.primitive is classification._nll and call.attributes["reduction"] == "mean":
        return _mean_nll
    if call.primitive.rounding is Rounding.SUM and _is_narrow_on_cpu(call.results[0]):
        return _in_float32(call)
    is_opaque = isinstance(call.primitive, Decomposition) and not signatures.has_rule(
        call.primitive
    )
    return call.primitive.body if is_opaque else None


def _is_narrow_on_cpu(result: TensorMeta) -> bool:
    """Whether the result is a 16-bit float on the CPU. On a GPU, widening would cost too much."""
    return result.device is CPU and dtypes.accumulator(result.dtype) is not result.dtype


def _in_float32(call: Call) -> Callable[..., Tensor]:
    """Returns the primitive computed in float32, so that a sum over ranks is rounded only once."""

    def formula(*operands: Any, **attributes: Any) -> Tensor:
        tensors = tensors_in(operands)
        wide = replace_tensors(operands, (x.to(dtypes.accumulator(x.dtype)) for x in tensors))
        narrow = call.results[0]
        result = dense(narrow.shape, dtypes.accumulator(narrow.dtype), CPU, narrow.memory_order)
        return call.primitive(result, *wide, **attributes).to(narrow.dtype)

    return formula


def _mean_nll(
    logs: Tensor, target: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str
) -> Tensor:
    total: Tensor = classification._nll(
        logs, target, weight, ignore_index=ignore_index, reduction="sum"
    )
    return total / classification._sample_weights(target, weight, ignore_index, logs.dtype)[2].sum()
