"""NVIDIA's kernel libraries, which are used where they are installed and pass a check.

For every call that a library takes, refflow also has its own kernel. That kernel runs when the
library is missing, switched off or declines, and the library must match it on first use.
"""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np

from refflow._cuda.runtime import driver
from refflow._cuda.runtime.launch import current_stream_handle, scratch
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import storage_of
from refflow.core.tensor.tensor import wrap

LEAST_PRODUCTS = 2**22  # With fewer multiplications, the call costs more than the library saves.
LARGEST_INT = 2**31 - 1


class LibraryError(Exception):
    """A library failed or gave a wrong result, so it is not used again."""


class Declined(Exception):
    """A library cannot do this kind of call."""


class Misaligned(Exception):
    """A library cannot take the addresses that this call happens to have."""


class Library:
    """A shared library, with a handle for each thread and GPU."""

    name: str  # The name that `cuda.pathfinder` knows it by.
    title: str
    create: str
    set_stream: str

    def __init__(self) -> None:
        self.has_failed = False
        self._checked: set[Hashable] = set()
        self._thread = threading.local()

    @cached_property
    def functions(self) -> ctypes.CDLL | None:
        """The loaded library, or None if it is not installed or its environment variable is 0."""
        if os.environ.get(f"REFFLOW_{self.name.upper()}") == "0":
            return None
        try:
            from cuda import pathfinder
        except ImportError:
            return None
        try:
            return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib(self.name).abs_path)
        except pathfinder.DynamicLibNotFoundError:
            return None
        except (OSError, RuntimeError) as error:
            self._disable(f"it cannot be loaded: {error}")
            return None

    def is_wanted(self) -> bool:
        """Returns whether to use the library. This is asked at every call."""
        return not self.has_failed

    def means_unsupported(self, status: int) -> bool:
        raise NotImplementedError

    def prepare(self, handle: ctypes.c_void_p) -> None:
        """Sets the options of a new handle."""

    def call(self, function: str, *arguments: object) -> None:
        """Calls a function.

        A plain int is passed as a C `int`, so wider ones need a ctypes object.
        """
        try:
            status = getattr(self.functions, function)(*arguments)
        except AttributeError as error:
            raise LibraryError(f"it lacks {function}") from error
        if self.means_unsupported(status):
            raise Declined
        if status:
            raise LibraryError(f"{function} returned the status {status}")

    def handle(self) -> ctypes.c_void_p:
        """Returns the handle for the GPU and the stream of the last `addresses`."""
        known, gpu, stream = vars(self._thread), driver.gpu(), current_stream_handle()
        handle, its_stream = known.get(f"gpu{gpu.index}", (None, None))
        if handle is None:
            self.call(self.create, ctypes.byref(handle := ctypes.c_void_p()))
            self.prepare(handle)
        if its_stream != stream:
            self.call(self.set_stream, handle, ctypes.c_void_p(stream))
            known[f"gpu{gpu.index}"] = handle, stream
        return cast(ctypes.c_void_p, handle)

    def before(
        self, own: Kernel, theirs: Kernel, kind: Hashable, check: Callable[[], None]
    ) -> Kernel:
        """Returns a kernel that prefers `theirs`, once `check` has passed for this
        `kind` of call.
        """
        is_declined = False

        def kernel(*tensors: Tensor) -> None:
            nonlocal is_declined
            if not is_declined and self.is_wanted():
                try:
                    if kind not in self._checked:
                        check()
                        self._checked.add(kind)
                    theirs(*tensors)
                except Misaligned:
                    pass
                except Declined:
                    is_declined = True
                except LibraryError as error:
                    self._disable(str(error))
                else:
                    return
            own(*tensors)

        return kernel

    def _disable(self, cause: str) -> None:
        self.has_failed = True
        message = f"refflow is using its own kernels in place of {self.title}, because {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def compare(own: Kernel, theirs: Kernel, result: TensorMeta, *operands: TensorMeta | None) -> None:
    """Raises unless both kernels agree on dense operands of integers, whose sums are exact.

    Where the dtype allows, the first operand's values have 13 bits, which TF32 would round.
    """
    random = np.random.default_rng(0)
    inputs: list[Tensor] = []
    for meta in filter(None, operands):
        most = 2**13 if not inputs and meta.dtype.itemsize > 2 else 2
        values = random.integers(-most, most + 1, meta.numel).astype(np.float32)
        storage = storage_of(values.astype(meta.dtype.numpy).tobytes())
        inputs.append(wrap(storage, 0, meta.replace(device=CPU)))
    expected, found = scratch(result)(), scratch(result)()
    own(expected, *inputs)
    theirs(found, *inputs)
    if not np.array_equal(expected._numbers(), found._numbers()):
        raise LibraryError(f"it gave a wrong {result.dtype.name} result in a first check")


def scalars(dtype: dtypes.dtype, *values: float) -> Sequence[Any]:
    """Returns pointers to factors such as `alpha` and `beta`, in the accumulator's type."""
    kind = ctypes.c_double if dtype is dtypes.float64 else ctypes.c_float
    return [ctypes.pointer(kind(value)) for value in values]
