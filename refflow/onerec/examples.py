"""Encodes and decodes the payload of a frame, which is a FlatBuffer with this schema.

Example {features: [Feature]}    The features are sorted by name.
Feature {name: string, tensor: Tensor}
Tensor {shape: [int32], tag: uint8, data: List}
List {values: a vector of the type that the tag names}
Binary {buffer: [int8]}    This is the element type of a list of bytes.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from refflow.core.tensor.storage import Array
from refflow.onerec.frames import DamagedRecordError
from refflow.onerec.libraries import require_package

_IDENTIFIER = b"1REC"
# The dtype of each numeric tag.
NUMBERS = {1: "int8", 2: "int16", 3: "int32", 4: "int64", 5: "float32", 6: "float64"}
_STRINGS, _BINARIES = 7, 8
_OFFSET = 4  # The size of a FlatBuffers offset, in bytes.


class _Table:
    """Reads the fields of a table by number. Malformed data raises one of `_PARSE_ERRORS`."""

    def __init__(self, payload: bytes, pointer: int) -> None:
        position = pointer + struct.unpack_from("<I", payload, pointer)[0]
        self._payload, self._table = (
            payload,
            require_package("flatbuffers").table.Table(payload, position),
        )

    def _field(self, number: int) -> int | None:
        offset = self._table.Offset(4 + 2 * number)
        return self._table.Pos + offset if offset else None

    def byte(self, number: int) -> int:
        return self._payload[at] if (at := self._field(number)) else 0

    def table(self, number: int) -> _Table:
        if not (at := self._field(number)):
            raise ValueError("a table is missing")
        return _Table(self._payload, at)

    def _vector(self, pointer: int | None, dtype: str) -> tuple[int, Array]:
        """Returns the position of a vector's first element, and its elements."""
        if pointer is None:
            return 0, np.empty(0, dtype)
        start = self._table.Indirect(pointer)
        (count,), start = struct.unpack_from("<I", self._payload, start), start + _OFFSET
        return start, np.frombuffer(self._payload, np.dtype(dtype).newbyteorder("<"), count, start)

    def numbers(self, number: int, dtype: str) -> Array:
        return self._vector(self._field(number), dtype)[1]

    def _pointers(self, number: int) -> range:
        start, offsets = self._vector(self._field(number), "uint32")
        return range(start, start + offsets.nbytes, _OFFSET)

    def tables(self, number: int) -> list[_Table]:
        return [_Table(self._payload, at) for at in self._pointers(number)]

    def strings(self, number: int) -> list[str]:
        return [self._vector(at, "int8")[1].tobytes().decode() for at in self._pointers(number)]


_PARSE_ERRORS = ValueError, TypeError, IndexError, OverflowError, struct.error


class Record(Mapping[str, Array]):
    """Maps the names of features to read-only arrays. Strings and bytes have the dtype `object`."""

    def __init__(self, path: str, offset: int, payload: bytes) -> None:
        self.path, self.offset, self._payload = path, offset, payload

    @cached_property
    def _features(self) -> dict[str, Array]:
        try:
            if self._payload[_OFFSET : 2 * _OFFSET] != _IDENTIFIER:
                raise ValueError(f"it lacks the identifier {_IDENTIFIER.decode()}")
            features = _Table(self._payload, 0).tables(0)
            return {x.numbers(0, "int8").tobytes().decode(): _array(x.table(1)) for x in features}
        except _PARSE_ERRORS as error:
            cause = f"its payload is not a valid Example ({error})"
            raise DamagedRecordError(self.path, self.offset, cause) from None

    def verified(self) -> Record:
        """Parses the payload now, which raises if it is damaged, and returns this record."""
        len(self)
        return self

    def __getitem__(self, name: str) -> Array:
        if name not in self._features:
            raise KeyError(f"{self} has no feature {name!r}, only {list(self)}")
        return self._features[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._features)

    def __len__(self) -> int:
        return len(self._features)

    def __repr__(self) -> str:
        return f"the record at byte {self.offset} of {self.path}"


def _array(tensor: _Table) -> Array:
    shape, tag, data = tensor.numbers(0, "int32").tolist(), tensor.byte(1), tensor.table(2)
    if tag in NUMBERS:
        values = data.numbers(0, NUMBERS[tag])
    elif tag == _STRINGS:
        values = np.array(data.strings(0), object)
    elif tag == _BINARIES:
        values = np.array([x.numbers(0, "int8").tobytes() for x in data.tables(0)], object)
    else:
        raise ValueError(f"a tensor has the unknown type {tag}")
    if min(shape, default=0) < 0 or math.prod(shape) != values.size:
        raise ValueError(f"a tensor of shape {tuple(shape)} has {values.size} values")
    return values.reshape(shape)


def encode_example(features: Mapping[str, Array]) -> bytes:
    builder = require_package("flatbuffers").Builder()

    def table(*fields: int, tag: int = 0) -> int:
        """Writes a table whose fields refer to other objects. A union's `tag` is field 1."""
        builder.StartObject(len(fields) + bool(tag))
        for number, field in enumerate(fields):
            builder.PrependUOffsetTRelativeSlot(number + bool(tag and number), field, 0)
        if tag:
            builder.PrependUint8Slot(1, tag, 0)
        return int(builder.EndObject())

    def vector(objects: Sequence[int]) -> int:
        builder.StartVector(_OFFSET, len(objects), _OFFSET)
        for each in reversed(objects):
            builder.PrependUOffsetTRelative(each)
        return int(builder.EndVector())

    def tensor(name: str, array: Array) -> int:
        tag, flat = _tag(name, array), array.ravel()
        if tag == _STRINGS:
            values = vector([builder.CreateString(str(x)) for x in flat])
        elif tag == _BINARIES:
            values = vector([table(builder.CreateByteVector(bytes(x))) for x in flat])
        else:
            values = builder.CreateNumpyVector(flat)
        shape = builder.CreateNumpyVector(np.array(array.shape, np.int32))
        return table(shape, table(values), tag=tag)

    names = sorted(features, key=str.encode)
    listed = [table(builder.CreateString(name), tensor(name, features[name])) for name in names]
    builder.Finish(table(vector(listed)), file_identifier=_IDENTIFIER)
    return bytes(builder.Output())


def _tag(name: str, array: Array) -> int:
    tags: dict[Any, int] = {dtype: tag for tag, dtype in NUMBERS.items()}
    if array.dtype.name in tags:
        return tags[array.dtype.name]
    for kind, tag in ((str, _STRINGS), (bytes, _BINARIES)):
        if array.dtype.kind in "OUS" and all(isinstance(x, kind) for x in array.flat):
            return tag
    raise TypeError(
        f"the feature {name!r} has dtype {array.dtype.name}, but OneRec stores only "
        "strings, bytes, " + ", ".join(tags)
    )
