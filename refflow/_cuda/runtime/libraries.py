"""NVIDIA's kernel libraries, which are used where they are installed and pass a check.

For every call that a library takes, refflow also has its own way. That runs when the library is
missing, switched off or declines, and the library must match it on first use.
"""

from __future__ import annotations

import importlib
import os
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

import numpy as np

from refflow._cuda.runtime import driver, memory, residency
from refflow._cuda.runtime.launch import addresses, scratch
from refflow._cuda.runtime.source import PACK_BYTES
from refflow.core import messages
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import CPU
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import OutOfMemoryError, storage_of
from refflow.core.tensor.tensor import wrap

LEAST_PRODUCTS = 2**22  # With fewer multiplications, the call costs more than the library saves.
LARGEST_INT = 2**31 - 1


class LibraryError(Exception):
    """A library failed or gave a wrong result, so it is not used again."""


class Declined(Exception):
    """A library cannot do calls with these shapes and options."""


class NotThisTime(Exception):
    """A library cannot take the addresses or values that a call has, or is short of memory."""


class Library:
    """A library behind NVIDIA's Python binding, with a handle for each thread and GPU."""

    title: str  # In capitals after `REFFLOW_`, it is the variable that switches the library off.
    module: str

    def __init__(self) -> None:
        self.fault: str | None = None  # Why it cannot be used.
        self._checked: set[Hashable] = set()
        self._said: set[str] = set()
        self._thread = threading.local()

    @property
    def is_switched_off(self) -> bool:
        return os.environ.get(f"REFFLOW_{self.title.upper()}") == "0"

    @cached_property
    def api(self) -> Any:
        """The binding, once it has loaded the library. If it cannot, None."""
        try:
            api = self.open(importlib.import_module(self.module))
            self.version = self.read_version(api)
        except ModuleNotFoundError as error:
            self.fault = f"{error.name} is not installed; {messages.remedy('cuda')}"
        except (ImportError, OSError, RuntimeError) as error:
            self.fault = f"it cannot be loaded: {str(error).splitlines()[0]}"
        else:
            return api
        return None

    def open(self, module: Any) -> Any:
        return module

    def read_version(self, api: Any) -> int:
        return int(api.get_version())

    def create_handle(self) -> Any:
        return self.api.create()

    def set_stream(self, handle: Any, stream: int) -> None:
        self.api.set_stream(handle, stream)

    def is_available(self) -> bool:
        """Returns whether to offer it a call. If it is missing, this says so once."""
        if self.is_switched_off:
            return False
        if self.api is None:
            self._say("missing", f"refflow cannot use {self.title}, because {self.fault}")
        return self.fault is None

    def is_wanted(self) -> bool:
        """Returns whether to use the library. This is asked at every call."""
        return self.fault is None

    def describe(self) -> str:
        if self.is_switched_off:
            return "switched off"
        return f"version {self.version}" if self.api and not self.fault else f"unused: {self.fault}"

    def handle(self) -> Any:
        """Returns the handle for the GPU and the stream of the last `addresses`."""
        known, gpu = vars(self._thread), driver.gpu()
        handle, its_stream = known.get(key := f"gpu{gpu.index}", (None, None))
        if handle is None:
            handle = self.create_handle()
        if its_stream != gpu.stream:
            self.set_stream(handle, gpu.stream)
            known[key] = handle, gpu.stream
        return handle

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Turns what the binding raises inside the block into one of this module's exceptions."""
        try:
            yield
        except (LibraryError, Declined, NotThisTime, driver.DriverError, memory.RecordingError):
            raise
        except Exception as error:
            text = f"{type(error).__name__}: {error}"
            if isinstance(error, OutOfMemoryError) or _names_any(text, _OUT_OF_MEMORY):
                memory.pool_of(driver.gpu()).empty_cache()  # Then it may find memory next time.
                raise NotThisTime from error
            raise (Declined if _names_any(text, _UNSUPPORTED) else LibraryError)(text) from error

    def check_once(self, kind: Hashable, check: Callable[[], None]) -> None:
        if kind not in self._checked:
            check()
            self._checked.add(kind)

    def before(
        self, own: Callable[[], Kernel], theirs: Kernel, kind: Hashable, check: Callable[[], None]
    ) -> Kernel:
        """Returns a kernel that prefers `theirs` to the one that `own` makes.

        `check` must first have passed for this `kind` of call.
        """
        is_declined, make_own = False, cache(own)

        def kernel(*tensors: Tensor) -> None:
            nonlocal is_declined
            if not is_declined and self.is_wanted():
                try:
                    self.check_once(kind, check)
                    theirs(*tensors)
                except NotThisTime:
                    pass
                except Declined as error:
                    is_declined = True
                    what = f"{self.title} declined a call, so refflow computes all such calls"
                    self._say("declined", f"{what} itself: {error}")
                except LibraryError as error:
                    self.fault = str(error)
                    self._say("failed", f"refflow has stopped using {self.title}, because {error}")
                else:
                    return
            make_own()(*tensors)

        return kernel

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            warnings.warn(message, RuntimeWarning if topic == "failed" else UserWarning, 2)


_OUT_OF_MEMORY = "ALLOC_FAILED", "ALLOCATION_FAILED", "out of memory"
_UNSUPPORTED = "NOT_SUPPORTED", "GraphNotSupported"


def _names_any(text: str, names: Sequence[str]) -> bool:
    return any(name in text for name in names)


class Plan:
    """A kernel that is one call of a library, which is prepared when it first runs.

    Its workspace comes from our allocator, so that a CUDA Graph can hold its address.
    """

    library: Library
    results = 1
    alignment = PACK_BYTES  # That which it needs of every address.

    def __init__(self) -> None:
        self._workspace: TensorMeta | None = None
        self._lock = threading.Lock()  # A library's descriptors are for one thread at a time.

    def prepare(self, pointers: list[int]) -> int:
        """Describes the call to the library, and returns the size of its workspace."""
        raise NotImplementedError

    def execute(self, pointers: list[int], workspace: int) -> None:
        raise NotImplementedError

    def __call__(self, *tensors: Tensor) -> None:
        with addresses(tensors, written=range(self.results)) as pointers, self._lock:
            if any(pointer % self.alignment for pointer in pointers):
                raise NotThisTime
            with self.library.calling():
                if self._workspace is None:
                    where = residency.device_of(driver.gpu())
                    self._workspace = dense((self.prepare(pointers),), dtypes.uint8, where)
                workspace = residency.new_tensor(self._workspace)
                self.execute(pointers, residency.to_read(workspace).address)


def uploaded(values: np.ndarray[Any, Any], meta: TensorMeta) -> Tensor:
    """Returns a dense tensor whose memory holds these values in turn."""
    content = values.astype(meta.dtype.numpy).tobytes()
    return wrap(storage_of(content), 0, meta.replace(device=CPU))


def whole_numbers(metas: Sequence[TensorMeta], first_bits: int = 1) -> list[Tensor]:
    """Returns dense operands whose sums are exact. With 13 `first_bits`, TF32 would round."""
    random = np.random.default_rng(0)
    limits = [2**first_bits, *[2] * (len(metas) - 1)]
    return [
        uploaded(random.integers(-most, most + 1, meta.numel).astype(np.float32), meta)
        for meta, most in zip(metas, limits, strict=True)
    ]


def compare(
    own: Kernel,
    theirs: Kernel,
    results: Sequence[TensorMeta],
    operands: Sequence[Tensor],
    roundings: int = 0,
) -> list[Tensor]:
    """Raises unless both kernels agree, within so many roundings of the largest element.

    Returns our results.
    """
    expected, found = ([scratch(meta)() for meta in results] for _ in range(2))
    own(*expected, *operands)
    theirs(*found, *operands)
    allowed = roundings * dtypes.finfo(results[0].dtype).eps
    for ours, other in zip(expected, found, strict=True):
        require_close(other._numbers(), ours._numbers(), allowed, ours.dtype)
    return expected


def require_close(found: Any, expected: Any, share: float, dtype: dtypes.dtype) -> None:
    found, expected = (np.asarray(each).astype(np.complex128) for each in (found, expected))
    if not np.all(np.abs(found - expected) <= share * np.abs(expected).max()):
        raise LibraryError(f"it gave a wrong {dtype.name} result in a first check")
