"""What becomes of an op that is given a global tensor, or `placement=`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, cast

from refflow.core.modes import is_grad_enabled
from refflow.core.op import OPS, Op, prefix_error
from refflow.core.outputs import reshape_in_place
from refflow.core.tensor import Tensor
from refflow.core.trees import replace_tensors, tensors_in
from refflow.distributed.sharding import gathering, placements, running
from refflow.distributed.sharding.choosing import Ways
from refflow.distributed.sharding.handlers import handles
from refflow.distributed.sharding.moving import agree, rearranged
from refflow.distributed.sharding.spreads import Mesh, Piece, Spread
from refflow.distributed.sharding.tensor import (
    GlobalTensor,
    dress,
    global_from,
    on_pieces,
    on_wholes,
    piece_of,
)
from refflow.distributed.sharding.tracing import Trace


def _ops(names: str) -> set[Op]:
    return {OPS[name] for name in names.split()}


_ABOUT_THE_PIECE = _ops("""
    Tensor.untyped_storage Tensor.storage Tensor.share_memory_ Tensor.is_shared Tensor.is_pinned
    Tensor.is_set_to detach_
""")
_MOVES_MEMORY = _ops("Tensor.resize_ resize_as_ Tensor.set_")
_NEW = _ops("""
    Tensor.new_empty Tensor.new_empty_strided Tensor.new_full Tensor.new_ones Tensor.new_tensor
    Tensor.new_zeros
""")
_LIKE = _ops("empty_like full_like ones_like rand_like randint_like randn_like zeros_like")
_CALLS_BACK = _ops("nn.functional.triplet_margin_with_distance_loss")
_RESHAPING_IN_PLACE = {
    getattr(Tensor, f"{view}_"): getattr(Tensor, view)
    for view in ("t", "transpose", "swapaxes", "swapdims", "squeeze", "unsqueeze")
}


@handles(Op)
def call(func: Any, args: Any, kwargs: Any) -> Any:
    """It runs on the placement of `out`, or else of the first operand. The others move there."""
    try:
        return _call(func, args, dict(kwargs))
    except Exception as error:
        prefix_error(error, func.__name__)
        raise


def _call(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    op = getattr(func, "op", None)  # A program's own overridable function has none.
    if op in _CALLS_BACK and any(map(callable, [*args, *kwargs.values()])):
        return func.op.body(*args, **kwargs)  # which must be given global tensors
    with on_pieces():
        if op in _ABOUT_THE_PIECE:
            return func(*args, **kwargs)
        if func in _RESHAPING_IN_PLACE and args[0].is_global:
            return _reshape_in_place(func, args, kwargs)
        mesh, sbp = _destination(op, args, kwargs)
        is_factory = sbp is not None or op in _NEW
        is_leaf = is_factory and kwargs.pop("requires_grad", False)
        returned = _run(func, args, kwargs, mesh, sbp)
        return returned.requires_grad_() if is_leaf else returned


def _reshape_in_place(func: Callable[..., Any], args: Any, kwargs: Any) -> Tensor:
    """The tensor stays on its memory wherever it can, which keeps its views attached."""
    x = args[0]
    with on_wholes():
        seen = _RESHAPING_IN_PLACE[func](*args, **kwargs)
    if seen._storage is x._storage:
        reshape_in_place(x, seen)
        dress(x, seen._spread)
    else:
        _run(func, args, kwargs, x._spread.mesh, None)
    return cast(Tensor, x)


def _destination(op: Op | None, args: Any, kwargs: dict[str, Any]) -> tuple[Mesh, Any]:
    """The mesh of the results, and their sbp if that is fixed. It takes those keywords away."""
    where, sbp = kwargs.pop("placement", None), kwargs.pop("sbp", None)
    tensors = tensors_in([kwargs.get("out"), args, kwargs])
    first = next((x for x in tensors if isinstance(x, GlobalTensor)), None)
    if where is None and first is not None:
        if sbp is None and op in _LIKE:
            sbp = placements.sbp_of(first._spread.summed.ways)
        return first._spread.mesh, sbp
    if kwargs.get("device") is not None or sbp is None:
        raise ValueError("placement needs an sbp beside it, and no device")
    kwargs["device"] = placements.own_device(placements.checked(where).type)
    return where._mesh, sbp


def _run(func: Callable[..., Any], args: Any, kwargs: Any, mesh: Mesh, sbp: Any) -> Any:
    tensors = tensors_in([args, kwargs])
    if sbp is None:
        _check_all_global(tensors)
    pieces = {id(x): _on(mesh, piece_of(x, mesh)) for x in tensors}
    given = [pieces[id(x)] for x in tensors]
    originals = {id(piece): x for piece, x in zip(given, tensors, strict=True)}
    wish = None if sbp is None else placements.ways_of(sbp, mesh, None)
    is_traceable = getattr(func, "op", None) not in _MOVES_MEMORY
    if found := is_traceable and running.traced(func, args, kwargs, given):
        _check_writes(found, tensors)
        returned, results = found.returned, running.run(found, given, mesh, wish)
    else:
        returned, results, replaced = gathering.run(func, args, kwargs, given, mesh)
        for at, piece in replaced.items():
            _replace(tensors[at], piece)
        for piece in results if mesh.is_here and not any(x.is_global for x in tensors) else ():
            agree(piece.local, mesh)  # it is made of each rank's own data
    made = (
        originals[id(x)] if id(x) in originals else global_from(_lying(x, sbp), *tensors)
        for x in results
    )
    return replace_tensors(returned, made)


def _check_all_global(tensors: list[Tensor]) -> None:
    """A 0-d tensor may be local, as a Python number is."""
    for x in tensors:
        if x.is_local and x.ndim:
            raise RuntimeError(
                f"got a local tensor of shape {tuple(x.shape)} beside a global one. Convert it "
                "with to_global(placement, sbp), or the other with to_local()"
            )


def _check_writes(found: Trace, tensors: list[Tensor]) -> None:
    for each in found.instructions:
        target = len(tensors) if each.target is None else found.root(each.target)
        if target < len(tensors) and tensors[target].is_local:
            raise RuntimeError("cannot write a global tensor to a local one; call to_local() first")


def _on(mesh: Mesh, piece: Piece) -> Piece:
    spread = piece.spread
    if spread.mesh == mesh:
        return piece
    if len(spread.ways) == len(mesh.shape):
        return rearranged(piece, spread.summed._replace(mesh=mesh))
    return rearranged(piece, Spread.whole(mesh, spread.layout))


def _lying(piece: Piece, sbp: Any) -> Piece:
    if sbp is None:
        return piece
    ways: Ways = placements.ways_of(sbp, piece.spread.mesh, piece.spread.layout.ndim)
    return rearranged(piece, piece.spread._replace(ways=ways))._replace(origin=None)


def _replace(x: Tensor, piece: Piece) -> None:
    """After `set_` or `resize_`, a tensor is the gathered copy that the op has changed."""
    if piece.origin and x.requires_grad and is_grad_enabled():
        raise RuntimeError(
            "this would gather a global tensor that requires grad, and cut its views' gradients; "
            "use the form without the underscore"
        )
    if piece.local is not x:
        edge = piece.local._current_edge()
        x._become(piece.local)
        x._attach(edge)
    dress(x, piece.spread)._origin = piece.origin
