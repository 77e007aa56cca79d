"""Counts the floating-point operations of matrix products, convolutions and attention."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, Self

from refflow.autograd.engine import running_node
from refflow.core.autograd.nodes import tick
from refflow.core.dispatch.primitive import Primitive
from refflow.core.dispatch.primitive_modes import Launch, kernel_mode
from refflow.core.tensor import Tensor
from refflow.core.tensor.metadata import Shape
from refflow.nn.modules import global_hooks
from refflow.nn.modules.module import Module
from refflow.ops.linalg.matmul import _matmul, _vector_product
from refflow.ops.nn import attention, convolution, linear

__all__ = ["FlopCounterMode"]

_GLOBAL = "Global"

# Each formula takes the shapes of a primitive's results and then of its operands, and returns the
# number of multiplications. Each of those comes with one addition.
_PRODUCTS: dict[Primitive, Callable[..., int]] = {
    _matmul: lambda y, a, b: prod(y) * a[-1],
    _vector_product: lambda y, a, b: prod(y) * a[-1],
    linear._linear: lambda y, x, *_: prod(y) * x[-1],
    convolution._convolution: lambda y, x, weight, *_: prod(y) * prod(weight[1:]),
    convolution._convolution_input: lambda x, y, weight: prod(y) * prod(weight[1:]),
    convolution._convolution_weight: lambda weight, x, y: prod(y) * prod(weight[1:]),
    attention._attention: lambda y, q, k, v, *_: _scores(y, k) * (q[-1] + v[-1]),
    attention._attention_backward: lambda _q, _k, _v, y, q, k, v, *_: (
        _scores(y, k) * (3 * q[-1] + 2 * v[-1])
    ),
}


def _scores(result: Shape, key: Shape) -> int:
    return prod(result[:-1]) * key[-2]


class FlopCounterMode:
    """Counts FLOPs inside a `with` block, by module and by primitive, forward and backward.

    With `display`, the block ends by printing a table of the modules down to `depth`.
    """

    def __init__(self, mods: Any = None, depth: int = 2, display: bool = True) -> None:
        self.depth, self.display = depth, display
        self.flop_counts: dict[str, Counter[str]] = defaultdict(Counter)
        self._names: dict[Module, str] = {}
        self._open: list[tuple[str, int]] = []
        self._spans: list[tuple[str, int, int]] = []  # The autograd nodes that each call created.
        self._watch = ExitStack()

    def __enter__(self) -> Self:
        self.flop_counts.clear()
        enter = self._watch.enter_context
        enter(global_hooks.register_module_forward_pre_hook(self._enter_module))
        enter(global_hooks.register_module_forward_hook(self._leave_module, always_call=True))
        enter(kernel_mode(self._count))
        return self

    def __exit__(self, *error: object) -> None:
        self._watch.close()
        self._names, self._spans = {}, []
        if self.display:
            print(self.get_table())

    def _enter_module(self, module: Module, args: Any) -> None:
        if module not in self._names:
            for name, each in module.named_modules(prefix=type(module).__name__):
                self._names.setdefault(each, name)
        self._open.append((self._names[module], tick()))

    def _leave_module(self, module: Module, args: Any, result: Any) -> None:
        if self._open:
            self._spans.append((*self._open.pop(), tick()))

    def _count(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        launch.run(tensors)
        if (formula := _PRODUCTS.get(launch.call.primitive)) is None:
            return
        names = [_GLOBAL, *[name for name, _ in self._open]]
        if (node := running_node()) is not None:
            names += [name for name, start, end in self._spans if start < node.order < end]
        flops = 2 * formula(*[meta.shape for meta in launch.call.metas])
        for name in set(names):
            self.flop_counts[name][launch.call.primitive.name] += flops

    def get_total_flops(self) -> int:
        return self.flop_counts.get(_GLOBAL, Counter()).total()

    def get_flop_counts(self) -> dict[str, dict[str, int]]:
        """Returns the count of each primitive, for each module and for "Global"."""
        return {name: dict(counts) for name, counts in self.flop_counts.items()}

    def get_table(self, depth: int | None = None) -> str:
        rows: list[tuple[str, int]] = []
        for name in sorted(self.flop_counts, key=lambda name: (name != _GLOBAL, name)):
            level, counts = 0 if name == _GLOBAL else name.count(".") + 1, self.flop_counts[name]
            if level <= (self.depth if depth is None else depth):
                rows.append((" " * level + name, counts.total()))
                rows += [(f"{' ' * level} - {op}", count) for op, count in counts.items()]
        width, total = max([6] + [len(name) for name, _ in rows]), self.get_total_flops() or 1
        lines = [f"{name:{width}}  {count:>19,}  {count / total:>7.2%}" for name, count in rows]
        return "\n".join([f"{'Module':{width}}  {'FLOP':>19}  % Total", *lines])
