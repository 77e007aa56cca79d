"""Running an op that cannot be traced, because it reads values, on whole operands on each rank."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from refflow.core import devices, dtypes, history
from refflow.core.layout import Layout, strided
from refflow.core.modes import is_grad_enabled
from refflow.core.op import OPS
from refflow.core.primitive import Kind
from refflow.core.primitive_modes import Launch, kernel_mode
from refflow.core.tensor import Tensor
from refflow.core.trees import replace_tensors, tensors_in
from refflow.distributed.groups import internal_group
from refflow.distributed.objects import from_one
from refflow.distributed.sharding.moving import absent, agree, prepare_write, rearranged, write_back
from refflow.distributed.sharding.placements import own_device
from refflow.distributed.sharding.spreads import Mesh, Piece, Spread, own_rank
from refflow.ops.creation import empty

_STRIDING = {OPS["as_strided"], OPS["as_strided_copy"], OPS["as_strided_scatter"]}
_SLICE_INVERSE = OPS["slice_inverse"]
_MUTATING = {op for name, op in OPS.items() if name.endswith("_") and not name.endswith("__")}
_MUTATING.add(OPS["Tensor.__setitem__"])


class Outline(NamedTuple):
    """All of a tensor but its values, in a form that can be sent."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> Outline:
        own = x._layout
        return Outline(own.shape, own.strides, own.dtype.name, own.device.type, x.requires_grad)

    @property
    def layout(self) -> Layout:
        dtype, device = dtypes.BY_NAME[self.dtype], own_device(self.device)
        return strided(self.shape, self.strides, dtype, device, False, False)


def told(name: str, teller: int, compute: Callable[[], Any]) -> Any:
    """What `compute` returns or raises on one rank, on all."""
    everyone = Mesh.world().ranks
    if len(everyone) == 1:
        return compute()
    try:
        news = None, compute() if own_rank() == teller else None
    except Exception as error:
        from_one(name, internal_group(everyone), (error, None), teller)
        raise
    failure, value = from_one(name, internal_group(everyone), news, teller)
    if failure:
        raise failure
    return value


class _Report(NamedTuple):
    """What the ranks outside the mesh must learn of a call."""

    returned: Any  # with blanks for its tensors
    results: list[tuple[Outline, int | None, bool]]  # the operand it is a view of; if it is that
    written: list[int]  # operands
    # Operands that have other memory or another layout, and the operand whose memory that is.
    replaced: dict[int, tuple[Outline, int | None]]


class Outcome(NamedTuple):
    returned: Any
    results: list[Piece]
    replaced: dict[int, Piece]


def run(
    func: Callable[..., Any], args: Any, kwargs: Any, given: list[Piece], mesh: Mesh
) -> Outcome:
    """An operand among the results is returned as that very object."""
    op = getattr(func, "op", None)
    if op in _STRIDING and not given[0].spread.layout.is_dense:
        raise RuntimeError("a global view with gaps has no memory to stride over; clone it first")
    if op is _SLICE_INVERSE:
        raise RuntimeError("a global tensor has only its piece of the memory; call to_local first")
    if given and _is_in_place(func):
        prepare_write(given[0])
    wholes = [rearranged(x, Spread.whole(mesh, x.spread.layout)) for x in given]
    operands, made = [x.local for x in wholes], list[Tensor]()

    def compute() -> _Report:
        own_args, own_kwargs = replace_tensors([args, kwargs], iter(operands))
        return _call(func, own_args, own_kwargs, operands, made, mesh)

    if len(mesh.ranks) == len(Mesh.world().ranks):
        report = compute()
    else:
        report = _on_members(func.__name__, mesh, compute)
    if not mesh.is_here:
        made = [_stand_in(outline, operands) for outline, _, _ in report.results]
        for at in report.written:
            operands[at].copy_(absent(operands[at]._layout, operands))
    for at in report.written:
        write_back(wholes[at])
    replaced = {}
    for at, (outline, owner) in report.replaced.items():
        if is_grad_enabled():
            history.check_recordable(given[at].local)
        replaced[at] = _whole(operands[at], outline, mesh, None if owner is None else wholes[owner])
    results = [
        given[at or 0] if is_it else _whole(x, outline, mesh, None if at is None else wholes[at])
        for x, (outline, at, is_it) in zip(made, report.results, strict=True)
    ]
    return Outcome(report.returned, results, replaced)


def _is_in_place(func: Any) -> bool:
    """Not every such op moves the version: `apply_` does not."""
    return hasattr(func, "op") and (func.writes or func.op in _MUTATING)


def _on_members(name: str, mesh: Mesh, compute: Callable[[], _Report]) -> _Report:
    """All members compute, and the first one tells the others how it went."""
    own = None
    try:
        own = compute() if mesh.is_here and own_rank() != mesh.ranks[0] else None
    finally:
        report: _Report = told(name, mesh.ranks[0], compute)
    return own or report


def _call(
    func: Any, args: Any, kwargs: Any, operands: list[Tensor], made: list[Tensor], mesh: Mesh
) -> _Report:
    def with_equal_draws(launch: Launch, tensors: Sequence[Tensor]) -> None:
        launch.run(tensors)
        if launch.call.primitive.kind is Kind.DRAWS:
            agree(tensors[0], mesh)

    before = [(x._version, (x._storage, x._offset, x._layout)) for x in operands]
    with kernel_mode(with_equal_draws):
        returned = func(*args, **kwargs)
    written, replaced = [], {}
    for at, (x, (version, memory)) in enumerate(zip(operands, before, strict=True)):
        if (x._storage, x._offset, x._layout) != memory:
            owners = (other for other, (_, was) in enumerate(before) if was[0] is x._storage)
            replaced[at] = Outline.of(x), next(owners, None)
        elif x._version != version or (not at and _is_in_place(func)):
            written.append(at)
    made += tensors_in(returned)
    results = []
    for x in made:
        sharers = [at for at, each in enumerate(operands) if each._storage is x._storage]
        same = [at for at in sharers if operands[at] is x]
        results.append((Outline.of(x), next(iter(same + sharers), None), bool(same)))
    blanks = itertools.repeat(empty(0, device=devices.CPU))
    return _Report(replace_tensors(returned, blanks), results, written, replaced)


def _stand_in(outline: Outline, operands: Sequence[Tensor]) -> Tensor:
    made = absent(outline.layout, operands if outline.requires_grad else ())
    return made.requires_grad_(outline.requires_grad)


def _whole(x: Tensor, outline: Outline, mesh: Mesh, base: Piece | None = None) -> Piece:
    layout = x._layout if mesh.is_here else outline.layout
    return Piece(x, Spread.whole(mesh, layout), base.origin if base else None)
