"""Runs a custom `Function` under `vmap` and under forward mode."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

from refflow.autograd.forward_mode import ForwardMode, transposed
from refflow.autograd.function import Function, FunctionCtx, NewCtx, run_forward, run_function
from refflow.autograd.grad_mode import no_grad
from refflow.core.dispatch.primitive_modes import FunctionTransform
from refflow.core.tensor import Tensor
from refflow.core.trees import tree_flatten, tree_map_only
from refflow.ops.creation.factories import zeros_like
from refflow.ops.rules.batching import for_each_sample
from refflow.transforms.batch_mode import BatchMode

Args = tuple[Any, ...]


def run_transformed(
    mode: FunctionTransform,
    function: type[Function],
    args: Args,
    kwargs: dict[str, Any],
    new_ctx: NewCtx,
) -> Any:
    """Applies a function to arguments that belong to `mode`, which is off the stack meanwhile."""
    if isinstance(mode, ForwardMode):
        return _run_dual(mode, function, args, kwargs, new_ctx)
    assert isinstance(mode, BatchMode)
    own = [x._alias() if isinstance(x, Tensor) and not mode.owns(x) else x for x in args]
    ctx = new_ctx(function, own)
    if function.vmap is Function.vmap:
        returned = _generated_rule(mode, ctx, args, kwargs)
    else:
        returned = _own_rule(mode, ctx, args)
    with mode:
        return ctx._connected(args, returned)


def _as_tuple(returned: Any) -> Args:
    return returned if isinstance(returned, tuple) else (returned,)


def _own_rule(mode: BatchMode, ctx: FunctionCtx, args: Args) -> Any:
    def physical(x: Tensor) -> Tensor:
        return mode.physical(x) if mode.is_batched(x) else mode.physical(x)[0]

    leaves, structure = tree_flatten(args)
    in_dims = [0 if isinstance(x, Tensor) and mode.is_batched(x) else None for x in leaves]
    info = SimpleNamespace(batch_size=mode.size, randomness=mode.randomness)
    unwrapped = tree_map_only(Tensor, physical, args)
    batches, out_dims = ctx._function.vmap(info, structure.unflatten(in_dims), *unwrapped)
    results, outline = tree_flatten(batches)
    is_single = out_dims is None or isinstance(out_dims, int)
    dims = [out_dims] * len(results) if is_single else outline.flatten_up_to(out_dims)
    returned = outline.unflatten(
        x
        if not isinstance(x, Tensor)
        else mode.logical(x.unsqueeze(0) if dim is None else x.movedim(dim, 0), shared=dim is None)
        for x, dim in zip(results, dims, strict=True)
    )
    with mode, no_grad():
        ctx._function.setup_context(ctx, args, returned)
    return returned


def _generated_rule(mode: BatchMode, ctx: FunctionCtx, args: Args, kwargs: dict[str, Any]) -> Any:
    """Maps the function's own methods over the batch, as one function of the physical tensors.

    That keeps the custom derivatives in force for differentiation outside `vmap` too.
    """
    positions = [at for at, x in enumerate(args) if isinstance(x, Tensor)]
    returned: list[Any] = []

    def batch_of(x: Any) -> Any:
        return for_each_sample(mode.physical(x), mode.size) if isinstance(x, Tensor) else x

    def samples_of(batches: Sequence[Any]) -> list[Any]:
        return [mode.logical(x) if isinstance(x, Tensor) else x for x in batches]

    class Mapped(Function):
        @staticmethod
        def forward(outer: Any, *batches: Tensor) -> Any:
            ctx.needs_input_grad = _either(ctx.needs_input_grad, positions, outer.needs_input_grad)
            with mode:
                returned.append(run_forward(ctx, args, kwargs))
            if ctx._dirty:
                raise RuntimeError("vmap(): a Function that modifies its input needs a vmap rule")
            results = _as_tuple(returned[0])
            physical = {id(x): batch_of(x) for x in results}
            physical |= {id(args[at]): x for at, x in zip(positions, batches, strict=True)}
            outputs = tuple(physical[id(x)] for x in results)
            outer.mark_non_differentiable(*[physical[id(x)] for x in ctx._constant])
            outer.set_materialize_grads(ctx._materializes)
            for saved, keep in (
                (ctx._to_save, outer.save_for_backward),
                (ctx._for_forward or ctx._to_save, outer.save_for_forward),
            ):
                keep(*[physical[id(x)] if id(x) in physical else batch_of(x) for x in saved])
            return outputs

        @staticmethod
        def backward(outer: Any, *grads: Any) -> Any:
            with ctx._lending(samples_of(outer.saved_tensors)), mode:
                found = ctx._differentiate(samples_of(grads))
            return tuple(batch_of(found[at]) for at in positions)

        if ctx._function.jvp is not Function.jvp:

            @staticmethod
            def jvp(outer: Any, *tangents: Any) -> Any:
                given = dict(zip(positions, samples_of(tangents), strict=True))
                with ctx._lending(samples_of(outer.saved_tensors)), mode:
                    found = ctx._function.jvp(ctx, *map(given.get, range(len(args))))
                return tuple(map(batch_of, _as_tuple(found)))

    Mapped.__name__ = f"Batched{ctx._function.__name__}"
    outputs = samples_of(run_function(Mapped, tuple(batch_of(args[at]) for at in positions), {}))
    # The logical graph must save the outputs that have the physical history.
    inner = returned.pop()
    inputs = {id(x) for x in args}
    final = {id(x): y for x, y in zip(_as_tuple(inner), outputs, strict=True)}
    ctx._to_save, ctx._for_forward = (
        [x if id(x) in inputs else final.get(id(x), x) for x in saved]
        for saved in (ctx._to_save, ctx._for_forward)
    )
    ctx._constant = [final[id(x)] for x in ctx._constant]
    return tuple(outputs) if isinstance(inner, tuple) else outputs[0]


def _either(flags: Sequence[bool], positions: list[int], more: Sequence[bool]) -> tuple[bool, ...]:
    added = {at for at, flag in zip(positions, more, strict=True) if flag}
    return tuple(flag or at in added for at, flag in enumerate(flags))


def _run_dual(
    mode: ForwardMode, function: type[Function], args: Args, kwargs: Any, new_ctx: NewCtx
) -> Any:
    tangents = [mode.tangent(x) if isinstance(x, Tensor) else None for x in args]
    contexts: list[FunctionCtx] = []

    def remembered(function: type[Function], args: Sequence[Any]) -> FunctionCtx:
        ctx = new_ctx(function, args)
        ctx._pending_jvps += 1
        contexts.append(ctx)
        return ctx

    versions = [x._version if isinstance(x, Tensor) else None for x in args]
    returned = run_function(function, args, kwargs, remembered)
    ctx, results = contexts.pop(), list(_as_tuple(returned))
    with ctx._lending(ctx._for_forward):
        found = _tangents_of_results(ctx, args, tangents, results)
    ctx._pending_jvps -= 1
    if not ctx._pending_jvps:
        ctx._for_forward = ()
    pairs = zip(args, versions, strict=True)
    dirty = {id(x) for x, version in pairs if version is not None and x._version != version}
    taken = {x._counter for x in args if isinstance(x, Tensor)}
    for at, (x, tangent) in enumerate(zip(results, found, strict=True)):
        if not isinstance(x, Tensor) or not x.dtype.is_inexact:
            continue
        tangent = None if at in ctx._constant_outputs else tangent
        if tangent is not None and tangent.shape != x.shape:
            raise RuntimeError(
                f"{function.__name__}.jvp returned a tangent of shape {tuple(tangent.shape)} for "
                f"an output of shape {tuple(x.shape)}"
            )
        if id(x) in dirty:
            mode.overwrite(x, tangent)
        elif x._counter in taken or x._desc.may_overlap:
            results[at] = mode.with_tangent(x, tangent)
        elif tangent is not None:
            mode.attach(x, tangent)
        taken.add(x._counter)
    return tuple(results) if isinstance(returned, tuple) else results[0]


def _tangents_of_results(
    ctx: FunctionCtx, args: Args, tangents: list[Tensor | None], results: list[Any]
) -> Sequence[Tensor | None]:
    function = ctx._function
    if function.jvp is Function.jvp:
        return _transposed_backward(ctx, args, tangents, results)
    given = [
        zeros_like(x) if t is None and isinstance(x, Tensor) and ctx._materializes else t
        for x, t in zip(args, tangents, strict=True)
    ]
    found = _as_tuple(function.jvp(ctx, *given))
    if len(found) != len(results):
        raise RuntimeError(
            f"{function.__name__}.jvp returned {len(found)} tangents for {len(results)} outputs"
        )
    return found


def _transposed_backward(
    ctx: FunctionCtx, args: Args, tangents: list[Tensor | None], results: list[Any]
) -> Sequence[Tensor | None]:
    """Derives the tangents from `backward`, for a function that defines no `jvp`."""
    outputs = [at for at, x in enumerate(results) if isinstance(x, Tensor)]

    def vjp(vectors: Sequence[Tensor]) -> Sequence[Tensor | None]:
        given = dict(zip(outputs, vectors, strict=True))
        found = ctx._differentiate([given.get(at) for at in range(len(results))])[: len(args)]
        for pulled, tangent in zip(found, tangents, strict=True):
            if tangent is not None and pulled is not None and not pulled.requires_grad:
                raise NotImplementedError(
                    f"forward mode needs {ctx._function.__name__} to define jvp, or a backward "
                    "that is written in differentiable ops"
                )
        return found

    needs, inputs = ctx.needs_input_grad, [x for x in args if isinstance(x, Tensor)]
    try:
        ctx.needs_input_grad = tuple(tangent is not None for tangent in tangents)
        found = transposed(vjp, [results[at] for at in outputs], inputs, tangents)
    finally:
        ctx.needs_input_grad = needs
    by_position = dict(zip(outputs, found, strict=False))
    return [by_position.get(at) for at in range(len(results))]
