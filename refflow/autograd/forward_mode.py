"""Forward-mode differentiation: the primitive mode that carries a tangent beside each value.

No primitive has a forward rule (a JVP) of its own. Each is derived from what the primitive already
declares: from the operands in which it is linear, or else from its gradient rules.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

from refflow.autograd.engine import grad
from refflow.autograd.grad_mode import enable_grad, set_grad_enabled
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive, copy
from refflow.core.dispatch.primitive_modes import FunctionTransform
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Counter, Storage, new_counter
from refflow.ops.creation.factories import zeros
from refflow.ops.shape import views
from refflow.transforms.batch_mode import physical_of, without_history
from refflow.transforms.shadow import Shadow

Tangents = Sequence[Tensor | None]


class ForwardMode(FunctionTransform):
    """One level of forward-mode differentiation.

    A tangent is filed under the version counter of its tensor. Views and saved tensors share that
    counter, so they share the tangent, while `detach` and `make_dual` give out a new one.
    """

    def __init__(self) -> None:
        self.shadows: weakref.WeakKeyDictionary[Counter, Shadow] = weakref.WeakKeyDictionary()
        # All the counters that are in use for a storage, which a write must advance together.
        self.aliases: weakref.WeakKeyDictionary[Storage, weakref.WeakSet[Counter]]
        self.aliases = weakref.WeakKeyDictionary()
        _levels.add(self)

    def tangent(self, x: Tensor) -> Tensor | None:
        shadow = self.shadows.get(x._counter)
        if shadow is None or not x.dtype.is_inexact:
            return None
        is_reinterpreted = x.dtype.to_real() is not shadow.meta.dtype.to_real()
        return None if is_reinterpreted else shadow.counterpart(x)

    def involves(self, args: Sequence[Any]) -> bool:
        return any(isinstance(x, Tensor) and x._counter in self.shadows for x in args)

    def with_tangent(self, x: Tensor, tangent: Tensor | None) -> Tensor:
        """Returns an alias of `x` that has this tangent, and leaves `x` as it is.

        The alias keeps the history of `x`, and its tangents at all other levels.
        """
        if x.is_global or (tangent is not None and tangent.is_global):
            raise NotImplementedError("global tensors have no forward mode")
        if tangent is not None and x._desc.may_overlap:
            alias = x.clone()
        else:
            alias = x._alias()
            alias._edge, alias._counter = x._current_edge(), new_counter()
            for mode in _levels:
                mode.aliases.setdefault(x._storage, weakref.WeakSet()).update(
                    (x._counter, alias._counter)
                )
                if mode is not self and x._counter in mode.shadows:
                    mode.shadows[alias._counter] = mode.shadows[x._counter]
        if tangent is not None:
            self.attach(alias, tangent)
        return alias

    def attach(self, x: Tensor, tangent: Tensor) -> None:
        """Gives a tangent to a new tensor, of which no other views exist."""
        self.shadows[x._counter] = Shadow(_like(tangent, x._desc), x._desc, x._offset)

    def overwrite(self, x: Tensor, tangent: Tensor | None) -> None:
        """Replaces the tangent of a tensor that has been written to, which may be a view."""
        shadow = self.shadows.get(x._counter)
        if not x.dtype.is_inexact or (shadow is None and tangent is None):
            return
        tangent = _zeros(x._desc) if tangent is None else _like(tangent, x._desc)
        if shadow is None:
            whole = dense([x._storage.nbytes // x.itemsize], x.dtype, x.device)
            shadow = self.shadows[x._counter] = Shadow(_zeros(whole), whole, 0)
        if shadow.is_whole(x):
            shadow.values = tangent
        else:  # Other tensors may share the old values, and autograd may have saved them.
            shadow.match_strides(always_copy=True)
            shadow.counterpart(x).copy_(tangent)

    def bind(self, call: Call, operands: Sequence[Tensor], out: Tensor | None) -> Sequence[Tensor]:
        if call.primitive.is_view:
            results = call.bind(operands)
            if call.primitive is views._detach and self.involves(results):
                return [self.with_tangent(results[0], None)]
            return results
        if out is not None:
            return [self._write(call, operands, out)]
        if not self.involves(operands):
            return call.bind(operands)
        if call.primitive.is_decomposition and not call.primitive.linear_in:
            with self:
                returned = call.primitive.body(*call.group(operands), **call.attributes)
            return returned if isinstance(returned, tuple) else [returned]
        results = call.bind(operands)
        if any(x.dtype.is_inexact for x in results):
            tangents = [self.tangent(x) for x in operands]
            for x, tangent in zip(results, jvp(call, operands, tangents, results), strict=False):
                if tangent is not None and x.dtype.is_inexact:
                    self.attach(x, tangent)
        return results

    def _write(self, call: Call, operands: Sequence[Tensor], out: Tensor) -> Tensor:
        if self.involves(operands):
            # The result is computed first, from copies that the write will not affect.
            with self:
                operands = [x.clone() if x._storage is out._storage else x for x in operands]
            metas = (dense(out.shape, out.dtype, out.device),)
            apart = Call(call.primitive, metas, call.operands, call.attributes)
            (result,) = self.bind(apart, operands, None)
            self.overwrite(copy(out, result), self.tangent(result))
        else:
            self.overwrite(call.bind(operands, out)[0], None)
        for counter in self.aliases.get(out._storage, ()):
            counter.version += counter is not out._counter
        return out

    def close(self) -> None:
        """Ends this level for good, and frees its tangents."""
        _levels.discard(self)
        self.shadows.clear()


_levels: weakref.WeakSet[ForwardMode] = weakref.WeakSet()


def _zeros(meta: TensorMeta) -> Tensor:
    return zeros(meta.shape, dtype=meta.dtype, device=meta.device)


def _like(tangent: Tensor, meta: TensorMeta) -> Tensor:
    """Casts and broadcasts a tangent as its operand was cast and broadcast."""
    if tangent.dtype is not meta.dtype or tangent.device is not meta.device:
        is_narrowed = tangent.is_complex() and not meta.dtype.is_complex
        tangent = (tangent.real if is_narrowed else tangent).to(meta.device, meta.dtype)
    return tangent if tangent.shape == meta.shape else tangent.expand(meta.shape)


def describe(primitive: Primitive) -> str:
    """Says in words how the forward rule of a primitive is derived."""
    if primitive.is_view:
        return "the same view of the tangent"
    if primitive.linear_in:
        return "the primitive itself on the tangents, since it is linear"
    if primitive.is_decomposition:
        return "the forward rules of the ops in its formula"
    if not primitive.rules.functions:
        return "none, since it has no derivative"
    if primitive.elementwise:
        return "its gradient rule, since its Jacobian is diagonal"
    return "the transpose of its gradient rule"


def jvp(
    call: Call, operands: Sequence[Tensor], tangents: Tangents, results: Sequence[Tensor]
) -> Tangents:
    """Returns the tangent of each result of a call, given those of its flat operands."""
    primitive = call.primitive
    owners = call.owners
    tangents = [
        t if primitive.rules.covers(x) else None for t, x in zip(tangents, owners, strict=True)
    ]
    moving = {name for name, tangent in zip(owners, tangents, strict=True) if tangent is not None}
    if not moving:
        return []
    if moving <= {name for group in primitive.linear_in for name in group}:
        return _by_linearity(call, operands, tangents, moving)

    def vjp(vectors: Sequence[Tensor], needed: Sequence[bool]) -> list[Any]:
        grouped = call.group(operands)
        return primitive.rules.apply(call, list(vectors), grouped, list(results), needed)

    if primitive.elementwise and not any(meta.dtype.is_complex for meta in call.metas):
        # A real diagonal Jacobian is its own transpose, so each rule can take a tangent.
        terms = [
            vjp([_like(tangent, call.results[0])], [x == at for x in range(len(operands))])[at]
            for at, tangent in enumerate(tangents)
            if tangent is not None
        ]
        return [_sum(terms)]
    needed = [tangent is not None for tangent in tangents]
    differentiable = [x for x in results if x.dtype.is_inexact]
    count = 1 + max(at for at, x in enumerate(results) if x is differentiable[-1])
    return transposed(lambda vectors: vjp(vectors, needed), results[:count], operands, tangents)


def _sum(terms: Sequence[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


def _by_linearity(
    call: Call, operands: Sequence[Tensor], tangents: Tangents, moving: set[str]
) -> Tangents:
    """Applies the product rule, with one call for each group of operands that is linear.

    An operand in several groups, such as a bias, contributes its tangent only to the first.
    """
    terms = []
    for group in call.primitive.linear_in:
        if moving & set(group):
            replaced = list(operands)
            for at, (name, tangent) in enumerate(zip(call.owners, tangents, strict=True)):
                if name in group:
                    is_zero = tangent is None or name not in moving
                    replaced[at] = _zeros(operands[at]._desc) if is_zero else tangent  # type: ignore[assignment]
            terms.append(call.bind(replaced))
            moving = moving - set(group)
    return [_sum(column) for column in zip(*terms, strict=True)]


def transposed(
    vjp: Callable[[Sequence[Tensor]], Sequence[Tensor | None]],
    results: Sequence[Tensor],
    operands: Sequence[Tensor],
    tangents: Tangents,
) -> Tangents:
    """Computes `J t` from a function that computes `Jᵀ u`.

    That function is linear in `u`, so its own gradient with respect to `u` is the transpose.
    """
    is_recorded = is_grad_enabled() and any(
        x is not None and (x.requires_grad or hides_grad(x)) for x in (*operands, *tangents)
    )
    with enable_grad():
        vectors = [without_history(_zeros(x._desc)) for x in results]
        leaves = [x.requires_grad_() for x in vectors if x.dtype.is_inexact]
        pairs = [
            (pulled, _like(tangent, pulled._desc))
            for pulled, tangent in zip(vjp(vectors), tangents, strict=True)
            if tangent is not None and pulled is not None and pulled.requires_grad
        ]
    if not pairs:
        return []
    pulled, weights = zip(*pairs, strict=True)
    with set_grad_enabled(is_recorded):
        found = iter(grad(pulled, leaves, weights, True, is_recorded, allow_unused=True))
    return [next(found) if x.dtype.is_inexact else None for x in results]


def hides_grad(x: Tensor) -> bool:
    """Whether the physical tensor behind `x`, or one of its tangents, requires grad."""
    tangents = [mode.shadows[x._counter].values for mode in _levels if x._counter in mode.shadows]
    hidden = [each for each in (physical_of(x), *tangents) if each is not None and each is not x]
    return any(each.requires_grad or hides_grad(each) for each in hidden)
