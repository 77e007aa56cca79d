"""Primitives: the few operations that have a body of their own, and that backends implement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import Any, TypeVar

from refflow.core import modes, plan
from refflow.core.backend import backend_for
from refflow.core.gradients import Rules
from refflow.core.layout import Layout
from refflow.core.step import Step, ViewStep
from refflow.core.storage import Array
from refflow.core.tensor import Tensor
from refflow.core.watching import watched

Item = TypeVar("Item")
Operand = Tensor | Sequence[Tensor] | None
Body = Callable[..., Any]


class Kind(Enum):
    """What a primitive does to numbers. The reference's precision follows, and the oracle's bound.

    The first three work element by element, broadcast their operands, and accept any layout for
    their result, even that of an operand which they overwrite.
    """

    POINTWISE = auto()  # a rounded function: `exp`, `add`
    COMPARES = auto()  # a decision, taken in the stated dtype: `eq`, `floor`, `floor_divide`
    SELECTS = auto()  # an operand's value, at most rounded: `copy`, `where`, `maximum`
    MOVES = auto()  # operands' values in other places, or their indices: `gather`, `amax`, `sort`
    SUMS = auto()  # sums of products, linear in each operand: `sum`, `matmul`, convolution
    REDUCES = auto()  # any other rounded function over the attribute `dims`: `prod`, `softmax`
    SOLVES = auto()  # backward-stable linear algebra on the last two dims: `inv`
    DRAWS = auto()  # random numbers, from the host's generator
    COMMUNICATES = auto()  # values from other processes, which all call it in one order
    VIEW = auto()  # no numbers at all
    FORMULA = auto()  # whatever the ops in its body do

    @property
    def computes(self) -> bool:
        """Whether it rounds, so that the reference should run it in float64."""
        return self in (Kind.POINTWISE, Kind.SUMS, Kind.REDUCES, Kind.SOLVES)

    @property
    def elementwise(self) -> bool:
        return self in (Kind.POINTWISE, Kind.COMPARES, Kind.SELECTS)


class Primitive:
    """A NumPy body with its gradient. Call it with its results' layouts, then its operands."""

    def __init__(
        self,
        body: Body,
        kind: Kind,
        gradients: Mapping[str, Body],
        edits: bool = False,
        updates: Sequence[str] = (),
        piecewise_linear: bool = False,
    ) -> None:
        self.piecewise_linear = piecewise_linear
        self.body, self.kind, self.edits, self.updates = body, kind, edits, updates
        self.elementwise = kind.elementwise
        self.name = body.__name__.lstrip("_")
        self.operands = body.__code__.co_varnames[: body.__code__.co_argcount]
        self.rules = Rules(self.operands, gradients)
        self.__doc__ = body.__doc__
        self._steps = plan.new_cache()

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def __call__(self, result: Layout, *operands: Operand, **attributes: Any) -> Tensor:
        return self.several([result], *operands, **attributes)[0]

    def several(
        self, results: Sequence[Layout], *operands: Operand, **attributes: Any
    ) -> Sequence[Tensor]:
        """Calls a primitive that has more than one result."""
        tensors: list[Tensor] = []
        key = plan.context(), plan.describe((results, operands, attributes), tensors)
        step = self._steps.get(key)
        if step is None:
            step = self.step(Call(self, tuple(results), _layouts(operands), attributes))
            plan.remember(self._steps, key, step)
        return plan.perform(step, tensors)

    def step(self, call: Call) -> Step | ViewStep:
        _check_devices(call)
        backend = backend_for(call)
        if self is uninitialised or call.is_empty:
            return Step(call, backend, lambda *tensors: None)  # so no kernel meets an empty result
        own = backend.find(call)
        kernel = watched(call, backend, own or backend.fallback(call), is_own=own is not None)
        return Step(call, backend, kernel)


class Call:
    """A primitive with all about one call of it that is known before the values are."""

    def __init__(
        self,
        primitive: Primitive,
        results: tuple[Layout, ...],
        operands: tuple[Any, ...],
        attributes: Mapping[str, Any],
    ) -> None:
        self.primitive, self.results, self.attributes = primitive, results, attributes
        self.operands = operands  # for each parameter a layout, a tuple of layouts, or None
        self.owners: list[str] = []  # for each flat operand, the name of its parameter
        self.inputs: list[Layout] = []  # and its layout
        for name, operand in zip(primitive.operands, operands, strict=True):
            members = [operand] if isinstance(operand, Layout) else operand or []
            self.owners += [name] * len(members)
            self.inputs += members
        self.layouts = (*results, *self.inputs)
        inexact = [at + 1 for at, layout in enumerate(results) if layout.dtype.is_inexact]
        self.differentiable_results = max(inexact, default=0)  # indices that follow have no part
        # What `CallNode` has worked out about the gradients of this call.
        self.wanted: dict[tuple[bool, ...], tuple[int, ...]] = {}
        self.backward_plans: dict[tuple[Any, ...], Any] = {}
        self.updated = [i for i, name in enumerate(self.owners) if name in primitive.updates]

    def group(self, flat: Iterable[Item]) -> list[Any]:
        """Arranges one item per flat operand as the primitive takes them, with lists and Nones."""
        items = iter(flat)
        return [
            [next(items) for _ in operand] if type(operand) is tuple else operand and next(items)
            for operand in self.operands
        ]

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute."""
        return not self.updated and not any(layout.numel for layout in self.results)

    @cached_property
    def saves(self) -> list[set[int]] | None:
        return self.primitive.rules.saves(self)

    def into(self, destination: Layout) -> Call:
        return Call(self.primitive, (destination,), self.operands, self.attributes)


def _layouts(operands: Iterable[Any]) -> tuple[Any, ...]:
    return tuple(
        each._layout if isinstance(each, Tensor) else None if each is None else _layouts(each)
        for each in operands
    )


def _check_devices(call: Call) -> None:
    if call.primitive is copy:
        return
    here = call.results[0].device
    for name, layout in zip(call.owners, call.inputs, strict=True):
        is_number = layout.device.type == "cpu" and not layout.ndim
        if layout.device is not here and not is_number:
            raise RuntimeError(
                f"expected all tensors on the same device, but {name} is on {layout.device} "
                f"and another on {here}"
            )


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


@primitive(Kind.MOVES)
def uninitialised() -> None:
    """Allocates its result and leaves it at that."""


class View(Primitive):
    """A primitive that only looks at its operand's storage in another way."""

    def __call__(self, x: Tensor, /, **attributes: Any) -> Tensor:  # type: ignore[override]
        return self.several((), x, **attributes)[0]

    def step(self, call: Call) -> ViewStep:
        found = self.body(*call.operands, **call.attributes)
        places = [
            (place, 0) if isinstance(place, Layout) else place
            for place in (found if isinstance(found, list) else [found])
        ]
        results = tuple(layout for layout, _ in places)
        shifts = [shift * layout.dtype.itemsize for layout, shift in places]
        call = Call(self, results, call.operands, call.attributes)
        return ViewStep(call, shifts, isinstance(found, list))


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
        gradients: Mapping[str, Body],
        elementwise: bool = False,
        piecewise_linear: bool = False,
    ) -> None:
        super().__init__(body, Kind.FORMULA, gradients, piecewise_linear=piecewise_linear)
        self.elementwise = elementwise
        self._planned = plan.planned(self._kernel_or_formula, self.name)
        self.__signature__ = inspect.signature(body)

    def __call__(self, *operands: Operand, **attributes: Any) -> Any:  # type: ignore[override]
        if modes.thread.grad_enabled and not self.rules.rules:  # a kernel has no gradient
            return self.body(*operands, **attributes)
        return self._planned(*operands, **attributes)

    def _kernel_or_formula(self, *operands: Operand, **attributes: Any) -> Any:
        if (trace := modes.thread.trace) is None:  # it cannot be planned
            return self.body(*operands, **attributes)
        start = len(trace.instructions)
        returned = self.body(*operands, **attributes)
        results = returned if isinstance(returned, tuple) else (returned,)
        call = Call(self, _layouts(results), _layouts(operands), attributes)
        backend = backend_for(call)
        if call.is_empty or not (kernel := backend.find(call)):
            return returned
        del trace.instructions[start:]
        tensors: list[Tensor] = []
        plan.describe(operands, tensors)
        outputs = plan.perform(Step(call, backend, watched(call, backend, kernel)), tensors)
        return tuple(outputs) if isinstance(returned, tuple) else outputs[0]


def fused(body: Body) -> Fused:
    """Declares a formula in ops, mostly of a gradient, whose kernel has no gradient itself.

    So in grad mode, as under `create_graph`, it runs as written.
    """
    return Fused(body, {})


def fusable(
    *, elementwise: bool = False, piecewise_linear: bool = False, **gradients: Body
) -> Callable[[Body], Fused]:
    """Declares a part of a composite that a backend may replace with one kernel.

    Without a kernel the formula runs, and is differentiated like any other. The gradients, given
    as for a primitive, are for the kernel. The formula must return new tensors. The kernel of
    an `elementwise` one may be given an operand as its result.
    """
    return lambda body: Fused(body, gradients, elementwise, piecewise_linear)
