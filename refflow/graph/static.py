"""`nn.Graph`: OneFlow's way to compile a step of inference or of training."""

from __future__ import annotations

import os
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from refflow.amp import GradScaler
from refflow.autograd import set_grad_enabled
from refflow.autograd.engine import scaling_losses
from refflow.core.state import thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.trees import tree_flatten, tree_map, tree_unflatten, walk_leaves
from refflow.graph.compiled import Compiled
from refflow.graph.settings import GraphConfig
from refflow.nn.modules.module import Module
from refflow.nn.utils import clip_grad_norm_
from refflow.ops.creation.from_data import tensor
from refflow.ops.shape.joining import cat, stack
from refflow.optim.lr_scheduler import LRScheduler
from refflow.optim.optimizer import Optimizer
from refflow.transforms import autocast


class Graph:
    """Subclass it: assign modules in `__init__`, and say in `build` what a call computes.

    The first call fixes the inputs' shapes and dtypes, and each module's train or eval mode. With
    an optimizer, `build` calls `backward()`, and each call ends with a step.
    """

    def __init__(self) -> None:
        self.config = GraphConfig()
        self._optimizers: list[Optimizer] = []
        self._schedulers: list[LRScheduler] = []
        self._scaler: GradScaler | None = None
        self._inputs: Any = None  # as the first call had them
        self._modes: list[tuple[Module, bool]] = []
        self._prints = False
        self._compiled = Compiled(self._step, name=type(self).__name__)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"the graph {type(self).__name__} does not define build")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            raise AttributeError(f"a graph cannot hold the tensor {name}; put it in a module")
        if isinstance(value, Optimizer):
            raise AttributeError(f"a graph cannot hold the optimizer {name}; call add_optimizer")
        if name != "_modes" and any(_modules_in(value, "")):
            self._check_is_new(f"assigning the module {name}")
        super().__setattr__(name, value)

    def add_optimizer(
        self, optim: Optimizer, *, lr_sch: LRScheduler | None = None, is_sparse: bool = False
    ) -> None:
        """A group with `clip_grad_max_norm` is clipped. Sparse gradients need no `is_sparse`."""
        self._check_is_new("add_optimizer()")
        if not isinstance(optim, Optimizer):
            raise TypeError(f"add_optimizer(): expected an optimizer, not {type(optim).__name__}")
        if lr_sch is not None and lr_sch.optimizer is not optim:
            raise ValueError("add_optimizer(): lr_sch belongs to another optimizer")
        self._optimizers.append(optim)
        self._schedulers += [lr_sch] if lr_sch else []

    def set_grad_scaler(self, grad_scaler: GradScaler | None = None) -> None:
        self._check_is_new("set_grad_scaler()")
        if not isinstance(grad_scaler, GradScaler | None):
            raise TypeError(f"set_grad_scaler(): {type(grad_scaler).__name__} is no GradScaler")
        self._scaler = grad_scaler if grad_scaler and grad_scaler.is_enabled() else None

    def debug(
        self, v_level: int = -1, *, ranks: int | list[int] | None = None, **more: Any
    ) -> None:
        """From level 0 on, prints the graph when it is ready: on rank 0, or on `ranks`."""
        chosen = [ranks or 0] if isinstance(ranks, int | None) else ranks
        self._prints = v_level >= 0 and int(os.environ.get("RANK", 0)) in chosen

    @property
    def training(self) -> bool:
        return bool(self._optimizers)

    @property
    def is_compiled(self) -> bool:
        return self._inputs is not None

    def __repr__(self) -> str:
        return "\n".join([f"graph {type(self).__name__}", *map(str, self._compiled.graphs)])

    def _check_is_new(self, action: str) -> None:
        if "_compiled" not in vars(self):
            raise AttributeError(f"call super().__init__() before {action}")
        if self.is_compiled:
            raise RuntimeError(f"{action} is possible only before the graph's first call")

    # State

    def _modules(self) -> dict[str, Module]:
        public = {name: each for name, each in vars(self).items() if name != "_modes"}
        return dict(_modules_in(public, ""))

    def _holders(self) -> dict[str, Any]:
        holders: dict[str, Any] = self._modules()
        holders |= {f"optimizer.{at}": each for at, each in enumerate(self._optimizers)}
        holders |= {f"lr_scheduler.{at}": each for at, each in enumerate(self._schedulers)}
        return holders | ({"grad_scaler.0": self._scaler} if self._scaler else {})

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """Each module's own under its name, and those of the optimizers, schedulers and scaler."""
        state = OrderedDict() if destination is None else destination
        state.update((name, each.state_dict()) for name, each in self._holders().items())
        return state

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> None:
        self._check_is_new("load_state_dict()")
        holders = self._holders()
        missing, unexpected = holders.keys() - state_dict.keys(), state_dict.keys() - holders.keys()
        if strict and (missing or unexpected):
            raise RuntimeError(
                f"load_state_dict(): missing {sorted(missing)}, unexpected {sorted(unexpected)}"
            )
        for name, each in holders.items():
            if name in state_dict:
                each.load_state_dict(state_dict[name], *[strict] * isinstance(each, Module))

    # A call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_first = "_compiled" in vars(self) and not self.is_compiled
        self._check_inputs(args, kwargs)
        optimizers, scaler = tuple(self._optimizers), self._scaler if self.training else None
        scale = scaler.scale(tensor(1.0, dtype=dtypes.float32, device="cpu")) if scaler else None
        for optimizer in optimizers:  # another graph's backward pass may have reached them
            optimizer.zero_grad()
        settings = self.config.parts if optimizers else 1, self.config.amp_dtype
        try:
            with self._as_at_first(), set_grad_enabled(self.training):
                result = self._compiled(optimizers, scale, *settings, args, kwargs)
        except BaseException:
            self._inputs = None if is_first else self._inputs
            raise
        if scaler:  # whether to step depends on the gradients' values
            _update(optimizers, scaler)
        for scheduler in self._schedulers:
            scheduler.step()
        if self._prints and self._compiled.graphs:
            self._prints = False
            print(self)
        return result

    def _check_inputs(self, args: Any, kwargs: Any) -> None:
        leaves, structure = tree_flatten((args, dict(sorted(kwargs.items()))))
        forms = [(tuple(x.shape), x.dtype) if hasattr(x, "dtype") else x for x in leaves]
        if "_compiled" not in vars(self) or self._inputs is None:
            self._check_is_new("calling the graph")
            self._inputs = forms, structure
            self._modes = [
                (x, x.training) for top in self._modules().values() for x in top.modules()
            ]
        elif self._inputs != (forms, structure):
            raise RuntimeError(
                f"{type(self).__name__} was built for inputs like {self._inputs[0]}, and cannot "
                f"take {forms}; make another graph, or use refflow.compile"
            )

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        changed = [module for module, mode in self._modes if module.training != mode]
        for module in changed:
            module.training = not module.training
        try:
            yield
        finally:
            for module in changed:
                module.training = not module.training

    def _step(
        self,
        optimizers: Sequence[Optimizer],
        scale: Tensor | None,
        parts: int,
        dtype: dtypes.dtype | None,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """What is captured. All that it depends on is an argument, so that the capture finds it."""
        weight = scale
        if parts > 1:
            weight = (
                tensor(1.0, dtype=dtypes.float64, device="cpu") if scale is None else scale
            ) / parts
        results = []
        for some_args, some_kwargs in _cut((args, kwargs), parts):
            casts = (("cpu", dtype), ("cuda", dtype)) if dtype else thread.autocast
            with scaling_losses(weight), autocast.using(casts):
                returned = self.build(*some_args, **some_kwargs)
            results.append(tree_map(lambda x: x.detach() if isinstance(x, Tensor) else x, returned))
        if scale is None:
            _update(optimizers, None)
        return tree_map(_joined, *results) if parts > 1 else results[0]


def _modules_in(value: Any, name: str) -> Iterator[tuple[str, Module]]:
    """Also those in lists and dicts, with names such as "heads.0"."""
    for path, leaf in walk_leaves(value, lambda each: isinstance(each, Module)):
        if isinstance(leaf, Module):
            yield ".".join(map(str, (name, *path) if name else path)), leaf


def _cut(inputs: Any, parts: int) -> list[Any]:
    """Along dim 0 of each tensor that has one."""
    if parts == 1:
        return [inputs]
    leaves, structure = tree_flatten(inputs)
    batches = {at: x for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.ndim}
    if uneven := [len(x) for x in batches.values() if len(x) % parts or not len(x)]:
        raise RuntimeError(f"gradient accumulation cannot cut a batch of {uneven[0]} into {parts}")
    columns = [x.chunk(parts) if at in batches else [x] * parts for at, x in enumerate(leaves)]
    return [tree_unflatten([each[part] for each in columns], structure) for part in range(parts)]


def _joined(*pieces: Any) -> Any:
    if not isinstance(pieces[0], Tensor):
        return pieces[0]
    return cat(pieces) if pieces[0].ndim else stack(pieces)


def _update(optimizers: Sequence[Optimizer], scaler: GradScaler | None) -> None:
    for optimizer in optimizers:
        if scaler:
            scaler.unscale_(optimizer)
        for group in optimizer.param_groups:
            if (limit := group.get("clip_grad_max_norm")) is not None:
                clip_grad_norm_(group["params"], limit, group.get("clip_grad_norm_type", 2.0))
    for optimizer in optimizers:
        if scaler:
            scaler.step(optimizer)
        else:
            optimizer.step()
    for optimizer in optimizers:
        optimizer.zero_grad()
    if scaler:
        scaler.update()
