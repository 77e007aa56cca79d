"""The settings under which ops run. Some belong to the process, and some to each thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from refflow._compiled.system import thread_id
from refflow.core.tensor import dtypes

if TYPE_CHECKING:
    from refflow.core.dispatch.backend import Backend
    from refflow.core.dispatch.function_modes import TorchFunctionMode
    from refflow.core.dispatch.primitive_modes import PrimitiveMode
    from refflow.core.dispatch.queues import Queue
    from refflow.core.tensor.devices import device

Result = TypeVar("Result")

Autocast = tuple[tuple[str, dtypes.dtype], ...]
"""The device types on which autocast is enabled, each with its dtype."""


class Determinism(NamedTuple):
    """What `use_deterministic_algorithms` and `utils.deterministic` have asked for."""

    is_enabled: bool = False
    warn_only: bool = False
    fills_memory: bool = True


class Tf32(NamedTuple):
    """Says for which ops a GPU may round the factors of float32 products to TF32."""

    matmul: bool = False
    convolution: bool = False


class ProcessState:
    __slots__ = ("backend", "default_device", "default_dtype", "determinism", "gpu", "tf32")

    def __init__(self) -> None:
        self.backend: Backend | None = None  # None until the first op chooses one.
        self.default_dtype = dtypes.float32
        self.default_device: device | None = None  # None stands for `cpu`.
        self.gpu = 0  # The index of the GPU that "cuda" refers to.
        self.determinism = Determinism()
        self.tf32 = Tf32()


_SETTINGS = (
    *("function_modes", "primitive_modes", "grad_enabled", "inference", "overrides", "autocast"),
    *("packers", "backend", "gpu", "exact_rng", "queue"),
)


class ThreadState:
    def __init__(self) -> None:
        # The two mode stacks, with the innermost mode last. Nothing else can intercept a call.
        self.function_modes: tuple[TorchFunctionMode, ...] = ()
        self.primitive_modes: tuple[PrimitiveMode, ...] = ()

        self.grad_enabled = True
        self.inference = False
        self.overrides = True  # Whether the `__torch_function__` of an argument's class is called.
        self.autocast: Autocast = ()
        # The pack and unpack hooks of each open `saved_tensors_hooks` block.
        self.packers: tuple[tuple[Any, Any], ...] = ()
        self.backend: Backend | None = None  # If set, it overrides the process's backend.
        self.gpu: int | None = None  # If set, it overrides the process's GPU.
        self.exact_rng: bool | None = None  # If set, it overrides the `cuda` backend's setting.
        self.queue: Queue | None = None  # It is set while compiled or traced code runs.
        self.owner = thread_id()


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = ThreadState()


def current_thread() -> ThreadState:
    """Returns this thread's state. Compiled code uses it instead of `thread`, which is slower."""
    global _last_used
    if not (caller := thread_id()):
        return thread
    if _last_used.owner != caller:  # Reading a thread-local is slow, so the last one is cached.
        _last_used = _local.state
    return _last_used


class _CurrentThread:
    def __getattribute__(self, name: str) -> Any:
        return getattr(current_thread(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current_thread(), name, value)


_local = _Local()
_last_used = _local.state
process = ProcessState()
thread: ThreadState = cast(
    Any, _CurrentThread if thread_id() else type("Thread", (ThreadState, threading.local), {})
)()
"""The state of the calling thread.

When this module is compiled, it is a proxy, because a C class cannot be thread-local.
"""

inherited: list[threading.local] = []
"""Other per-thread settings that `call_on_new_stack` copies to its new thread."""


def call_on_new_stack(function: Callable[[], Result]) -> Result:
    """Calls a function in a new thread that has this thread's settings, and waits for it."""
    from concurrent.futures import ThreadPoolExecutor

    settings = [(local, dict(vars(local))) for local in inherited]
    own = {name: getattr(thread, name) for name in _SETTINGS}

    def call() -> Result:
        for name, value in own.items():
            setattr(thread, name, value)
        for local, values in settings:
            vars(local).update(values)
        return function()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(call).result()


def is_grad_enabled() -> bool:
    """Whether this thread records ops for `backward`."""
    return current_thread().grad_enabled


def get_default_dtype() -> dtypes.dtype:
    """Returns the dtype that Python floats are converted to."""
    return process.default_dtype


def set_default_dtype(d: dtypes.dtype) -> None:
    """Sets the dtype that Python floats are converted to, in every thread."""
    if not isinstance(d, dtypes.dtype) or not d.is_floating_point or d.is_narrow:
        raise TypeError(f"set_default_dtype(): d must be a float of 16 bits or more, not {d!r}")
    process.default_dtype = d
