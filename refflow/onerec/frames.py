"""A file is a run of frames: a header and a payload, each followed by its XXH64."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator

from refflow.onerec.libraries import library

_MAGIC = b"^ONEREC$"
_HEADER = struct.Struct("<8sii")  # the magic, a zero, and the payload's size
_DIGEST = _ALIGNMENT = 8  # bytes
_LARGEST = 2**31 - 1


class DamagedRecordError(ValueError):
    def __init__(self, path: str, offset: int, cause: str) -> None:
        super().__init__(path, offset, cause)
        self.path, self.offset = path, offset

    def __str__(self) -> str:
        return "{}: the record at byte {} is damaged: {}".format(*self.args)


def _digest(content: bytes) -> bytes:
    """Big-endian, unlike all else in the file."""
    return bytes(library("xxhash").xxh64_digest(content))


def framed(payload: bytes) -> bytes:
    if len(payload) > _LARGEST:
        raise ValueError(f"a record holds at most {_LARGEST} bytes, not {len(payload)}")
    header, padding = _HEADER.pack(_MAGIC, 0, len(payload)), bytes(-len(payload) % _ALIGNMENT)
    return b"".join([header, _digest(header), payload, padding, _digest(payload)])


def payloads(path: str) -> Iterator[tuple[int, bytes]]:
    """Each with the offset of its frame."""
    with open(path, "rb") as file:
        end = os.fstat(file.fileno()).st_size
        while (offset := file.tell()) < end:
            header, digest = file.read(_HEADER.size), file.read(_DIGEST)
            if not _MAGIC.startswith(header[: len(_MAGIC)]):
                raise DamagedRecordError(path, offset, f"it does not begin with {_MAGIC.decode()}")
            if len(digest) < _DIGEST:
                raise DamagedRecordError(path, offset, "the file ends in its header")
            _, zero, size = _HEADER.unpack(header)
            if digest != _digest(header) or zero or size < 0:
                raise DamagedRecordError(path, offset, "its header fails its check")
            if file.tell() + size + -size % _ALIGNMENT + _DIGEST > end:
                raise DamagedRecordError(path, offset, f"the file ends within its {size} bytes")
            payload = file.read(size)
            file.seek(-size % _ALIGNMENT, os.SEEK_CUR)
            if file.read(_DIGEST) != _digest(payload):
                raise DamagedRecordError(path, offset, "its payload does not match its checksum")
            yield offset, payload
