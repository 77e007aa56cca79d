"""Many kernels in one call of C: `run_program` in csrc/registry.c.

A kernel is a Python function that runs a plan or a few, perhaps with copies around them. To learn
which, it is made afresh, and called on tensors that have places but no memory. One that wants their
values fails, and has to stay in Python.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from refflow._fast.allocator import ALIGNMENT, allocator
from refflow._fast.native import Plan, ffi, lib, transcription
from refflow.core import dtypes
from refflow.core.backend import Kernel
from refflow.core.layout import Layout, dense
from refflow.core.storage import Storage
from refflow.core.tensor import Tensor, wrap

_ABSOLUTE, _WORKSPACE = -1, -2  # in place of a slot: for a kernel's tables, and its temporaries


class Place(NamedTuple):
    slot: int  # among the tensors that each run is given
    offset: int
    layout: Layout


class _NeedsValuesError(Exception):
    pass


class _Slot(Storage):
    __slots__ = ("slot",)

    def __init__(self, slot: int, nbytes: int) -> None:
        super().__init__(nbytes)
        self.slot = slot

    def to_host(self) -> int:
        raise _NeedsValuesError


@dataclass
class Transcript:
    """What one kernel does."""

    launches: list[tuple[Plan, list[tuple[int, int]]]] = field(default_factory=list)
    workspace: int = 0  # bytes
    kernel: Kernel | None = None  # it keeps alive whatever its plans point to

    def launch(self, plan: Plan, *tensors: Tensor) -> None:
        if len(tensors) > lib.MAX_ADDRESSES:
            raise _NeedsValuesError
        self.launches.append((plan, [*map(_address, tensors)]))

    def allocate(self, layout: Layout) -> Tensor:
        start = self.workspace
        self.workspace += -(-layout.nbytes // ALIGNMENT) * ALIGNMENT
        return wrap(_Slot(_WORKSPACE, self.workspace), start, layout)


def _address(x: Tensor) -> tuple[int, int]:
    storage = x._storage
    if isinstance(storage, _Slot):
        return storage.slot, x._offset
    return _ABSOLUTE, storage.address + x._offset


def transcribe(make: Callable[[], Kernel | None], places: Sequence[Place]) -> Transcript | None:
    """None if `make` gives no kernel, or one that does more than run plans."""
    transcript = Transcript()
    tensors = {
        x: wrap(_Slot(x.slot, x.offset + x.layout.nbytes), x.offset, x.layout) for x in places
    }
    transcription.launch, transcription.allocate = transcript.launch, transcript.allocate
    try:
        if kernel := make():
            transcript.kernel = kernel
            kernel(*map(tensors.__getitem__, places))
    except _NeedsValuesError:
        return None
    finally:
        transcription.launch = transcription.allocate = None
    return transcript if transcript.launches else None


class Listing:
    """Some kernels, in the form that C runs."""

    def __init__(self, transcripts: Sequence[Transcript]) -> None:
        self._transcripts = transcripts
        launches = [launch for each in transcripts for launch in each.launches]
        self._starts = [0, *accumulate(len(each.launches) for each in transcripts)]
        self._owners: list[int] = [at for at, each in enumerate(transcripts) for _ in each.launches]
        self._owners.append(len(transcripts))
        self._slots = sorted({slot for _, places in launches for slot, _ in places if slot >= 0})
        bases = {slot: at for at, slot in enumerate([*self._slots, _ABSOLUTE, _WORKSPACE])}
        self._addresses = [
            ffi.new("Address[]", [(bases[slot], offset) for slot, offset in places])
            for _, places in launches
        ]
        instructions = [
            (ffi.cast("uintptr_t", plan), len(addresses), addresses)
            for (plan, _), addresses in zip(launches, self._addresses, strict=True)
        ]
        self._program = ffi.new("Instruction[]", instructions)
        workspace = max(each.workspace for each in transcripts)
        self._new_workspace = allocator(dense([workspace], dtypes.uint8))

    def run(self, tensors: Sequence[Tensor], first: int) -> int:
        """Runs the kernels from `first` on. Returns which of them gave up, or else their number."""
        used = [tensors[at] for at in self._slots]
        storages = [x._storage for x in used]  # another thread may replace a tensor's own
        bases = [
            (p.address or p.to_host()) + x._offset for p, x in zip(storages, used, strict=True)
        ]
        workspace = self._new_workspace()
        bases += 0, workspace._storage.address
        stopped: int = lib.run_program(self._program, self._starts[first], self._starts[-1], bases)
        return self._owners[stopped]
