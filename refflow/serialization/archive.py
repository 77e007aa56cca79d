"""PyTorch's zip format: one folder with `data.pkl`, and each storage's bytes in `data/<key>`."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from refflow.core.tensor.storage import Storage, storage_of
from refflow.ops.creation.storages import TypedStorage
from refflow.serialization import scripted
from refflow.serialization.destination import Destination
from refflow.serialization.pickling import Record
from refflow.serialization.source import CheckpointError, Source, corrupt
from refflow.serialization.unpickling import Reader, storage_fields

ALIGNMENT = 64
# The signature, and the lengths of the name and the extras.
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_EXTRA_HEADER = struct.Struct("<2sH")
_ZIP64_EXTRA = 20  # The size in bytes.
_ZIP64_FROM = 1 << 30


def write(destination: Destination, pickled: bytes, records: list[Record]) -> None:
    stream: Any = destination
    with zipfile.ZipFile(stream, "w") as archive:

        def add(name: str, content: Any) -> None:
            member, is_large = zipfile.ZipInfo(f"archive/{name}"), len(content) >= _ZIP64_FROM
            headers = _LOCAL_HEADER.size + _EXTRA_HEADER.size + is_large * _ZIP64_EXTRA
            padding = -(destination.tell() + headers + len(member.filename)) % ALIGNMENT
            member.extra = _EXTRA_HEADER.pack(b"FB", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=is_large) as file:
                file.write(content)

        add("data.pkl", pickled)
        add("byteorder", b"little")
        for record in records:
            add(f"data/{record.key}", record.storage.host_bytes().data)
        add("version", b"3\n")


def read(source: Source, reader: Reader) -> Any:
    archive = _Archive(source)
    if "constants.pkl" in archive.members:
        if reader.module is None:
            raise CheckpointError(
                "it is a TorchScript program. If you trust the file, pass weights_only=False to "
                "get a module that has its weights and cannot run"
            )
        reader.find_own = partial(scripted.find_class, lambda name: archive.content(name).decode())
    if "data.pkl" not in archive.members:
        raise CheckpointError("it is a zip archive without data.pkl, not a checkpoint")
    if "byteorder" in archive.members and archive.content("byteorder") != b"little":
        raise CheckpointError("it was not written on a little-endian machine")
    loaded: dict[str, TypedStorage] = {}

    def load_storage(identity: Any) -> TypedStorage:
        dtype, key, location, nbytes = storage_fields(identity)
        if key not in loaded:
            name = f"data/{key}"
            if (size := archive.member(name).file_size) != nbytes:
                raise corrupt(f"{name} should hold {nbytes:,} bytes, but has {size:,}")
            loaded[key] = reader.place(archive.storage(name, reader.verify), dtype, location)
        first = loaded[key]
        return first if first.dtype is dtype else first._of(first._storage, first.device, dtype)

    pickled = archive.content("data.pkl")
    return reader.unpickle(io.BytesIO(pickled), len(pickled), load_storage)


@contextmanager
def _blaming_the_file() -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError) as e:
        raise CheckpointError(f"it is a truncated or corrupt zip archive ({e})") from None


class _Archive:
    """Reads a zip file. `zipfile` parses the directory, and stored members are read directly."""

    def __init__(self, source: Source) -> None:
        self._source = source
        with _blaming_the_file():
            self._zip = zipfile.ZipFile(source.file)
        listed = self._zip.infolist()
        folder = listed[0].filename.partition("/")[0] + "/" if listed else ""
        self.members = {
            m.filename[len(folder) :]: m for m in listed if m.filename.startswith(folder)
        }
        source.require(source.start, sum(m.compress_size for m in listed), "its content")

    def member(self, name: str) -> zipfile.ZipInfo:
        if name not in self.members:
            raise corrupt(f"the member {name} is missing")
        return self.members[name]

    def content(self, name: str) -> bytes:
        return bytes(self.storage(name, verify=True).host_bytes())

    def storage(self, name: str, verify: bool) -> Storage:
        member, source = self.member(name), self._source
        header = source.read(member.header_offset, _LOCAL_HEADER.size, name)
        signature, *lengths = _LOCAL_HEADER.unpack(header)
        if signature != b"PK\x03\x04":
            raise corrupt(f"{name} is not where the directory says")
        if member.compress_type == zipfile.ZIP_DEFLATED:  # Another tool has recompressed the file.
            with _blaming_the_file(), self._zip.open(member) as file:
                inflated = file.read(member.file_size)
            if len(inflated) == member.file_size:
                return storage_of(inflated)
        if member.compress_type != zipfile.ZIP_STORED or member.compress_size != member.file_size:
            raise corrupt(f"{name} has a wrong size or an unknown compression")
        position = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
        # PyTorch can be told to leave checksums out, and then writes zeros.
        checksum = member.CRC if verify and member.CRC else None
        return source.storage(position, member.file_size, name, checksum=checksum)
