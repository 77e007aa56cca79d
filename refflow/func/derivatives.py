"""Transforms that differentiate a function. Arguments and results may be nested in containers.

A result has an autograd history only if it depends on an outside tensor that requires grad. The
transforms can therefore be nested, and used inside a model that is being trained. With `has_aux`,
the function returns a pair, whose second part is passed through without being differentiated.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from refflow import autograd
from refflow.autograd import enable_grad
from refflow.autograd.forward_mode import ForwardMode, hides_grad
from refflow.core.autograd.nodes import AccumulateGrad
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.trees import TreeSpec, tree_flatten, tree_leaves, tree_map_only
from refflow.ops.creation.factories import eye, ones_like, zeros_like
from refflow.transforms.batch_mode import innermost_batch_mode, without_history
from refflow.transforms.vmap import check_randomness, vmap

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def _tensors(caller: str, what: str, tree: Any) -> tuple[list[Tensor], TreeSpec]:
    leaves, structure = tree_flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise RuntimeError(f"{caller}(): {what} must be tensors, not {type(leaf).__name__}")
    return leaves, structure


def _reaches_beyond(results: Iterable[Any], own: Iterable[Tensor]) -> bool:
    """Whether the results depend on a tensor that requires grad, other than those in `own`."""
    tensors = [x for x in results if isinstance(x, Tensor)]
    seen = {x._edge[0] for x in own if x._edge and x.is_leaf}
    edges = [x._current_edge() for x in tensors]
    while edges:
        if (edge := edges.pop()) and (node := edge[0]) not in seen:
            if isinstance(node, AccumulateGrad):
                return True
            seen.add(node)
            edges += node.inputs
    return any(map(hides_grad, tensors))


def _input_for(x: Tensor, is_recorded: bool) -> Tensor:
    """Returns a tensor with the values of `x` and a node of its own, at which gradients arrive."""
    mode = innermost_batch_mode()
    if is_recorded and x.requires_grad and (mode is None or mode.owns(x)):
        return x.view_as(x)
    return without_history(x).requires_grad_()


def _untied(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: x._alias_as(Tensor), tree)


def _split_aux(caller: str, returned: Any, has_aux: bool) -> tuple[Any, Any]:
    if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
        raise RuntimeError(f"{caller}(): with has_aux the function must return a pair")
    return returned if has_aux else (returned, None)


def _vectors(caller: str, tree: Any, like: Sequence[Tensor], structure: TreeSpec) -> list[Tensor]:
    found, given = _tensors(caller, "the vectors", tree)
    shapes, wanted = ([tuple(x.shape) for x in each] for each in (found, like))
    if given != structure or shapes != wanted:
        raise RuntimeError(
            f"{caller}(): the vectors must be nested like the tensors that they go with, "
            f"and have the shapes {wanted}; they have {shapes}"
        )
    return found


class _Recording:
    """A function's result at a point, together with the autograd graph that leads to it."""

    def __init__(self, caller: str, func: Function, point: Any, has_aux: bool) -> None:
        is_recorded = is_grad_enabled()
        given, self.in_structure = _tensors(caller, "the differentiated arguments", point)
        with enable_grad():
            self.inputs = [_input_for(x, is_recorded) for x in given]
            returned = func(self.in_structure.unflatten(self.inputs))
        result, aux = _split_aux(caller, returned, has_aux)
        self.outputs, self.out_structure = _tensors(caller, "the function's results", result)
        self.is_tied = is_recorded and _reaches_beyond(self.outputs, self.inputs)
        self.result = result if self.is_tied else _untied(result)
        is_aux_tied = is_recorded and has_aux and _reaches_beyond(tree_leaves(aux), self.inputs)
        self.aux = aux if is_aux_tied else _untied(aux)

    def is_recorded(self, vectors: Sequence[Tensor]) -> bool:
        """Whether a product with these vectors must itself be differentiable."""
        needs_grad = self.is_tied or any(v.requires_grad or hides_grad(v) for v in vectors)
        return is_grad_enabled() and needs_grad

    def vjp(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        return _vjp(self.outputs, self.inputs, vectors, self.is_recorded(vectors))


def _vjp(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], vectors: Sequence[Tensor], record: bool
) -> list[Tensor]:
    """Computes `Σ vectors · ∂outputs/∂inputs`, with zeros for an input that was not used."""
    pairs = [(y, v) for y, v in zip(outputs, vectors, strict=True) if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    found = {}
    if pairs and wanted:
        ys, vs = zip(*pairs, strict=True)
        grads = autograd.grad(ys, wanted, vs, True, record, allow_unused=True)
        found = {id(x): each for x, each in zip(wanted, grads, strict=True) if each is not None}
    return [found[id(x)] if id(x) in found else zeros_like(x) for x in inputs]


def _partial(
    caller: str, func: Function, argnums: Argnums, args: Any, kwargs: Any
) -> tuple[Function, Any]:
    """Returns `func` as a function of the arguments that `argnums` names, and their values."""
    numbers = argnums if isinstance(argnums, tuple) else (argnums,)
    if not numbers or not all(isinstance(n, int) and -len(args) <= n < len(args) for n in numbers):
        raise RuntimeError(f"{caller}(): argnums {argnums!r} does not fit {len(args)} arguments")
    places = [n % len(args) for n in numbers]
    if len(set(places)) < len(places):
        raise RuntimeError(f"{caller}(): argnums {argnums!r} names an argument twice")

    def partial(point: Any) -> Any:
        chosen = dict(zip(places, point if isinstance(argnums, tuple) else [point], strict=True))
        return func(*[chosen.get(at, each) for at, each in enumerate(args)], **kwargs)

    point = tuple(args[at] for at in places) if isinstance(argnums, tuple) else args[argnums]
    return partial, point


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Returns a function that computes the gradient of `func`, and then its result."""

    @functools.wraps(func, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        at = _Recording("grad", *_partial("grad", func, argnums, args, kwargs), has_aux)
        if not isinstance(at.result, Tensor) or at.result.ndim:
            raise RuntimeError("grad(): the function must return a 0-d tensor; or use jacrev")
        gradient = at.in_structure.unflatten(at.vjp([ones_like(at.result)]))
        return gradient, (at.result, at.aux) if has_aux else at.result

    return both


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """Returns a function that computes the gradient of `func`, which must return a 0-d tensor."""
    both = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        found, value = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Returns `func(*primals)`, and a function that multiplies a vector by the Jacobian there."""
    at = _Recording("vjp", lambda point: func(*point), primals, has_aux)

    def times(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        vectors = _vectors("vjp", cotangents, at.outputs, at.out_structure)
        with autograd.set_grad_enabled(is_grad_enabled() if create_graph is None else create_graph):
            return at.in_structure.unflatten(at.vjp(vectors))

    return (at.result, times, at.aux) if has_aux else (at.result, times)


def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """Returns `func(*primals)`, and the Jacobian there times `tangents`, in one forward pass."""
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp(): primals must be a tuple, not {type(primals).__name__}")
    inputs, structure = _tensors("jvp", "the primals", primals)
    directions = _vectors("jvp", tangents, inputs, structure)
    if not all(x.dtype.is_inexact for x in inputs):
        raise ValueError("jvp(): the primals must be floating or complex")
    mode = ForwardMode()
    duals = structure.unflatten(map(mode.with_tangent, inputs, directions))
    try:
        with mode:
            result, aux = _split_aux("jvp", func(*duals), has_aux)
        outputs, outline = _tensors("jvp", "the function's results", result)
        found = [mode.tangent(y) for y in outputs]
    finally:
        mode.close()
    if strict and any(tangent is None for tangent in found):
        raise RuntimeError("jvp(): a result is independent of the primals, which strict refuses")
    pairs = zip(outputs, found, strict=True)
    pushed = outline.unflatten(
        zeros_like(y) if tangent is None else tangent for y, tangent in pairs
    )
    return (result, pushed, aux) if has_aux else (result, pushed)


def linearize(func: Function, *primals: Any) -> tuple[Any, Function]:
    """Returns `func(*primals)`, and a function that computes JVPs there without calling `func`.

    It records the VJP once. That is linear in its vector, so its own VJP is the JVP.
    """
    at = _Recording("linearize", lambda point: func(*point), primals, False)
    with enable_grad():
        vectors = [without_history(zeros_like(y)) for y in at.outputs]
        vectors = [v.requires_grad_(v.dtype.is_inexact) for v in vectors]
        pulled = _vjp(at.outputs, at.inputs, vectors, True)

    def times(*tangents: Any) -> Any:
        given = _vectors("linearize", tangents, at.inputs, at.in_structure)
        return at.out_structure.unflatten(_vjp(pulled, vectors, given, at.is_recorded(given)))

    return at.result, times


def _unit_vectors(caller: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Returns the identity matrix over all elements of the tensors, as one batch for each."""
    _require_real(caller, tensors)
    sizes = [x.numel() for x in tensors]
    blocks = eye(sum(sizes), dtype=tensors[0].dtype, device=tensors[0].device).split(sizes, 1)
    return [b.to(x).reshape(sum(sizes), *x.shape) for b, x in zip(blocks, tensors, strict=True)]


def _require_real(caller: str, tensors: Sequence[Tensor]) -> None:
    if any(x.is_complex() for x in tensors):
        raise RuntimeError(f"{caller}(): arguments and results must be real")


def jacrev(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """Returns a function that computes the Jacobian by mapping a VJP over its rows.

    The Jacobian has the dims of the result, followed by those of the argument. `chunk_size` limits
    how many rows are computed at once.
    """
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"jacrev(): chunk_size must be positive, not {chunk_size}")

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        at = _Recording("jacrev", *_partial("jacrev", func, argnums, args, kwargs), has_aux)
        _require_real("jacrev", at.inputs)
        rows = vmap(at.vjp, chunk_size=chunk_size)(_unit_vectors("jacrev", at.outputs))
        blocks = zip(*[x.split([y.numel() for y in at.outputs]) for x in rows], strict=True)
        found = at.out_structure.unflatten(
            at.in_structure.unflatten(x.reshape(y.shape + x.shape[1:]) for x in block)
            for y, block in zip(at.outputs, blocks, strict=True)
        )
        return (found, at.aux) if has_aux else found

    return jacobian


def jacfwd(
    func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Function:
    """Returns a function that computes the Jacobian by mapping a JVP over its columns.

    It is faster than `jacrev` if the function has fewer inputs than outputs.
    """
    check_randomness("jacfwd", randomness)

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        partial, point = _partial("jacfwd", func, argnums, args, kwargs)
        inputs, structure = _tensors("jacfwd", "the differentiated arguments", point)

        def column(units: list[Tensor]) -> Any:
            return jvp(partial, (point,), (structure.unflatten(units),), has_aux=has_aux)[1:]

        def split(columns: Tensor) -> Any:
            _require_real("jacfwd", [columns])
            blocks = columns.movedim(0, -1).split([x.numel() for x in inputs], -1)
            pairs = zip(blocks, inputs, strict=True)
            return structure.unflatten(b.reshape(b.shape[:-1] + x.shape) for b, x in pairs)

        mapped = vmap(column, randomness=randomness)(_unit_vectors("jacfwd", inputs))
        found = tree_map_only(Tensor, split, mapped[0])
        return (found, tree_map_only(Tensor, lambda x: x[0], mapped[1])) if has_aux else found

    return jacobian


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """Returns a function that computes the Hessian, by forward mode over reverse mode."""
    return jacfwd(jacrev(func, argnums), argnums)
