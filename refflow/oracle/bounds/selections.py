"""Records where a reference chooses indices by comparing scores, as in `sort`, `topk` and `argmax`.

Where scores are tied, or differ by less than their rounding errors, several choices are right. A
run can therefore be told to make another of them.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.function_modes import TorchFunctionMode
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor
from refflow.core.tensor.storage import Array
from refflow.ops.reductions.extrema import _argmax, _argmin
from refflow.ops.reductions.sorting import _argsort


class Selection(NamedTuple):
    """One choice of indices along `dim`. In `keys` and `indices`, that dim is moved to the end."""

    keys: Array  # The scores, changed so that the smallest key is the one chosen first.
    indices: Array
    dim: int
    is_stable: bool  # Whether ties must keep their order.
    is_sorted: bool  # Whether the chosen indices must be in the order of their scores.


Chooser = Callable[[int, Selection], Array]
"""Takes a selection and its number in the run, and returns the indices to use instead."""


class Selections(TorchFunctionMode):
    """Records the selections of one run.

    It is a function mode so that it can read the `stable` and `sorted` arguments of each op.
    """

    def __init__(self, chooser: Chooser | None = None) -> None:
        self.made: list[Selection] = []
        self._chooser, self._is_stable, self._is_sorted = chooser, False, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        self._is_stable = bool(kwargs.get("stable"))
        self._is_sorted = name != "topk" or bool(kwargs.get("sorted", (*args[4:], True)[0]))
        return func(*args, **kwargs)

    def handles(self, call: Call) -> bool:
        return call.primitive in (_argsort, _argmax, _argmin)

    def choose(self, call: Call, scores: Array, result: Tensor) -> None:
        """Lets the chooser, if any, overwrite the indices in `result`, and then records them."""
        if call.primitive is _argsort:
            dim, descending = call.attributes["dim"], call.attributes["descending"]
        else:
            dims, descending = call.attributes["dims"], call.primitive is _argmax
            scores, dim = (scores, dims[0]) if len(dims) == 1 else (scores.reshape(-1), 0)
        if scores.dtype.kind == "f":  # NaN is the largest, except that `argmin` also prefers it.
            first = descending or call.primitive is _argmin
            keys = np.where(np.isnan(scores), -np.inf if first else np.inf, scores)
            keys = np.where(np.isnan(scores), keys, -keys) if descending else keys
        else:
            keys = ~scores if descending else scores.copy()
        keys = np.atleast_1d(keys)
        shape = (*keys.shape[:dim], -1, *keys.shape[dim + 1 :])
        indices = np.moveaxis(np.array(arrays.read(result)).reshape(shape), dim, -1)
        selection = Selection(
            np.moveaxis(keys, dim, -1), indices, dim, self._is_stable, self._is_sorted
        )
        if self._chooser:
            selection = selection._replace(indices=self._chooser(len(self.made), selection))
            arrays.write(result, np.moveaxis(selection.indices, -1, dim).reshape(result.shape))
        self.made.append(selection)
