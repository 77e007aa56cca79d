"""Turns a kernel's source and geometry into a function that runs it on tensors."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any

from refflow._cuda.runtime import failures, memory, residency
from refflow._cuda.runtime.driver import Gpu, gpu, gpu_of, thread, three
from refflow._cuda.runtime.memory import pool_of
from refflow._cuda.runtime.residency import gpu_for, is_uploaded
from refflow._cuda.runtime.source import PACK_BYTES, Source
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import device
from refflow.core.tensor.metadata import TensorMeta

_INTEGERS = {1: ctypes.c_uint8, 2: ctypes.c_uint16, 4: ctypes.c_uint32, 8: ctypes.c_uint64}


class Launcher:
    """A function of one tensor for each of `metas`, which compiles `source` on first use.

    The kernel's one parameter is a struct: a pointer to each tensor's first element, a `Failure` if
    `failure` is given, and `constants`. It must write every element of the first `results` tensors,
    and may read and write those whose positions in `metas` are in `updated`. `failure` is an
    exception class and a message, in which `{value}` stands for the reported value. An empty grid
    launches nothing.

    From the position `numbers_from` on, an operand that is a single number on the host is passed in
    place of its pointer, which saves an upload. A word after the pointers has a bit set for each.
    """

    def __init__(
        self,
        source: Source,
        grid: Sequence[int],
        block: Sequence[int],
        metas: Sequence[TensorMeta],
        results: int = 1,
        updated: Collection[int] = (),
        constants: bytes = b"",
        shared_bytes: int = 0,
        failure: tuple[type[Exception], str] | None = None,
        numbers_from: int = 0,
    ) -> None:
        self.source, self.metas, self.results, self.updated = source, metas, results, updated
        self.grid, self.block, self.shared_bytes = three(grid), three(block), shared_bytes
        self.gpu = gpu_for(metas)
        self.pool = pool_of(self.gpu)
        self.can_fail, self.numbers_from = failure is not None, numbers_from
        if failure is not None:
            self.gpu.enter()
            constants = struct.pack("Qq", *failures.register(failure[1], failure[0])) + constants
        self.constants = constants
        self.argument = _argument(len(metas) + (numbers_from > 0), len(constants))
        self.handle: Any = None

    def __call__(self, *tensors: Tensor) -> None:
        self.run(tensors)

    def run(self, tensors: tuple[Tensor, ...]) -> None:
        """Handles the usual case, in which every tensor is on the GPU already."""
        lane = thread.lane
        if lane.gpu is not self.gpu:
            self.gpu.enter()
        if self.handle is None:
            if 0 in self.grid:
                return None
            function = self.source.load()
            if self.shared_bytes:
                function.allow_shared(self.shared_bytes)
            self.handle = function.handle
        fields: list[Any] = [lane.argument, 0]
        numbers = 0
        for at in range(len(tensors)):
            tensor = tensors[at]
            storage = tensor._storage
            if storage.address:
                if at < self.results or at in self.updated:
                    return self._run_with_transfers(tensors)
                if 0 < self.numbers_from <= at and is_host_number(tensor):
                    numbers |= 1 << at
                    fields.append(bits_of(tensor))
                    continue
                if not is_uploaded(storage):
                    return self._run_with_transfers(tensors)
            copy: Any = storage.remote
            if copy.pool is not self.pool:
                return self._run_with_transfers(tensors)
            if at < self.results or (self.updated and at in self.updated):
                copy.is_blank = False
            fields.append(copy.address + tensor._offset)
        if self.numbers_from:
            fields.append(numbers)
        fields.append(self.constants)
        self.argument.pack_into(*fields)
        grid, block = self.grid, self.block
        status = self.gpu.launch_kernel(
            self.handle, grid[0], grid[1], grid[2], block[0], block[1], block[2],
            self.shared_bytes, lane.handle, lane.parameters, 0,
        )[0]  # fmt: skip
        # Another library may have changed the context. Any other error is raised by the retry.
        if status:
            return self._run_with_transfers(tensors)
        if self.can_fail:
            failures.expect(self.metas[0])
        return None

    def _run_with_transfers(self, tensors: tuple[Tensor, ...]) -> None:
        self.gpu.enter()
        visits = residency.visitors(self.metas)
        places: list[Any] = [None] * len(tensors)
        words, numbers = [0] * len(tensors), 0
        # Results come last, because they may be operands too.
        for at in reversed(range(len(tensors))):
            tensor = tensors[at]
            if at < self.results:
                places[at] = residency.to_write(tensor, visits[at])
            elif 0 < self.numbers_from <= at and is_host_number(tensor):
                words[at], numbers = bits_of(tensor), numbers | 1 << at
                continue
            else:
                places[at] = residency.to_read(tensor, visits[at])
            words[at] = places[at].address
        words += [numbers] if self.numbers_from else []
        packed = self.argument.pack(*words, self.constants)
        self.source.load().launch(self.grid, self.block, packed, self.shared_bytes)
        if self.can_fail:
            failures.expect(self.metas[0])
        for at in (*range(self.results), *self.updated):
            residency.written(tensors[at], places[at])


def is_host_number(tensor: Tensor) -> bool:
    meta = tensor._desc
    return tensor._storage.address != 0 and meta.nbytes == meta.itemsize <= 8


def bits_of(number: Tensor) -> int:
    address = number._storage.address + number._offset
    return _INTEGERS[number._desc.itemsize].from_address(address).value


def if_aligned(packed: Kernel, positions: Sequence[int], otherwise: Callable[[], Kernel]) -> Kernel:
    """Returns a kernel that runs `packed` if the tensors at `positions` start at whole packs.

    If not, it runs the kernel that `otherwise` makes.
    """
    make_other = cache(otherwise)

    def kernel(*tensors: Tensor) -> None:
        for at in positions:
            if not is_aligned(tensors[at]):
                make_other()(*tensors)
                return
        packed(*tensors)

    return kernel


def is_aligned(tensor: Tensor) -> bool:
    copy = tensor._storage.remote  # Our own blocks are aligned, but borrowed memory may not be.
    return tensor._offset % PACK_BYTES == 0 and (copy is None or copy.address % PACK_BYTES == 0)


@cache
def _argument(pointers: int, constant_bytes: int) -> struct.Struct:
    return struct.Struct(f"{pointers}Q{constant_bytes}s")


def scratch(meta: TensorMeta) -> Callable[[], Tensor]:
    """Returns a function that allocates an uninitialised temporary on the GPU."""
    return residency.allocator(meta)


class addresses(list[int]):
    """The GPU addresses of the tensors' first elements, for a call that a `Launcher` cannot make.

    `written` has the positions of the tensors that the call changes. Make the call inside a `with`
    block, at whose end the changes are copied back to any tensor that NumPy shares.
    """

    def __init__(self, tensors: Sequence[Tensor], *, written: Collection[int]) -> None:
        self._pending: list[tuple[Tensor, residency.Location]] = []
        held: dict[int, residency.Location] = {}  # For the tensors that needed a transfer.
        self._held = held
        metas = [tensor._desc for tensor in tensors]
        on, visits = gpu_for(metas), residency.visitors(metas)
        on.enter()
        pool = pool_of(on)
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


def per_stream(make: Callable[[Gpu], Tensor]) -> Callable[[device], Tensor]:
    """Makes a function return one tensor for each stream, whose kernels take turns to use it."""
    made: dict[tuple[Gpu, int], Tensor] = {}

    def get(where: device) -> Tensor:
        on = gpu_of(where)
        # A CUDA Graph is launched on the stream for which it was recorded.
        stream = pool_of(on).recorders.get(on.stream, (on.stream,))[0]
        if (on, stream) not in made:
            if stream != on.stream:
                raise memory.RecordingError
            on.enter()
            made[on, stream] = make(on)
        return made[on, stream]

    return get
