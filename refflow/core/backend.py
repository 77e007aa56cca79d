"""Who computes: what a backend provides, and how one is chosen."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

from refflow.core import modes
from refflow.core.layout import Layout
from refflow.core.storage import Storage, host_storage
from refflow.core.tensor import Tensor, wrap

if TYPE_CHECKING:
    from refflow.core.primitive import Call, Primitive

Kernel = Callable[..., object]
"""Takes a call's result tensors, then its operand tensors, and fills the results.

The operands come flat: lists are spread out and absent ones are left out (see `Call.group`).
"""

KernelMaker = Callable[..., Kernel | None]
"""Takes a call's result layouts, its operands' layouts as the primitive takes them, and its
attributes. Returns a kernel for exactly those, or None to decline."""

Maker = TypeVar("Maker", bound=KernelMaker)

_MODULES = {"reference": "refflow.core.reference", "fast": "refflow._fast", "cuda": "refflow._cuda"}
NAMES = tuple(_MODULES)


class BackendUnavailableError(RuntimeError):
    """A backend cannot run on this machine. The message says what is missing."""


class Backend:
    """A table of kernels. It is asked once per kind of call, so asking may be slow."""

    keeps_constants = False  # whether a step that depends on no input may run only once
    exact_rng = True  # whether every draw follows the CPU's stream; kernels read it as they run

    def __init__(self, name: str) -> None:
        self.name = name
        self.makers: dict[Primitive, KernelMaker] = {}
        self.links: dict[Primitive, str] = {}  # what it can chain, each with its loop or formula

    @property
    def panel_width(self) -> int:
        """Of the packed filters that its fused layers take; 0 if it has none."""
        return 0

    def implements(self, primitive: Primitive) -> Callable[[Maker], Maker]:
        def register(maker: Maker) -> Maker:
            self.makers[primitive] = maker
            return maker

        return register

    def start(self) -> None:
        """Called whenever the backend is chosen. Raises `BackendUnavailableError` if it must."""

    def allocator(self, layout: Layout) -> Callable[[], Tensor]:
        """A function that makes uninitialised tensors with this layout."""
        return lambda: wrap(host_storage(layout.nbytes), 0, layout)

    def find(self, call: Call) -> Kernel | None:
        """This backend's own kernel for the call, if it has one."""
        maker = self.makers.get(call.primitive)
        if maker is None or any(layout.conj or layout.neg for layout in call.layouts):
            return None
        return maker(*call.results, *call.operands, **call.attributes)

    def fallback(self, call: Call) -> Kernel:
        """What runs when there is no kernel: the primitive's own body."""
        return load("reference").fallback(call)


class _Meta(Backend):
    """Layouts are decided above every backend, so nothing is left for this one to do."""

    def allocator(self, layout: Layout) -> Callable[[], Tensor]:
        return lambda: wrap(Storage(layout.nbytes), 0, layout)

    def fallback(self, call: Call) -> Kernel:
        return lambda *tensors: None


_META = _Meta("meta")


def load(name: str) -> Backend:
    """The backend of this name, ready to run."""
    if name not in _MODULES:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(NAMES)}")
    try:
        backend: Backend = importlib.import_module(_MODULES[name]).backend
    except ImportError as error:
        raise BackendUnavailableError(f"the {name!r} backend cannot run: {error}") from error
    backend.start()
    return backend


def current_backend() -> Backend:
    """Who computes for this thread's `cpu` tensors."""
    chosen = modes.thread.backend or modes.process.backend
    if chosen is None:
        chosen = _first_backend()
        _choose(chosen)
    return chosen


def backend_for(call: Call) -> Backend:
    """Who computes a call: its device decides, unless that is `cpu`."""
    if call.results[0].device.type == "meta":
        return _META
    types = {layout.device.type for layout in call.layouts}
    if "meta" in types:
        raise NotImplementedError("a tensor on the meta device has no values to copy")
    return load("cuda") if "cuda" in types else current_backend()


def _first_backend() -> Backend:
    if name := os.environ.get("REFFLOW_BACKEND"):
        try:
            return load(name)
        except (ValueError, BackendUnavailableError) as error:
            raise type(error)(f"REFFLOW_BACKEND={name}: {error}") from error
    try:
        return load("fast")
    except BackendUnavailableError as error:
        warnings.warn(f"refflow is using its slow NumPy reference, because {error}", stacklevel=2)
        return load("reference")


def _choose(backend: Backend | None) -> None:
    modes.process = modes.process.but(backend=backend)


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Lets `backend` compute for this thread."""
    outer, modes.thread.backend = modes.thread.backend, backend
    modes.unusual.append(None)
    try:
        yield
    finally:
        modes.thread.backend = outer
        modes.unusual.pop()


def get_backend() -> str:
    """The name of the backend that computes for this thread's `cpu` tensors."""
    return current_backend().name


class set_backend:
    """Chooses who computes for `cpu` tensors: `"reference"`, `"fast"` or `"cuda"`.

    A plain call chooses for the process. In a `with`, it chooses for this thread until the block
    ends. A backend that cannot run raises and says what is missing.

    On a GPU, dropout draws its masks there. With `exact_rng=True` they come from the CPU's stream,
    as on the other backends, which is slower. That holds for all threads.
    """

    def __init__(self, name: str, *, exact_rng: bool | None = None) -> None:
        if not isinstance(exact_rng, bool | None):
            raise TypeError(f"set_backend(): exact_rng must be a bool, not {exact_rng!r}")
        backend = self._backend = load(name)
        self._was_exact = None if exact_rng is None else backend.exact_rng
        if exact_rng is not None and name == "cuda":
            backend.exact_rng = exact_rng
        self._scope = using(backend)
        self._previous = modes.process.backend
        _choose(backend)

    def __enter__(self) -> None:
        _choose(self._previous)  # only now do we know that the process was not meant
        self._scope.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._scope.__exit__(*error)
        if self._was_exact is not None:
            self._backend.exact_rng = self._was_exact
