"""Applies the options of `load`: which unpickler runs, and on which device storages are placed."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from refflow.core.dispatch.backend import BackendUnavailableError
from refflow.core.tensor import devices, dtypes
from refflow.core.tensor.storage import Storage
from refflow.ops.creation.storages import TypedStorage, UntypedStorage
from refflow.serialization import vocabulary
from refflow.serialization.names import Ignored, counterpart
from refflow.serialization.restricted import RestrictedUnpickler
from refflow.serialization.source import CheckpointError, corrupt
from refflow.serialization.vocabulary import TORCH_NAMES, StorageClass

MapLocation = Callable[[Any, str], Any] | devices.device | str | dict[str, str] | None


@dataclass
class Reader:
    map_location: MapLocation
    module: Any  # The module whose `Unpickler` runs, or None to enforce the allow-list.
    arguments: dict[str, Any]
    verify: bool
    # Resolves names that the file itself defines.
    find_own: Callable[[str, str], Any] | None = None
    _failure: Exception | None = None  # An error that the caller's options caused, not the file.

    @property
    def runs_code(self) -> bool:
        """Whether the file may call more than the functions that rebuild tensors."""
        return self.module is not None or bool(vocabulary.added)

    def unpickle(self, file: Any, limit: int, persistent_load: Callable[[Any], Any]) -> Any:
        if self.module is not None:
            return self._unpickle_anything(file, persistent_load)
        encoding = self.arguments.get("encoding", "utf-8")
        try:
            return RestrictedUnpickler(file, limit, persistent_load, encoding).load()
        except (CheckpointError, OSError, MemoryError):
            raise
        except Exception as error:
            if error is self._failure:
                raise
            raise corrupt(f"its pickle fails with {type(error).__name__}: {error}") from error

    def _unpickle_anything(self, file: Any, load_storage: Callable[[Any], Any]) -> Any:
        base: Any = self.module.Unpickler
        find_own = self.find_own

        class Unpickler(base):  # type: ignore[misc]
            def persistent_load(self, identity: Any) -> Any:
                return load_storage(identity)

            def find_class(self, module: str, name: str) -> Any:
                if find_own and (found := find_own(module, name)):
                    return found
                if module.partition(".")[0] != "torch":
                    return super().find_class(module, name)
                if (found := counterpart(module, name)) is None:
                    raise vocabulary.lacking(f"{module}.{name}")
                return found

        with _blaming_the_pickle():
            return Unpickler(file, **{"encoding": "utf-8", **self.arguments}).load()

    def place(self, storage: Storage, dtype: dtypes.dtype, location: str) -> TypedStorage:
        """Moves a storage from the host to its saved device, or to where `map_location` says."""
        try:
            placed = self._moved(UntypedStorage._of(storage, devices.CPU, dtypes.uint8), location)
        except Exception as error:
            self._failure = error
            raise
        return TypedStorage._of(placed._storage, placed.device, dtype)

    def _moved(self, storage: UntypedStorage, location: str) -> UntypedStorage | TypedStorage:
        choice = self.map_location
        if callable(choice):
            moved = choice(storage, location)
            if isinstance(moved, UntypedStorage | TypedStorage):
                return moved
            if moved is not None:
                raise TypeError(f"map_location returned a {type(moved).__name__}, not a storage")
            choice = None
        wanted = choice.get(location) if isinstance(choice, dict) else choice
        if (wanted or location) == "cpu":
            return storage
        if wanted is not None:
            return storage.to(device=wanted)
        advice = f"it holds a tensor on {location!r:.40}; pass map_location='cpu' to load it here"
        try:
            device = devices.supported(location)
        except RuntimeError:
            raise CheckpointError(advice) from None
        try:
            return storage.to(device=device)
        except BackendUnavailableError as error:
            raise CheckpointError(f"{advice} ({error})") from None


def storage_fields(identity: Any) -> tuple[dtypes.dtype, str, str, int]:
    """Returns the dtype, key, location and byte count in a pickle's reference to a storage."""
    match identity:
        case ("storage", StorageClass(dtype), str(key), str(location), int(count), *_):
            if count >= 0:
                return dtype, key, location, count * dtype.itemsize
    raise corrupt("a reference to a storage is malformed")


@contextmanager
def _blaming_the_pickle() -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except (EOFError, pickle.UnpicklingError) as error:
        is_short = isinstance(error, EOFError) or "truncated" in str(error)
        problem = "it is truncated" if is_short else "its pickle cannot be read"
        raise CheckpointError(f"{problem}: {error}") from error


def skim(file: Any, load_storage: Callable[[Any], Any]) -> None:
    """Skips over a pickle, and only passes its storage references to `load_storage`."""

    class Skimmer(pickle.Unpickler):
        def persistent_load(self, identity: Any) -> Any:
            return load_storage(identity)

        def find_class(self, module: str, name: str) -> Any:
            found = TORCH_NAMES.get(f"{module}.{name}")
            return found if isinstance(found, StorageClass) else Ignored

    with _blaming_the_pickle():
        Skimmer(file, encoding="latin1").load()
