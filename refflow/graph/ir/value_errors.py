"""Which calls can raise because of their operands' values, and not only because of their shapes.

Such a call must not be dropped, and must not run later than the line that makes it, unless its
values have been checked. The rule errs on the safe side for a primitive that it does not know.
"""

from __future__ import annotations

from typing import NamedTuple

from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Rounding
from refflow.core.tensor.dtypes import Category
from refflow.ops.indexing import primitives, scatter
from refflow.ops.linalg import eigen, inverse, lu
from refflow.ops.nn import embedding, padding, resampling
from refflow.ops.nn.losses import classification
from refflow.ops.nn.pooling import max_pooling
from refflow.ops.pointwise import bitwise, comparison, division
from refflow.ops.reductions import cumulative, extrema, sorting, sums
from refflow.ops.shape import flipping, joining

_DIVISIONS = {division._floor_divide, division._trunc_divide, division._remainder, division._fmod}

# These raise for some matrices, as those with `Rounding.SOLVE` do.
_CHECK_A_MATRIX = {
    *(lu._zero_pivot, lu._checked_lu, inverse._checked_inv, inverse._checked_solve),
    *(eigen._eigvals, eigen._eigvalsh),
}

# These take integers as plain numbers, or as indices that refflow has computed itself.
_ACCEPT_ALL_INTEGERS = {
    *(joining._cat, flipping._flip, sums._sum, sums._integer_sum, sums._prod),
    *(cumulative._cumsum, extrema._amax, extrema._amin, extrema._argmax, extrema._argmin),
    *(sorting._argsort, sorting._topk_indices, max_pooling._max_pool_backward),
    *(resampling._resample, resampling._resample_backward, cumulative._integer_cumsum),
    *(padding._edge_pad, comparison._all_equal),
    *(bitwise._logical_and, bitwise._logical_or, bitwise._logical_xor),
}
_TAKE_INDEX_LIST = {primitives.index_read, primitives.index_write, primitives.index_accumulate}
_TAKE_INDEX_AND_DIM = {
    *(primitives.gather_along, primitives.scatter_product),
    *(scatter._scatter, scatter._scatter_add, scatter._scatter_max, scatter._scatter_min),
}


class IndexRange(NamedTuple):
    """The values that one flat operand may hold: those from `start` to `stop`, and `ignored`."""

    operand: int
    start: int
    stop: int
    ignored: int = 0


def may_raise(call: Call) -> bool:
    primitive = call.primitive
    if primitive.rounding is Rounding.SOLVE or primitive in _CHECK_A_MATRIX:
        return True
    if not any(meta.dtype.category is Category.INTEGER for meta in call.inputs):
        return False
    if primitive.elementwise:
        return primitive in _DIVISIONS
    return primitive not in _ACCEPT_ALL_INTEGERS


def index_ranges(call: Call) -> list[IndexRange] | None:
    """Conditions under which a call that `may_raise` does not, or None if none are known."""
    primitive, attributes, first_operand = call.primitive, call.attributes, call.operands[:1]
    if primitive in _TAKE_INDEX_LIST:
        sizes = first_operand[0].shape[attributes["first"] :][: len(call.operands[1])]
        wraps = attributes["wraps"]
        ranges = [IndexRange(at, -size * wraps, size) for at, size in enumerate(sizes, 1)]
    elif primitive in _TAKE_INDEX_AND_DIM:
        ranges = [IndexRange(1, 0, first_operand[0].shape[attributes["dim"]])]
    elif primitive in (classification._nll, classification._cross_entropy):
        ranges = [IndexRange(1, 0, first_operand[0].shape[1], attributes["ignore_index"])]
    elif primitive is classification._nll_backward:
        ranges = [IndexRange(1, 0, attributes["width"], attributes["ignore_index"])]
    elif primitive is classification._cross_entropy_backward:
        ranges = [IndexRange(2, 0, call.operands[1].shape[1], attributes["ignore_index"])]
    elif primitive is embedding._one_hot:
        ranges = [IndexRange(0, 0, attributes["classes"])]
    else:
        return None
    return ranges if all(each.stop > 0 for each in ranges) else None
