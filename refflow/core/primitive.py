"""Primitives: the few operations that have a body of their own, and that backends implement.

Every computation passes through `Primitive.bind`, which goes on to the primitive modes, autograd
and a kernel.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from refflow.core import history
from refflow.core.backend import Backend, Kernel, backend_for
from refflow.core.call import Call, describe, flatten
from refflow.core.gradients import Rules, new_node, record
from refflow.core.layout import Layout
from refflow.core.modes import current_thread, thread
from refflow.core.overlap import apart_from, check_destination, check_writable
from refflow.core.primitive_modes import Launch, TransformMode, intercept
from refflow.core.rounding import Kind as Kind
from refflow.core.storage import Array
from refflow.core.tensor_base import TensorBase, wrap

if TYPE_CHECKING:
    from refflow.core.tensor import Tensor

    Operand = Tensor | Sequence[Tensor] | None
    Destination = Layout | Tensor

Body = Callable[..., Any]


class Primitive:
    """A NumPy body with its gradient rules.

    Call it with the layout of its result, then its operands, then its attributes by keyword. In
    place of the layout it takes a tensor, to which it then writes.
    """

    def __init__(
        self,
        body: Body,
        kind: Kind,
        gradients: Mapping[str, Body],
        edits: bool = False,
        updates: Sequence[str] = (),
        piecewise_linear: bool = False,
    ) -> None:
        self.body, self.kind, self.edits, self.updates = body, kind, edits, tuple(updates)
        self.elementwise, self.piecewise_linear = kind.elementwise, piecewise_linear
        self.name: str = body.__name__.lstrip("_")
        code = body.__code__
        self.operands: tuple[str, ...] = code.co_varnames[: code.co_argcount]
        self.attribute_names: tuple[str, ...] = code.co_varnames[code.co_argcount :][
            : code.co_kwonlyargcount
        ]
        self.rules = Rules(self.operands, gradients)
        self.is_formula = kind is Kind.FORMULA
        self.only_allocates = False
        self.crosses_devices = False  # whether its operands may be on another device

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __call__(self, result: Destination, *operands: Operand, **attributes: Any) -> Tensor:
        return self.bind((result,), operands, attributes)[0]

    def several(
        self, results: Sequence[Layout], *operands: Operand, **attributes: Any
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
        backend = backend_for(results[0] if target is None else target._layout, flat, self)
        if target is not None:
            return [self._write(backend, target, operands, flat, attributes)]
        if self.is_formula and not backend.may_implement(self):
            return self._decompose(operands, attributes)

        outputs = list(results)
        for at in range(len(outputs)):
            outputs[at] = backend.allocate(results[at])
        if modes and thread.capture:
            for output in outputs:
                thread.capture.allocated(output._storage)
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
        """Fills the outputs. Returns False for a formula for which the backend has no kernel."""
        updated = self._updated(operands) if self.updates else None
        if not updated and (_are_empty(outputs) or self.only_allocates):
            return not self.is_formula
        if has_modes or not backend.run(self, outputs, operands, attributes):
            call = describe(self, outputs, operands, attributes)
            own = backend.find(call) if has_modes else None
            if own is None and self.is_formula:
                return False
            launch = Launch(call, backend, own or backend.fallback(call), own is not None)
            launch.run(outputs + flatten(operands))
        if updated:
            for tensor in updated:
                tensor._storage.writes += 1
        return True

    def _updated(self, operands: tuple[Any, ...]) -> list[Tensor]:
        updated = flatten([operands[self.operands.index(name)] for name in self.updates])
        for tensor in updated:
            check_writable(tensor)
        return updated

    def _decompose(self, operands: tuple[Any, ...], attributes: dict[str, Any]) -> list[Tensor]:
        """Runs a formula as the ops that it is written in, which record themselves."""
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
        """Computes the result in `target`. If this raises, `target` is as it was."""
        check_writable(target)
        for operand in flat:
            if operand._storage is target._storage and not (operand is target and self.elementwise):
                flat = apart_from(target, flat, self.elementwise, self.edits)
                operands = tuple(describe(self, (), operands, attributes).group(flat))
                break
        is_recorded = (
            any_needs_grad(flat) or target._needs_grad()
        ) and current_thread().grad_enabled
        if is_recorded and target._layout.dtype.is_inexact:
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
            sources[0] = history.before_write(target)
        is_target = [operand is target for operand in flat]
        if self.is_formula and (call.is_empty or backend.find(call) is None):
            clones = [x.clone() if is_target[at] else x for at, x in enumerate(sources)]
            return copy(target, self._decompose(tuple(call.group(clones)), attributes)[0])

        node = new_node(call, self.rules, sources)
        if node is not None or target._needs_grad():
            history.check_recordable(target)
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
            self.is_formula or bool(current_thread().primitive_modes),
        )
        target._counter.version += 1
        target._storage.writes += 1
        if node is not None:
            node.save_results([target])
            had_part = any([is_target[at] and edge for at, edge in enumerate(node.inputs)])
            history.rebase(target, (node, 0), had_part)
        elif target._needs_grad():
            history.rebase(target, None, False)
        return target


def any_needs_grad(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if tensor._needs_grad():
            return True
    return False


def _are_empty(tensors: list[Tensor]) -> bool:
    for tensor in tensors:
        if tensor._layout.numel:
            return False
    return True


def primitive(
    kind: Kind,
    *,
    edits: bool = False,
    updates: Sequence[str] = (),
    piecewise_linear: bool = False,
    **gradients: Body,
) -> Callable[[Body], Primitive]:
    """Declares a primitive, whose body takes arrays by position and attributes by keyword.

    Each gradient is named for its operand, or is the one `gradients=` for all; `Rules` says what
    they may ask for. With `edits`, the result is the first operand with some elements changed:
    the body may write to that operand and return it, and a kernel must copy it to the result
    unless they are one tensor. `updates` names operands that are written besides, unseen by
    autograd, as running statistics are. With `piecewise_linear`, its second derivative is zeros,
    where otherwise its gradient would not depend on the operands at all.
    """
    return lambda body: Primitive(body, kind, gradients, edits, updates, piecewise_linear)


@primitive(Kind.SELECTS, x=lambda grad: grad)
def copy(x: Array) -> Array:
    """The result's layout does all the work: it broadcasts, casts, transposes or changes device."""
    return x


copy.crosses_devices = True


@primitive(Kind.MOVES)
def uninitialised() -> None:
    """Allocates its result and leaves it at that."""


uninitialised.only_allocates = True


class View(Primitive):
    """A primitive that only looks at its operand's storage in another way."""

    def __call__(self, x: Tensor, /, **attributes: Any) -> Tensor:  # type: ignore[override]
        return self.bind((), (x,), attributes)[0]

    def bind(
        self, results: tuple[Any, ...], operands: tuple[Any, ...], attributes: dict[str, Any]
    ) -> list[Tensor]:
        """The body decides the results' layouts, so `results` is ignored."""
        x = operands[0]
        found = self.body(x._layout, **attributes)
        is_several = type(found) is list
        places = found if is_several else [found]
        if current_thread().primitive_modes:
            layouts = [place if type(place) is Layout else place[0] for place in places]
            call = describe(self, layouts, operands, attributes)
            is_handled, answer = intercept(TransformMode, "bind", call, [x], None)
            if is_handled:
                return list(answer)
        views = [_look(x, place) for place in places]
        if self.rules.by_position[0] is not None:  # Otherwise it is cut off, as `detach` is.
            is_recording = current_thread().grad_enabled
            restriction = x._restriction if x._base is not None else None
            if not is_recording:
                restriction = history.UNRECORDED
            elif is_several and restriction is None:
                restriction = history.ONE_OF_SEVERAL
            for view in views:
                view._base = x if x._base is None else x._base
                view._restriction, view._edge_version = restriction, x._counter.version
            if is_recording and x._needs_grad():
                record(describe(self, views, operands, attributes), self.rules, [x], views)
        return views


def _look(x: Tensor, place: Any) -> Tensor:
    if type(place) is Layout:
        return wrap(x._storage, x._offset, place, x._counter)
    layout, shift = place
    return wrap(x._storage, x._offset + shift * layout.itemsize, layout, x._counter)


def view(*, piecewise_linear: bool = False, **gradients: Body) -> Callable[[Body], View]:
    """Declares a view. Its body takes a layout and returns another, or a list of several.

    A view that starts at another element than its operand returns the pair of its layout and
    that distance, in elements of its own dtype.
    """
    return lambda body: View(body, Kind.VIEW, gradients, piecewise_linear=piecewise_linear)


class Fused(Primitive):
    """A formula in ops, which a backend may replace with one kernel. Call it like the formula."""

    def __init__(
        self,
        body: Body,
        describe_results: Body,
        gradients: Mapping[str, Body],
        elementwise: bool = False,
        piecewise_linear: bool = False,
    ) -> None:
        super().__init__(body, Kind.FORMULA, gradients, piecewise_linear=piecewise_linear)
        self.describe_results, self.elementwise = describe_results, elementwise

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.body)

    def __call__(self, *operands: Operand, **attributes: Any) -> Any:  # type: ignore[override]
        if (
            not self.rules.functions and current_thread().grad_enabled
        ):  # Its kernel has no gradient.
            return self.body(*operands, **attributes)
        results = self.describe_results(*operands, **attributes)
        if type(results) is tuple:
            return tuple(self.bind(results, operands, attributes))
        return self.bind((results,), operands, attributes)[0]

    def into(self, result: Destination, *operands: Operand, **attributes: Any) -> Tensor:
        """Calls it as any other primitive is called, with the layout or the tensor to write."""
        return self.bind((result,), operands, attributes)[0]


def formula_kernel(call: Call) -> Kernel:
    """A kernel for a `Fused` primitive that runs its formula."""

    def kernel(*tensors: Tensor) -> None:
        count, outer = (
            len(call.results),
            (thread.grad_enabled, thread.function_modes),
        )
        try:
            thread.grad_enabled, thread.function_modes = False, ()
            returned = call.primitive.body(*call.group(tensors[count:]), **call.attributes)
            for at, values in enumerate(returned if count > 1 else [returned]):
                tensors[at].data.copy_(values)
        finally:
            thread.grad_enabled, thread.function_modes = outer

    return kernel


def fused(
    results: Body, *, elementwise: bool = False, piecewise_linear: bool = False, **gradients: Body
) -> Callable[[Body], Fused]:
    """Declares a formula in ops that a backend may replace with one kernel.

    `results` takes the formula's arguments and returns the layout of its result, or a tuple of
    several. The formula must return new tensors. Without a kernel it runs as it is written, and
    is differentiated like any other code.

    The gradients are given as for a primitive, and serve the kernel. A formula without any, such
    as that of a gradient, always runs as it is written in grad mode, so under `create_graph`. The
    kernel of an `elementwise` one may be given an operand as its result.
    """
    return lambda body: Fused(body, results, gradients, elementwise, piecewise_linear)
