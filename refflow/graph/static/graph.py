"""`nn.Graph`, which is OneFlow's way to compile a step of inference or of training."""

from __future__ import annotations

import os
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from refflow.amp import GradScaler
from refflow.autograd.engine import scaling_losses
from refflow.core.dispatch.backend import current_backend
from refflow.core.state import current_thread, process, thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import current_gpu
from refflow.core.trees import TreeSpec, tree_flatten, tree_map, tree_unflatten, walk_leaves
from refflow.graph.errors import EagerWarning
from refflow.graph.lazy.function import Compiled
from refflow.graph.static.config import GraphConfig
from refflow.graph.static.replay import ModuleState, Trace, form_of
from refflow.nn.modules.module import Module
from refflow.nn.utils import clip_grad_norm_
from refflow.ops.creation.from_data import tensor
from refflow.ops.shape.joining import cat, stack
from refflow.optim.lr_scheduler import LRScheduler
from refflow.optim.optimizer import Optimizer
from refflow.transforms import autocast

MAX_TRACES = 8  # A graph keeps this many traces, for other strides of inputs or other modes.
MAX_UNSETTLED_TRACES = 3  # A lazy module changes its own state only in the first of them.
_PRIVATE = "_modes", "_traces", "_inputs"


class Graph:
    """A static graph. Assign modules in a subclass's `__init__`, and compute in its `build`.

    `build` runs only while it is traced. The first call fixes the inputs' shapes and dtypes, and
    each module's train or eval mode. With an optimizer, `build` calls `backward()`, and each call
    ends with a step.
    """

    def __init__(self) -> None:
        self.config = GraphConfig()
        self._optimizers: list[Optimizer] = []
        self._schedulers: list[LRScheduler] = []
        self._scaler: GradScaler | None = None
        self._inputs: Any = None  # The first call's structure, shapes and dtypes.
        self._modes: dict[Module, bool] = {}
        self._prints = False
        self._traces: list[tuple[Any, Trace]] = []  # Each with the settings that it assumes.
        self._unsettled_traces = 0
        self._is_static = True
        # This runs the calls if the graph cannot be static.
        self._compiled = Compiled(self._compute, name=type(self).__name__)

    def build(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"the graph {type(self).__name__} does not define build")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            raise AttributeError(f"a graph cannot hold the tensor {name}; put it in a module")
        if isinstance(value, Optimizer):
            raise AttributeError(f"a graph cannot hold the optimizer {name}; call add_optimizer")
        if name not in _PRIVATE and any(_modules_in(value, "")):
            self._check_is_new(f"assigning the module {name}")
        super().__setattr__(name, value)

    def add_optimizer(
        self, optim: Optimizer, *, lr_sch: LRScheduler | None = None, is_sparse: bool = False
    ) -> None:
        """Makes each call step the optimizer, after clipping groups with `clip_grad_max_norm`."""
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
            raise TypeError(f"set_grad_scaler(): {type(grad_scaler).__name__} is not a GradScaler")
        self._scaler = grad_scaler if grad_scaler and grad_scaler.is_enabled() else None

    def debug(
        self, v_level: int = -1, *, ranks: int | list[int] | None = None, **more: Any
    ) -> None:
        """Prints the graph once it is ready if `v_level >= 0`, on `ranks` or else on rank 0."""
        chosen = [ranks or 0] if isinstance(ranks, int | None) else ranks
        self._prints = v_level >= 0 and int(os.environ.get("RANK", 0)) in chosen

    @property
    def training(self) -> bool:
        return bool(self._optimizers)

    @property
    def is_compiled(self) -> bool:
        return self._inputs is not None

    def __repr__(self) -> str:
        return "\n".join([f"graph {type(self).__name__}", *map(str, self._graphs())])

    def _graphs(self) -> list[object]:
        return [*(trace.program.graph for _, trace in self._traces), *self._compiled.graphs]

    def _check_is_new(self, action: str) -> None:
        if "_compiled" not in vars(self):
            raise AttributeError(f"call super().__init__() before {action}")
        if self.is_compiled:
            raise RuntimeError(f"{action} is possible only before the graph's first call")

    # State

    def _modules(self) -> dict[str, Module]:
        public = {name: each for name, each in vars(self).items() if name not in _PRIVATE}
        return dict(_modules_in(public, ""))

    def _holders(self) -> dict[str, Any]:
        holders: dict[str, Any] = self._modules()
        holders |= {f"optimizer.{at}": each for at, each in enumerate(self._optimizers)}
        holders |= {f"lr_scheduler.{at}": each for at, each in enumerate(self._schedulers)}
        return holders | ({"grad_scaler.0": self._scaler} if self._scaler else {})

    def state_dict(self, destination: dict[str, Any] | None = None) -> dict[str, Any]:
        """Returns the state of each module, optimizer, scheduler and scaler under its name."""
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
        structure = None  # It stands for plain positional tensors, which is the usual case.
        leaves: Sequence[Any] = args
        if kwargs or not all([isinstance(x, Tensor) for x in args]):
            leaves, structure = tree_flatten((args, dict(sorted(kwargs.items()))))
        is_first = self._check_inputs(leaves, structure)
        optimizers = self._optimizers
        scaler = self._scaler if optimizers else None
        scale = scaler.scale(tensor(1.0, dtype=dtypes.float32, device="cpu")) if scaler else None
        parameters = self._trained_parameters()
        for parameter in parameters:  # Another graph's backward pass may have reached them.
            parameter._grad = None
        try:
            result = self._run(structure, [scale, *leaves], parameters)
        except BaseException:
            if is_first:
                self._inputs, self._traces = None, []
            raise
        if optimizers:
            _update(optimizers, scaler)
            for parameter in parameters:
                parameter._grad = None
            for scheduler in self._schedulers:
                scheduler.step()
        if self._prints and self._graphs():
            self._prints = False
            print(self)
        return result

    def _trained_parameters(self) -> list[Tensor]:
        groups = [group for each in self._optimizers for group in each.param_groups]
        return [parameter for group in groups for parameter in group["params"]]

    def _check_inputs(self, leaves: Sequence[Any], structure: TreeSpec | None) -> bool:
        """Raises unless the inputs are like the first call's. Returns whether this is that call."""
        forms = [(tuple(x.shape), x.dtype) if hasattr(x, "dtype") else x for x in leaves]
        if vars(self).get("_inputs") is None:
            self._check_is_new("calling the graph")
            self._inputs = forms, structure
            self._modes = {x: x.training for top in self._modules().values() for x in top.modules()}
            return True
        if self._inputs != (forms, structure):
            raise RuntimeError(
                f"{type(self).__name__} was built for inputs like {self._inputs[0]}, and cannot "
                f"take {forms}; make another graph, or use refflow.compile"
            )
        return False

    def _run(self, structure: TreeSpec | None, leaves: list[Any], parameters: list[Tensor]) -> Any:
        """Replays a trace that still holds, or else makes a new one."""
        state, config = current_thread(), self.config
        arguments = [x for x in leaves if isinstance(x, Tensor)]
        is_observed = state.queue is not None or state.primitive_modes or state.packers
        if is_observed or not self._is_static:
            return self._compiled(structure, *leaves)
        settings = (
            *(current_backend(), current_gpu(), process.determinism, process.default_dtype),
            *(process.tf32, state.autocast, config.amp_dtype, config.accumulation_steps),
            [*map(id, parameters)],
        )
        for assumed, trace in self._traces:
            if assumed == settings and trace.state.is_current():
                tensors = arguments + trace.state.tensors
                if form_of(tensors) == trace.form:
                    return trace.replay(tensors)

        modules = ModuleState(self._modules().values(), parameters)
        if any(x.is_global for x in (*arguments, *modules.tensors)):
            self._is_static = False  # Each op decides in Python how to move their shards.
            return self._compiled(structure, *leaves)
        trace = Trace(partial(self._compute, structure), leaves, modules, parameters)
        returned, trace.returned = trace.returned, None
        self._unsettled_traces = self._unsettled_traces + 1 if trace.has_changed_state else 0
        if trace.obstacle:
            self._give_up(trace.obstacle)
        elif self._unsettled_traces >= MAX_UNSETTLED_TRACES:
            self._give_up("replaces a tensor of a module in each call")
        elif not trace.has_changed_state:
            current = [each for each in self._traces if each[1].state.is_current()]
            self._traces = [(settings, trace), *current][:MAX_TRACES]
        return returned

    def _give_up(self, reason: str) -> None:
        self._is_static, self._traces = False, []
        warnings.warn(
            f"{type(self).__name__}.build will run in every call, because it {reason}",
            EagerWarning,
            stacklevel=4,
        )

    def _compute(self, structure: TreeSpec | None, scale: Tensor | None, *leaves: Any) -> Any:
        """Runs `build` in the modes of the first call, and returns its results without history."""
        inputs: Any = (leaves, {}) if structure is None else structure.unflatten(leaves)
        parts = self.config.accumulation_steps if self.training else 1
        if parts > 1:
            one = tensor(1.0, dtype=dtypes.float64, device="cpu")
            scale = (one if scale is None else scale) / parts
        dtype = self.config.amp_dtype
        casts = (("cpu", dtype), ("cuda", dtype)) if dtype else thread.autocast
        switched = [module for module, mode in self._modes.items() if module.training != mode]
        others = {x for module in self._modes for x in module.parameters(recurse=False)}
        untrained = {x: x._grad for x in others.difference(self._trained_parameters())}
        results, was_recording = [], thread.grad_enabled
        try:
            thread.grad_enabled = self.training
            for module in switched:
                module.training = not module.training
            for parameter in untrained:
                parameter._grad = None
            for args, kwargs in _split_batch(inputs, parts):
                with scaling_losses(scale), autocast.using(casts):
                    returned = self.build(*args, **kwargs)
                results.append(tree_map(_detached, returned))
        finally:
            thread.grad_enabled = was_recording
            for module in switched:
                module.training = not module.training
            for parameter, grad in untrained.items():
                parameter._grad = grad
        return tree_map(_joined, *results) if parts > 1 else results[0]


def _detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def _modules_in(value: Any, name: str) -> Iterator[tuple[str, Module]]:
    """Finds the modules in a value. Those in lists and dicts get names such as "heads.0"."""
    for path, leaf in walk_leaves(value, lambda each: isinstance(each, Module)):
        if isinstance(leaf, Module):
            yield ".".join(map(str, (name, *path) if name else path)), leaf


def _split_batch(inputs: Any, parts: int) -> list[Any]:
    """Splits each tensor that has a dim 0 along it."""
    if parts == 1:
        return [inputs]
    leaves, structure = tree_flatten(inputs)
    batches = {at: x for at, x in enumerate(leaves) if isinstance(x, Tensor) and x.ndim}
    if uneven := [len(x) for x in batches.values() if len(x) % parts or not len(x)]:
        raise RuntimeError(f"gradient accumulation cannot split {uneven[0]} into {parts} parts")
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
    if scaler:
        scaler.update()
