"""The base classes of the built-in optimizers, which update parameters in batches if they can."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np

from refflow.autograd import enable_grad
from refflow.core.dispatch.function_modes import call_overridable
from refflow.core.dispatch.primitive import Primitive
from refflow.core.state import get_default_dtype, thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU, device
from refflow.core.tensor.metadata import Shape, TensorMeta, dense
from refflow.core.tensor.storage import storage_over
from refflow.core.tensor.tensor import from_array, wrap
from refflow.ops.creation.factories import full_like, zeros_like
from refflow.ops.pointwise.complex_numbers import view_as_real
from refflow.optim.optimizer import Closure, Group, Optimizer, ParamsT, State
from refflow.optim.settings import Rule, check


def operand(numbers: Any) -> Tensor:
    """Wraps numbers that change between steps in a float64 tensor, which no graph freezes."""
    values = np.array(numbers, np.float64)
    return wrap(storage_over(values.reshape(-1).view(np.uint8)), 0, _meta(values.shape))


@cache
def _meta(shape: Shape, dtype: dtypes.dtype = dtypes.float64, where: device = CPU) -> TensorMeta:
    return dense(shape, dtype, where)


def host_number(value: float) -> Tensor:
    """Returns a 0-d CPU tensor for a parameter's state, such as its step counter."""
    wide = get_default_dtype() is dtypes.float64
    return from_array(np.array(value, np.float64 if wide else np.float32))


def filled(parameter: Tensor, value: float) -> Tensor:
    """Returns a buffer full of `value`. A complex buffer has it in both parts of each element."""
    return full_like(parameter, complex(value, value) if parameter.is_complex() else value)


class Builtin(Optimizer):
    """An optimizer whose groups are independent, and that evaluates the loss once per step.

    `foreach`, `fused` and `capturable` choose among PyTorch's implementations. They are kept in
    the groups, and change nothing here.
    """

    def __init__(self, params: ParamsT, defaults: Group, **rules: Rule) -> None:
        check(self, defaults, **rules)
        super().__init__(params, defaults)

    def step(self, closure: Closure | None = None) -> Any:
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        # This does what `no_grad` does, with less overhead.
        was_enabled, thread.grad_enabled = thread.grad_enabled, False
        try:
            for group in self.param_groups:
                self._step_group(group)
        finally:
            thread.grad_enabled = was_enabled
        return loss

    def _step_group(self, group: Group) -> None:
        for parameter in group["params"]:
            if (grad := parameter._grad) is not None:
                is_sparse = grad._is_sparse_layout or parameter._is_sparse_layout
                update = self._update_sparse if is_sparse else self._update
                update(parameter, grad, group)

    def _update(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        raise NotImplementedError

    def _update_sparse(self, parameter: Tensor, grad: Tensor, group: Group) -> None:
        raise RuntimeError(
            f"{type(self).__name__} does not support sparse gradients; "
            "SparseAdam, Adagrad and SGD do"
        )

    @cached_property
    def _cells(self) -> dict[int, tuple[Any, Any]]:
        return {}

    def _cell(self, number: Tensor) -> Any:
        """Returns a memoryview of a 0-d tensor, so that `cell[()]` accesses it without an op."""
        known = self._cells.get(id(number))
        if known is None or known[0] is not number._storage.bytes:  # Sharing moves the bytes.
            if len(self._cells) > 2 * len(self._host_state) * len(self.state):
                self._cells.clear()  # The state has been replaced.
            if not number.is_cpu:  # A script has moved the whole state to its device.
                number.data = number.cpu()
            cell = number.numpy().reshape(()).data
            known = self._cells[id(number)] = number._storage.bytes, cell
        return known[1]

    def _count(self, state: State) -> float:
        """Increments the step counter, and returns its new value."""
        cell = self._cell(state["step"])
        count: float = cell[()] + 1
        cell[()] = count
        return count

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Fills in the settings that a checkpoint lacks, and turns its step counts into tensors."""
        super().__setstate__(state)
        if "defaults" in state:  # The whole optimizer was pickled.
            own = next(c for c in type(self).__mro__ if c.__module__.startswith(f"{__package__}."))
            for name, setting in list(inspect.signature(own).parameters.items())[1:]:
                self.defaults.setdefault(name, setting.default)
        for group in self.param_groups:
            for name, default in self.defaults.items():
                group.setdefault(name, default)
        for own in self.state.values():
            for name in self._host_state:
                if isinstance(own, dict) and isinstance(own.get(name), int | float):
                    own[name] = host_number(own[name])
            if isinstance(own, dict) and getattr(own.get("momentum_buffer"), "is_sparse", False):
                # PyTorch's SGD keeps a sparse buffer, and this one keeps a dense buffer.
                own["momentum_buffer"] = own["momentum_buffer"].to_dense()


class Batch(NamedTuple):
    """Parameters that have the same group, dtype, device and step count."""

    group: Group
    parameters: list[Tensor]
    grads: list[Tensor]
    states: list[State]

    def numbers(self, own: Sequence[Any]) -> list[float]:
        """Returns the gradient's sign and the two kinds of weight decay, followed by `own`."""
        group = self.group
        decay, shrink = float(group.get("weight_decay", 0)), 1.0
        if group.get("decoupled_weight_decay"):
            decay, shrink = 0.0, 1 - float(group["lr"]) * decay
        return [-1 if group["maximize"] else 1, decay, shrink, *map(float, own)]

    def run(
        self,
        step: Primitive,
        numbers: Sequence[Any],
        *buffers: str | None,
        **attributes: Any,
    ) -> None:
        """Calls an optimizer's primitive. `buffers` names its state, with None for unused ones."""
        first = self.parameters[0]
        lists = [self.parameters, self.grads]
        lists += [[state[name] for state in self.states] if name else [] for name in buffers]
        shapes = [x._desc.shape for x in self.parameters]
        for name, tensors in zip(("grad", *buffers), lists[1:], strict=True):
            if tensors and [x._desc.shape for x in tensors] != shapes:
                found = [x._desc.shape for x in tensors]
                raise RuntimeError(f"parameters of shapes {shapes} have {name} of shapes {found}")
        if first.is_complex():
            lists = [[view_as_real(x.resolve_conj()) for x in each] for each in lists]
        changing = operand(self.numbers(numbers))
        changing = changing if first.is_cpu else changing.to(first.device)
        real = lists[0][0]._desc
        step.several((_meta((), real.dtype, real.device),), changing, *lists, **attributes)
        for parameter in self.parameters:
            parameter._counter.version += 1


class Elementwise(Builtin):
    """An optimizer whose update is elementwise, so that one primitive updates a whole batch."""

    def _buffers(self, group: Group) -> Sequence[str | None]:
        """Returns the names of the per-element buffers, with None for each that is not in use."""
        raise NotImplementedError

    def _new_state(self, parameter: Tensor, group: Group) -> State:
        buffers = {name: zeros_like(parameter) for name in self._buffers(group) if name}
        return {"step": host_number(0)} | buffers

    def _advance(self, parameter: Tensor, group: Group) -> tuple[State, Hashable]:
        """Counts a step. Returns the state, and the counters that the update depends on."""
        state = self.state[parameter]
        if not state:
            state.update(self._new_state(parameter, group))
        return state, self._count(state)

    def _update_batch(self, batch: Batch, progress: Any) -> None:
        raise NotImplementedError

    def _step_group(self, group: Group) -> None:
        members = group["params"]
        if len(set(members)) < len(members):  # A kernel must not get one parameter twice.
            for member in members:
                self._step_group(group | {"params": [member]})
        else:
            call_overridable(Elementwise._step_in_batches, members, (self, group))

    def _step_in_batches(self, group: Group) -> None:
        batches: defaultdict[Any, Batch] = defaultdict(lambda: Batch(group, [], [], []))
        for parameter in group["params"]:
            if (grad := parameter._grad) is None:
                continue
            if grad._is_sparse_layout or parameter._is_sparse_layout:
                self._update_sparse(parameter, grad, group)
                continue
            state, progress = self._advance(parameter, group)
            meta = parameter._desc
            if not meta.numel:  # Kernels decline a call that has an empty operand.
                continue
            _, parameters, grads, states = batches[progress, meta.dtype, meta.device]
            parameters.append(parameter)
            grads.append(grad)
            states.append(state)
        for (progress, dtype, _), batch in batches.items():
            if not dtype.is_inexact:
                raise RuntimeError(f"cannot optimize a parameter of dtype {dtype.name}")
            self._update_batch(batch, progress)


@contextmanager
def touched_rows(
    group: Group, parameter: Tensor, grad: Tensor, state: State, buffers: Sequence[str]
) -> Iterator[Batch]:
    """Yields a batch of the elements that a sparse gradient touches, and then writes them back."""
    merged = grad.to_sparse().coalesce()
    places = merged.indices().unbind()
    part, own = parameter[places], {name: state[name][places] for name in buffers}
    yield Batch(group, [part], [merged.values()], [own])
    parameter.index_put_(places, part)
    for name, each in own.items():
        state[name].index_put_(places, each)
