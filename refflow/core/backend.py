"""Who computes: what a backend provides, and how one is chosen."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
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
    exact_rng = True  # whether every draw follows the CPU's stream: see `draws_exactly`

    def __init__(self, name: str) -> None:
        self.name = name
        self.makers: dict[Primitive, KernelMaker] = {}
        self.links: dict[Primitive, str] = {}  # what it can chain, each with its loop or formula

    @property
    def panel_width(self) -> int:
        """Of the packed filters that its fused layers take; 0 if it has none."""
        return 0

    @property
    def draws_exactly(self) -> bool:
        """`exact_rng`, unless this thread's `with set_backend(...)` overrides it."""
        return self.exact_rng if modes.thread.exact_rng is None else modes.thread.exact_rng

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
    if _undecided and (choice := _undecided.get(get_ident())):
        choice.apply_to_process()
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
def using(backend: Backend, exact_rng: bool | None = None) -> Iterator[None]:
    """Lets `backend` compute for this thread."""
    thread = modes.thread
    outer = thread.backend, thread.exact_rng
    modes.unusual.append(None)
    try:
        thread.backend = backend
        thread.exact_rng = outer[1] if exact_rng is None else exact_rng
        yield
    finally:
        thread.backend, thread.exact_rng = outer
        modes.unusual.pop()


def get_backend() -> str:
    """The name of the backend that computes for this thread's `cpu` tensors."""
    return current_backend().name


class _Choice:
    """A call of `set_backend`, of which it is not yet known whether a `with` follows it."""

    def __init__(self, backend: Backend, exact_rng: bool | None) -> None:
        self.backend, self.exact_rng, self.thread = backend, exact_rng, get_ident()
        if earlier := _undecided.get(self.thread):
            earlier.apply_to_process()
        modes.unusual.append(None)  # so that the thread's next op looks
        _undecided[self.thread] = self
        self.replaced: tuple[Backend | None, bool] | None = None

    def _settle(self) -> bool:
        if _undecided.get(self.thread) is not self:
            return False
        del _undecided[self.thread]
        modes.unusual.pop()
        return True

    def apply_to_process(self) -> None:
        if self._settle():
            self.replaced = modes.process.backend, self.backend.exact_rng
            if self.exact_rng is not None:
                self.backend.exact_rng = self.exact_rng
            _choose(self.backend)

    def withdraw(self) -> None:
        if not self._settle() and self.replaced:
            previous, self.backend.exact_rng = self.replaced
            _choose(previous)
            self.replaced = None


_undecided: dict[int, _Choice] = {}  # by thread


class set_backend:
    """Chooses who computes for `cpu` tensors: `"reference"`, `"fast"` or `"cuda"`.

    A plain call chooses for the process. In a `with`, it chooses for this thread until the block
    ends, and no other thread notices. A backend that cannot run raises and says what is missing.

    On a GPU, dropout draws its masks there. With `exact_rng=True` they come from the CPU's stream,
    as on the other backends, which is slower.
    """

    _choice: _Choice | None = None

    def __init__(self, name: str, *, exact_rng: bool | None = None) -> None:
        if not isinstance(exact_rng, bool | None):
            raise TypeError(f"set_backend(): exact_rng must be a bool, not {exact_rng!r}")
        # The process's backend changes only once it is clear that no `with` follows: when this
        # object is dropped, or at this thread's next op if the caller keeps it.
        self._choice = _Choice(load(name), exact_rng if name == "cuda" else None)

    def __del__(self) -> None:
        if self._choice:
            self._choice.apply_to_process()

    def __enter__(self) -> None:
        assert self._choice
        self._choice.withdraw()
        self._scope = using(self._choice.backend, self._choice.exact_rng)
        self._scope.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._scope.__exit__(*error)
