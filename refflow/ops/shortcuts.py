"""Ways past the planner, for the commonest calls whose arguments differ every time.

Each does only what is plainly right, and leaves all else to the op, errors included.
"""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from refflow.core import dtypes, modes, scalars
from refflow.core.layout import dense
from refflow.core.modes import thread, unusual
from refflow.core.op import Form, shortcut
from refflow.core.plan import new_cache, remember
from refflow.core.step import view_of
from refflow.core.storage import borrowed_storage, host_storage
from refflow.core.tensor import TENSOR_TYPES, Tensor, wrap
from refflow.ops import from_data, indexing, slicing  # noqa: F401 (they declare the ops)

_BOUNDS = {int, type(None)}
_rows = new_cache()  # by layout: its length, the layout of a row, and the bytes between two
_parts = new_cache()  # by layout and key: the part's layout and its distance in bytes
_MOST_PARTS = 4096  # so that walking along a long dim does not push out every plan


def _is_unrecorded(x: Tensor) -> bool:
    """Whether neither autograd, nor a plan, nor a subclass wants to know of a view."""
    if type(x) not in TENSOR_TYPES or (unusual and thread.trace is not None):
        return False
    return not (x._storage.tracked and thread.grad_enabled)


def _part(x: Tensor, key: Any) -> Tensor | None:
    """`x[key]`, if the key is ints, slices of ints and None, and all is in order."""
    layout = x._layout
    if type(key) is int and layout.ndim:
        if (row := _rows.get(layout)) is None:
            inner = layout.restrided(layout.shape[1:], layout.strides[1:])
            row = layout.shape[0], inner, layout.strides[0] * layout.dtype.itemsize
            remember(_rows, layout, row)
        length, inner, step = row
        return view_of(x, inner, key % length * step) if -length <= key < length else None
    parts = key if type(key) is tuple else (key,)
    signature: list[Any] = [layout]
    for each in parts:
        if type(each) is slice:
            start, stop = each.start, each.stop
            if each.step is not None or type(start) not in _BOUNDS or type(stop) not in _BOUNDS:
                return None
            signature.append((start, stop))
        elif type(each) in _BOUNDS:
            signature.append(each)
        else:
            return None
    if (found := _parts.get(tuple(signature))) is None:
        try:
            seen, shift = slicing.part.body(layout, parts=parts)
        except (IndexError, RuntimeError):
            return None
        found = seen, shift * layout.dtype.itemsize
        if len(_parts) < _MOST_PARTS:
            remember(_parts, tuple(signature), found)
    return view_of(x, *found)


@shortcut("Tensor.__getitem__")
def _getitem(general: Form) -> Form:
    def read(self: Tensor, key: Any) -> Any:
        found = _part(self, key) if _is_unrecorded(self) else None
        return general(self, key) if found is None else found

    return read


@shortcut("Tensor.__setitem__")
def _setitem(general: Form) -> Form:
    def write(self: Tensor, key: Any, value: Any) -> None:
        place = _part(self, key) if _is_unrecorded(self) else None
        if place is None:
            general(self, key, value)
        elif type(value) is float and place.dtype in (dtypes.float32, dtypes.float64):
            place.fill_(value)
        else:
            general(place, ..., value)

    return write


@shortcut("from_numpy")
def _from_numpy(general: Form) -> Form:
    layouts = new_cache()

    def share(*args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or type(array := args[0]) is not np.ndarray:
            return general(*args, **kwargs)
        key = array.shape, array.strides, array.dtype
        if (layout := layouts.get(key)) is not None and array.flags.aligned:
            return wrap(borrowed_storage(array, layout.nbytes), 0, layout)
        made = general(array)
        remember(layouts, key, made._layout)
        return made

    return share


@shortcut("tensor")
def _tensor(general: Form) -> Form:
    def make(data: Any, **options: Any) -> Any:
        """A number, or a flat list of numbers of one type, in the dtype that they stand for."""
        numbers = data if type(data) is list else [data]
        kinds = set(map(type, numbers))
        natural = modes.process.default_dtype if kinds == {float} else dtypes.int64
        if (
            kinds not in ({float}, {int})
            or unusual
            or modes.process.default_device
            or (options and options != {"dtype": natural})
            or natural not in scalars.CODES
        ):
            return general(data, **options)
        layout = dense((len(data),) if numbers is data else (), natural)
        storage = host_storage(layout.nbytes)
        try:
            struct.pack_into(f"={len(numbers)}{scalars.CODES[natural]}", storage.bytes, 0, *numbers)
        except (struct.error, OverflowError):
            return general(data, **options)
        return wrap(storage, 0, layout)

    return make
