"""Pattern rewriting replaces a few common sequences of primitives by a single one."""

from __future__ import annotations

from refflow.core.dispatch.primitive import Primitive, copy
from refflow.core.tensor import dtypes
from refflow.core.tensor.metadata import dense
from refflow.graph.ir import Graph, Node, Uses
from refflow.graph.ir.views import narrowed
from refflow.graph.passes.pointwise_fusion import as_links
from refflow.ops.nn.normalization.layer_norm import _rms_norm
from refflow.ops.pointwise.arithmetic import _add, _mul
from refflow.ops.pointwise.powers import _rsqrt
from refflow.ops.reductions.sums import _mean
from refflow.ops.rules.dims import replace_dim
from refflow.ops.shape.joining import _cat

Changes = dict[int, list[Node]]


def rewrite_patterns(graph: Graph) -> Graph:
    for match in _rms_norm_at, _slice_gradient_at:
        uses, changes = Uses(graph), Changes()
        for at in range(len(graph.nodes)):
            found = match(at, uses)
            changes |= {} if found.keys() & changes.keys() else found
        graph = graph.replacing(changes)
    return graph


def _followed(at: int, uses: Uses, *primitives: Primitive) -> list[int]:
    """Returns the positions of nodes with these primitives, each read only by the next."""
    path = [at] if uses.nodes[at].primitive is primitives[0] else []
    while path and len(path) < len(primitives):
        then = uses.only_reader(uses.nodes[path[-1]].results[0])
        is_next = then is not None and uses.nodes[then].primitive is primitives[len(path)]
        path = [*path, then] if then and is_next else []
    return path


def _rms_norm_at(at: int, uses: Uses) -> Changes:
    """Matches `x * rsqrt(mean(x * x) + eps) * weight`, as most language models write it."""
    if not (path := _followed(at, uses, _mul, _mean, _add, _rsqrt, _mul)):
        return {}
    square, mean, add, root, last = nodes = [uses.nodes[each] for each in path]
    x, result, numbers = square.operands[0], last.results[0], as_links([add])[1]
    dims = (x.meta.ndim - 1,)
    if not (
        {meta.dtype for node in nodes for meta in node.call.metas} == {dtypes.float32}
        and set(square.operands) == {x}
        and not any(_is_upcast(uses.nodes[each]) for each in uses.writers[x.buffer])
        and set(last.operands) == {x, root.results[0]}
        and (mean.call.attributes["dims"], len(numbers)) == (dims, 1)
        and root.results[0].meta.shape == (*x.meta.shape[:-1], 1)
        and result.meta.shape == x.meta.shape
    ):
        return {}
    weight = None
    if scaled := _followed(path[-1], uses, _mul, _mul):
        product = uses.nodes[scaled[-1]]
        others = [
            each
            for each in product.operands
            if each.meta == dense(x.meta.shape[-1:], dtypes.float32, x.meta.device)
        ]
        if len(others) == 1 and result not in others and product.results[0].meta == result.meta:
            path, result, weight = [*path, scaled[-1]], product.results[0], others[0]
    operands = [x, weight] if weight else [x]
    if any(each.buffer is result.buffer for each in operands) or not uses.are_unchanged(
        [x], at, path[-1]
    ):
        return {}
    norm = last.derive(_rms_norm, [result], x, weight, dims=dims, eps=numbers[0].value)
    return {each: [] for each in path} | {path[-1]: [norm]} if norm.has_kernel else {}


def _is_upcast(node: Node) -> bool:
    """Whether a node widens 16 bits. Such models keep eager's rounding, and so its tokens."""
    return node.primitive is copy and node.operands[0].meta.itemsize == 2


def _slice_gradient_at(at: int, uses: Uses) -> Changes:
    """Matches a fill and a copy into a slice of its result. That is a `cat`, which can be fused."""
    fill = uses.nodes[at]
    whole, writers = fill.results[0], uses.writers[fill.results[0].buffer]
    if fill.primitive is not copy or len(writers) != 2 or not whole.is_whole:
        return {}
    write, number = uses.nodes[writers[1]], fill.operands[0]
    if write.primitive is not copy or not number.is_number or write is fill:
        return {}
    part, source = write.values
    sizes = zip(part.meta.shape, whole.meta.shape, strict=False)
    dims = [dim for dim, (own, full) in enumerate(sizes) if own != full]
    if (
        (len(dims), part.meta.ndim) != (1, whole.meta.ndim)
        or source.meta.shape != part.meta.shape
        or len({(x.meta.dtype, x.meta.device) for x in (whole, number, source)}) != 1
        or any(reader <= writers[1] for reader in uses.readers[whole.buffer])
    ):
        return {}
    (dim,), meta = dims, whole.meta
    start = part.offset // (meta.itemsize * meta.strides[dim])
    end = start + part.meta.shape[dim]
    if narrowed(whole, dim - meta.ndim, start, end) != part or end > meta.shape[dim]:
        return {}
    before, after = (
        [number.restrided(replace_dim(meta.shape, dim, size), [0] * meta.ndim)] if size else []
        for size in (start, meta.shape[dim] - end)
    )
    joined = write.derive(_cat, [whole], [*before, source, *after], dim=dim)
    return {at: [], writers[1]: [joined]} if joined.has_kernel else {}
