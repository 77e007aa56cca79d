"""Running an op's trace, which was made for whole layouts, on pieces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from refflow.core import dtypes
from refflow.core.call import Call
from refflow.core.devices import CPU
from refflow.core.layout import Layout, dense
from refflow.core.modes import is_grad_enabled
from refflow.core.primitive import Fused, Kind
from refflow.core.tensor import Tensor
from refflow.core.trees import replace_tensors, tensors_in
from refflow.distributed.sharding import locally, rules
from refflow.distributed.sharding.choosing import Ways, choose
from refflow.distributed.sharding.moving import prepare_write, rearranged, write, write_back
from refflow.distributed.sharding.spreads import WHOLE, Mesh, Piece, Spread
from refflow.distributed.sharding.tracing import Trace, trace
from refflow.ops.nn import losses


def traced(body: Callable[..., Any], args: Any, kwargs: Any, given: list[Piece]) -> Trace | None:
    """What the body does to whole tensors. None if that depends on their values."""
    is_recorded = is_grad_enabled()
    wholes = [(x.spread.layout, is_recorded and x.local.requires_grad) for x in given]
    return trace(body, args, kwargs, wholes)


def run(found: Trace, given: list[Piece], mesh: Mesh, wish: Ways | None = None) -> list[Piece]:
    """The pieces of what the op returns. One that it was given is returned as that very object."""
    held = dict(enumerate(given))
    for register, constant in found.constants.items():
        held[register] = Piece(constant, Spread.whole(mesh, constant._layout))
    for call, operands, results, target in found.instructions:
        pieces = [held[register] for register in operands]
        if target is not None:
            _run_in_place(call, held[target], pieces)
        else:
            made = _run_call(call, pieces, mesh, wish if results == found.outputs else None)
            held.update(zip(results, made, strict=True))
    roots = [found.root(register) for register in found.outputs]
    for register, root in zip(found.outputs, roots, strict=True):
        if root >= found.inputs and roots.count(root) == 1:  # it aliases nothing that lives on
            held[register] = held[register]._replace(origin=None)
            held[register].local._forget_base()
    return [held[register] for register in found.outputs]


def _run_in_place(call: Call, target: Piece, operands: list[Piece]) -> Piece:
    """It computes aside, and copies. An operand that is saved must outlast that copy."""
    prepare_write(target)
    if is_grad_enabled() and any(x.local.requires_grad for x in operands):
        storage = target.local._storage
        operands = [
            x._replace(local=x.local.clone()) if x.local._storage is storage else x
            for x in operands
        ]
    value = _run_call(call, operands, target.spread.mesh, target.spread.ways, True)[0]
    if target.spread.layout.is_expanded:  # only a fill may write to such a tensor
        once = tuple(slice(None if stride else 1) for stride in target.local._layout.strides)
        target.local[once].copy_(rearranged(value, target.spread).local[once])
        write_back(target)
    else:
        write(target, value)
    return target


def _run_call(
    call: Call, operands: list[Piece], mesh: Mesh, wish: Ways | None, is_fresh: bool = False
) -> list[Piece]:
    held = tuple(x.spread.ways for x in operands)
    is_split = any(way != WHOLE for ways in held for way in ways)
    if is_split and (formula := _formula(call)):
        arguments = call.group(x.local for x in operands)
        if found := traced(formula, arguments, dict(call.attributes), operands):
            return run(found, operands, mesh, wish)
    choice, is_view = choose(call, mesh, held, wish), call.primitive.kind is Kind.VIEW
    for position in call.updated:
        prepare_write(operands[position])
    moved = [rearranged(x, spread) for x, spread in zip(operands, choice.operands, strict=True)]
    flat = [x.local for x in moved]
    if mesh.is_here:
        results = locally.run(call, choice, flat, is_fresh)
    else:
        results = locally.run_outside(call, flat)
    for position in call.updated:
        write_back(moved[position])
    origin = moved[0].origin if is_view else None
    return [Piece(*pair, origin) for pair in zip(results, choice.results, strict=True)]


def _formula(call: Call) -> Callable[..., Any] | None:
    """What to run in place of a fused primitive that has no rule, since its parts may have."""
    if call.primitive is losses._nll and call.attributes["reduction"] == "mean":
        return _mean_class_loss
    if call.primitive.kind is Kind.SUMS and _is_narrow(call.results[0]):
        return _in_float32(call)
    is_opaque = isinstance(call.primitive, Fused) and not rules.has_rule(call.primitive)
    return call.primitive.body if is_opaque else None


def _is_narrow(result: Layout) -> bool:
    """On a GPU, 16-bit products are too much quicker to give up."""
    return result.device is CPU and dtypes.accumulator(result.dtype) is not result.dtype


def _in_float32(call: Call) -> Callable[..., Tensor]:
    """So that a sum over the ranks, in the result or in a gradient, is rounded only once."""

    def formula(*operands: Any, **attributes: Any) -> Tensor:
        tensors = tensors_in(operands)
        wide = replace_tensors(operands, (x.to(dtypes.accumulator(x.dtype)) for x in tensors))
        narrow = call.results[0]
        result = dense(narrow.shape, dtypes.accumulator(narrow.dtype), CPU, narrow.memory_order)
        return call.primitive(result, *wide, **attributes).to(narrow.dtype)

    return formula


def _mean_class_loss(
    logs: Tensor, target: Tensor, weight: Tensor | None, *, ignore_index: int, reduction: str
) -> Tensor:
    total: Tensor = losses._nll(logs, target, weight, ignore_index=ignore_index, reduction="sum")
    return total / losses._shares(target, weight, ignore_index, logs.dtype)[2].sum()
