"""The in-place and `out=` forms of an op, derived from the form that returns a new tensor."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from enum import IntFlag
from typing import Any

from refflow.core import history, plan
from refflow.core.dtypes import uint8
from refflow.core.layout import dense
from refflow.core.modes import thread
from refflow.core.plan import Instruction, Placeholder, Trace
from refflow.core.primitive import copy, uninitialised
from refflow.core.promotion import can_cast
from refflow.core.step import Step, spans_meet
from refflow.core.tensor import Tensor, wrap

Form = Callable[..., Any]


class Out(IntFlag):
    """What an op asks of its `out=` argument."""

    CASTS = 1  # The result is cast to the dtype of `out`, but never to a lower category.
    EXACT = 2  # `out` must have the result's dtype.
    DISJOINT = 4  # `out` must not overlap any input.
    FLAT = 8  # An `out` with the right number of elements is filled in order and keeps its shape.
    ANY = 16  # The result is cast to any dtype, because every dtype holds its values.


_redirected = plan.new_cache()  # a step, as it is when it writes to another layout


def in_place(body: Form) -> Form:
    """From `body(x, ...)`, the function that leaves the result in `x`."""

    def form(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        if not isinstance(target, Tensor):
            raise TypeError(f"only a tensor can be written to, not {type(target).__name__}")
        trace = thread.trace
        if trace is None:
            source = target.clone() if target.requires_grad else target
            return target.copy_(_checked(body(source, *args, **kwargs), target))
        start = len(trace.instructions)
        result = body(target, *args, **kwargs)
        steps = trace.instructions[start:]
        earlier = steps[:-1] if _can_redirect(steps, target, result) else steps
        if any(trace.register(target) in each.operands for each in earlier):
            del trace.instructions[start:]  # those steps may save what the last one overwrites
            result = body(target.clone(), *args, **kwargs)
        return _assign(trace, start, target, _checked(result, target))

    return form


def _checked(result: Tensor, target: Tensor) -> Tensor:
    if result.shape != target.shape:
        raise RuntimeError(
            f"the result has shape {tuple(result.shape)}, but the tensor written to has shape "
            f"{tuple(target.shape)}"
        )
    _check_kind(result, target)
    return result


def _check_kind(result: Tensor, target: Tensor) -> None:
    if not can_cast(result.dtype, target.dtype):
        raise RuntimeError(f"a {result.dtype.name} result cannot be cast to {target.dtype.name}")
    if result.device is not target.device and (result.ndim or result.device.type != "cpu"):
        raise RuntimeError(f"the result is on {result.device}, not on {target.device}")


def _assign(trace: Trace, start: int, target: Tensor, result: Tensor) -> Tensor:
    """Lets the step that made `result` write to `target` instead, or else adds one that copies."""
    if not _can_redirect(trace.instructions[start:], target, result):
        copy(target._layout, result)
    step, operands, _, _ = trace.instructions.pop()
    call = step.call.into(target._layout)
    if target._layout.is_expanded and any(layout.ndim for layout in call.inputs):
        raise RuntimeError(
            f"the tensor written to has strides {target.stride()}: several of its elements refer "
            "to a single memory location. Clone it first."
        )
    written = trace.placeholder(target._layout)  # at run time, the target itself
    operands = [trace.register(target), *operands]
    key = plan.context(), step, target._layout
    if key not in _redirected:
        plan.remember(_redirected, key, call.primitive.step(call))
    step = _redirected[key]
    trace.instructions.append(Instruction(step, operands, [written.register], in_place=True))
    return written


def _can_redirect(steps: list[Instruction], target: Tensor, result: Tensor) -> bool:
    if not steps or not isinstance(result, Placeholder) or steps[-1].results != [result.register]:
        return False
    step, wanted = steps[-1].step, target._layout
    if not isinstance(step, Step) or step.call.updated or steps[-1].in_place:
        return False
    if (wanted.dtype, wanted.device) != (result.dtype, result.device):
        return False
    primitive = step.call.primitive  # a formula's kernel may exist for its own layout alone
    return primitive.kind.elementwise or primitive.edits or wanted is result._layout


def check_out(rules: Out, out: Any, tensors: list[Tensor]) -> None:
    """The checks on `out` that depend on more than layouts. `tensors` has all the arguments."""
    if thread.grad_enabled and any(tensor.requires_grad for tensor in tensors):
        raise RuntimeError("out= does not support autograd, but an argument requires grad")
    if Out.DISJOINT in rules:
        for target in out if isinstance(out, tuple | list) else [out]:
            if isinstance(target, Tensor) and target._layout.is_dense:
                overlapping = [x for x in tensors if x._layout.is_dense and spans_meet(x, target)]
                if len(overlapping) > 1:  # one of them is the target itself
                    raise RuntimeError(
                        "out overlaps an input: some of their elements refer to a single memory "
                        "location. Clone the input first."
                    )


def with_out(body: Form, rules: Out) -> Form:
    """From `body(...)`, the function that leaves its results in `out`, resized if need be."""

    def form(*args: Any, out: Any, **kwargs: Any) -> Any:
        trace = thread.trace
        start = len(trace.instructions) if trace else 0
        returned = body(*args, **kwargs)
        several = isinstance(returned, tuple)
        results, targets = (returned, out) if several else ([returned], [out])
        if not (
            isinstance(targets, tuple | list)
            and len(targets) == len(results)
            and all(isinstance(target, Tensor) for target in targets)
        ):
            wanted = f"a tuple of {len(results)} tensors" if several else "a tensor"
            raise TypeError(f"out must be {wanted}, not {type(out).__name__}")
        pairs = list(zip(results, targets, strict=True))
        if Out.ANY in rules:
            pairs = [(result.to(target.dtype), target) for result, target in pairs]
        for result, target in pairs:  # all, before any is touched
            _check_kind(result, target)
            if Out.EXACT in rules and result.dtype is not target.dtype:
                raise RuntimeError(
                    f"out must have the result's dtype {result.dtype.name}, not {target.dtype.name}"
                )
        for result, target in pairs:
            if Out.FLAT in rules and target.numel() == result.numel() > 0:
                result = result.view(target.shape)
            if target.shape != result.shape:
                _resize(target, result)
            if trace is None:
                target.copy_(result)
            else:
                _assign(trace, start, target, result)
        return getattr(returned, "_make", tuple)(targets) if several else out

    return form


def _resize(target: Tensor, result: Tensor) -> None:
    if target._offset >= 0 and target.numel():  # asking for the offset keeps this out of plans
        warnings.warn(
            f"out was resized from {tuple(target.shape)} to {tuple(result.shape)}", stacklevel=5
        )
    layout = result._layout.but(dtype=target.dtype, device=target.device, conj=False, neg=False)
    reserve(target, layout.nbytes)
    target._layout = layout


def reserve(tensor: Tensor, nbytes: int) -> None:
    """Grows the storage, if needed, to hold `nbytes` from the tensor's first element on."""
    storage, needed = tensor._storage, tensor._offset + nbytes
    if not nbytes or needed <= storage.nbytes:
        return
    if storage.nbytes and (storage.loans or (storage.remote and storage.remote.is_lent)):
        raise RuntimeError(
            f"the storage cannot grow from {storage.nbytes} to {needed} bytes, because NumPy, "
            "another library or another process shares it. Clone the tensor first."
        )
    larger = uninitialised(dense([needed], uint8, tensor.device))
    if storage.nbytes:
        old = dense([storage.nbytes], uint8, tensor.device)
        wrap(larger._storage, 0, old).copy_(wrap(storage, 0, old))
    storage.adopt(larger._storage)


def reshaping_in_place(function: Form) -> Form:
    """From a view, such as `t`, the function that makes a tensor itself look that way."""

    def form(target: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        seen = function(target, *args, **kwargs)
        recorded = thread.grad_enabled and target.requires_grad
        if recorded:
            history.check_recordable(target)
        target._layout, target._offset = seen._layout, seen._offset
        target._counter.version += 1
        if recorded and target._base is None:  # a view is now out of date, and will catch up
            target._attach(seen._edge)
        return target

    return form
