"""Which dims of the inputs are dynamic, and the sizes at which to capture the model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from refflow.core.tensor import Tensor
from refflow.ops.creation.ranges import arange

Sizes = tuple[int, ...]
"""One for each variable."""

_SMALLEST = 3  # a dim of 1 has no stride and broadcasts, and `n - 1` must not be 1 either
_MOST_VARIABLES = 5  # each doubles the number of captures


class Axis(NamedTuple):
    input: int
    dim: int
    name: str
    size: int  # in the example


class Trial(NamedTuple):
    """A way to vary the sizes. A variable is some axes that always have one size."""

    variables: list[list[Axis]]
    corners: list[Sizes]  # every choice of two sizes for each variable: these decide the fit
    check: Sizes

    @property
    def example(self) -> Sizes:
        return tuple(axes[0].size for axes in self.variables)

    def describe(self, sizes: Sizes) -> str:
        pairs = zip(self.variables, sizes, strict=True)
        return ", ".join(f"{axes[0].name}={size}" for axes, size in pairs)

    def resized(self, inputs: Sequence[Tensor], sizes: Sizes) -> list[Tensor]:
        """The example's own elements are repeated, since an index must stay in range."""
        made = list(inputs)
        for axes, size in zip(self.variables, sizes, strict=True):
            for axis in axes:
                x = made[axis.input]
                made[axis.input] = x.index_select(
                    axis.dim, arange(size, device=x.device) % axis.size
                )
        return made


def named_dims(owner: str, given: Any, shape: Sequence[object]) -> dict[int, str]:
    """From a list of dims, or a dict of dims to their names."""
    if not isinstance(given, Mapping | list | tuple):
        raise TypeError(
            f"export(): the dynamic dims of {owner!r} must be a list or a dict, not {given!r}"
        )
    found = {}
    for dim, name in (given if isinstance(given, Mapping) else dict.fromkeys(given, "")).items():
        if type(dim) is not int or not -len(shape) <= dim < len(shape):
            raise ValueError(f"export(): {owner!r} has shape {tuple(shape)}, and no dim {dim!r}")
        name = getattr(name, "__name__", name)
        if not isinstance(name, str | None):
            raise TypeError(f"export(): dim {dim} of {owner!r} needs a name, not {name!r}")
        if name is not None:
            found[dim % len(shape)] = name or f"{owner}_dim{dim % len(shape)}"
    return found


def dynamic(names: Sequence[str], inputs: Sequence[Tensor], dims: Mapping[str, Any]) -> list[Axis]:
    axes = [
        Axis(at, dim, name, x.shape[dim])
        for at, (owner, x) in enumerate(zip(names, inputs, strict=True))
        for dim, name in named_dims(owner, dims.get(owner, ()), x.shape).items()
    ]
    sizes: dict[str, int] = {}
    for axis in axes:
        if not axis.size:
            raise ValueError(f"export(): the example is empty along the dynamic {axis.name!r}")
        if (other := sizes.setdefault(axis.name, axis.size)) != axis.size:
            raise ValueError(f"export(): {axis.name!r} is both {other} and {axis.size} long")
    return axes


def trials(axes: Sequence[Axis]) -> Iterator[Trial]:
    """Each is for when the model has raised at the sizes of those before it.

    Axes with different names may still have to be equal. A length may be the largest that a
    table of positions allows, and an image may have to be a multiple of a patch.
    """
    keys: list[Callable[[Axis], Hashable]] = [
        lambda axis: axis.name,
        lambda axis: (axis.dim, axis.size),
        lambda axis: axis.size,
    ]
    tried = []
    for key in keys:
        variables = [[x for x in axes if key(x) == each] for each in dict.fromkeys(map(key, axes))]
        if variables in tried:
            continue
        tried.append(variables)
        if len(variables) > _MOST_VARIABLES:
            continue
        for choose in (_larger, _smaller, _multiples):
            sizes = [choose(each[0].size) for each in variables]
            corners = list(product(*(each[:2] for each in sizes)))
            yield Trial(variables, corners, tuple(each[2] for each in sizes))
    if all(len(variables) > _MOST_VARIABLES for variables in tried):
        raise ValueError(f"export(): at most {_MOST_VARIABLES} sizes can be dynamic")


# The third size is far from the other two, so that a size which is rounded shows.


def _larger(size: int) -> Sizes:
    least = max(size, _SMALLEST)
    return least, least + 1, 2 * least + 3


def _smaller(size: int) -> Sizes:
    third = max(size // 2 - 1, _SMALLEST)
    return (size - 1, size - 2, third) if third < size - 2 else _larger(size)


def _multiples(size: int) -> Sizes:
    least = size if size >= _SMALLEST else size * _SMALLEST
    return least, 2 * least, 3 * least
