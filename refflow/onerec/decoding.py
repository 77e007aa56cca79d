"""Converts one feature of a batch of records to a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import Shape
from refflow.core.tensor.storage import Array
from refflow.core.tensor.tensor import from_array
from refflow.distributed.groups import internal_group
from refflow.distributed.objects import all_gather_objects
from refflow.distributed.sharding.spec import Mesh
from refflow.onerec.examples import NUMBERS, Record
from refflow.onerec.reading import Records


def decode_onerec(
    input: Records,
    key: str,
    dtype: dtypes.dtype,
    shape: Sequence[int],
    is_dynamic: bool = False,
    reshape: Sequence[int] | None = None,
    batch_padding: Sequence[int] | None = None,
) -> Tensor:
    """Returns the feature `key` as a tensor of shape `(batch, *shape)`.

    The tensor is global if the reader has a placement.

    - `reshape` is applied to the array of each record first, and may contain one -1.
    - `batch_padding` has one entry for each dim of that array, and all but the first must be 0. The
      first dim is padded with zeros to that length, or for -1 to the longest in the batch.
    - With `is_dynamic`, `shape` is only an upper limit on the number of elements.
    """
    if not isinstance(input, Records):
        raise TypeError(f"decode_onerec(): input must be a batch from a reader, not {input!r}")
    if not isinstance(dtype, dtypes.dtype) or dtype.name not in NUMBERS.values():
        raise TypeError(
            f"decode_onerec(): dtype must be one of {[*NUMBERS.values()]}, not {dtype!r}"
        )
    arrays = [_feature(record, key, dtype, reshape) for record in input.own]
    shapes = {x.shape: str(record) for x, record in zip(arrays, input.own, strict=True)}
    if input.placement and len(world := Mesh.world().ranks) > 1:
        tables = all_gather_objects("decode_onerec", internal_group(world), shapes)
        shapes = {each: where for table in tables for each, where in table.items()}
    common = _common_shape(key, shapes, batch_padding)
    if math.prod(common) > math.prod(shape) if is_dynamic else common != tuple(shape):
        raise ValueError(
            f"decode_onerec(): {key!r} has shape {common} in {next(iter(shapes.values()))}, "
            f"which {'exceeds' if is_dynamic else 'is not'} shape {tuple(shape)}"
        )
    batch = np.zeros((len(arrays), *common), dtype.numpy)
    for at, array in enumerate(arrays):
        region: Any = (at, *map(slice, array.shape))
        batch[region] = array
    made = from_array(batch)
    return made.to_global(input.placement, input.sbp) if input.placement else made


def _feature(record: Record, key: str, dtype: dtypes.dtype, reshape: Sequence[int] | None) -> Array:
    array = record[key]
    if array.dtype.name != dtype.name:
        stored = "strings or bytes" if array.dtype.kind == "O" else array.dtype.name
        raise TypeError(f"decode_onerec(): {key!r} holds {stored} in {record}, not {dtype.name}")
    try:
        return array if reshape is None else array.reshape(reshape)
    except ValueError:
        raise ValueError(
            f"decode_onerec(): {key!r} has shape {array.shape} in {record}, and cannot be "
            f"reshaped to {reshape}"
        ) from None


def _common_shape(key: str, shapes: dict[Shape, str], padding: Sequence[int] | None) -> Shape:
    """Returns the shape of the arrays after padding.

    `shapes` maps each shape that occurs to a description of a record that has it, for error
    messages.
    """
    padded = dict(zip(shapes, shapes, strict=True))
    if padding is not None:
        if (
            any(len(each) != len(padding) for each in shapes)
            or any(padding[1:])
            or min(padding, default=0) < -1
        ):
            raise ValueError(
                f"decode_onerec(): batch_padding needs an entry for each dim of {[*shapes]}, the "
                f"first at least -1 and the others 0, not {padding}"
            )
        if padding and padding[0]:
            longest = max(shapes)
            if 0 < padding[0] < longest[0]:
                raise ValueError(
                    f"decode_onerec(): {key!r} has shape {longest} in {shapes[longest]}, which is "
                    f"longer than batch_padding {padding}"
                )
            padded = {each: (max(padding[0], longest[0]), *each[1:]) for each in shapes}
    first, *others = shapes
    for other in others:
        if padded[other] != padded[first]:
            raise ValueError(
                f"decode_onerec(): {key!r} has shape {first} in {shapes[first]}, but {other} in "
                f"{shapes[other]}. batch_padding can pad the first dim"
            )
    return padded[first]
