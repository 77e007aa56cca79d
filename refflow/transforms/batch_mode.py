"""The primitive mode behind `vmap`, in which one tensor stands for a whole batch of samples.

The mapped function sees *logical* tensors, which have the shape of one sample and no memory. The
storage of each refers to a *physical* tensor with the batch as its first dim. The mode replaces a
call on logical tensors by a call on physical ones.

Autograd records on both sides. Physical tensors hold the history that `backward` follows from
outside `vmap`. Logical tensors hold the history of a `func.grad` inside it, which gives each sample
its own gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.autograd import view_history
from refflow.core.autograd.vjp import new_node
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.overlap import check_writable
from refflow.core.dispatch.primitive import Rounding, primitive
from refflow.core.dispatch.primitive_modes import FunctionTransform, without_primitive_modes
from refflow.core.dispatch.properties import Effect
from refflow.core.state import thread
from refflow.core.tensor import Tensor
from refflow.core.tensor.base import wrap
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Array, Storage, next_serial
from refflow.ops.rules.batching import for_each_sample, with_rank
from refflow.transforms import batching
from refflow.transforms.shadow import Shadow


class Batch(Shadow):
    """The physical tensor behind a logical storage. It takes the place of a copy on a GPU.

    Its first dim has size 1 while all samples have the same values.
    """

    address, is_lent = 0, True

    def __init__(self, mode: BatchMode, values: Tensor, meta: TensorMeta, offset: int) -> None:
        super().__init__(values, meta, offset)
        self.mode, self.is_shared = mode, False

    def download(self, destination: Array, writes: int) -> None:
        if not self.is_shared:
            raise RuntimeError(
                "vmap(): cannot read the values of a tensor that differs between samples, as "
                "item(), an `if` on a tensor or a size that depends on values would. This error "
                "also occurs if such a tensor is used after vmap has returned"
            )
        self.match_strides()
        start, count = self.values._offset, self.meta.nbytes
        source = self.values._storage.host_bytes()[start : start + count]
        np.copyto(destination[self.offset : self.offset + count], source)


def physical_of(x: Tensor) -> Tensor | None:
    """Returns all the samples behind the storage of a logical tensor, or None for any other."""
    batch = x._storage.remote
    return batch.values if isinstance(batch, Batch) else None


def innermost_batch_mode() -> BatchMode | None:
    return next((x for x in reversed(thread.primitive_modes) if isinstance(x, BatchMode)), None)


@primitive(Rounding.SELECTION, linear_in=["x"], x=lambda grad: grad)
def _make_logical(x: Array) -> Array:
    """The identity. The innermost `BatchMode` returns a logical tensor for it."""
    return x


def without_history(x: Tensor) -> Tensor:
    """Returns `x` without its history, as the start of a graph for a nested differentiation.

    Unlike `detach`, this keeps what enclosing transforms know: its tangent, and the history of
    the physical tensor behind it.
    """
    mode = innermost_batch_mode()
    return x._alias_as(Tensor) if mode is None or mode.owns(x) else _make_logical(x._desc, x)


class BatchMode(FunctionTransform):
    """One level of `vmap`, over `size` samples."""

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self.randomness = size, randomness
        self.first_serial = next_serial()  # Storages from here on were created inside `vmap`.

    def owns(self, x: Tensor) -> bool:
        batch = x._storage.remote
        return isinstance(batch, Batch) and batch.mode is self

    def is_batched(self, x: Tensor) -> bool:
        batch = x._storage.remote
        return isinstance(batch, Batch) and batch.mode is self and not batch.is_shared

    def logical(
        self, values: Tensor, meta: TensorMeta | None = None, shared: bool = False
    ) -> Tensor:
        """Returns the logical tensor for a batch. By default it has the strides of one sample."""
        meta = meta or values._desc.restrided(values.shape[1:], values.stride()[1:])
        storage = Storage(meta.nbytes)
        batch = storage.remote = Batch(self, values, meta, 0)
        batch.is_shared = shared
        return wrap(storage, 0, meta)

    def physical(self, x: Tensor) -> Tensor:
        """Returns the samples of a tensor along a new first dim, of size 1 if they are shared."""
        batch = x._storage.remote
        is_own = isinstance(batch, Batch) and batch.mode is self
        return batch.counterpart(x) if is_own else x.unsqueeze(0)  # type: ignore[union-attr]

    def bind(self, call: Call, operands: Sequence[Tensor], out: Tensor | None) -> Sequence[Tensor]:
        primitive = call.primitive
        if primitive.is_view:
            return self._view(call, operands[0])
        if primitive is _make_logical:
            (x,) = operands
            return [x if self.owns(x) else self.logical(self.physical(x), shared=True)]
        is_random = primitive.effect is Effect.RANDOM and self._draws_per_sample(operands)
        if not (is_random or any(map(self.owns, operands)) or (out is not None and self.owns(out))):
            return call.bind(operands, out)
        if out is None:
            return self._compute(call, operands, is_random)
        # The result is computed first, from copies that the write will not affect.
        with self:
            operands = [x.clone() if x._storage is out._storage else x for x in operands]
        result = dense(out.shape, out.dtype, out.device)
        apart = Call(primitive, (result,), call.operands, call.attributes)
        self._write(out, self._compute(apart, operands, is_random)[0])
        return [out]

    def _view(self, call: Call, x: Tensor) -> Sequence[Tensor]:
        if not self.owns(x):
            return call.bind([x])
        with without_primitive_modes():
            views = call.bind([x])
        if call.primitive.rules.functions:
            return views
        # A view without a gradient, such as `detach`, must cut the physical history too.
        is_shared = not self.is_batched(x)
        return [self.logical(self.physical(y).detach(), y._desc, is_shared) for y in views]

    def _draws_per_sample(self, operands: Sequence[Tensor]) -> bool:
        if self.randomness == "error":
            raise RuntimeError(
                "vmap(): the function draws random numbers; pass randomness='different' or 'same'"
            )
        if self.randomness == "same" and any(map(self.is_batched, operands)):
            raise RuntimeError(
                "vmap(): randomness='same' needs the same distribution for every sample"
            )
        return self.randomness == "different"

    def _compute(self, call: Call, operands: Sequence[Tensor], is_random: bool) -> Sequence[Tensor]:
        primitive, is_shared = (
            call.primitive,
            not (is_random or any(map(self.is_batched, operands))),
        )
        physical = [self.physical(x) for x in operands]
        is_recorded = thread.grad_enabled and any(
            self.owns(x) and x.requires_grad for x in operands
        )
        values: batching.Results
        if primitive.is_decomposition and is_recorded and not primitive.rules.functions:
            values = None
        elif is_shared:
            values = [x.unsqueeze(0) for x in call.bind([x[0] for x in physical])]
        elif is_random and "meta" in call.attributes:
            meta = batching.batched_meta(call.results[0], self.size)
            values = primitive.bind((meta,), (), {**call.attributes, "meta": meta})
        else:
            values = batching.run_batched(call, physical, self.size)
        if values is None and primitive.is_decomposition:
            with self:
                returned = primitive.body(*call.group(operands), **call.attributes)
            return returned if isinstance(returned, tuple) else [returned]
        if values is None:
            if not all(self.is_batched(operands[at]) for at in call.mutated):
                raise _shared_write_error(f"{primitive.name} would update")
            values = batching.run_loop(call, physical, self.size)
        pairs = zip(values, call.results, strict=True)
        results = [self.logical(x, meta, is_shared) for x, meta in pairs]
        if is_recorded:
            self._record(call, operands, results)
        return results

    def _record(self, call: Call, operands: Sequence[Tensor], results: list[Tensor]) -> None:
        """Records a call on the logical side, where tensors from outside are constants."""
        own = [x if self.owns(x) else x._alias() for x in operands]
        if (node := new_node(call, call.primitive.rules, own)) is not None:
            for at, result in enumerate(results[: node.outputs]):
                result._edge = (node, at) if result.dtype.is_inexact else None
            node.save_operands(list(operands))
            node.save_results(results)

    def _write(self, target: Tensor, value: Tensor) -> None:
        check_writable(target)
        is_recorded = thread.grad_enabled and self.owns(value) and value.requires_grad
        is_batched = self.is_batched(value)
        if not self.owns(target) and not (is_batched or is_recorded):
            target.copy_(self.physical(value)[0])
            return
        if not self.owns(target) or (is_batched and not self.is_batched(target)):
            self._give_each_sample_a_copy(target, is_batched)
        base = target if target._base is None else target._base
        if not base.requires_grad:
            target._edge = None  # It may date from before the samples had copies of their own.
        is_recorded = is_recorded or (thread.grad_enabled and base.requires_grad)
        if is_recorded:
            view_history.check_recordable(target)
        self.physical(target).copy_(with_rank(self.physical(value), target.ndim + 1))
        target._counter.version += 1
        if is_recorded:
            edge = value._current_edge() if self.owns(value) else None
            view_history.rebase(target, edge, False)

    def _give_each_sample_a_copy(self, target: Tensor, is_batched: bool) -> None:
        """Prepares a tensor that all samples have shared so far for a write that differs."""
        storage, base = target._storage, target if target._base is None else target._base
        old = storage.remote
        if isinstance(old, Batch) and old.mode is self:
            batch = Batch(self, old.values, old.meta, old.offset)
        elif storage.serial >= self.first_serial and not storage.loans:
            batch = Batch(self, base.unsqueeze(0), base._desc, base._offset)
        else:
            raise _shared_write_error("cannot write values that differ between samples to")
        batch.is_shared = not is_batched
        batch.values = for_each_sample(batch.values, self.size if is_batched else 1)
        batch.match_strides(always_copy=True)
        if not self.owns(base):  # Its history has moved to the physical tensor.
            base._was_detached, base._edge = base._edge is not None, None
        storage.leave_host()
        storage.remote = batch

    def all_samples(self, x: Tensor) -> Tensor:
        return self.physical(x) if self.owns(x) else x

    def involves(self, args: Sequence[Any]) -> bool:
        return any(isinstance(x, Tensor) and self.owns(x) for x in args)


def _shared_write_error(action: str) -> RuntimeError:
    return RuntimeError(
        f"vmap(): {action} a tensor that all samples share. Create the tensor inside the function, "
        "map over it too, or use an op that does not work in place"
    )
