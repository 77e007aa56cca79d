"""Turns a kernel's source and geometry into a function that runs it on tensors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

from refflow._cuda.runtime import failures, memory, residency
from refflow._cuda.runtime.driver import LaunchState, gpu, thread, three
from refflow._cuda.runtime.source import Source
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import TensorMeta


def launcher(
    source: Source,
    grid: Sequence[int],
    block: Sequence[int],
    metas: Sequence[TensorMeta],
    *,
    results: int = 1,
    updated: Collection[int] = (),
    constants: bytes = b"",
    shared_bytes: int = 0,
    failure: tuple[type[Exception], str] | None = None,
) -> Kernel:
    """Returns a function of one tensor for each of `metas`, which compiles `source` on first use.

    The kernel's one parameter is a struct: a pointer to each tensor's first element, a `Failure` if
    `failure` is given, and `constants`. It must write every element of the first `results` tensors,
    and may read and write those whose positions in `metas` are in `updated`. `failure` is an
    exception class and a message, in which `{value}` stands for the reported value. An empty grid
    launches nothing.
    """
    if 0 in grid:
        return lambda *tensors: None
    on = residency.gpu_for(metas)
    pool, written = memory.pool_of(on), (*range(results), *updated)
    if failure:
        on.enter()
        constants = struct.pack("Qq", *failures.register(failure[1], failure[0])) + constants
    argument = _argument(len(metas), len(constants))
    pack_into = argument.pack_into
    (grid_x, grid_y, grid_z), (block_x, block_y, block_z) = three(grid), three(block)
    handle = None

    def with_transfers(tensors: Sequence[Tensor]) -> None:
        on.enter()
        function, visits = source.load(), residency.visitors(metas)
        places = [*map(residency.to_read, tensors[results:], visits[results:])]
        # Results come second, because they may be operands too.
        places[:0] = map(residency.to_write, tensors[:results], visits)
        packed = argument.pack(*[place.address for place in places], constants)
        function.launch(grid, block, packed, shared_bytes)
        if failure:
            failures.expect(metas[0])
        for position in written:
            residency.written(tensors[position], places[position])

    def kernel(*tensors: Tensor) -> None:
        """Handles the usual case, in which every tensor is on the GPU already."""
        nonlocal handle
        lane = thread.lane
        if lane.gpu is not on:
            on.enter()
        if handle is None:
            function = source.load()
            function.allow_shared(shared_bytes)
            handle = function.handle
        fields = []
        for tensor in tensors:
            storage = tensor._storage
            copy: Any = storage.remote
            if (storage.address and not residency.is_uploaded(storage)) or copy.pool is not pool:
                return with_transfers(tensors)
            fields.append(copy.address + tensor._offset)
        for position in written:
            storage = tensors[position]._storage
            if storage.address:
                return with_transfers(tensors)
            copy = storage.remote
            copy.is_blank = False
        fields.append(constants)
        pack_into(lane.argument, 0, *fields)
        # Another library may have changed the context. Any other error is raised by the retry.
        if submit(lane):
            return with_transfers(tensors)
        if failure:
            failures.expect(metas[0])
        return None

    def submit(lane: LaunchState) -> Any:
        return on.launch_kernel(
            handle, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
            lane.handle, lane.parameters, 0,
        )[0]  # fmt: skip

    def unary(result: Tensor, x: Tensor) -> None:
        out, a, lane = result._storage, x._storage, thread.lane
        if handle is not None and lane.gpu is on and not (out.address or a.address):
            to: Any = out.remote
            first: Any = a.remote
            if to.pool is pool is first.pool:
                to.is_blank = False
                at = to.address + result._offset
                pack_into(lane.argument, 0, at, first.address + x._offset, constants)
                if not submit(lane):
                    return
        kernel(result, x)

    def binary(result: Tensor, x: Tensor, y: Tensor) -> None:
        out, a, b, lane = result._storage, x._storage, y._storage, thread.lane
        if handle is not None and lane.gpu is on and not (out.address or a.address or b.address):
            to: Any = out.remote
            first: Any = a.remote
            second: Any = b.remote
            if to.pool is pool is first.pool is second.pool:
                to.is_blank = False
                at, x_at = to.address + result._offset, first.address + x._offset
                pack_into(lane.argument, 0, at, x_at, second.address + y._offset, constants)
                if not submit(lane):
                    return
        kernel(result, x, y)

    # The most common calls have their own functions, for speed.
    if written == (0,) and not failure:
        return unary if len(metas) == 2 else binary if len(metas) == 3 else kernel
    return kernel


@cache
def _argument(pointers: int, constant_bytes: int) -> struct.Struct:
    return struct.Struct(f"{pointers}Q{constant_bytes}s")


def scratch(meta: TensorMeta) -> Callable[[], Tensor]:
    """Returns a function that allocates an uninitialised temporary on the GPU."""
    return residency.allocator(meta)


class addresses(list[int]):
    """The GPU addresses of the tensors' first elements, for a call that `launcher` cannot make.

    `written` has the positions of the tensors that the call changes. Make the call inside a `with`
    block, at whose end the changes are copied back to any tensor that NumPy shares.
    """

    def __init__(self, tensors: Sequence[Tensor], *, written: Collection[int]) -> None:
        self._pending: list[tuple[Tensor, residency.Location]] = []
        held: dict[int, residency.Location] = {}  # For the tensors that needed a transfer.
        self._held = held
        metas = [tensor._meta for tensor in tensors]
        on, visits = residency.gpu_for(metas), residency.visitors(metas)
        on.enter()
        pool = memory.pool_of(on)
        for at, tensor in enumerate(tensors):
            copy: Any = tensor._storage.remote
            if tensor._storage.address or copy.pool is not pool:
                held[at] = residency.to_read(tensor, visits[at])
                self.append(held[at].address)
            else:
                self.append(copy.address + tensor._offset)
        for at in written:
            if at not in held:
                copy = tensors[at]._storage.remote
                copy.is_blank = False
            elif isinstance(held[at].buffer, residency.DeviceCopy):
                residency.written(tensors[at], held[at])
            else:
                self._pending.append((tensors[at], held[at]))

    def __enter__(self) -> addresses:
        return self

    def __exit__(self, *error: object) -> None:
        while self._pending:
            residency.written(*self._pending.pop())

    __del__ = __exit__


def current_stream_handle() -> int:
    """Returns this thread's `CUstream`, on the GPU of the last `addresses`."""
    return gpu().stream
