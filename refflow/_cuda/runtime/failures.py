"""Errors that a kernel finds in its data, such as an index out of range.

A kernel cannot raise, and a trap would leave the context unusable. So it writes a number and the
bad value to a record on the GPU and carries on, and the host looks there when it next waits for the
GPU anyway.
"""

from __future__ import annotations

import itertools
from functools import cache

import numpy as np

from refflow._cuda.runtime import ordering
from refflow._cuda.runtime.driver import Gpu, gpu
from refflow.core.dispatch.backend import load
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta

_RECORD_BYTES = 16
_unused_numbers = itertools.count(1)  # 0 means that all is well
_numbers: dict[tuple[type[Exception], str], int] = {}
_errors: dict[int, tuple[type[Exception], str]] = {}
_unchecked: set[tuple[Gpu, int]] = set()  # the streams on which a kernel may have failed


@cache
def _record(on: Gpu) -> int:
    address = int(on.call("cuMemAlloc", _RECORD_BYTES)[0])
    _clear(on, address)
    return address


def _clear(on: Gpu, address: int) -> None:
    on.call("cuMemsetD8Async", address, 0, _RECORD_BYTES, on.stream)
    ordering.publish(on)


def register(message: str, kind: type[Exception] = RuntimeError) -> tuple[int, int]:
    """Where a kernel is to write, and what, to have `message` raised. As `Failure` in CUDA."""
    if (error := (kind, message)) not in _numbers:
        _errors[number := next(_unused_numbers)] = error
        _numbers[error] = number
    return _record(gpu()), _numbers[error]


def expect(result: TensorMeta | None = None) -> None:
    """Says that a kernel which can fail has been launched.

    The exact mode waits for the host anyway, so there a `cpu` tensor's op raises as on the CPU.
    """
    on = gpu()
    _unchecked.add((on, on.stream))
    if result is not None and result.device is CPU and load("cuda").draws_exactly:
        check(on)


def forget(on: Gpu) -> bool:
    """Whether a kernel that can fail was put on this thread's stream, which only records."""
    found = (on, on.stream) in _unchecked
    _unchecked.discard((on, on.stream))
    return found


def check(on: Gpu | None = None, stream: int | None = None) -> None:
    """Raises the error of a kernel that has failed, if one on the stream can have.

    This waits for the stream, by default the thread's.
    """
    on = on or gpu()
    stream = on.stream if stream is None else stream
    if (on, stream) not in _unchecked:
        return
    _unchecked.discard((on, stream))
    record = np.zeros(2, np.int64)
    on.call("cuMemcpyDtoHAsync", record.ctypes.data, _record(on), _RECORD_BYTES, stream)
    on.call("cuStreamSynchronize", stream)
    if record[0]:
        _clear(on, _record(on))
        kind, message = _errors[int(record[0])]
        raise kind(message.replace("{value}", str(record[1])))


def check_all_streams(on: Gpu) -> None:
    for stream in (0, *on.side_streams):
        check(on, stream)
