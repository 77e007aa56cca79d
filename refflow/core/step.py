"""Steps: a primitive bound to a kernel, which runs on tensors and records itself for autograd.

Every op comes down to these few lines, so they are written for speed: whatever depends on layouts
alone is worked out beforehand, and the commonest shapes of call are spelled out.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from refflow.core import history
from refflow.core.gradients import CallNode
from refflow.core.graph import Edge
from refflow.core.layout import Layout
from refflow.core.modes import thread
from refflow.core.tensor import Tensor

if TYPE_CHECKING:
    from refflow.core.backend import Backend, Kernel
    from refflow.core.primitive import Call

_new = object.__new__


class _Recording:
    is_view = False

    def __init__(self, call: Call) -> None:
        self.call = call
        rules = call.primitive.rules
        self.inexact = [i for i, layout in enumerate(call.results) if layout.dtype.is_inexact]
        covered = [bool(self.inexact) and rules.covers(name) for name in call.owners]
        self.undifferentiable = [position for position, each in enumerate(covered) if not each]

    def edges(self, operands: Sequence[Tensor]) -> tuple[Edge | None, ...]:
        if not self.undifferentiable:
            return tuple([x._edge if x._base is None else x._current_edge() for x in operands])
        skipped = self.undifferentiable
        return tuple(
            [None if at in skipped else x._current_edge() for at, x in enumerate(operands)]
        )

    def record(self, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        edges = self.edges(operands)
        if any(edges):
            node = CallNode(self.call, edges)
            for index in self.inexact:
                results[index]._edge = node, index
                results[index]._storage.tracked = True
            if self.call.saves:
                node.save(operands, results)


class Step(_Recording):
    """`run(*operands)` returns a new result, or a list of several. `write` fills a given one."""

    def __init__(self, call: Call, backend: Backend, kernel: Kernel) -> None:
        super().__init__(call)
        self.kernel = kernel
        self.allocators = [backend.allocator(layout) for layout in call.results]
        if thread.watchers:
            self.allocators = list(map(_announcing, self.allocators))
        self.several = len(call.results) > 1
        self.elementwise = call.primitive.elementwise
        self.run: Callable[..., Any] = self._run_any
        if not self.several and not call.updated:
            count = len(call.inputs)
            self.run = (
                self._unary() if count == 1 else self._binary() if count == 2 else self._one()
            )
        is_pure = call.primitive.kind.name not in ("DRAWS", "COMMUNICATES") and not call.updated
        self.is_repeatable = backend.keeps_constants and is_pure and not thread.watchers

    def _run_any(self, *operands: Tensor) -> Tensor | list[Tensor]:
        for position in self.call.updated:
            _check_writable(operands[position])
        results = [allocate() for allocate in self.allocators]
        self.kernel(*results, *operands)
        for position in self.call.updated:
            operands[position]._storage.writes += 1
        if thread.grad_enabled:
            self.record(operands, results)
        return results if self.several else results[0]

    def _one(self) -> Callable[..., Tensor]:
        allocate, kernel, record = self.allocators[0], self.kernel, self.record

        def run(*operands: Tensor) -> Tensor:
            result = allocate()
            kernel(result, *operands)
            if thread.grad_enabled:
                record(operands, (result,))
            return result

        return run

    def _unary(self) -> Callable[[Tensor], Tensor]:
        allocate, kernel, record = self.allocators[0], self.kernel, self.record

        def run(x: Tensor) -> Tensor:
            result = allocate()
            kernel(result, x)
            if x._storage.tracked and thread.grad_enabled:
                record((x,), (result,))
            return result

        return run

    def _binary(self) -> Callable[[Tensor, Tensor], Tensor]:
        allocate, kernel, record, call = self.allocators[0], self.kernel, self.record, self.call
        is_plain = not self.undifferentiable and not call.saves

        def run(x: Tensor, y: Tensor) -> Tensor:
            result = allocate()
            kernel(result, x, y)
            if (x._storage.tracked or y._storage.tracked) and thread.grad_enabled:
                if not is_plain or x._base is not None or y._base is not None:
                    record((x, y), (result,))
                elif x._edge or y._edge:
                    result._edge = CallNode(call, (x._edge, y._edge)), 0
                    result._storage.tracked = True
            return result

        return run

    def write(self, target: Tensor, *operands: Tensor) -> Tensor:
        """Computes the result in `target`. If this raises, `target` is as it was."""
        storage = target._storage
        tracked = storage.tracked
        if storage.read_only:
            _check_writable(target)
        given = operands
        for operand in given:
            tracked = tracked or operand._storage.tracked
            if operand._storage is storage and not (operand is target and self.elementwise):
                operands = self._apart_from(target, given)
        if tracked and thread.grad_enabled and self.inexact:
            edges = self.edges(operands)
            if any(edges) or target.requires_grad:
                return self._write_recorded(target, operands, edges)
        self.kernel(target, *operands)
        target._counter.version += 1
        storage.writes += 1
        return target

    def _apart_from(self, target: Tensor, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The operands, with copies in place of those that the kernel would write over."""
        primitive, kept = self.call.primitive, []
        for position, x in enumerate(operands):
            in_step = self.elementwise or (primitive.edits and position == 0)
            if not spans_meet(x, target) or (in_step and _same_elements(x, target)):
                kept.append(x)
            elif x._layout.is_dense and target._layout.is_dense and not _same_elements(x, target):
                raise RuntimeError(
                    "an input and the tensor written to overlap: some of their elements refer to "
                    "a single memory location. Clone the input first."
                )
            else:
                kept.append(x._snapshot())
        return tuple(kept)

    def _write_recorded(
        self, target: Tensor, operands: Sequence[Tensor], edges: tuple[Edge | None, ...]
    ) -> Tensor:
        history.check_recordable(target)
        if operands and operands[0] is target and edges[0]:
            edges = (history.edge_before_write(target), *edges[1:])
        node = CallNode(self.call, edges)
        wanted = node.wanted()
        to_save = [
            x._snapshot() if position in wanted and x is target else x
            for position, x in enumerate(operands)
        ]
        had_part = any(x is target and edge for x, edge in zip(operands, edges, strict=True))
        node.save(to_save, ())
        self.kernel(target, *operands)
        target._counter.version += 1
        target._storage.writes += 1
        node.save_results([target])
        history.rebase(target, (node, 0) if any(edges) else None, had_part)
        return target


def _announcing(allocate: Callable[[], Tensor]) -> Callable[[], Tensor]:
    def announced() -> Tensor:
        made = allocate()
        if capture := thread.capture:
            capture.allocated(made._storage)
        return made

    return announced


def _check_writable(target: Tensor) -> None:
    if target._storage.read_only:
        raise RuntimeError("cannot write to a read-only tensor, such as one over a read-only array")


def spans_meet(a: Tensor, b: Tensor) -> bool:
    start = max(a._offset, b._offset)
    end = min(a._offset + a._layout.nbytes, b._offset + b._layout.nbytes)
    return a._storage is b._storage and start < end


def _same_elements(a: Tensor, b: Tensor) -> bool:
    x, y = a._layout, b._layout
    if (a._offset, x.shape, x.dtype.itemsize) != (b._offset, y.shape, y.dtype.itemsize):
        return False
    return all(n == 1 or s == t for n, s, t in zip(x.shape, x.strides, y.strides, strict=True))


class ViewStep(_Recording):
    """`run(x)` returns a tensor on the storage of `x`, or a list of several."""

    is_view = is_repeatable = True

    def __init__(self, call: Call, shifts: Sequence[int], several: bool) -> None:
        super().__init__(call)
        self.several = several
        follows = bool(call.primitive.rules.rules)  # else it is cut off, as `detach` is
        self.viewers = [
            viewer(layout, shift, None if several else self.record) if follows else _cut(layout)
            for layout, shift in zip(call.results, shifts, strict=True)
        ]
        self.run: Callable[[Tensor], Any] = self._run_several if several else self.viewers[0]

    def _run_several(self, x: Tensor) -> list[Tensor]:
        views = [make(x) for make in self.viewers]
        if thread.grad_enabled:
            for view in views:
                view._restriction = view._restriction or history.ONE_OF_SEVERAL
            if x._storage.tracked:
                self.record((x,), views)
        return views


def view_of(x: Tensor, layout: Layout, shift: int) -> Tensor:
    """A view with this layout, `shift` bytes into `x`, that has not been recorded."""
    view = _new(Tensor)
    view._storage = x._storage
    view._counter = counter = x._counter
    view._offset = x._offset + shift
    view._layout = layout
    view._edge = None
    view._edge_version = counter.version
    if x._base is None:
        view._base, view._restriction = x, None
    else:
        view._base, view._restriction = x._base, x._restriction
    if not thread.grad_enabled:
        view._restriction = history.UNRECORDED
    return view


def viewer(
    layout: Layout, shift: int, record: Callable[..., None] | None = None
) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        view = view_of(x, layout, shift)
        if record and x._storage.tracked and thread.grad_enabled:
            record((x,), (view,))
        return view

    return run


def _cut(layout: Layout) -> Callable[[Tensor], Tensor]:
    def run(x: Tensor) -> Tensor:
        alias = x._alias()
        alias._layout = layout
        return alias

    return run
