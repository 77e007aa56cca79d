"""The settings under which an op runs: some are the process's, and some each thread's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from refflow.core import dtypes

if TYPE_CHECKING:
    from refflow.core.backend import Backend
    from refflow.core.capturing import Listener
    from refflow.core.devices import device
    from refflow.core.function_modes import TorchFunctionMode
    from refflow.core.primitive_modes import PrimitiveMode

Result = TypeVar("Result")

Autocast = tuple[tuple[str, dtypes.dtype], ...]
"""The device types on which autocast is enabled, each with its dtype."""


class Determinism(NamedTuple):
    """What `use_deterministic_algorithms` and `utils.deterministic` have asked for."""

    is_enabled: bool = False
    warn_only: bool = False
    fills_memory: bool = True


class _Process:
    __slots__ = ("backend", "default_device", "default_dtype", "determinism", "gpu")

    def __init__(self) -> None:
        self.backend: Backend | None = None  # None until the first op chooses one
        self.default_dtype = dtypes.float32
        self.default_device: device | None = None  # None for `cpu`
        self.gpu = 0  # the index that "cuda" stands for
        self.determinism = Determinism()


class _Thread(threading.local):
    # The two mode stacks, with the innermost mode last. They alone can intercept a call.
    function_modes: tuple[TorchFunctionMode, ...] = ()
    primitive_modes: tuple[PrimitiveMode, ...] = ()

    grad_enabled = True
    inference = False
    overrides = True  # whether the `__torch_function__` of an argument's class is called
    autocast: Autocast = ()
    packers: tuple[tuple[Any, Any], ...] = ()  # of the open `saved_tensors_hooks` blocks
    backend: Backend | None = None  # overrides the process's
    gpu: int | None = None  # likewise
    exact_rng: bool | None = None  # overrides the `cuda` backend's
    capture: Listener | None = None  # set while code is being recorded as a graph


process = _Process()
thread = _Thread()

inherited: list[threading.local] = [thread]
"""The per-thread settings that `call_on_new_stack` passes on."""


def call_on_new_stack(function: Callable[[], Result]) -> Result:
    """Calls a function in a new thread that has this thread's settings, and waits for it."""
    from concurrent.futures import ThreadPoolExecutor

    settings = [(local, dict(vars(local))) for local in inherited]

    def call() -> Result:
        for local, values in settings:
            vars(local).update(values)
        return function()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(call).result()


def is_grad_enabled() -> bool:
    """Whether this thread records ops for `backward`."""
    return thread.grad_enabled


def get_default_dtype() -> dtypes.dtype:
    """The dtype that Python floats stand for."""
    return process.default_dtype


def set_default_dtype(d: dtypes.dtype) -> None:
    """Chooses the dtype that Python floats stand for, in every thread."""
    if not isinstance(d, dtypes.dtype) or not d.is_floating_point:
        raise TypeError(f"set_default_dtype(): d must be a floating dtype, not {d!r}")
    process.default_dtype = d
