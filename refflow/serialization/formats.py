"""Detects a file's format from its first bytes, and explains files that are not checkpoints."""

from __future__ import annotations

from enum import Enum, auto

from refflow.serialization.source import CheckpointError, EmptyFileError, Source

LEGACY_MAGIC = 119547037146038801333356

_FOREIGN = {
    b"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    b"/annex/objects/": "a git-annex pointer; fetch the real file with `git annex get`",
    b"<": "an HTML or XML page, as a failed download leaves",
    b"{": "JSON text",
    b"\x93NUMPY": "a NumPy array; use numpy.load",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x1f\x8b": "compressed with gzip; unpack it first",
    b"\x80": "a plain pickle, or a checkpoint whose start is truncated or corrupt",
}


class Format(Enum):
    ZIP = auto()
    LEGACY = auto()
    SAFETENSORS = auto()


def identify(source: Source) -> Format:
    head = source.read(source.start, max(0, min(512, source.end - source.start)), "its start")
    source.file.seek(source.start)
    if not head:
        advice = "it is at its end; rewind it with seek(0) after writing"
        raise EmptyFileError(advice if source.start else "it is empty")
    if head.startswith(b"PK\x03\x04"):
        return Format.ZIP
    if head.startswith(b"\x80") and LEGACY_MAGIC.to_bytes(10, "little") in head[:24]:
        return Format.LEGACY
    if head[7:9] == b"\0{":
        return Format.SAFETENSORS
    if head[257:262] == b"ustar":
        raise CheckpointError("it is a tar archive, not a checkpoint")
    for signature, description in _FOREIGN.items():
        if head.lstrip().startswith(signature):
            raise CheckpointError(f"it is not a checkpoint but {description}")
    raise CheckpointError(
        f"it is not a checkpoint in any known format; it starts with {head[:16]!r}"
    )
