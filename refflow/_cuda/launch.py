"""From a kernel's source and geometry, the function that runs it on tensors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from typing import Any

from refflow._cuda import failures, memory, residency
from refflow._cuda.driver import gpu, thread, three
from refflow._cuda.source import Source
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.core.tensor import Tensor


def launcher(
    source: Source,
    grid: Sequence[int],
    block: Sequence[int],
    layouts: Sequence[Layout],
    *,
    results: int = 1,
    updated: Collection[int] = (),
    constants: bytes = b"",
    shared_bytes: int = 0,
    failure: tuple[type[Exception], str] | None = None,
) -> Kernel:
    """A function of one tensor for each of `layouts`. It compiles `source` when first called.

    The kernel's one parameter is a struct: a pointer to each tensor's first element, a `Failure`
    if `failure` is given, and `constants`. It must write every element of the first `results`
    tensors, and may read and write those whose positions among `layouts` are in `updated`.
    `failure` is an exception's class and its message, in which `{value}` is what was reported.
    An empty grid launches nothing.
    """
    if 0 in grid:
        return lambda *tensors: None
    on, visits = residency.gpu_for(layouts), residency.visitors(layouts)
    pool, written = memory.pool_of(on), (*range(results), *updated)
    if failure:
        on.enter()
        constants = struct.pack("Qq", *failures.register(failure[1], failure[0])) + constants
    argument = struct.Struct(f"{len(layouts)}Q{len(constants)}s")
    pack_into = argument.pack_into
    (grid_x, grid_y, grid_z), (block_x, block_y, block_z) = three(grid), three(block)
    handle = None

    def with_transfers(tensors: Sequence[Tensor]) -> None:
        nonlocal handle
        on.enter()
        function = source.load()
        read = map(residency.to_read, tensors[results:], visits[results:])
        places = [*read]  # first, as a result may be one of them
        places[:0] = map(residency.to_write, tensors[:results], visits)
        packed = argument.pack(*[place.address for place in places], constants)
        function.launch(tuple(grid), tuple(block), packed, shared_bytes)
        handle = function.handle
        if failure:
            failures.expect()
        for position in written:
            residency.written(tensors[position], places[position])

    def kernel(*tensors: Tensor) -> None:
        """The usual case, in which all is on the GPU already."""
        pointers = []
        for tensor in tensors:
            storage = tensor._storage
            copy: Any = storage.remote
            if storage.address and (
                not copy or copy.uploaded_at != storage.writes or storage.loans
            ):
                return with_transfers(tensors)
            if copy.pool is not pool:
                return with_transfers(tensors)
            pointers.append(copy.address + tensor._offset)
        for position in written:
            storage = tensors[position]._storage
            if storage.address:
                return with_transfers(tensors)
            copy = storage.remote
            copy.is_blank = False
        lane = thread.lane
        if lane.gpu is not on or handle is None:
            return with_transfers(tensors)
        pack_into(lane.argument, 0, *pointers, constants)
        (status,) = on.launch_kernel(
            handle, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
            lane.handle, lane.parameters, 0,
        )  # fmt: skip
        if status:  # another library may have changed the context; if not, this raises
            return with_transfers(tensors)
        if failure:
            failures.expect()
        return None

    return kernel


def scratch(layout: Layout) -> Callable[[], Tensor]:
    """A maker of uninitialised temporaries on the GPU."""
    return residency.allocator(layout)


class addresses(list[int]):
    """Where the tensors' first elements are on the GPU, for a call that `launcher` cannot make.

    `written` has the positions of those that the call changes. Make the call inside a `with`
    block: its end brings the changes back to any tensor that NumPy shares.
    """

    def __init__(self, tensors: Sequence[Tensor], *, written: Collection[int]) -> None:
        self._pending: list[tuple[Tensor, residency.Place]] = []
        layouts = [tensor._layout for tensor in tensors]
        residency.gpu_for(layouts).enter()
        self._places = [*map(residency.to_read, tensors, residency.visitors(layouts))]
        super().__init__([buffer.address + offset for buffer, offset in self._places])
        for at in written:
            if isinstance(self._places[at].buffer, residency.DeviceCopy):
                residency.written(tensors[at], self._places[at])
            else:
                self._pending.append((tensors[at], self._places[at]))

    def __enter__(self) -> addresses:
        return self

    def __exit__(self, *error: object) -> None:
        while self._pending:
            residency.written(*self._pending.pop())

    __del__ = __exit__


def current_stream_handle() -> int:
    """The `CUstream` on which this thread's work goes, on the GPU of the last `addresses`."""
    return gpu().stream
