"""Averages gradients over the ranks, one bucket at a time, while the backward pass continues."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from refflow.autograd import engine, no_grad
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.tensor import wrap
from refflow.distributed.groups import ProcessGroup
from refflow.distributed.objects import all_gather_objects
from refflow.distributed.transfers import ReduceOp, Transfer, transfer
from refflow.distributed.work import Future
from refflow.ops.creation.from_data import tensor
from refflow.ops.pointwise.division import div
from refflow.ops.rules.result_meta import dense_like

_SUM = Transfer("Allreduce", ReduceOp.SUM)
_divide_into: Callable[..., Tensor] = div  # The typed signature of `div` lacks `out=`.


class GradBucket:
    """The gradients of several parameters, concatenated in one vector."""

    def __init__(self, parameters: list[Tensor], index: int, is_last: bool) -> None:
        self._parameters, self._index, self._is_last = parameters, index, is_last
        self._metas = [dense_like(each).replace(conj=False, neg=False) for each in parameters]
        self._reallocate()

    def _reallocate(self) -> None:
        """Allocates a new buffer. Gradients that were handed out keep the old one."""
        sizes = [each.nbytes for each in self._metas]
        self._buffer = self._parameters[0].new_empty(sum(x.numel for x in self._metas))
        starts = itertools.accumulate(sizes, initial=0)
        self._gradients = [
            wrap(self._buffer._storage, start, meta).data
            for start, meta in zip(starts, self._metas, strict=False)
        ]
        self._is_in_use = False

    def index(self) -> int:
        return self._index

    def is_last(self) -> bool:
        return self._is_last

    def parameters(self) -> list[Tensor]:
        return self._parameters

    def gradients(self) -> list[Tensor]:
        return self._gradients

    def buffer(self) -> Tensor:
        return self._buffer

    def set_buffer(self, buffer: Tensor) -> None:
        self._buffer.copy_(buffer)


def _assign_buckets(parameters: Sequence[Tensor], limits: Sequence[float]) -> list[GradBucket]:
    """Groups the parameters into buckets, in reverse order because the last get gradients first.

    `limits` are the sizes of the buckets in bytes, and the last limit repeats.
    """
    runs: list[list[Tensor]] = []
    filling: dict[Any, list[Tensor]] = {}
    for each in reversed(parameters):
        run = filling.setdefault(kind := (each.dtype, each.device), [])
        run.append(each)
        if sum(x.nbytes for x in run) >= limits[min(len(runs), len(limits) - 1)]:
            runs.append(filling.pop(kind))
    runs += filling.values()
    return [GradBucket(run, index, index == len(runs) - 1) for index, run in enumerate(runs)]


class Reducer:
    """Averages the gradients of the first backward pass after a call of `arm`.

    The buckets are sent in the same order on all ranks, each as soon as all its gradients are
    ready. A bucket that contains an unused parameter is sent when the pass ends.
    """

    def __init__(
        self,
        named: Mapping[str, Tensor],
        sparse: set[Tensor],
        group: ProcessGroup,
        limits: Sequence[float],
        shares_memory: bool,
        is_static: bool,
    ) -> None:
        self.group, self.shares_memory, self.is_static = group, shares_memory, is_static
        self.names = {each: name for name, each in named.items()}
        self.sparse = [each for each in self.names if each in sparse]
        self.limits = limits
        self.hook: Callable[[GradBucket], Future] | None = None
        self.is_armed = False
        self.expected: Counter[Tensor] | None = None  # With `static_graph`: hook calls per pass.
        self._pass: object = None
        self._metas: list[Any] = []

    def arm(self) -> None:
        self.is_armed = True
        if self._metas != (metas := [each._desc for each in self.names]):  # `to` changes them.
            self._metas, skipped = metas, set(self.sparse)
            self.buckets = _assign_buckets([x for x in self.names if x not in skipped], self.limits)
            self._slots = {
                each: (bucket, at)
                for bucket in self.buckets
                for at, each in enumerate(bucket.parameters())
            }

    def begin(self) -> None:
        """Prepares for the running backward pass.

        It must be called before a gradient is handled.
        """
        running = engine.outermost_pass()
        if running is not self._pass and running is not None and running.accumulates:
            self._pass, self.is_armed = running, False
            self._arrivals: Counter[Tensor] = Counter()
            self._filled: set[Tensor] = set()
            self._futures: list[Future] = []
            self._missing = [len(bucket.parameters()) for bucket in self.buckets]
            self._had_grads = {each for each in self._slots if each._grad is not None}
            for bucket in self.buckets:
                if bucket._is_in_use and not self.shares_memory:
                    bucket._reallocate()
            running.final_callbacks.append(self._finish)
            running.accumulate_early()

    def arrive(self, parameter: Tensor) -> None:
        """Is called for a parameter after its `.grad` has been accumulated."""
        if self.is_armed:
            self.begin()
        if self._pass is not engine.outermost_pass() or parameter._grad is None:
            return
        self._arrivals[parameter] += 1
        if parameter not in self._slots or (self.is_static and self.expected is None):
            return
        if self._arrivals[parameter] < (self.expected[parameter] if self.expected else 1):
            return
        index = self._slots[parameter][0].index()
        if index < len(self._futures) or (parameter in self._filled and self.shares_memory):
            raise RuntimeError(
                f"{self.names[parameter]} got a second gradient in one backward pass, after the "
                "first was sent. Checkpoint with use_reentrant=False, or pass static_graph=True"
            )
        self._missing[index] -= parameter not in self._filled
        self._fill(parameter)
        while len(self._futures) < len(self.buckets) and not self._missing[len(self._futures)]:
            self._start(self.buckets[len(self._futures)])
        self.group.job.advance()  # Transfers make progress only when they are polled.

    @no_grad()
    def _fill(self, parameter: Tensor) -> None:
        """Copies a gradient to its bucket. Dividing first keeps 16-bit sums from overflowing."""
        self._filled.add(parameter)
        bucket, at = self._slots[parameter]
        slot, grad = bucket.gradients()[at], parameter._grad
        if grad is None:
            slot.zero_()
        else:
            _divide_into(grad.detach(), 1 if self.hook else self.group.size(), out=slot)

    def _start(self, bucket: GradBucket) -> None:
        if self.hook:
            self._futures.append(self.hook(bucket))
            return
        work = transfer("backward", _SUM, self.group, [], [bucket.buffer()], waits=False)
        self._futures.append(work.get_future())

    @no_grad()
    def _finish(self) -> None:
        self._pass = None
        if self.is_static and self.expected is None:
            self.expected = self._arrivals
        for bucket in self.buckets[len(self._futures) :]:
            for each in bucket.parameters():
                if each not in self._filled:
                    self._fill(each)
            self._start(bucket)
        has_grad = [each._grad is not None for each in self._slots]
        used_anywhere = tensor(has_grad, dtype=dtypes.bool, device=CPU)
        transfer("backward", _SUM, self.group, [], [used_anywhere])
        used = dict(
            zip(self._slots, has_grad if all(has_grad) else used_anywhere.tolist(), strict=True)
        )
        for bucket, future in zip(self.buckets, self._futures, strict=True):
            reduced = future.wait()
            reduced = reduced[0] if isinstance(reduced, list) else reduced
            if reduced is not bucket.buffer():
                bucket.set_buffer(reduced)
            for each, slot in zip(bucket.parameters(), bucket.gradients(), strict=True):
                if used[each]:
                    self._assign_grad(each, slot)
        for each in self.sparse:
            self._average_sparse(each)

    def _assign_grad(self, parameter: Tensor, mean: Tensor) -> None:
        """Stores the averaged gradient.

        A `.grad` that existed before this pass is written in place, because other code may refer to
        it. A new one is replaced, which saves a copy.
        """
        grad = parameter._grad
        if self.shares_memory or grad is None or grad.is_sparse or parameter not in self._had_grads:
            parameter._grad, self._slots[parameter][0]._is_in_use = mean, True
        else:
            grad.data.copy_(mean)

    def _average_sparse(self, parameter: Tensor) -> None:
        own = None if parameter._grad is None else parameter._grad.detach().to(CPU)
        grads = [
            each for each in all_gather_objects("backward", self.group, own) if each is not None
        ]
        if grads:
            total = sum(grads[1:], grads[0]).to(parameter.device)
            parameter._grad = total.div_(self.group.size())
