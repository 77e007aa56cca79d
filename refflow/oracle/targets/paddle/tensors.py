"""Paddle's spellings of the ops that make, reduce, rearrange and index tensors.

`paddle.compat` has the functions whose results, such as values with indices, are PyTorch's.
"""

from __future__ import annotations

from typing import Any

from refflow.oracle.case import Input, Named
from refflow.oracle.targets.spelling import Arguments, Table, alike, formula, function, tensors

_AXIS = {"dim": "axis", "keepdim": "keepdim"}
_DTYPE = {"dtype": "dtype"}


def _listed(sizes: Any) -> list[Any]:
    return list(sizes) if isinstance(sizes, tuple | list) else [sizes]


def _has_no_zero(given: Arguments) -> bool:
    """Whether a shape avoids 0, which in Paddle stands for the input's size."""
    return 0 not in _listed(given["shape"]) or not given["input"].values.size


def _is_cast(given: Arguments) -> bool:
    return isinstance(given["targets"], Named)


def _has_no_second_tensor(given: Arguments) -> bool:
    return not isinstance(given["dim"], Input)


def _has_real_ends(given: Arguments) -> bool:
    return not any(isinstance(given[name], complex) for name in ("start", "end"))


_REDUCTIONS: Table = {
    **alike("input", "sum mean prod nansum", **_AXIS, **_DTYPE),
    **alike("input", "nanmean logsumexp any all argmax argmin", **_AXIS),
    **alike("input", "count_nonzero cummax cummin logcumsumexp", dim="axis"),
    **{op: [function(op, **_AXIS), function(op[1:], **_AXIS)] for op in ("amax", "amin")},
    **{
        op: [
            function(op),
            function(f"compat.{op}", dim="dim", keepdim="keepdim").when(_has_no_second_tensor),
        ]
        for op in ("max", "min")
    },
    **alike("input", "median:compat.median", dim="dim", keepdim="keepdim"),
    **alike("input", "nanmedian:compat.nanmedian", dim="dim", keepdim="keepdim"),
    "var": function("var", **_AXIS, unbiased="unbiased", correction="correction"),
    "std": function("std", **_AXIS, unbiased="unbiased"),
    "mode": function("mode", **_AXIS),
    "kthvalue": function("kthvalue", "input k", **_AXIS),
    **alike("input q", "quantile nanquantile", **_AXIS, interpolation="interpolation"),
    "cumsum": function("cumsum", dim="axis", **_DTYPE),
    "cumprod": function("cumprod", dim="dim", **_DTYPE),
    "diff": function("diff", n="n", dim="axis", prepend="prepend", append="append"),
    **alike("y", "trapezoid cumulative_trapezoid", x="x", dx="dx", dim="axis"),
    "sort": function("compat.sort", dim="dim", descending="descending", stable="stable"),
    "argsort": function("argsort", dim="axis", descending="descending", stable="stable"),
    "msort": function("msort"),
    "topk": function("topk", "input k", dim="axis", largest="largest", sorted="sorted"),
    **alike(
        "input",
        "unique unique_consecutive",
        return_inverse="return_inverse",
        return_counts="return_counts",
        dim="axis",
    ),
    "searchsorted": function(
        "searchsorted",
        "sorted_sequence input",
        out_int32="out_int32",
        right="right",
        side="side",
        sorter="sorter",
    ).when(tensors("input")),
    "bucketize": function(
        "bucketize", "input boundaries", out_int32="out_int32", right="right"
    ).when(tensors("input")),
    "isin": function(
        "isin", "elements test_elements", assume_unique="assume_unique", invert="invert"
    ).when(tensors("elements", "test_elements")),
    "bincount": function("bincount", weights="weights", minlength="minlength"),
    "histc": function("histogram", bins="bins", min="min", max="max"),
}

_CREATION: Table = {
    **{
        op: function(op, "size", **_DTYPE).converting(size=_listed)
        for op in ("zeros", "ones", "empty")
    },
    **alike("input", "zeros_like ones_like empty_like", **_DTYPE),
    "full": function("full", "size fill_value", **_DTYPE),
    "full_like": function("full_like", "input fill_value", **_DTYPE),
    "eye": function("eye", "n", m="num_columns", **_DTYPE),
    "arange": function("arange", "start end step", **_DTYPE).when(
        lambda given: given["start"] is not None
    ),
    "linspace": function("linspace", "start end steps", **_DTYPE).when(_has_real_ends),
    "logspace": function("logspace", "start end steps", base="base", **_DTYPE).when(_has_real_ends),
    **alike("row col", "tril_indices triu_indices", offset="offset", **_DTYPE),
    **alike("window_length", "hann_window blackman_window bartlett_window", periodic="periodic"),
    **alike("window_length", "hamming_window", periodic="periodic", alpha="alpha", beta="beta"),
    **alike("window_length", "kaiser_window", periodic="periodic", beta="beta"),
    **alike("input", "clone detach:Tensor.detach"),
    "Tensor.contiguous": function("Tensor.contiguous", "self"),
    "Tensor.to": [
        function(path, "self targets").when(_is_cast) for path in ("Tensor.astype", "cast")
    ],
    "fill_": function("Tensor.fill_", "input value").when(
        lambda given: not isinstance(given["value"], Input)
    ),
    "zero_": function("Tensor.zero_"),
    "Tensor.fill_diagonal_": function("Tensor.fill_diagonal_", "self fill_value", wrap="wrap"),
}

_SHAPES: Table = {
    "reshape": function("reshape", "input shape").converting(shape=_listed).when(_has_no_zero),
    "permute": function("transpose", "input dims").converting(dims=_listed),
    "flip": [function(path, "input dims").converting(dims=_listed) for path in ("flip", "reverse")],
    "tile": function("tile", "input dims").converting(dims=_listed),
    "Tensor.expand": function("expand", "self size").converting(size=_listed),
    "broadcast_to": function("broadcast_to", "input size").converting(size=_listed),
    "Tensor.repeat": function("Tensor.repeat", "self repeats").converting(repeats=_listed),
    "Tensor.expand_as": function("expand_as", "self other"),
    "Tensor.T": formula("{self}.T"),
    "Tensor.mT": formula("{self}.mT"),
    "Tensor.unfold": function("unfold", "self dimension size step"),
    **alike("input", "t ravel view_as_real:as_real view_as_complex:as_complex"),
    "flatten": function("flatten", start_dim="start_axis", end_dim="stop_axis"),
    "unflatten": function("unflatten", "input dim sizes"),
    "squeeze": function("squeeze", dim="axis"),
    "unsqueeze": function("unsqueeze", "input dim"),
    "transpose": formula("paddle.transpose({input}, {dim0}, {dim1})"),
    "movedim": function("moveaxis", "input source destination"),
    "narrow": function("narrow", "input dim start length"),
    **alike("tensors", "cat:concat stack", dim="axis"),
    **alike("tensors", "hstack dstack column_stack"),
    "vstack": [function(path, "tensors") for path in ("vstack", "row_stack")],
    **{
        op: function(op, "tensors").converting(tensors=_listed)
        for op in ("block_diag", "cartesian_prod", "broadcast_tensors")
    },
    **{
        op: function(op, "tensors").when(tensors("tensors"))
        for op in ("atleast_1d", "atleast_2d", "atleast_3d")
    },
    "split": function("compat.split", "tensor split_size_or_sections", dim="dim"),
    "split_with_sizes": function("split", "input split_sizes", dim="axis").when(
        # In Paddle, -1 stands for the remaining elements.
        lambda given: min(given["split_sizes"]) >= 0
    ),
    "chunk": [function(path, "input chunks", dim="axis") for path in ("chunk", "split")],
    "unbind": [function(path, dim="axis") for path in ("unbind", "unstack")],
    "tensor_split": function("tensor_split", "input indices_or_sections", dim="axis"),
    **alike("input indices_or_sections", "hsplit vsplit dsplit"),
    "repeat_interleave": function("repeat_interleave", "input repeats", dim="axis").when(
        lambda given: given["repeats"] is not None
    ),
    "roll": function("roll", "input shifts", dims="axis"),
    "rot90": function("rot90", k="k", dims="axes"),
    "combinations": function("combinations", r="r", with_replacement="with_replacement"),
    **alike("input", "tril triu", diagonal="diagonal"),
    "diag": function("diag", diagonal="offset"),
    "diagflat": function("diagflat", offset="offset"),
    "diag_embed": function("diag_embed", offset="offset", dim1="dim1", dim2="dim2"),
    "diagonal": function("diagonal", offset="offset", dim1="axis1", dim2="axis2"),
}

_INDEXING: Table = {
    **alike("self key", "Tensor.__getitem__"),
    **alike("self key value", "Tensor.__setitem__"),
    **alike("input", "argwhere"),
    **alike("input", "nonzero", as_tuple="as_tuple"),
    **alike("input index", "take gather_nd"),
    "index_select": [
        function("index_select", "input index", dim="axis"),
        function("gather", "input index", dim="axis").when(
            lambda given: given["index"].values.ndim == 1
        ),
    ],
    "gather": function("take_along_axis", "input index dim").passing(broadcast=False),
    "take_along_dim": function("take_along_axis", "input indices dim").when(
        lambda given: given["dim"] is not None
    ),
    "scatter": function("put_along_axis", "input index src dim").passing(broadcast=False),
    "scatter_add": function("scatter_add", "input dim index src"),
    "scatter_reduce": function(
        "scatter_reduce", "input dim index src reduce", include_self="include_self"
    ),
    "index_add": function("index_add", "input index dim source", alpha="alpha"),
    "index_fill": function("index_fill", "input index dim value"),
    "index_put": function("index_put", "input indices values", accumulate="accumulate"),
    "masked_select": function("masked_select", "input mask"),
    "masked_scatter": function("masked_scatter", "input mask source"),
    "select_scatter": function("select_scatter", "input src dim index"),
    "diagonal_scatter": function(
        "diagonal_scatter", "input src", offset="offset", dim1="axis1", dim2="axis2"
    ),
}

SPELLINGS: Table = {**_REDUCTIONS, **_CREATION, **_SHAPES, **_INDEXING}
