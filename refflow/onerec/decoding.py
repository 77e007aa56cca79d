"""One feature of a batch of records as a tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from refflow.core import dtypes
from refflow.core.layout import Shape
from refflow.core.storage import Array
from refflow.core.tensor import Tensor, from_array
from refflow.distributed.groups import internal_group
from refflow.distributed.objects import from_all
from refflow.distributed.sharding.spreads import Mesh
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
    """A tensor of shape `(batch, *shape)`, which is global if the batch is.

    - `reshape` is applied to each record's array first, and may have one -1.
    - `batch_padding` has an entry for each of its dims, of which all but the first are 0. Zeros
      fill that dim up to so many, or for -1 to the longest in the batch.
    - With `is_dynamic`, `shape` only limits the number of elements.
    """
    if not isinstance(input, Records):
        raise TypeError(f"decode_onerec(): input must come from a reader, not be {input!r}")
    if not isinstance(dtype, dtypes.dtype) or dtype.name not in NUMBERS.values():
        raise TypeError(f"decode_onerec(): dtype must be of {[*NUMBERS.values()]}, not {dtype!r}")
    arrays = [_feature(record, key, dtype, reshape) for record in input.own]
    shapes = {x.shape: str(record) for x, record in zip(arrays, input.own, strict=True)}
    if input.placement and len(everyone := Mesh.world().ranks) > 1:
        tables = from_all("decode_onerec", internal_group(everyone), shapes)
        shapes = {each: where for table in tables for each, where in table.items()}
    common = _common_shape(key, shapes, batch_padding)
    if math.prod(common) > math.prod(shape) if is_dynamic else common != tuple(shape):
        raise ValueError(
            f"decode_onerec(): {key!r} has shape {common} in {next(iter(shapes.values()))}, "
            f"which {'exceeds' if is_dynamic else 'is not'} shape {tuple(shape)}"
        )
    batch = np.zeros((len(arrays), *common), dtype.numpy)
    for at, array in enumerate(arrays):
        place: Any = (at, *map(slice, array.shape))
        batch[place] = array
    made = from_array(batch)
    return made.to_global(input.placement, input.sbp) if input.placement else made


def _feature(record: Record, key: str, dtype: dtypes.dtype, reshape: Sequence[int] | None) -> Array:
    array = record[key]
    if array.dtype.name != dtype.name:
        stored = "strings or bytes" if array.dtype.kind == "O" else array.dtype.name
        raise TypeError(f"decode_onerec(): {key!r} is of {stored} in {record}, not {dtype.name}")
    try:
        return array if reshape is None else array.reshape(reshape)
    except ValueError:
        raise ValueError(
            f"decode_onerec(): {key!r} has shape {array.shape} in {record}, and cannot be "
            f"reshaped to {reshape}"
        ) from None


def _common_shape(key: str, shapes: dict[Shape, str], padding: Sequence[int] | None) -> Shape:
    """`shapes` has, for each shape, a record that has it."""
    padded = dict(zip(shapes, shapes, strict=True))
    if padding is not None:
        if (
            any(len(each) != len(padding) for each in shapes)
            or any(padding[1:])
            or min(padding, default=0) < -1
        ):
            raise ValueError(
                f"decode_onerec(): batch_padding needs an entry for each dim of {[*shapes]}, the "
                f"first from -1 up and the others 0, not {padding}"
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
                f"{shapes[other]}. batch_padding can even out the first dim"
            )
    return padded[first]
