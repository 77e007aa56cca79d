"""Errors that a kernel finds in its data, such as an index out of range.

A kernel cannot raise, and a trap would leave the context unusable. So it writes an error number and
the bad value to a record on the GPU, and carries on. The host reads the record the next time it has
to wait for the GPU.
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
_unused_numbers = itertools.count(1)  # 0 means that there is no error.
_numbers: dict[tuple[type[Exception], str], int] = {}
_errors: dict[int, tuple[type[Exception], str]] = {}
_unchecked: set[tuple[Gpu, int]] = set()  # The streams on which a kernel may have failed.


@cache
def _record(on: Gpu) -> int:
    address = int(on.call("cuMemAlloc", _RECORD_BYTES)[0])
    _clear(on, address)
    return address


def _clear(on: Gpu, address: int) -> None:
    on.call("cuMemsetD8Async", address, 0, _RECORD_BYTES, on.stream)
    ordering.publish(on)


def register(message: str, kind: type[Exception] = RuntimeError) -> tuple[int, int]:
    """Returns the record's address and an error number for `message`: the fields of CUDA's
    `Failure`.
    """
    if (error := (kind, message)) not in _numbers:
        _errors[number := next(_unused_numbers)] = error
        _numbers[error] = number
    return _record(gpu()), _numbers[error]


def expect(result: TensorMeta | None = None) -> None:
    """Notes that a kernel which can fail has been launched.

    With `exact_rng` the host waits for the GPU anyway, so an op on `cpu` tensors raises at once, as
    it does on the CPU.
    """
    on = gpu()
    _unchecked.add((on, on.stream))
    if result is not None and result.device is CPU and load("cuda").draws_exactly:
        check(on)


def forget(on: Gpu) -> bool:
    """Returns whether a kernel that can fail was recorded on this thread's stream, and
    resets that.
    """
    found = (on, on.stream) in _unchecked
    _unchecked.discard((on, on.stream))
    return found


def check(on: Gpu | None = None, stream: int | None = None) -> None:
    """Raises the error of a failed kernel, if the stream has run any that can fail.

    This waits for the stream, which is by default the thread's.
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
