"""Primitives: the operations that have a NumPy body of their own, and that backends implement.

Every computation passes through `Primitive.bind`, which consults the primitive modes, runs a kernel
and records the call for autograd.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from refflow.core.autograd import view_history
from refflow.core.autograd.vjp import VJPRules, new_node, record
from refflow.core.dispatch.backend import Backend, Kernel, backend_for
from refflow.core.dispatch.call import Call, describe, flatten
from refflow.core.dispatch.overlap import check_destination, check_writable, without_overlap
from refflow.core.dispatch.primitive_modes import Launch, TransformMode, intercept
from refflow.core.dispatch.properties import Effect as Effect, Rounding as Rounding
from refflow.core.dispatch.queues import BYPASS, RUN_NOW, TAKEN, open_queues
from refflow.core.state import current_thread, thread
from refflow.core.tensor.base import TensorBase, wrap
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Array

if TYPE_CHECKING:
    from refflow.core.tensor.tensor import Tensor

    Operand = Tensor | Sequence[Tensor] | None
    Destination = TensorMeta | Tensor

Body = Callable[..., Any]
Linearity = Sequence[str | tuple[str, ...]]


class Primitive:
    """A NumPy body together with its gradient rules.

    Call it with the metadata of its result, then its operands, then its attributes by keyword. If a
    tensor is passed instead of the metadata, the result is written to that tensor.
    """

    def __init__(
        self,
        body: Body,
        rounding: Rounding,
        gradients: Mapping[str, Body],
        *,
        linear_in: Linearity = (),
        effect: Effect | None = None,
        mutates: Sequence[str] = (),
        writes_part: bool = False,
        piecewise_linear: bool = False,
    ) -> None:
        self.body, self.rounding, self.effect = body, rounding, effect
        self.linear_in = tuple([(x,) if isinstance(x, str) else tuple(x) for x in linear_in])
        self.mutates, self.writes_part = tuple(mutates), writes_part
        self.elementwise, self.piecewise_linear = rounding.elementwise, piecewise_linear
        self.name: str = body.__name__.lstrip("_")
        code = body.__code__
        self.operands: tuple[str, ...] = code.co_varnames[: code.co_argcount]
        self.attribute_names: tuple[str, ...] = code.co_varnames[code.co_argcount :][
            : code.co_kwonlyargcount
        ]
        self.rules = VJPRules(self.operands, gradients)
        self.is_decomposition = rounding is Rounding.INHERITED
        self.is_view = False
        self.only_allocates = False
        self.crosses_devices = False  # Whether its operands may be on another device.

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __call__(self, result: Destination, *operands: Operand, **attributes: Any) -> Tensor:
        return self.bind((result,), operands, attributes)[0]

    def several(
        self, results: Sequence[TensorMeta], *operands: Operand, **attributes: Any
    ) -> Sequence[Tensor]:
        """Calls a primitive that has more than one result."""
        return self.bind(tuple(results), operands, attributes)

    def bind(
        self, results: tuple[Any, ...], operands: tuple[Any, ...], attributes: dict[str, Any]
    ) -> list[Tensor]:
        """Computes the results, and records the call for autograd."""
        flat, modes = flatten(operands), current_thread().primitive_modes
        target: Any = results[0] if isinstance(results[0], TensorBase) else None
        if target is not None:
            check_destination(target, flat)
        if modes:
            call = describe(self, results, operands, attributes)
            is_handled, answer = intercept(TransformMode, "bind", call, flat, target)
            if is_handled:
                return list(answer)
        backend = backend_for(results[0] if target is None else target._desc, flat, self)
        if target is not None:
            return [self._write(backend, target, operands, flat, attributes)]
        if self.is_decomposition and not backend.may_implement(self):
            return self._decompose(operands, attributes)

        outputs = list(results)
        if not self._launch(backend, outputs, operands, attributes, bool(modes)):
            return self._decompose(operands, attributes)
        if any_needs_grad(flat) and current_thread().grad_enabled:
            record(describe(self, results, operands, attributes), self.rules, flat, outputs)
        return outputs

    def _launch(
        self,
        backend: Backend,
        outputs: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        has_modes: bool,
    ) -> bool:
        """Fills the outputs, and first allocates those that are only described by a `TensorMeta`.

        Returns False for a decomposition for which the backend has no kernel.
        """
        mutated = self._mutated(operands) if self.mutates else None
        if open_queues and current_thread().queue is not BYPASS:
            is_done = self._offer_to_queues(backend, outputs, operands, attributes, has_modes)
        else:
            is_done = self.run_kernel(backend, outputs, operands, attributes, has_modes)
        if mutated and is_done:
            for tensor in mutated:
                tensor._storage.writes += 1
        return is_done

    def _offer_to_queues(
        self,
        backend: Backend,
        outputs: list[Any],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        has_modes: bool,
    ) -> bool:
        """Offers the call to this thread's queue.

        If no queue takes it, the call runs now, after the queued calls that it depends on.
        """
        state = current_thread()
        own, read = state.queue, flatten(operands)
        written: list[Any] = self._mutated(operands) if self.mutates else []
        if isinstance(outputs[0], TensorBase):
            written.append(outputs[0])
        if own is None or len(open_queues) > 1:
            for queue in tuple(open_queues):
                if queue is not own:
                    queue.before_kernel(read, written)
        if own is not None:
            answer = own.add(self, backend, outputs, operands, attributes, written)
            if answer != RUN_NOW:
                return bool(answer == TAKEN)
            own.before_kernel(read, written)
        try:
            state.queue = BYPASS
            return self.run_kernel(backend, outputs, operands, attributes, has_modes)
        finally:
            state.queue = own

    def run_kernel(
        self,
        backend: Backend,
        outputs: list[Any],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
        has_modes: bool,
    ) -> bool:
        """Allocates and fills the outputs as `_launch` does, but never queues the call."""
        for at in range(len(outputs)):
            if type(outputs[at]) is TensorMeta:
                outputs[at] = backend.allocate(outputs[at])
        if (_are_empty(outputs) or self.only_allocates) and not (
            self.mutates and self._mutated(operands)
        ):
            return not self.is_decomposition
        if has_modes or not backend.run(self, outputs, operands, attributes):
            call = describe(self, outputs, operands, attributes)
            own = backend.find(call) if has_modes else None
            if own is None and self.is_decomposition:
                return False
            launch = Launch(call, backend, own or backend.fallback(call), own is not None)
            launch.run(outputs + flatten(operands))
        return True

    def _mutated(self, operands: tuple[Any, ...]) -> list[Tensor]:
        mutated = flatten([operands[self.operands.index(name)] for name in self.mutates])
        for tensor in mutated:
            check_writable(tensor)
        return mutated

    def _decompose(self, operands: tuple[Any, ...], attributes: dict[str, Any]) -> list[Tensor]:
        """Runs the body of a decomposition. Its ops record themselves for autograd."""
        returned = self.body(*operands, **attributes)
        return list(returned) if isinstance(returned, tuple) else [returned]

    def _write(
        self,
        backend: Backend,
        target: Tensor,
        operands: tuple[Any, ...],
        flat: list[Tensor],
        attributes: dict[str, Any],
    ) -> Tensor:
        """Computes the result into `target`. If this raises, `target` is unchanged."""
        check_writable(target)
        for operand in flat:
            if operand._storage is target._storage and not (operand is target and self.elementwise):
                flat = without_overlap(target, flat, self.elementwise, self.writes_part)
                operands = tuple(describe(self, (), operands, attributes).group(flat))
                break
        is_recorded = (
            any_needs_grad(flat) or target._needs_grad()
        ) and current_thread().grad_enabled
        if is_recorded and target._desc.dtype.is_inexact:
            return self._write_recorded(backend, target, operands, flat, attributes)
        if not self._launch(
            backend, [target], operands, attributes, bool(current_thread().primitive_modes)
        ):
            return copy(target, self._decompose(operands, attributes)[0])
        target._counter.version += 1
        target._storage.writes += 1
        return target

    def _write_recorded(
        self,
        backend: Backend,
        target: Tensor,
        operands: tuple[Any, ...],
        flat: list[Tensor],
        attributes: dict[str, Any],
    ) -> Tensor:
        call = describe(self, (target,), operands, attributes)
        sources = list(flat)
        if flat and flat[0] is target:
            sources[0] = view_history.before_write(target)
        is_target = [operand is target for operand in flat]
        if self.is_decomposition and (call.is_empty or backend.find(call) is None):
            clones = [x.clone() if is_target[at] else x for at, x in enumerate(sources)]
            return copy(target, self._decompose(tuple(call.group(clones)), attributes)[0])

        node = new_node(call, self.rules, sources)
        if node is not None or target._needs_grad():
            view_history.check_recordable(target)
        if node is not None:  # The old value is copied only if a gradient needs it.
            for at, position in enumerate(call.parameter_positions()):
                if is_target[at] and node.saves_operand(position):
                    sources[at] = sources[at]._snapshot()
            node.save_operands(sources)
        self._launch(
            backend,
            [target],
            operands,
            attributes,
            self.is_decomposition or bool(current_thread().primitive_modes),
        )
        target._counter.version += 1
        target._storage.writes += 1
        if node is not None:
            node.save_results([target])
            is_operand = any([is_target[at] and edge for at, edge in enumerate(node.inputs)])
            view_history.rebase(target, (node, 0), is_operand)
        elif target._needs_grad():
            view_history.rebase(target, None, False)
        return target


def any_needs_grad(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if tensor._needs_grad():
            return True
    return False


def _are_empty(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if tensor._desc.numel:
            return False
    return True


def primitive(
    rounding: Rounding,
    *,
    linear_in: Linearity = (),
    effect: Effect | None = None,
    mutates: Sequence[str] = (),
    writes_part: bool = False,
    piecewise_linear: bool = False,
    **gradients: Body,
) -> Callable[[Body], Primitive]:
    """Declares a primitive. Its body takes arrays by position and attributes by keyword.

    - `gradients` holds a VJP rule for each operand under that operand's name, or a single rule
      named `gradients=` for all of them. `VJPRule` lists the parameters that a rule can take.
    - `linear_in` lists the operands in which the primitive is linear. A product has `["x", "y"]`,
      since it is linear in each. A sum has `[("x", "y")]`, since it is linear in both together.
    - `effect` says what the primitive does besides computing its result.
    - `mutates` lists the operands that it overwrites outside autograd, such as running statistics.
    - `writes_part` says that the result is the first operand with some elements changed. The body
      may write to that operand and return it. A kernel must copy it first, unless it is the result.
    - `piecewise_linear` says that the gradient does not read the operands, but that differentiating
      it again should give zeros instead of an error.
    """
    return lambda body: Primitive(
        body,
        rounding,
        gradients,
        linear_in=linear_in,
        effect=effect,
        mutates=mutates,
        writes_part=writes_part,
        piecewise_linear=piecewise_linear,
    )


@primitive(Rounding.SELECTION, linear_in=["x"], x=lambda grad: grad)
def copy(x: Array) -> Array:
    """Copies `x`. The result's metadata makes this a broadcast, a cast or a change of device."""
    return x


copy.crosses_devices = True


@primitive(Rounding.EXACT)
def uninitialised() -> None:
    """Allocates its result without writing to it."""


uninitialised.only_allocates = True


class View(Primitive):
    """A primitive whose result shares its operand's storage, with different metadata."""

    def __init__(self, body: Body, gradients: Mapping[str, Body], **properties: Any) -> None:
        super().__init__(body, Rounding.EXACT, gradients, **properties)
        self.is_view = True

    def __call__(self, x: Tensor, /, **attributes: Any) -> Tensor:  # type: ignore[override]
        return self.bind((), (x,), attributes)[0]

    def bind(
        self, results: tuple[Any, ...], operands: tuple[Any, ...], attributes: dict[str, Any]
    ) -> list[Tensor]:
        """Creates the views. The body computes their metadata, so `results` is ignored."""
        x = operands[0]
        is_described = False
        if current_thread().primitive_modes:
            is_described, found = intercept(TransformMode, "describe_view", self, x, attributes)
        if not is_described:
            found = self.body(x._desc, **attributes)
        is_several = type(found) is list
        places = found if is_several else [found]
        if current_thread().primitive_modes:
            metas = [place if type(place) is TensorMeta else place[0] for place in places]
            call = describe(self, metas, operands, attributes)
            is_handled, answer = intercept(TransformMode, "bind", call, [x], None)
            if is_handled:
                return list(answer)
        views = [_view_of(x, place) for place in places]
        # A view without a rule, such as `detach`, has no base.
        if self.rules.by_position[0] is not None:
            is_recording = current_thread().grad_enabled
            restriction = x._restriction if x._base is not None else None
            if not is_recording:
                restriction = view_history.UNRECORDED
            elif is_several and restriction is None:
                restriction = view_history.ONE_OF_SEVERAL
            for view in views:
                view._base = x if x._base is None else x._base
                view._restriction, view._edge_version = restriction, x._counter.version
            if is_recording and x._needs_grad():
                record(describe(self, views, operands, attributes), self.rules, [x], views)
        return views


def _view_of(x: Tensor, place: Any) -> Tensor:
    if type(place) is TensorMeta:
        return wrap(x._storage, x._offset, place, x._counter)
    meta, shift = place
    return wrap(x._storage, x._offset + shift * meta.itemsize, meta, x._counter)


def view(
    *, is_linear: bool = True, piecewise_linear: bool = False, **gradients: Body
) -> Callable[[Body], View]:
    """Declares a view. Its body maps a `TensorMeta` to another one, or to a list of them.

    If a view starts at a different element than its operand, the body returns a pair: the metadata,
    and the extra offset in elements of the view's dtype.
    """
    return lambda body: View(
        body, gradients, linear_in=["x"] * is_linear, piecewise_linear=piecewise_linear
    )


class Decomposition(Primitive):
    """A formula written in ops, which a backend may replace with one kernel.

    It is called with the formula's own arguments, since it infers the metadata of its results.
    """

    def __init__(
        self,
        body: Body,
        describe_results: Body,
        gradients: Mapping[str, Body],
        elementwise: bool = False,
        piecewise_linear: bool = False,
    ) -> None:
        super().__init__(body, Rounding.INHERITED, gradients, piecewise_linear=piecewise_linear)
        self.describe_results, self.elementwise = describe_results, elementwise

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.body)

    def __call__(self, *operands: Operand, **attributes: Any) -> Any:  # type: ignore[override]
        # Without gradient rules, only the formula's own ops can be differentiated.
        if not self.rules.functions and current_thread().grad_enabled:
            return self.body(*operands, **attributes)
        results = self.describe_results(*operands, **attributes)
        if type(results) is tuple:
            return tuple(self.bind(results, operands, attributes))
        return self.bind((results,), operands, attributes)[0]

    def into(self, result: Destination, *operands: Operand, **attributes: Any) -> Tensor:
        """Calls this like other primitives, with the result's metadata or a tensor to write to."""
        return self.bind((result,), operands, attributes)[0]


def formula_kernel(call: Call, formula: Body) -> Kernel:
    """Returns a kernel that runs a formula in ops, such as the body of a `Decomposition`."""

    def kernel(*tensors: Tensor) -> None:
        count, outer = (
            len(call.results),
            (thread.grad_enabled, thread.function_modes),
        )
        try:
            thread.grad_enabled, thread.function_modes = False, ()
            returned = formula(*call.group(tensors[count:]), **call.attributes)
            for at, values in enumerate(returned if count > 1 else [returned]):
                tensors[at].data.copy_(values)
        finally:
            thread.grad_enabled, thread.function_modes = outer

    return kernel


def decomposition(
    results: Body, *, elementwise: bool = False, piecewise_linear: bool = False, **gradients: Body
) -> Callable[[Body], Decomposition]:
    """Declares a formula in ops that a backend may replace with one kernel.

    `results` takes the formula's arguments and returns the metadata of its result, or a tuple for
    several results. The formula must return new tensors. If the backend has no kernel, the formula
    runs as written and is differentiated like any other code.

    The gradient rules are given as for a primitive, and are used only with a kernel. A
    decomposition without rules, such as a backward formula, runs as written whenever grad mode is
    on, which includes `create_graph`. The kernel of an `elementwise` decomposition may write over
    an operand.
    """
    return lambda body: Decomposition(body, results, gradients, elementwise, piecewise_linear)
