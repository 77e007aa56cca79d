"""From a kernel's source and geometry, the function that runs it on tensors."""

from __future__ import annotations

import struct
from collections.abc import Callable, Collection, Sequence
from functools import partial

from refflow._cuda import failures, residency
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
    visits = residency.visitors(layouts)
    geometry = (*grid, 1, 1)[:3], (*block, 1, 1)[:3]

    def kernel(*tensors: Tensor) -> None:
        if 0 in grid:
            return
        read = [residency.to_read(tensors[i], visits[i]) for i in range(results, len(layouts))]
        places = [*map(residency.to_write, tensors[:results], visits), *read]
        argument = struct.pack(f"{len(places)}Q", *[place.address for place in places])
        if failure:
            argument += struct.pack("Qq", *failures.register(failure[1], failure[0]))
            failures.expect()
        source.load().launch(*geometry, argument + constants, shared_bytes)
        for position in (*range(results), *updated):
            residency.written(tensors[position], places[position])

    return kernel


def scratch(layout: Layout) -> Callable[[], Tensor]:
    """A maker of uninitialised temporaries on the GPU."""
    return partial(residency.new_tensor, layout)


class addresses(list[int]):
    """Where the tensors' first elements are on the GPU, for a call that `launcher` cannot make.

    `written` has the positions of those that the call changes. Make the call inside a `with`
    block: its end brings the changes back to any tensor that NumPy shares.
    """

    def __init__(self, tensors: Sequence[Tensor], *, written: Collection[int]) -> None:
        self._places = [residency.to_read(tensor) for tensor in tensors]
        super().__init__(place.address for place in self._places)
        self._pending = []
        for at in written:
            if residency.stays_on_host(tensors[at], False):
                self._pending.append((tensors[at], self._places[at]))
            else:
                residency.written(tensors[at], self._places[at])

    def __enter__(self) -> addresses:
        return self

    def __exit__(self, *error: object) -> None:
        while self._pending:
            residency.written(*self._pending.pop())

    __del__ = __exit__


def current_stream_handle() -> int:
    """The `CUstream` on which this thread's work goes."""
    return 0
