"""A primitive's gradient rules, and the node that applies them to one recorded call."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import not_
from typing import TYPE_CHECKING, Any

from refflow.core import modes, plan
from refflow.core.graph import (
    Edge,
    Node,
    Saved,
    backward_name,
    constant_in,
    fit,
    packing,
    saving,
    tick,
    tracing_origins,
    with_origin,
)

if TYPE_CHECKING:
    from refflow.core.primitive import Call
    from refflow.core.tensor import Tensor

FOR_ALL = "gradients"
_MOST_PLANNED = 16  # results, each of which may or may not get a gradient
_SEEN = object()


class Rules:
    """The gradient of each operand, in ops. A rule's parameter names say what it is given:

    - `grad`, of the first result; or `grads`, of all, with zeros for those that have none;
    - an operand's name, `result` or `results`: that tensor, which is therefore saved;
    - `other_results`: those after the first, which may then be overwritten;
    - an operand's name and `_layout`: its layout, which costs nothing to keep;
    - an attribute's name;
    - `needs`: the set of operands' names whose gradient is wanted.

    A rule may return the gradient in the result's shape and dtype: broadcasting is undone for it.
    """

    def __init__(self, operands: Sequence[str], rules: Mapping[str, Callable[..., Any]]) -> None:
        if unknown := rules.keys() - {*operands, FOR_ALL}:
            raise TypeError(f"gradients are given for {sorted(unknown)}, which are no operands")
        self.rules = rules
        self.parameters = {
            name: rule.__code__.co_varnames[: rule.__code__.co_argcount]
            for name, rule in rules.items()
        }

    def covers(self, operand: str) -> bool:
        return operand in self.rules or FOR_ALL in self.rules

    def saves(self, call: Call) -> list[set[int]] | None:
        """For each flat operand, what its gradient needs saved: positions in operands + results."""
        names = [*call.owners, "result", *["other_results"] * (len(call.results) - 1)]
        wanted = []
        for owner in call.owners:
            asked = set(self.parameters.get(owner) or self.parameters.get(FOR_ALL, ()))
            asked |= {"result", "other_results"} if "results" in asked else set()
            wanted.append({position for position, name in enumerate(names) if name in asked})
        return wanted if any(wanted) else None

    def apply(self, known: Mapping[str, Any], operands: Sequence[str]) -> dict[str, Any]:
        """The gradients of the operands in `known["needs"]`, by name."""
        if FOR_ALL in self.rules:
            return dict(zip(operands, self._run(FOR_ALL, known), strict=True))
        return {name: self._run(name, known) for name in known["needs"]}

    def _run(self, name: str, known: Mapping[str, Any]) -> Any:
        return self.rules[name](*[known[parameter] for parameter in self.parameters[name]])


class CallNode(Node):
    """One call of a primitive."""

    __slots__ = ("call", "saved")

    def __init__(self, call: Call, inputs: tuple[Edge | None, ...]) -> None:
        self.call = call
        self.inputs = inputs
        self.order = tick()
        self.hooks = with_origin() if tracing_origins else None
        self.saved: dict[int, Saved] | tuple[()] | None = ()

    @property
    def outputs(self) -> int:
        return self.call.differentiable_results

    def name(self) -> str:
        return backward_name(self.call.primitive.name)

    def wanted(self) -> tuple[int, ...]:
        """The positions, in operands + results, of the tensors that this node must save."""
        pattern = tuple(map(not_, self.inputs))
        if (found := self.call.wanted.get(pattern)) is None:
            saves = zip(self.call.saves or (), self.inputs, strict=False)
            positions = {at for each, edge in saves if edge for at in each}
            found = self.call.wanted[pattern] = tuple(sorted(positions))
        return found

    def save(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        """Saves what it wants of these. Results that do not exist yet may follow later."""
        count, keep = len(operands), saving if packing else Saved
        self.saved = saved = {}
        for at in self.wanted():
            if at < count:
                saved[at] = keep(operands[at])
            elif results:
                saved[at] = keep(results[at - count], at - count)

    def save_results(self, results: Sequence[Tensor]) -> None:
        count = len(self.inputs)
        later = {at: saving(results[at - count], at - count) for at in self.wanted() if at >= count}
        self.saved = {**(self.saved or {}), **later}

    def release(self) -> None:
        if self.saved:
            self.saved = None

    @property
    def is_released(self) -> bool:
        return self.saved is None

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        """The rules are planned like an op's body, from the second time that they are needed."""
        call, saved = self.call, self.saved
        if saved is None:
            raise self.released()
        tensors = [each.unpack(self) for each in saved.values()] if saved else []
        grads = grads + [None] * (len(call.results) - len(grads))
        if modes.thread.grad_enabled and call.primitive.piecewise_linear:
            return [
                None if grad is None else constant_in(grad, self.inputs, call.inputs)
                for grad in _gradients(call, needed, tuple(saved), grads, tensors)
            ]
        if modes.thread.grad_enabled or len(grads) > _MOST_PLANNED:
            return _gradients(call, needed, tuple(saved), grads, tensors)
        setting = plan.context() if modes.unusual else modes.process
        layouts = [None if x is None else x._layout for x in (*grads, *tensors)]
        key = setting, *needed, *saved, *layouts
        known: Any = call.backward_plans.get(key)
        if known is None or known is _SEEN:
            arguments = call, needed, tuple(saved), grads, tensors
            if known is None:
                call.backward_plans[key] = _SEEN
                return _gradients(*arguments)
            given = [x for x in (*grads, *tensors) if x is not None]
            known = call.backward_plans[key] = (
                plan.make_plan(_gradients, arguments, {}, given) or False
            )
        if not known:
            return _gradients(call, needed, tuple(saved), grads, tensors)
        found: list[Tensor | None] = known(*[x for x in grads if x is not None], *tensors)
        return found


def _gradients(
    call: Call,
    needed: Sequence[bool],
    positions: Sequence[int],
    grads: list[Tensor | None],
    saved: Sequence[Tensor],
) -> list[Tensor | None]:
    """Applies the rules. `positions` say where the saved tensors stand in operands + results."""
    primitive, count = call.primitive, len(call.inputs)
    tensors: list[Tensor | None] = [None] * len(call.layouts)
    for position, tensor in zip(positions, saved, strict=True):
        tensors[position] = tensor
    known = {**call.attributes, **dict(zip(primitive.operands, call.group(tensors), strict=True))}
    known |= {"result": tensors[count], "results": tensors[count:], "grad": grads[0]}
    known["other_results"] = tensors[count + 1 :]
    known["needs"] = {name for name, wanted in zip(call.owners, needed, strict=True) if wanted}
    for name, layouts in zip(primitive.operands, call.operands, strict=True):
        known[name + "_layout"] = layouts
    if any("grads" in asked for asked in primitive.rules.parameters.values()):
        some = next(grad for grad in grads if grad is not None)
        known["grads"] = [
            some.new_zeros(layout.shape, dtype=layout.dtype) if grad is None else grad
            for grad, layout in zip(grads, call.results, strict=True)
        ]
    found = primitive.rules.apply(known, primitive.operands)
    lists = {name: iter(each) for name, each in found.items() if isinstance(each, list | tuple)}
    flat = [next(lists[name]) if name in lists else found.get(name) for name in call.owners]
    return [
        fit(grad, layout) if wanted and grad is not None else None
        for grad, layout, wanted in zip(flat, call.inputs, needed, strict=True)
    ]
