"""PyTorch's format before 1.6: five pickles in a row, then each storage's length and bytes."""

from __future__ import annotations

import pickle
from typing import Any

from refflow.core.tensor.devices import CPU, META
from refflow.core.tensor.storage import Storage, host_storage
from refflow.ops.creation.storages import TypedStorage
from refflow.serialization.destination import Destination
from refflow.serialization.formats import LEGACY_MAGIC
from refflow.serialization.pickling import Record
from refflow.serialization.source import CheckpointError, Source, corrupt
from refflow.serialization.unpickling import Reader, skim, storage_fields

VERSION = 1001
_SYSTEM = {
    "protocol_version": VERSION,
    "little_endian": True,
    "type_sizes": {"short": 2, "int": 4, "long": 4},
}


def write(destination: Destination, pickled: bytes, records: list[Record]) -> None:
    for header in (LEGACY_MAGIC, VERSION, _SYSTEM):
        destination.write(pickle.dumps(header, 2))
    destination.write(pickled)
    destination.write(pickle.dumps([record.key for record in records], 2))
    for record in records:
        destination.write((record.storage.nbytes // record.dtype.itemsize).to_bytes(8, "little"))
        destination.write(record.storage.host_bytes())
    destination.flush()


def read(source: Source, reader: Reader) -> Any:
    """Reads a legacy checkpoint, in which the bytes of the storages follow the pickled object.

    Storages are normally created empty and filled afterwards. But a custom class may read a tensor
    while it is unpickled. If such classes are allowed, a first pass creates only the storages, and
    the object is built after they have been filled.
    """
    unfilled: dict[str, tuple[Storage, TypedStorage]] = {}
    promised = 0

    def load_storage(identity: Any) -> Any:
        nonlocal promised
        # This is a class. Its source code is stored only for comparison.
        if identity[0] == "module":
            return identity[1]
        dtype, key, location, nbytes = storage_fields(identity)
        if identity[5:] != (None,):
            raise CheckpointError("it has views of storages, as PyTorch wrote them before 0.4")
        if key not in unfilled:
            promised += nbytes
            source.require(source.file.tell(), promised, "its tensors' data")
            storage = host_storage(nbytes)
            unfilled[key] = storage, reader.place(storage, dtype, location)
        return unfilled[key][1]

    def next_pickle() -> Any:
        return reader.unpickle(source.file, source.end, load_storage)

    next_pickle()  # Skip the magic number.
    if type(version := next_pickle()) is not int or version != VERSION:
        raise corrupt("its format has an unknown version")
    next_pickle()  # Skip the description of the machine. The data is always little-endian.
    start, needs_values = source.file.tell(), reader.runs_code
    if needs_values:
        skim(source.file, load_storage)
    else:
        result = next_pickle()
    keys = next_pickle()
    if type(keys) is not list or sorted(map(str, keys)) != sorted(unfilled):
        raise corrupt("its list of storages is not that of its tensors")
    position = source.file.tell()
    for key in map(str, keys):
        (storage, placed), what = unfilled[key], f"storage {key}"
        count = int.from_bytes(source.read(position, 8, what), "little")
        if count * placed.element_size() != storage.nbytes:
            raise corrupt(f"{what} has {count:,} elements instead of {placed.size():,}")
        source.fill(storage.host_bytes(), position + 8, what)
        storage.writes += 1
        position += 8 + storage.nbytes
        if placed._storage is not storage and placed.device is not META:
            placed.copy_(placed._of(storage, CPU, placed.dtype))
    if needs_values:
        source.file.seek(start)
        result = next_pickle()
    source.file.seek(position)  # Another checkpoint may follow in the same file.
    return result
