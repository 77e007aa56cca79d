"""Reads and writes the frames of a OneRec file.

A frame is a header and a payload, each of which is followed by its XXH64 checksum.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator

from refflow.onerec.libraries import require_package

_MAGIC = b"^ONEREC$"
_HEADER = struct.Struct("<8sii")  # The magic bytes, a zero, and the size of the payload.
_DIGEST = _ALIGNMENT = 8  # In bytes.
_LARGEST = 2**31 - 1


class DamagedRecordError(ValueError):
    def __init__(self, path: str, offset: int, cause: str) -> None:
        super().__init__(path, offset, cause)
        self.path, self.offset = path, offset

    def __str__(self) -> str:
        return "{}: the record at byte {} is damaged: {}".format(*self.args)


def _digest(content: bytes) -> bytes:
    """Returns the checksum in big-endian order, although the rest of the file is little-endian."""
    return bytes(require_package("xxhash").xxh64_digest(content))


def encode_frame(payload: bytes) -> bytes:
    if len(payload) > _LARGEST:
        raise ValueError(f"a record holds at most {_LARGEST} bytes, not {len(payload)}")
    header, padding = _HEADER.pack(_MAGIC, 0, len(payload)), bytes(-len(payload) % _ALIGNMENT)
    return b"".join([header, _digest(header), payload, padding, _digest(payload)])


def payloads(path: str) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the payload of each frame in a file."""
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
                raise DamagedRecordError(
                    path, offset, "its header is invalid or fails its checksum"
                )
            if file.tell() + size + -size % _ALIGNMENT + _DIGEST > end:
                raise DamagedRecordError(
                    path, offset, f"the file ends within its {size}-byte payload"
                )
            payload = file.read(size)
            file.seek(-size % _ALIGNMENT, os.SEEK_CUR)
            if file.read(_DIGEST) != _digest(payload):
                raise DamagedRecordError(path, offset, "its payload does not match its checksum")
            yield offset, payload
