"""Derivatives as functions. Arguments and results may be nested in tuples, lists and dicts.

A result has a history only if it depends on a tensor from outside that requires grad. That is what
lets these be nested, and used inside a model that is being trained. With `has_aux`, the function
returns a pair, whose second part is passed through.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from refflow import autograd
from refflow.autograd import enable_grad
from refflow.core import random
from refflow.core.autograd.nodes import AccumulateGrad
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor
from refflow.core.trees import TreeSpec, tree_flatten, tree_leaves, tree_map_only
from refflow.func.mapping import check_randomness, has_drawn
from refflow.ops.creation.factories import eye, ones_like, zeros_like
from refflow.ops.shape.joining import stack

Function = Callable[..., Any]
Argnums = int | tuple[int, ...]


def _tensors(caller: str, what: str, tree: Any) -> tuple[list[Tensor], TreeSpec]:
    leaves, structure = tree_flatten(tree)
    for leaf in leaves:
        if not isinstance(leaf, Tensor):
            raise RuntimeError(f"{caller}(): {what} must be tensors, not {type(leaf).__name__}")
    return leaves, structure


def _reaches_beyond(results: Iterable[Any], own: Iterable[Tensor]) -> bool:
    """Whether the results' history has a leaf that is not one of `own`."""
    seen = {x._edge[0] for x in own if x._edge and x.is_leaf}
    edges = [x._current_edge() for x in results if isinstance(x, Tensor)]
    while edges:
        if (edge := edges.pop()) and (node := edge[0]) not in seen:
            if isinstance(node, AccumulateGrad):
                return True
            seen.add(node)
            edges += node.inputs
    return False


class _Linearised:
    """A function's result at a point, with the graph that leads there."""

    def __init__(self, caller: str, func: Function, point: Any, has_aux: bool) -> None:
        self.caller, is_recorded = caller, is_grad_enabled()
        given, self.in_structure = _tensors(caller, "the differentiated arguments", point)
        with enable_grad():
            self.inputs = [
                x.view_as(x) if is_recorded and x.requires_grad else x.detach().requires_grad_()
                for x in given
            ]
            returned = func(self.in_structure.unflatten(self.inputs))
        if has_aux and not (isinstance(returned, tuple) and len(returned) == 2):
            raise RuntimeError(f"{caller}(): with has_aux the function must return a pair")
        result, aux = returned if has_aux else (returned, None)
        self.outputs, self.out_structure = _tensors(caller, "the function's results", result)
        self.is_tied = is_recorded and _reaches_beyond(self.outputs, self.inputs)
        self.result = result if self.is_tied else tree_map_only(Tensor, Tensor.detach, result)
        is_aux_tied = is_recorded and _reaches_beyond(tree_leaves(aux), self.inputs)
        self.aux = aux if is_aux_tied else tree_map_only(Tensor, Tensor.detach, aux)

    def _is_recorded(self, vectors: Sequence[Tensor]) -> bool:
        return is_grad_enabled() and (self.is_tied or any(v.requires_grad for v in vectors))

    def vectors(self, tree: Any, like: Sequence[Tensor], structure: TreeSpec) -> list[Tensor]:
        found, given = _tensors(self.caller, "the vectors", tree)
        shapes, wanted = ([tuple(x.shape) for x in each] for each in (found, like))
        if given != structure or shapes != wanted:
            raise RuntimeError(
                f"{self.caller}(): the vectors must be nested like the tensors that they go with, "
                f"and have the shapes {wanted}; they have {shapes}"
            )
        return found

    def pull(self, outputs: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
        return _pull(outputs, self.inputs, weights, self._is_recorded(weights))

    def push(self, directions: Sequence[Tensor]) -> list[Tensor]:
        """A pull is linear in its weights, so its gradient in them is the transposed product."""
        weights = [zeros_like(y, requires_grad=y.dtype.is_inexact) for y in self.outputs]
        pulled = _pull(self.outputs, self.inputs, weights, True)
        return _pull(pulled, weights, directions, self._is_recorded(directions))

    def jacobian(self, y: Tensor) -> Any:
        if any(x.is_complex() for x in (y, *self.inputs)):
            raise RuntimeError(f"{self.caller}(): arguments and results must be real")
        units = eye(y.numel(), dtype=y.dtype, device=y.device).view(y.numel(), *y.shape)
        rows = [self.pull([y], [unit]) for unit in units]
        return self.in_structure.unflatten(
            (stack([row[at] for row in rows]) if rows else x.new_empty(0)).view(y.shape + x.shape)
            for at, x in enumerate(self.inputs)
        )


def _pull(
    outputs: Sequence[Tensor], inputs: Sequence[Tensor], weights: Sequence[Tensor], record: bool
) -> list[Tensor]:
    """`Σ weights · ∂outputs / ∂inputs`, with zeros for an input that was not used."""
    pairs = [(y, w) for y, w in zip(outputs, weights, strict=True) if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    found = {}
    if pairs and wanted:
        ys, ws = zip(*pairs, strict=True)
        grads = autograd.grad(ys, wanted, ws, True, record, allow_unused=True)
        found = {id(x): each for x, each in zip(wanted, grads, strict=True) if each is not None}
    return [found[id(x)] if id(x) in found else zeros_like(x) for x in inputs]


def _at(
    caller: str, func: Function, argnums: Argnums, has_aux: bool, args: Any, kwargs: Any
) -> _Linearised:
    """`func` as a function of the arguments that `argnums` names."""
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
    return _Linearised(caller, partial, point, has_aux)


def grad_and_value(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that returns the gradient of `func`, and then what `func` returns."""

    @functools.wraps(func, updated=())
    def both(*args: Any, **kwargs: Any) -> Any:
        at = _at("grad", func, argnums, has_aux, args, kwargs)
        if not isinstance(at.result, Tensor) or at.result.ndim:
            raise RuntimeError("grad(): the function must return a 0-d tensor; or use jacrev")
        gradient = at.in_structure.unflatten(at.pull(at.outputs, [ones_like(at.result)]))
        return gradient, (at.result, at.aux) if has_aux else at.result

    return both


def grad(func: Function, argnums: Argnums = 0, has_aux: bool = False) -> Function:
    """The function that returns the gradient of `func`, which must return a 0-d tensor."""
    both = grad_and_value(func, argnums, has_aux)

    @functools.wraps(func, updated=())
    def gradient(*args: Any, **kwargs: Any) -> Any:
        found, value = both(*args, **kwargs)
        return (found, value[1]) if has_aux else found

    return gradient


def vjp(func: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """`func(*primals)`, and the function that multiplies a vector by the Jacobian there."""
    at = _Linearised("vjp", lambda point: func(*point), primals, has_aux)

    def times(cotangents: Any, retain_graph: bool = True, create_graph: bool | None = None) -> Any:
        weights = at.vectors(cotangents, at.outputs, at.out_structure)
        with autograd.set_grad_enabled(is_grad_enabled() if create_graph is None else create_graph):
            return at.in_structure.unflatten(at.pull(at.outputs, weights))

    return (at.result, times, at.aux) if has_aux else (at.result, times)


def jvp(
    func: Function, primals: Any, tangents: Any, *, strict: bool = False, has_aux: bool = False
) -> tuple[Any, ...]:
    """`func(*primals)`, and the Jacobian there times `tangents`. It takes two backward passes."""
    if not isinstance(primals, tuple):
        raise RuntimeError(f"jvp(): primals must be a tuple, not {type(primals).__name__}")
    at = _Linearised("jvp", lambda point: func(*point), primals, has_aux)
    if strict and not all(y.requires_grad for y in at.outputs):
        raise RuntimeError("jvp(): a result is independent of the primals, which strict refuses")
    pushed = at.out_structure.unflatten(at.push(at.vectors(tangents, at.inputs, at.in_structure)))
    return (at.result, pushed, at.aux) if has_aux else (at.result, pushed)


def jacrev(
    func: Function, argnums: Argnums = 0, *, has_aux: bool = False, chunk_size: int | None = None
) -> Function:
    """The function that returns the Jacobian: the result's dims, then the argument's."""
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"jacrev(): chunk_size must be positive, not {chunk_size}")

    @functools.wraps(func, updated=())
    def jacobian(*args: Any, **kwargs: Any) -> Any:
        at = _at("jacrev", func, argnums, has_aux, args, kwargs)
        found = at.out_structure.unflatten(map(at.jacobian, at.outputs))
        return (found, at.aux) if has_aux else found

    return jacobian


def jacfwd(
    func: Function, argnums: Argnums = 0, has_aux: bool = False, *, randomness: str = "error"
) -> Function:
    """The same Jacobian as `jacrev`, and found in the same way.

    The function runs once, so one that draws random numbers needs `randomness="same"`.
    """
    check_randomness("jacfwd", randomness)
    jacobian = jacrev(func, argnums, has_aux=has_aux)

    @functools.wraps(func, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        start = random.snapshot()
        found = jacobian(*args, **kwargs)
        if randomness != "same" and any(map(has_drawn, start)):
            error = RuntimeError if randomness == "error" else NotImplementedError
            raise error("jacfwd(): a function that draws random numbers needs randomness='same'")
        return found

    return checked


def hessian(func: Function, argnums: Argnums = 0) -> Function:
    """The function that returns the Jacobian of the Jacobian."""
    return jacrev(jacrev(func, argnums), argnums)
