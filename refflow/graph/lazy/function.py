"""A compiled function: it opens a queue for each call, and decides how each segment runs."""

from __future__ import annotations

import functools
import sys
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from types import MethodType
from typing import Any, NamedTuple, NoReturn

from refflow.core.dispatch.queues import open_queues
from refflow.core.state import current_thread, process
from refflow.core.tensor.base import TensorBase, wrap
from refflow.core.tensor.storage import Storage
from refflow.graph.errors import CaptureError, EagerWarning, frames_up_to_user, user_line
from refflow.graph.ir import Graph
from refflow.graph.lazy.cost_model import Account, net_gain
from refflow.graph.lazy.queue import History, SegmentQueue
from refflow.graph.lazy.segment import INPUT, OUTPUT, WEIGHT, Segment
from refflow.graph.runtime.cache import cache
from refflow.graph.runtime.prelude import build_program
from refflow.graph.runtime.program import Program
from refflow.nn.modules.module import Module

BYTES_PER_CALL = 4096  # About what a call costs in a segment, its graph and its program together.
PROGRAMS_PER_SIGHTING = 8  # After so many more programs, a segment must recur once more to get one.
MAX_COUNTED_SEGMENTS = 1 << 12

# A loss scaler and some optimizers read values by design, which `fullgraph` does not hold against
# the function that calls them.
_MAY_READ_VALUES = "refflow.amp.", "refflow.optim."


class _Entry(NamedTuple):
    segment: Segment
    program: Program
    gain: float  # What one run gains over eager code, by the cost model.
    inputs: list[int]  # The slot of each input.
    shifts: list[tuple[int, int]]  # The inputs that start before their first use, and by how much.


class Compiled:
    """Calls `function` with its kernels queued. `graphs` lists the segments that are optimised."""

    def __init__(
        self,
        function: Callable[..., Any],
        fullgraph: bool = False,
        limit: int | None = None,
        name: str = "",
    ) -> None:
        if not isinstance(function, Module):
            functools.update_wrapper(self, function, updated=())
        self.__wrapped__, self.fullgraph, self._limit = function, fullgraph, limit
        self._name = name or getattr(function, "__qualname__", type(function).__name__)
        self._history = History()
        self._token = object()  # It stands for this function in the cache's keys.
        self._sightings: dict[int, int] = {}  # How often each fingerprint has occurred.
        self._positions: dict[tuple[object, ...], int] = {}  # Each graph's position in a call.
        self._has_warned = False
        self._gain = 0.0  # The net gain of the present call.
        self._accounts = defaultdict[int, Account](Account)  # One for each size of argument.
        weakref.finalize(self, _discard_all, self._positions).atexit = False

    @property
    def graphs(self) -> list[Graph]:
        entries = map(cache.peek, list(self._positions))
        return [entry.program.graph for entry in entries if entry]

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> str | tuple[Any, ...]:
        with suppress(AttributeError, KeyError):  # A decorated function is pickled by its name.
            if attrgetter(self._name)(sys.modules[self.__module__]) is self:
                return str(self._name)
        return Compiled, (self.__wrapped__, self.fullgraph, self._limit, self._name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        state = current_thread()
        if state.queue is not None:  # The outer function's queue takes this one's kernels too.
            return self.__wrapped__(*args, **kwargs)
        arguments = (*args, *kwargs.values())
        account = self._accounts[_size_class(arguments)]
        if account.skips_queue() and not self.fullgraph:
            return self.__wrapped__(*args, **kwargs)
        queue: Any = SegmentQueue(self, self._history, arguments)
        self._gain = 0.0
        try:
            open_queues.append(queue)
            state.queue = queue
            return self.__wrapped__(*args, **kwargs)
        finally:
            try:
                queue.flush()
            finally:
                state.queue = None
                account.settle(self._gain)
                if queue in open_queues:  # A forked child has closed it already.
                    open_queues.remove(queue)

    def run_segment(self, segment: Segment, frame: list[Any], position: int) -> list[Storage]:
        """Runs the segment at this position in a call, and returns the storages of its outputs."""
        # A GPU's kernels depend on these two settings.
        key = self._token, segment.fingerprint, process.determinism, process.tf32
        entry: _Entry | None = cache.get(key)
        if entry is None or not entry.segment.equals(segment):
            if not self._is_worth_optimizing(segment, position):
                segment.run(frame)
                return [frame[slot]._storage for slot in segment.slots_of(OUTPUT)]
            entry = _optimize(segment)
            cache.put(key, entry, BYTES_PER_CALL * len(segment.calls))
            self._positions[key] = position
        self._gain += entry.gain
        inputs = [frame[slot] for slot in entry.inputs]
        for at, shift in entry.shifts:
            inputs[at] = wrap(inputs[at]._storage, inputs[at]._offset + shift, inputs[at]._desc)
        return entry.program.run(inputs)

    def _is_worth_optimizing(self, segment: Segment, position: int) -> bool:
        """Decides whether to optimise a segment. A function with many graphs waits longer."""
        if len(self._sightings) >= MAX_COUNTED_SEGMENTS:
            self._sightings.clear()
        count = self._sightings.get(segment.fingerprint, 0) + 1
        self._sightings[segment.fingerprint] = count
        if count < 2 + len(self._positions) // PROGRAMS_PER_SIGHTING:
            return False
        for key in list(self._positions):
            if cache.peek(key) is None:
                self._positions.pop(key, None)
        if self._limit is None or list(self._positions.values()).count(position) < self._limit:
            self._sightings.pop(segment.fingerprint, None)
            return True
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"compile(): {self._name} has reached its recompile_limit of {self._limit}, so "
                "further shapes and code paths run without being optimised",
                EagerWarning,
                stacklevel=len(list(frames_up_to_user())),
            )
        return False

    def describe_break(self, reason: str) -> str | None:
        """Says why and where a segment ends, or returns None if `fullgraph` allows it."""
        modules = (frame.f_globals.get("__name__", "") for frame in frames_up_to_user())
        if any(name.startswith(_MAY_READ_VALUES) for name in modules):
            return None
        return f"it {reason} at {user_line() or 'an unknown line'}, and then computes more"

    def raise_break(self, description: str) -> NoReturn:
        raise CaptureError(f"{self._name} was compiled with fullgraph=True, but {description}")


def _optimize(segment: Segment) -> _Entry:
    graph, starts = segment.to_graph()
    shifts = [(at, start) for at, start in enumerate(starts) if start]
    program = build_program(graph)
    gain = net_gain(graph, program.graph)
    return _Entry(segment, program, gain, segment.slots_of(INPUT, WEIGHT), shifts)


def _size_class(arguments: tuple[Any, ...]) -> int:
    """Tells a long prompt from a single token, by the size of the first tensor."""
    for each in arguments:
        if isinstance(each, TensorBase):
            return each._desc.numel.bit_length()
    return 0


def _discard_all(keys: dict[Any, int]) -> None:
    for key in list(keys):
        cache.discard(key)
