"""The interface of a backend, and the rules that choose a backend for each call."""

from __future__ import annotations

import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from threading import get_ident
from typing import TYPE_CHECKING, Any

from refflow.core.dispatch.call import Call, describe, flatten
from refflow.core.state import current_thread, process, thread
from refflow.core.tensor.base import wrap
from refflow.core.tensor.devices import CPU, META
from refflow.core.tensor.metadata import TensorMeta
from refflow.core.tensor.storage import Storage, host_storage

if TYPE_CHECKING:
    from refflow.core.dispatch.primitive import Primitive
    from refflow.core.tensor.tensor import Tensor

Kernel = Callable[..., object]
"""A kernel takes a call's result tensors, then its operand tensors, and fills in the results.

The operands are flattened: lists are expanded and None is left out (see `Call.group`).
"""

_MODULES = {
    "reference": "refflow.core.dispatch.reference",
    "fast": "refflow._fast",
    "cuda": "refflow._cuda",
}
NAMES = tuple(_MODULES)


class BackendUnavailableError(RuntimeError):
    """A backend cannot run on this machine. The message says what is missing."""


class Backend:
    """Allocates tensors and runs kernels."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.kernels: dict[Primitive, Any] = {}  # Each backend decides the type of the values.
        # The pointwise primitives that the backend can fuse, each with its loop or formula.
        self.links: dict[Primitive, str] = {}
        self.exact_rng = True  # Whether every random draw follows the stream of the CPU generator.

    @property
    def panel_width(self) -> int:
        """The width of the panels into which fused layers pack filters, or 0 if none are fused."""
        return 0

    @property
    def draws_exactly(self) -> bool:
        """Returns `exact_rng`, unless this thread's `with set_backend(...)` overrides it."""
        return self.exact_rng if thread.exact_rng is None else thread.exact_rng

    def start(self) -> None:
        """Runs whenever the backend is chosen.

        It raises `BackendUnavailableError` if the backend cannot run on this machine.
        """

    def allocate(self, meta: TensorMeta) -> Tensor:
        """Returns an uninitialised tensor."""
        return self.allocate_on_host(meta)

    def allocate_on_host(self, meta: TensorMeta) -> Tensor:
        return wrap(host_storage(meta.nbytes), 0, meta)

    def may_implement(self, primitive: Primitive) -> bool:
        """Returns False if the backend has no kernel for any call of the primitive."""
        return primitive in self.kernels

    def run(
        self,
        primitive: Primitive,
        results: list[Tensor],
        operands: tuple[Any, ...],
        attributes: dict[str, Any],
    ) -> bool:
        """Runs the backend's own kernel. If it has none for this call, it returns False instead."""
        if not self.may_implement(primitive):
            return False
        kernel = self.find(describe(primitive, results, operands, attributes))
        if kernel is not None:
            kernel(*results, *flatten(operands))
        return kernel is not None

    def run_in_blocks(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a large call of an op with `rows` piece by piece, or returns None."""
        return None

    def find(self, call: Call) -> Kernel | None:
        """Returns the backend's own kernel for a call, so that a mode or a graph can
        run it later.
        """
        return None

    def fallback(self, call: Call) -> Kernel:
        """Returns a kernel that runs the primitive's body, for a call that has no other kernel."""
        return load("reference").fallback(call)


class _Meta(Backend):
    """The backend of the `meta` device. Ops infer shapes themselves, so it computes nothing."""

    def allocate(self, meta: TensorMeta) -> Tensor:
        return wrap(Storage(meta.nbytes), 0, meta)

    def fallback(self, call: Call) -> Kernel:
        return lambda *tensors: None


_META = _Meta("meta")
_loaded: dict[str, Backend] = {}


def load(name: str) -> Backend:
    """Imports the named backend if necessary, and returns it ready to run."""
    if name not in _MODULES:
        raise ValueError(f"unknown backend {name!r}; expected one of {', '.join(NAMES)}")
    if name not in _loaded:
        try:
            _loaded[name] = importlib.import_module(_MODULES[name]).backend
        except ImportError as error:
            raise BackendUnavailableError(f"the {name!r} backend cannot run: {error}") from error
    _loaded[name].start()
    return _loaded[name]


def current_backend() -> Backend:
    """Returns the backend that computes this thread's `cpu` tensors."""
    if _pending and (choice := _pending.get(get_ident())):
        choice.apply_to_process()
    chosen = current_thread().backend
    if chosen is None:
        chosen = process.backend
    if chosen is None:
        chosen = process.backend = _first_backend()
    return chosen


def backend_for(result: TensorMeta, operands: list[Any], primitive: Primitive) -> Backend:
    """Returns the backend for a call, after checking that its tensors are on the same device."""
    if result.device is CPU:
        for operand in operands:
            if operand._desc.device is not CPU:
                break
        else:
            return current_backend()
    for operand in operands:
        meta = operand._desc
        is_number = meta.device is CPU and not meta.ndim
        if meta.device is not result.device and not is_number and not primitive.crosses_devices:
            raise RuntimeError(
                f"expected all tensors on the same device, but found {meta.device} and "
                f"{result.device}"
            )
    return backend_of([result] + [operand._desc for operand in operands])


def backend_of(metas: Sequence[TensorMeta]) -> Backend:
    """Returns the backend for tensors with this metadata. `metas[0]` describes a result."""
    if metas[0].device is META:
        return _META
    types = {meta.device.type for meta in metas}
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


@contextmanager
def using(backend: Backend, exact_rng: bool | None = None) -> Iterator[None]:
    """Makes `backend` this thread's backend inside a `with` block."""
    outer = thread.backend, thread.exact_rng
    try:
        thread.backend = backend
        thread.exact_rng = outer[1] if exact_rng is None else exact_rng
        yield
    finally:
        thread.backend, thread.exact_rng = outer


def get_backend() -> str:
    """Returns the name of the backend that computes this thread's `cpu` tensors."""
    return current_backend().name


class _Choice:
    """A pending call of `set_backend`, which may or may not turn out to open a `with` block."""

    def __init__(self, backend: Backend, exact_rng: bool | None) -> None:
        self.backend, self.exact_rng, self.thread = backend, exact_rng, get_ident()
        if earlier := _pending.get(self.thread):
            earlier.apply_to_process()
        _pending[self.thread] = self
        self.replaced: tuple[Backend | None, bool] | None = None

    def _settle(self) -> bool:
        if _pending.get(self.thread) is not self:
            return False
        del _pending[self.thread]
        return True

    def apply_to_process(self) -> None:
        if self._settle():
            self.replaced = process.backend, self.backend.exact_rng
            if self.exact_rng is not None:
                self.backend.exact_rng = self.exact_rng
            process.backend = self.backend

    def withdraw(self) -> None:
        if not self._settle() and self.replaced:
            previous, self.backend.exact_rng = self.replaced
            process.backend = previous
            self.replaced = None


_pending: dict[int, _Choice] = {}  # The pending choice of each thread.


class set_backend:
    """Chooses the backend for `cpu` tensors: `"reference"`, `"fast"` or `"cuda"`.

    A plain call affects the whole process. In a `with` statement it affects only this thread, until
    the block ends. A backend that cannot run raises an error that says what is missing.

    The `"cuda"` backend draws dropout masks on the GPU. With `exact_rng=True` it takes them from
    the CPU generator as the other backends do, which is slower.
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


def host_backend() -> Backend:
    """Returns the current backend, or the fastest CPU backend if the current one is `cuda`."""
    current = current_backend()
    if current.name != "cuda":
        return current
    try:
        return load("fast")
    except BackendUnavailableError:
        return load("reference")
