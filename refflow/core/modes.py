"""The settings under which an op runs: some are the process's, and some each thread's."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from refflow.core import dtypes

if TYPE_CHECKING:
    from refflow.core.backend import Backend
    from refflow.core.capturing import Listener
    from refflow.core.devices import device
    from refflow.core.plan import Trace
    from refflow.core.watching import Watcher

Result = TypeVar("Result")

Autocast = tuple[tuple[str, dtypes.dtype], ...]
"""The device types on which autocast is enabled, each with its dtype."""


class Determinism(NamedTuple):
    """What `use_deterministic_algorithms` and `utils.deterministic` have asked for."""

    is_enabled: bool = False
    warn_only: bool = False
    fills_memory: bool = True


class Context:
    """Whatever besides its arguments decides what an op does. Plans are cached under it."""

    __slots__ = (
        "autocast",
        "backend",
        "default_device",
        "default_dtype",
        "determinism",
        "gpu",
        "is_watched",
    )

    def __init__(
        self,
        backend: Backend | None,
        default_dtype: dtypes.dtype,
        default_device: device | None,
        gpu: int,
        determinism: Determinism,
        autocast: Autocast,
        is_watched: bool,
    ) -> None:
        self.autocast, self.is_watched = autocast, is_watched  # only ever of a thread
        self.backend = backend  # None until the first op chooses one
        self.default_dtype = default_dtype
        self.default_device = default_device  # None for `cpu`
        self.gpu = gpu  # the index that "cuda" stands for
        self.determinism = determinism

    def but(self, **changes: Any) -> Context:
        names = "backend", "default_dtype", "default_device", "gpu", "determinism"
        return context_of(*(changes.get(name, getattr(self, name)) for name in names), (), False)


context_of = lru_cache(maxsize=64)(Context)


class _Thread(threading.local):
    grad_enabled = True
    inference = False
    overrides = True  # whether an argument's `__torch_function__` is heeded
    autocast: Autocast = ()
    packers: tuple[tuple[Any, Any], ...] = ()  # of the open `saved_tensors_hooks` blocks
    watchers: tuple[Watcher, ...] = ()  # the innermost last
    backend: Backend | None = None  # overrides the process's
    gpu: int | None = None  # likewise
    exact_rng: bool | None = None  # overrides the `cuda` backend's
    devices: tuple[device, ...] = ()  # of the open `with device(...)` blocks
    factory: Callable[..., Any] | None = None  # is offered each op, inside `global_mode`
    trace: Trace | None = None  # set while an op's body is being planned
    capture: Listener | None = None  # set while code is being recorded as a graph


process = context_of(None, dtypes.float32, None, 0, Determinism(), (), False)
thread = _Thread()

# One entry for each trace and each override in any thread. While there is none, an op
# need not look at `thread`: this is the one flag that it tests.
unusual: list[None] = []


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
    global process
    if not isinstance(d, dtypes.dtype) or not d.is_floating_point:
        raise TypeError(f"set_default_dtype(): d must be a floating dtype, not {d!r}")
    process = process.but(default_dtype=d)
