"""A primitive's gradient rules, or vector-Jacobian products (VJPs), and the node that runs them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from refflow.core.autograd.nodes import Edge, Node, backward_name, constant_in, unbroadcast
from refflow.core.autograd.saved import Saved, save
from refflow.core.dispatch.call import Call, flatten
from refflow.core.state import current_thread
from refflow.core.tensor.base import edge_of

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor

FOR_ALL = "gradients"

# The kinds of value that a parameter of a rule can ask for.
_GRAD, _GRADS, _OPERAND, _META, _RESULT, _RESULTS, _OTHER_RESULTS, _NEEDS, _ATTRIBUTE = range(9)
_FIXED_NAMES = {
    "grad": _GRAD,
    "grads": _GRADS,
    "result": _RESULT,
    "results": _RESULTS,
    "other_results": _OTHER_RESULTS,
    "needs": _NEEDS,
}

# A bit mask says which tensors are saved. Bit 0 stands for the first result, bit 1 for all later
# results, and bit `2 + i` for the operand at position `i`.
_FIRST_RESULT, _LATER_RESULTS, _FIRST_OPERAND = 1, 2, 4


class VJPRule:
    """A function that computes a gradient with ops. The names of its parameters say what it gets:

    - `grad` is the gradient of the first result. `grads` has those of all results, with zeros for
      unused ones.
    - An operand's name, `result` or `results` gives those tensors, which are therefore saved.
    - `other_results` gives all results but the first, so that the first may be overwritten.
    - An operand's name followed by `_meta` gives its metadata, which keeps no memory alive.
    - An attribute's name gives that attribute.
    - `needs` is the set of the names of the operands whose gradients are wanted.

    The rule may return a gradient in the result's shape and dtype. The engine unbroadcasts it.
    """

    def __init__(self, function: Callable[..., Any], operands: Sequence[str]) -> None:
        self.function = function
        self.sources: list[tuple[int, Any]] = []  # The kind and the key of each parameter.
        self.saves = 0
        for name in function.__code__.co_varnames[: function.__code__.co_argcount]:
            if name in _FIXED_NAMES:
                self.sources.append((_FIXED_NAMES[name], None))
                self.saves |= _FIRST_RESULT if name in ("result", "results") else 0
                self.saves |= _LATER_RESULTS if name.endswith("results") else 0
            elif name in operands:
                self.sources.append((_OPERAND, operands.index(name)))
                self.saves |= _FIRST_OPERAND << operands.index(name)
            elif name.removesuffix("_meta") in operands:
                self.sources.append((_META, operands.index(name.removesuffix("_meta"))))
            else:
                self.sources.append((_ATTRIBUTE, name))

    def apply(
        self,
        call: Call,
        grads: list[Any],
        operands: list[Any],
        results: list[Any],
        needed: Sequence[bool],
    ) -> Any:
        arguments: list[Any] = []
        for source in self.sources:
            kind, key = source[0], source[1]
            if kind == _GRAD:
                arguments.append(grads[0])
            elif kind == _OPERAND:
                arguments.append(operands[key])
            elif kind == _META:
                arguments.append(call.operands[key])
            elif kind == _ATTRIBUTE:
                arguments.append(call.attributes[key])
            elif kind == _RESULT:
                arguments.append(results[0])
            elif kind == _GRADS:
                arguments.append(_with_zeros(call, grads))
            elif kind == _NEEDS:
                arguments.append({name for at, name in enumerate(call.owners) if needed[at]})
            else:
                arguments.append(results if kind == _RESULTS else results[1:])
        return self.function(*arguments)


def _with_zeros(call: Call, grads: list[Any]) -> list[Any]:
    some = flatten(grads)[0]
    grads = grads + [None] * (len(call.results) - len(grads))
    zeros: dict[Any, Any] = {}  # Results that are alike share their zeros.
    for at, meta in enumerate(call.results):
        if grads[at] is None:
            if meta not in zeros:
                zeros[meta] = some.new_zeros(meta.shape, dtype=meta.dtype)
            grads[at] = zeros[meta]
    return grads


class VJPRules:
    """The rules of a primitive: one for each differentiable operand, or one for all of them."""

    def __init__(self, operands: Sequence[str], rules: Mapping[str, Callable[..., Any]]) -> None:
        if unknown := rules.keys() - {*operands, FOR_ALL}:
            raise TypeError(f"gradients are given for {sorted(unknown)}, which are not operands")
        self.functions = rules
        self.for_all = VJPRule(rules[FOR_ALL], operands) if FOR_ALL in rules else None
        self.by_position: list[Any] = [
            VJPRule(rules[name], operands) if name in rules else self.for_all for name in operands
        ]

    def covers(self, operand: str) -> bool:
        return operand in self.functions or self.for_all is not None

    def apply(
        self,
        call: Call,
        grads: list[Any],
        operands: list[Any],
        results: list[Any],
        needed: Sequence[bool],
    ) -> list[Any]:
        """Returns a gradient or None for each tensor, with lists of operands flattened."""
        for_all = self.for_all
        of_all = None if for_all is None else for_all.apply(call, grads, operands, results, needed)
        found: list[Any] = []
        for position in range(len(call.operands)):
            meta, first = call.operands[position], len(found)
            if meta is None:
                continue
            count = len(meta) if type(meta) is tuple else 1
            if of_all is not None:
                grad = of_all[position]
            elif needed[first] if count == 1 else any(needed[first : first + count]):
                rule = self.by_position[position]
                grad = rule.apply(call, grads, operands, results, needed)
            else:
                grad = None
            if type(meta) is tuple:
                found += [None] * count if grad is None else grad
            else:
                found.append(grad)
        return found


class CallNode(Node):
    """The backward node of one call of a primitive."""

    __slots__ = ("call", "outputs", "rules", "saved", "saves")
    call: Call
    rules: VJPRules
    outputs: int  # The number of results, up to and including the last differentiable one.
    saves: int  # A bit mask of the tensors that the needed rules ask for.
    saved: list[Saved | None] | None  # The flat operands, then the results. None once released.

    def name(self) -> str:
        return backward_name(self.call.primitive.name)

    def saves_operand(self, position: int) -> bool:
        """Whether the operand of the parameter at `position` is saved."""
        return self.saves & (_FIRST_OPERAND << position) != 0

    def save_operands(self, operands: list[Tensor]) -> None:
        if self.saves:
            positions = self.call.parameter_positions()
            self.saved = [
                save(operands[at]) if self.saves_operand(positions[at]) else None
                for at in range(len(operands))
            ]

    def save_results(self, results: Sequence[Tensor]) -> None:
        if self.saves:
            assert self.saved is not None
            for at in range(len(results)):
                is_wanted = self.saves & (_LATER_RESULTS if at else _FIRST_RESULT)
                self.saved.append(save(results[at], at) if is_wanted else None)

    def release(self) -> None:
        self.saved = None

    @property
    def is_released(self) -> bool:
        return self.saves != 0 and self.saved is None

    def backward(self, grads: list[Tensor | None], needed: Sequence[bool]) -> list[Tensor | None]:
        call, operands, results = self.call, _NOTHING, _NOTHING
        if self.saves:
            if self.saved is None:
                raise self.released()
            tensors = [None if saved is None else saved.unpack(self) for saved in self.saved]
            operands, results = call.group(tensors), tensors[len(self.inputs) :]
        found = self.rules.apply(call, grads, operands, results, needed)
        metas = flatten(call.operands)
        is_piecewise = call.primitive.piecewise_linear and current_thread().grad_enabled
        for at in range(len(found)):
            if found[at] is None or not needed[at]:
                found[at] = None
            else:
                found[at] = unbroadcast(found[at], metas[at])
                if is_piecewise:
                    found[at] = constant_in(found[at], self.inputs, metas)
        return found


_NOTHING: list[Any] = []


def new_node(call: Call, rules: VJPRules, operands: list[Tensor]) -> CallNode | None:
    """Returns the node for a call on flat operands, or None if no gradient can flow through it."""
    outputs = len(call.results)
    while outputs and not call.results[outputs - 1].dtype.is_inexact:
        outputs -= 1
    if not outputs:
        return None
    edges: list[Edge | None] = []
    positions, saves, is_connected = call.parameter_positions(), 0, False
    for at in range(len(operands)):
        rule, operand = rules.by_position[positions[at]], operands[at]
        edge = None if rule is None else edge_of(operand)
        edges.append(edge)
        if edge is not None:
            saves, is_connected = saves | rule.saves, True
    if not is_connected:
        return None
    node = CallNode.__new__(CallNode)
    node.connect(tuple(edges))
    node.call, node.rules, node.outputs, node.saves, node.saved = call, rules, outputs, saves, None
    return node


def record(call: Call, rules: VJPRules, operands: list[Tensor], results: list[Tensor]) -> None:
    """Records a call as the autograd history of its new results."""
    node = new_node(call, rules, operands)
    if node is not None:
        for at in range(node.outputs):
            result = results[at]
            if node.outputs == 1 or result._desc.dtype.is_inexact:
                result._edge = node, at
        node.save_operands(operands)
        node.save_results(results)
