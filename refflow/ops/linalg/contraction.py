"""Tensor contractions, `tensordot` and `einsum`, both of which reduce to `matmul`."""

from __future__ import annotations

import functools
import math
import operator
import re
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from refflow.core.dispatch.arguments import convert
from refflow.core.dispatch.op import Out, op
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape, same_ints
from refflow.ops.linalg.matmul import mismatch
from refflow.ops.rules.dims import reduced_numel, wrap_dims
from refflow.ops.rules.operands import same_dtype, to_dtype

Label = str | int
"""A letter, or for a dim under the ellipsis its position from the end: -1, -2, ..."""

_LETTERS = string.ascii_uppercase + string.ascii_lowercase  # The labels 0 to 51 of a sublist.


class _Term(NamedTuple):
    tensor: Tensor
    labels: list[Label]

    def arranged(self, labels: Sequence[Label], as_view: bool = False) -> Tensor:
        """Arranges the dims by these labels. Those that the term lacks have size 1.

        `as_view` asks for a new view even if nothing moves.
        """
        order = [self.labels.index(each) for each in labels if each in self.labels]
        own = self.tensor.permute(order) if as_view else _permuted(self.tensor, order)
        for dim, label in enumerate(labels):
            own = own if label in self.labels else own.unsqueeze(dim)
        return own

    def summed_to(self, needed: set[Label]) -> _Term:
        dims = [dim for dim, label in enumerate(self.labels) if label not in needed]
        labels = [label for label in self.labels if label in needed]
        return _Term(self.tensor.sum(dims), labels) if dims else self


@op(out=Out.EXACT)
def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sums `a · b` over the last `dims` dims of `a` and the first of `b`, or over two dim lists.

    The result has the other dims of `a`, then those of `b`. A summed dim of size 1 broadcasts.
    """
    same_dtype(a=a, b=b)
    ours, theirs = _paired_dims(a, b, dims)
    for i, j in zip(ours, theirs, strict=True):
        if b.shape[j] == 1:
            a = a.sum(i, keepdim=True, dtype=a.dtype)
        elif a.shape[i] == 1:
            b = b.sum(j, keepdim=True, dtype=b.dtype)
        elif a.shape[i] != b.shape[j]:
            raise RuntimeError(
                f"dim {i} of a has size {a.shape[i]}, but dim {j} of b has size {b.shape[j]}"
            )
    rows = tuple([dim for dim in range(a.ndim) if dim not in ours])
    columns = tuple([dim for dim in range(b.ndim) if dim not in theirs])
    heights, widths = [a._desc.shape[d] for d in rows], [b._desc.shape[d] for d in columns]
    depth = reduced_numel(a._desc.shape, ours)
    left = _in_shape(_permuted(a, rows + ours), (math.prod(heights), depth))
    right = _in_shape(_permuted(b, theirs + columns), (depth, math.prod(widths)))
    return _in_shape(left @ right, (*heights, *widths))


# These two skip a view that would change nothing, and its node in the autograd graph.


def _permuted(x: Tensor, order: Sequence[int]) -> Tensor:
    return x if list(order) == sorted(order) else x.permute(order)


def _in_shape(x: Tensor, shape: Shape) -> Tensor:
    return x if same_ints(x._desc.shape, shape) else x.reshape(shape)


def _ints(dims: Any) -> Any:
    is_plain = type(dims) in (list, tuple) and all([type(dim) is int for dim in dims])
    return dims if is_plain else convert("dims", dims, "Ints")


def _paired_dims(a: Tensor, b: Tensor, dims: Any) -> tuple[Shape, Shape]:
    if isinstance(dims, Tensor):
        dims = dims.item() if dims.numel() == 1 else dims.tolist()
    if isinstance(dims, int | np.integer):
        if not 0 <= dims <= min(a.ndim, b.ndim):
            raise RuntimeError(f"dims must be from 0 to {min(a.ndim, b.ndim)}, not {dims}")
        return tuple(range(a.ndim - dims, a.ndim)), tuple(range(dims))
    if not isinstance(dims, tuple | list) or len(dims) != 2:
        raise RuntimeError(f"dims must be an int or two lists of dims, not {dims!r}")
    ours, theirs = wrap_dims(_ints(dims[0]), a), wrap_dims(_ints(dims[1]), b)
    if len(ours) != len(theirs):
        raise RuntimeError(f"the two lists in dims must be as long, not {dims}")
    return ours, theirs


@op(method=True, out=Out.EXACT)
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Computes the inner product over the last dim of both, without conjugating.

    With a 0-d operand it is `mul`.
    """
    if not input.ndim or not other.ndim:
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise mismatch(input, other)
    return tensordot(input, other, ([-1], [-1]))


@op()
def einsum(*args: Any) -> Tensor:
    """Sums products of the operands, as an equation in Einstein's notation describes.

    It is called as `einsum("ij,jk->ik", a, b)`, or with sublists as `einsum(a, [0, 1], b, [1, 2],
    [0, 2])`. A label that the output lacks is summed over, and one that an operand repeats takes a
    diagonal. Without `->`, the output is the ellipsis followed by the sorted labels that occur
    once. Operands are multiplied in pairs, in the order that opt_einsum finds cheapest.

    >>> x = refflow.tensor([[1, 2], [3, 4]])
    >>> refflow.einsum("ij,j->i", x, refflow.tensor([1, 10]))
    tensor([21, 43])
    """
    equation, operands = _equation_and_operands(args)
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(subscripts := given.split(",")) != len(operands):
        raise RuntimeError(f"{equation!r} is for {len(subscripts)} operands, not {len(operands)}")
    terms = [_Term(x, _labels_of(x, each)) for x, each in zip(operands, subscripts, strict=True)]
    sizes = _sizes(terms)
    output = _output(wanted if arrow else None, terms)
    order = list(dict.fromkeys([*output, *sizes]))
    terms = [_simplified(term, sizes) for term in terms]
    for i, j in _contraction_path(terms, output, sizes):
        product = _product(terms[i], terms[j], _needed(terms, (i, j), output), order, sizes)
        terms = [*terms[:i], *terms[i + 1 : j], *terms[j + 1 :], product]
    return terms[0].summed_to(set(output)).arranged(output, as_view=True)


def _equation_and_operands(args: Sequence[Any]) -> tuple[str, Sequence[Tensor]]:
    if len(args) < 2:
        raise ValueError("needs an equation and an operand, or an operand and its sublist")
    if isinstance(args[0], Tensor):
        equation = ",".join(map(_spelled, args[1::2]))
        equation += f"->{_spelled(args[-1])}" if len(args) % 2 else ""
        operands = args[:-1:2]
    else:
        equation, operands = convert("equation", args[0], "str"), args[1:]
        if len(operands) == 1 and isinstance(operands[0], tuple | list):
            operands = operands[0]
    if all([isinstance(each, Tensor) for each in operands]):
        return equation, operands
    return equation, convert("operands", operands, "Sequence[Tensor]")


def _spelled(sublist: Sequence[Any]) -> str:
    if not all(each is ... or each in range(len(_LETTERS)) for each in sublist):
        raise ValueError(f"a sublist may hold the ints from 0 to 51 and an ellipsis, not {sublist}")
    return "".join("..." if each is ... else _LETTERS[operator.index(each)] for each in sublist)


def _parsed(subscripts: str, hidden: int) -> list[Label]:
    """Returns the labels, with `hidden` dims in the place of the ellipsis."""
    if subscripts.isascii() and subscripts.isalpha():
        return list(subscripts)
    if not re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", subscripts):
        raise RuntimeError(f"subscripts must be letters and at most one '...', not {subscripts!r}")
    before, ellipsis, after = subscripts.partition("...")
    return [*before, *range(-hidden if ellipsis else 0, 0), *after]


def _labels_of(x: Tensor, subscripts: str) -> list[Label]:
    labels = _parsed(subscripts, x.ndim - len(subscripts.replace("...", "")))
    if len(labels) != x.ndim:
        raise RuntimeError(f"subscripts {subscripts!r} do not fit shape {tuple(x.shape)}")
    return labels


def _sizes(terms: Sequence[_Term]) -> dict[Label, int]:
    """Returns the size of each label. Size 1 broadcasts between operands, but not within one."""
    sizes: dict[Label, int] = {}
    for tensor, labels in terms:
        shape = tensor._desc.shape
        for label, size in zip(labels, shape, strict=True):
            known, own = sizes.get(label, 1), shape[labels.index(label)]
            if size != own or (1 not in (known, size) and size != known):
                name = f"subscript {label}" if isinstance(label, str) else "the ellipsis"
                raise RuntimeError(f"{name} has sizes {known if size == own else own} and {size}")
            sizes[label] = known if size == 1 else size
    return sizes


def _output(subscripts: str | None, terms: Sequence[_Term]) -> list[Label]:
    used = [label for term in terms for label in term.labels]
    if subscripts is None:
        once = [label for label in used if isinstance(label, str) and used.count(label) == 1]
        subscripts = "..." + "".join(sorted(once))
    output = _parsed(subscripts, len({label for label in used if isinstance(label, int)}))
    for label in output:
        if label not in used or output.count(label) > 1:
            problem = "is repeated" if label in used else "is in no operand"
            raise RuntimeError(f"the output's subscript {label} {problem}")
    return output


def _simplified(term: _Term, sizes: dict[Label, int]) -> _Term:
    """Takes the diagonal of each repeated label, and drops the dims that are broadcast."""
    tensor, labels = term.tensor, list(term.labels)
    if len(set(labels)) == len(labels) and 1 not in tensor._desc.shape:
        return term
    for label in dict.fromkeys(term.labels):
        while labels.count(label) > 1:
            first, second = [dim for dim, each in enumerate(labels) if each == label][:2]
            tensor = tensor.diagonal(0, first, second).movedim(-1, first)
            del labels[second]
        if tensor._desc.shape[labels.index(label)] != sizes[label]:
            tensor = tensor.squeeze(labels.index(label))
            labels.remove(label)
    return _Term(tensor, labels)


def _needed(terms: Sequence[_Term], pair: tuple[int, int], output: list[Label]) -> set[Label]:
    """Returns the labels that must remain after the product of a pair."""
    others = [term for position, term in enumerate(terms) if position not in pair]
    return {*output, *(label for term in others for label in term.labels)}


def _contraction_path(
    terms: Sequence[_Term], output: list[Label], sizes: dict[Label, int]
) -> Sequence[tuple[int, int]]:
    """Returns the pairs to multiply in turn. Each is removed, and its product appended."""
    if len(terms) < 3:
        return [(0, 1)] * (len(terms) - 1)
    inputs = tuple([frozenset(term.labels) for term in terms])
    return _cheapest_path(inputs, frozenset(output), tuple(sizes.items()))


@functools.lru_cache(maxsize=256)
def _cheapest_path(
    inputs: tuple[frozenset[Label], ...],
    output: frozenset[Label],
    sizes: tuple[tuple[Label, int], ...],
) -> Sequence[tuple[int, int]]:
    from opt_einsum import paths  # Imported here, because few programs need it.

    return [(min(pair), max(pair)) for pair in paths.auto(list(inputs), output, dict(sizes))]


def _product(
    left: _Term, right: _Term, needed: set[Label], order: list[Label], sizes: dict[Label, int]
) -> _Term:
    """Contracts two terms by one batched product.

    Dims follow `order` where they can, which sets the strides.
    """
    shared = [label for label in order if label in left.labels and label in right.labels]
    summed = [label for label in shared if label not in needed and sizes[label] != 1]
    dtype = left.tensor.dtype
    if summed:
        same_dtype(one=left.tensor, another=right.tensor)
    left, right = (term.summed_to({*needed, *summed}) for term in (left, right))
    if not summed:
        labels = [label for label in order if label in left.labels + right.labels]
        return _Term(left.arranged(labels) * right.arranged(labels), labels)

    batch = [label for label in shared if label in needed]
    rows = [label for label in order if label in left.labels and label not in shared]
    columns = [label for label in order if label in right.labels and label not in shared]
    # A view of the result depends on its strides, for which a dim of size 1 counts as a column.
    places = [(at, label) for at, label in enumerate(order) if label in needed]
    first_row = next((at for at, label in places if label in rows and sizes[label] != 1), -1)
    column_places = [at for at, label in places if label in columns or sizes[label] == 1]
    if column_places and column_places[-1] < first_row:
        left, right, rows, columns = right, left, columns, rows

    def matrices(term: _Term, down: list[Label], across: list[Label]) -> Tensor:
        groups = (batch, down, across) if batch else (down, across)
        shape = tuple([math.prod([sizes[label] for label in group]) for group in groups])
        return to_dtype(_in_shape(term.arranged(batch + down + across), shape), dtype)

    product = matrices(left, rows, summed) @ matrices(right, summed, columns)
    labels = batch + rows + columns
    return _Term(_in_shape(product, tuple([sizes[label] for label in labels])), labels)
