"""Checks gradients against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from refflow.autograd.engine import grad
from refflow.autograd.forward_mode import ForwardMode
from refflow.autograd.function import FunctionCtx
from refflow.core.autograd.nodes import Node
from refflow.core.random import Generator
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.storage import Array
from refflow.ops.creation.factories import ones_like, zeros_like
from refflow.ops.creation.from_data import tensor
from refflow.ops.random.uniform_and_normal import rand_like
from refflow.ops.shape.joining import stack
from refflow.transforms.vmap import vmap


class GradcheckError(RuntimeError):
    """A gradient disagrees with finite differences."""


class _Tolerances(NamedTuple):
    absolute: float
    relative: float
    between_passes: float


Evaluate = Callable[[], list[Tensor]]


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    check_undefined_grad: bool = True,
    check_grad_dtypes: bool = False,
    check_batched_grad: bool = False,
    check_batched_forward_grad: bool = False,
    check_forward_ad: bool = False,
    check_backward_ad: bool = True,
    fast_mode: bool = False,
    masked: bool | None = None,
) -> bool:
    """Checks the Jacobian from `backward` against central differences with a step of `eps`.

    Every input that requires grad is checked, and should be float64. A complex number counts as two
    real ones.

    - `fast_mode` compares only `vᵀ J u` for random `u` and `v`, which takes a few calls per input.
    - `check_undefined_grad` checks that `backward` accepts None in place of a gradient of zeros.
    - `check_grad_dtypes` checks that each gradient has the dtype of its input.
    - `check_batched_grad` checks that `is_grads_batched` agrees with separate passes.
    - `check_forward_ad` checks forward mode too, and `check_batched_forward_grad` under `vmap`.
    - `masked` only concerns sparse inputs, which are not supported.
    """
    if not (check_backward_ad or check_forward_ad):
        raise AssertionError("gradcheck(): one of check_backward_ad and check_forward_ad is needed")
    if (check_batched_grad and not check_backward_ad) or (
        check_batched_forward_grad and not check_forward_ad
    ):
        raise AssertionError("gradcheck(): a batched check needs the check of its own mode too")
    args = _as_tuple(inputs)
    varied = {i: x for i, x in enumerate(args) if isinstance(x, Tensor) and x.requires_grad}
    if not varied:
        raise ValueError("gradcheck(): no input requires grad")
    compare = _compare_projections if fast_mode else _compare_jacobians
    checks = [_check_zero_grad, *[_check_undefined_grad] * check_undefined_grad]
    checks += [_check_dtype] * check_grad_dtypes + [_check_batched_grad] * check_batched_grad

    def evaluate() -> list[Tensor]:
        return _inexact(func(*args))

    try:
        for position, x in varied.items():
            if x.dtype is not dtypes.widest(x.dtype):
                warnings.warn(f"gradcheck(): input {position} is only {x.dtype.name}", stacklevel=2)
            if x._desc.is_expanded:
                raise RuntimeError(f"gradcheck(): input {position} is expanded; clone it")
            tolerances = _Tolerances(atol, rtol, nondet_tol)
            if check_forward_ad:
                push = partial(_tangents, func, args, position)
                _compare_tangents(position, x, evaluate, push, eps, tolerances, fast_mode)
                if check_batched_forward_grad:
                    _check_batched_tangents(position, x, push)
            if not check_backward_ad:
                continue
            compare(position, x, evaluate, eps, tolerances)
            for _, y, which in _outputs(position, evaluate):
                for check in checks if y.requires_grad else ():
                    check(x, y, which)
    except GradcheckError:
        if raise_exception:
            raise
        return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    *,
    gen_non_contig_grad_outputs: bool = False,
    check_fwd_over_rev: bool = False,
    check_rev_over_rev: bool = True,
    **options: Any,
) -> bool:
    """Runs `gradcheck` on the backward pass of `func`, for its inputs and for `grad_outputs`.

    `grad_outputs` are random by default, and `gen_non_contig_grad_outputs` makes them
    non-contiguous.
    """
    options |= {"check_forward_ad": check_fwd_over_rev, "check_backward_ad": check_rev_over_rev}
    args = _as_tuple(inputs)
    if grad_outputs is None:
        source = Generator().manual_seed(0)
        drawn = [2 * rand_like(y, generator=source) - 1 for y in _inexact(func(*args))]
        if gen_non_contig_grad_outputs:
            drawn = [stack([each, each], -1)[..., 0].detach() for each in drawn]
        grad_outputs = [each.requires_grad_() for each in drawn]

    def backward_pass(*both: Any) -> list[Tensor]:
        own, weights = both[: len(args)], both[len(args) :]
        pairs = [
            (y, w) for y, w in zip(_inexact(func(*own)), weights, strict=True) if y.requires_grad
        ]
        varied = [x for x in own if isinstance(x, Tensor) and x.requires_grad]
        outputs, seeds = zip(*pairs, strict=True)
        found = grad(outputs, varied, seeds, create_graph=True, allow_unused=True)
        return [each for each in found if each is not None]

    return gradcheck(backward_pass, (*args, *_as_tuple(grad_outputs)), **options)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _inexact(outputs: Any) -> list[Tensor]:
    return [y for y in _as_tuple(outputs) if isinstance(y, Tensor) and y.dtype.is_inexact]


def _reals(x: Tensor) -> Array:
    """Copies the elements to a float64 vector, with two entries for each complex number."""
    return x.detach().to(dtypes.widest(x.dtype)).numpy(force=True).flatten().view(np.float64)


def _from_reals(values: Array, like: Tensor) -> Tensor:
    elements = values.view(dtypes.widest(like.dtype).numpy).reshape(like.shape)
    return tensor(elements, dtype=like.dtype, device=like.device)


def _outputs(position: int, evaluate: Evaluate) -> Iterator[tuple[int, Tensor, str]]:
    """Yields each differentiable output with its index and a name for error messages."""
    outputs = evaluate()
    for index, y in enumerate(outputs):
        if y.requires_grad or not any(other.requires_grad for other in outputs):
            yield index, y, f"output {index} with respect to input {position}"


def _numerical(x: Tensor, evaluate: Evaluate, direction: Array, eps: float) -> list[Array]:
    """Returns each output's directional derivative. `x` is perturbed in place and then restored."""
    start = _reals(x)

    def outputs_at(values: Array) -> list[Array]:
        x.data.copy_(_from_reals(values, x))
        return [_reals(y) for y in evaluate()]

    try:
        above, below = outputs_at(start + eps * direction), outputs_at(start - eps * direction)
    finally:
        x.data.copy_(_from_reals(start, x))
    return [(high - low) / (2 * eps) for high, low in zip(above, below, strict=True)]


def _gradient(x: Tensor, y: Tensor, seed: Tensor, **options: Any) -> Tensor | None:
    found: Tensor | None = grad(y, x, seed, retain_graph=True, allow_unused=True, **options)[0]
    return found


def _analytical(x: Tensor, y: Tensor, seeds: Array, tolerances: _Tolerances, which: str) -> Array:
    """Computes `seeds @ J`. Each backward pass runs twice, and both runs must agree."""
    first, second = rows = np.zeros((2, len(seeds), _reals(x).size))
    for attempt, row in np.ndindex(rows.shape[:2]) if y.requires_grad else ():
        if (found := _gradient(x, y, _from_reals(seeds[row], y))) is not None:
            rows[attempt, row] = _reals(found)
    if not np.allclose(first, second, 0, tolerances.between_passes, equal_nan=True):
        raise GradcheckError(f"two backward passes disagree for {which}")
    return first


def _mismatch(which: str, numerical: Array, analytical: Array) -> GradcheckError:
    return GradcheckError(
        f"Jacobian mismatch for {which}\nnumerical:\n{numerical}\nanalytical:\n{analytical}"
    )


def _compare_jacobians(
    position: int, x: Tensor, evaluate: Evaluate, eps: float, tolerances: _Tolerances
) -> None:
    columns = [_numerical(x, evaluate, unit, eps) for unit in np.eye(_reals(x).size)]
    for index, y, which in _outputs(position, evaluate):
        found = _analytical(x, y, np.eye(_reals(y).size), tolerances, which)
        expected = np.array([each[index] for each in columns]).T.reshape(found.shape)
        if not np.allclose(found, expected, tolerances.relative, tolerances.absolute):
            raise _mismatch(which, expected, found)


def _compare_projections(
    position: int, x: Tensor, evaluate: Evaluate, eps: float, tolerances: _Tolerances
) -> None:
    random = np.random.default_rng(position)

    def random_unit(size: int) -> Array:
        """Returns a unit vector with no element near 0, which would hide its row or column."""
        vector = random.uniform(0.5, 1, size) * random.choice([-1, 1], size)
        return vector / np.linalg.norm(vector)

    u = random_unit(_reals(x).size)
    slopes = _numerical(x, evaluate, u, eps)
    for index, y, which in _outputs(position, evaluate):
        v = random_unit(slopes[index].size)
        found, terms = _analytical(x, y, v[None], tolerances, which)[0] @ u, v * slopes[index]
        # Scale the tolerance by the norm of the terms, since their sum may cancel by chance.
        allowed = tolerances.absolute + tolerances.relative * np.linalg.norm(terms)
        if not abs(found - terms.sum()) <= allowed:
            raise _mismatch(f"{which}, in one projection", terms.sum(), found)


def _require_zeros(found: Tensor | None, message: str) -> None:
    if found is not None and _reals(found).any():
        raise GradcheckError(message)


def _check_zero_grad(x: Tensor, y: Tensor, which: str) -> None:
    """Catches a `backward` that ignores its incoming gradient, which a scalar's Jacobian hides."""
    message = f"backward is not multiplied by the incoming gradient, for {which}"
    _require_zeros(_gradient(x, y, zeros_like(y)), message)


def _check_undefined_grad(x: Tensor, y: Tensor, which: str) -> None:
    """Passes None to each `Function` that has called `set_materialize_grads(False)`."""
    message = f"backward must take an undefined gradient (None) for zeros, for {which}"
    for node in _nodes_between(x, y):
        if isinstance(node, FunctionCtx) and not node._materializes:
            try:
                found = node.backward([None] * node.outputs, [True] * len(node.inputs))
            except Exception as error:
                raise GradcheckError(f"{message}; it raised {error!r}") from error
            for each in found:
                _require_zeros(each, message)


def _nodes_between(x: Tensor, y: Tensor) -> set[Node]:
    found, edges, end = set[Node](), [y._current_edge()], x._current_edge()
    for edge in edges:
        if edge and edge != end and edge[0] not in found:
            found.add(edge[0])
            edges.extend(edge[0].inputs)
    return found


def _check_dtype(x: Tensor, y: Tensor, which: str) -> None:
    if (found := _gradient(x, y, ones_like(y))) is not None and found.dtype is not x.dtype:
        raise GradcheckError(f"the gradient is {found.dtype.name}, not {x.dtype.name}, for {which}")


def _check_batched_grad(x: Tensor, y: Tensor, which: str) -> None:
    source = Generator(y.device).manual_seed(0)
    seeds = [rand_like(y, generator=source) for _ in range(2)]
    together = _gradient(x, y, stack(seeds), is_grads_batched=True)
    for seed, found in zip(seeds, () if together is None else together, strict=False):
        if (alone := _gradient(x, y, seed)) is None or not np.allclose(
            _reals(found), _reals(alone)
        ):
            raise GradcheckError(f"a batch of gradients differs from single ones for {which}")


Push = Callable[[Tensor], list[Tensor]]


def _tangents(
    func: Callable[..., Any], args: tuple[Any, ...], position: int, direction: Tensor
) -> list[Tensor]:
    """Returns the tangent of each output, given that of one input."""
    mode, varied = ForwardMode(), args[position]
    try:
        dual = mode.with_tangent(varied, direction)
        with mode:
            outputs = _inexact(func(*[dual if x is varied else x for x in args]))
        found = [mode.tangent(y) for y in outputs]
    finally:
        mode.close()
    return [zeros_like(y) if t is None else t for y, t in zip(outputs, found, strict=True)]


def _compare_tangents(
    position: int,
    x: Tensor,
    evaluate: Evaluate,
    push: Push,
    eps: float,
    tolerances: _Tolerances,
    fast_mode: bool,
) -> None:
    size = _reals(x).size
    directions = np.random.default_rng(0).normal(size=(1, size)) if fast_mode else np.eye(size)
    checked = {index: which for index, _, which in _outputs(position, evaluate)}
    for direction in directions:
        tangents = push(_from_reals(direction, x))
        for index, expected in enumerate(_numerical(x, evaluate, direction, eps)):
            found = _reals(tangents[index])
            is_close = np.allclose(found, expected, tolerances.relative, tolerances.absolute)
            if index in checked and not is_close:
                raise _mismatch(f"{checked[index]}, computed with forward mode", expected, found)


def _check_batched_tangents(position: int, x: Tensor, push: Push) -> None:
    source = Generator(x.device).manual_seed(0)
    directions = [rand_like(x, generator=source) for _ in range(2)]
    for together, *alone in zip(vmap(push)(stack(directions)), *map(push, directions), strict=True):
        if not np.allclose(_reals(together), _reals(stack(alone))):
            raise GradcheckError(f"a batch of tangents differs from single ones, input {position}")
