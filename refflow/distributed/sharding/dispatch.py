"""Runs an op that is given a global tensor or a `placement=` argument."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from refflow.core.dispatch.op import OPS, Op, prefix_error
from refflow.core.dispatch.outputs import reshape_in_place
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.trees import replace_tensors, tensors_in
from refflow.distributed.sharding import fallback, interpreter, placements
from refflow.distributed.sharding.handlers import handles
from refflow.distributed.sharding.redistribution import mesh_broadcast, redistribute_shard
from refflow.distributed.sharding.spec import Mesh, NdSbp, Shard, ShardingSpec
from refflow.distributed.sharding.tensor import (
    GlobalTensor,
    as_global_tensors,
    as_local_shards,
    from_shard,
    make_global,
    shard_of,
)
from refflow.distributed.sharding.tracing import Trace


def _ops(names: str) -> set[Op]:
    return {OPS[name] for name in names.split()}


_LOCAL_MEMORY_OPS = _ops("""
    Tensor.untyped_storage Tensor.storage Tensor.share_memory_ Tensor.is_shared Tensor.is_pinned
    Tensor.is_set_to detach_
""")
_REALLOCATING_OPS = _ops("Tensor.resize_ resize_as_ Tensor.set_")
_NEW_OPS = _ops("""
    Tensor.new_empty Tensor.new_empty_strided Tensor.new_full Tensor.new_ones Tensor.new_tensor
    Tensor.new_zeros
""")
_LIKE_OPS = _ops("empty_like full_like ones_like rand_like randint_like randn_like zeros_like")
_OPS_WITH_CALLBACK = _ops("nn.functional.triplet_margin_with_distance_loss")
_RESHAPING_IN_PLACE = {
    getattr(Tensor, f"{view}_"): getattr(Tensor, view)
    for view in ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze")
}


@handles(Op)
def call(func: Any, args: Any, kwargs: Any) -> Any:
    """Runs the op on the placement of `out`, or else on that of its first global operand.

    Operands on other placements are moved there first.
    """
    try:
        return _call(func, args, dict(kwargs))
    except Exception as error:
        prefix_error(error, func.__name__)
        raise


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    op = getattr(func, "op", None)  # A program's own overridable function has none.
    if op in _OPS_WITH_CALLBACK and any(map(callable, [*args, *kwargs.values()])):
        return func.op.body(*args, **kwargs)  # The callback must receive global tensors.
    with as_local_shards():
        if op in _LOCAL_MEMORY_OPS:
            return func(*args, **kwargs)
        if func in _RESHAPING_IN_PLACE and args[0].is_global:
            return _reshape_in_place(func, args, kwargs)
        mesh, sbp = _result_placement(op, args, kwargs)
        is_factory = sbp is not None or op in _NEW_OPS
        is_leaf = is_factory and kwargs.pop("requires_grad", False)
        returned = _run(func, args, kwargs, mesh, sbp)
        return returned.requires_grad_() if is_leaf else returned


def _reshape_in_place(func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
    """Runs an op such as `t_`. The tensor keeps its memory if it can, so its views stay valid."""
    x = args[0]
    with as_global_tensors():
        view = _RESHAPING_IN_PLACE[func](*args, **kwargs)
    if view._storage is x._storage:
        reshape_in_place(x, view)
        make_global(x, view._spec)
    else:
        _run(func, args, kwargs, x._spec.mesh, None)
    return cast(Tensor, x)


def _result_placement(op: Op | None, args: Any, kwargs: dict[str, Any]) -> tuple[Mesh, Any]:
    """Returns the mesh of the results, and their sbp if the call dictates one.

    It removes `placement` and `sbp` from `kwargs`.
    """
    placement, sbp = kwargs.pop("placement", None), kwargs.pop("sbp", None)
    tensors = tensors_in([kwargs.get("out"), args, kwargs])
    first = next((x for x in tensors if isinstance(x, GlobalTensor)), None)
    if placement is None and first is not None:
        if sbp is None and op in _LIKE_OPS:
            sbp = placements.public_sbp(first._spec.without_partial.nd_sbp)
        return first._spec.mesh, sbp
    if kwargs.get("device") is not None or sbp is None:
        raise ValueError("placement needs an sbp, and cannot be combined with a device")
    kwargs["device"] = placements.local_device(placements.check_placement(placement).type)
    return placement._mesh, sbp


def _run(func: Callable[..., Any], args: Any, kwargs: Any, mesh: Mesh, sbp: Any) -> Any:
    tensors = tensors_in([args, kwargs])
    if sbp is None:
        _check_all_global(tensors)
    shards = {id(x): _move_to_mesh(mesh, shard_of(x, mesh)) for x in tensors}
    operands = [shards[id(x)] for x in tensors]
    originals = {id(shard): x for shard, x in zip(operands, tensors, strict=True)}
    preferred = None if sbp is None else placements.parse_nd_sbp(sbp, mesh, None)
    is_traceable = getattr(func, "op", None) not in _REALLOCATING_OPS
    if trace := is_traceable and interpreter.trace_on_shards(func, args, kwargs, operands):
        _check_writes(trace, tensors)
        returned, results = trace.returned, interpreter.run(trace, operands, mesh, preferred)
    else:
        returned, results, replaced = fallback.run(func, args, kwargs, operands, mesh)
        for at, shard in replaced.items():
            _replace(tensors[at], shard)
        if mesh.has_this_rank and not any(x.is_global for x in tensors):
            for shard in results:  # Each rank built it from its own Python data.
                mesh_broadcast(shard.local, mesh)
    made = (
        originals[id(x)] if id(x) in originals else from_shard(_with_sbp(x, sbp), *tensors)
        for x in results
    )
    return replace_tensors(returned, made)


def _check_all_global(tensors: list[Tensor]) -> None:
    """Raises for a local operand, unless it is 0-d and so counts as a number."""
    for x in tensors:
        if x.is_local and x.ndim:
            raise RuntimeError(
                f"got a local tensor of shape {tuple(x.shape)} and a global one. Convert the first "
                "with to_global(placement, sbp), or the second with to_local()"
            )


def _check_writes(trace: Trace, tensors: list[Tensor]) -> None:
    for each in trace.instructions:
        target = len(tensors) if each.target is None else trace.root(each.target)
        if target < len(tensors) and tensors[target].is_local:
            raise RuntimeError("cannot write a global tensor to a local one; call to_local() first")


def _move_to_mesh(mesh: Mesh, shard: Shard) -> Shard:
    spec = shard.spec
    if spec.mesh == mesh:
        return shard
    if len(spec.nd_sbp) == len(mesh.shape):
        return redistribute_shard(shard, spec.without_partial._replace(mesh=mesh))
    return redistribute_shard(shard, ShardingSpec.broadcast(mesh, spec.meta))


def _with_sbp(shard: Shard, sbp: Any) -> Shard:
    if sbp is None:
        return shard
    nd_sbp: NdSbp = placements.parse_nd_sbp(sbp, shard.spec.mesh, shard.spec.meta.ndim)
    return redistribute_shard(shard, shard.spec._replace(nd_sbp=nd_sbp))._replace(origin=None)


def _replace(x: Tensor, shard: Shard) -> None:
    """Points `x` at the gathered copy that `set_` or `resize_` has changed."""
    if shard.origin and x.requires_grad and is_grad_enabled():
        raise RuntimeError(
            "this would gather a global tensor that requires grad, and its views would lose their "
            "gradients; use the out-of-place form"
        )
    if shard.local is not x:
        edge = shard.local._current_edge()
        x._become(shard.local)
        x._attach(edge)
    make_global(x, shard.spec)._origin = shard.origin
