"""Data parallelism: each rank has a copy of the model, and the gradients are averaged."""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from refflow.autograd import no_grad
from refflow.core.dispatch.queues import note_side_effect
from refflow.core.state import is_grad_enabled
from refflow.core.tensor import Tensor, devices
from refflow.core.trees import replace_tensors, tensors_in, walk_leaves
from refflow.distributed.buckets import GradBucket, Reducer
from refflow.distributed.groups import Group, ProcessGroup, require_group, world
from refflow.distributed.objects import all_gather_objects
from refflow.distributed.transfers import Transfer, transfer
from refflow.distributed.work import Future
from refflow.nn.modules.module import Module
from refflow.nn.parameter import is_lazy
from refflow.ops.shape.joining import cat

_MIB = 1 << 20
_DEFAULT_BUCKETS = (1, 25)  # In MiB. The first is small, so that it is sent early.
_BROADCAST_BYTES = 64 * _MIB  # Tensors are broadcast in batches of about this size.


class DistributedDataParallel(Module):
    """Wraps a module so that `backward` averages its gradients over all ranks.

    All ranks start from the parameters and buffers of rank 0, and the buffers are broadcast again
    before each forward pass in training. If a rank does not use a parameter, its gradient there
    counts as zero, with or without `find_unused_parameters`. If no rank uses it, its `.grad` is
    left unchanged.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[devices.Device] | None = None,
        output_device: devices.Device | None = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: Group = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: object = None,
        param_to_hook_all_reduce: object = None,
        mixed_precision: None = None,
        device_mesh: None = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
    ) -> None:
        super().__init__()
        if mixed_precision is not None or device_mesh is not None:
            raise NotImplementedError(
                "DistributedDataParallel(): use autocast for mixed_precision, and process_group "
                "for device_mesh"
            )
        if not isinstance(module, Module):
            raise TypeError(f"DistributedDataParallel(): {type(module).__name__} is not a module")
        if device_ids is not None and len(device_ids) > 1:
            raise ValueError(
                f"DistributedDataParallel(): device_ids must have one entry, not {device_ids}"
            )
        self.module, self.process_group, self.dim = module, require_group(process_group), dim
        self.device_ids, self.output_device = device_ids, output_device
        self.find_unused_parameters, self.static_graph = find_unused_parameters, static_graph
        self.gradient_as_bucket_view = gradient_as_bucket_view
        options = forward_sync_buffers, broadcast_buffers, True
        self.broadcast_buffers = next(option for option in options if option is not None)
        sizes = _DEFAULT_BUCKETS if bucket_cap_mb is None else [bucket_cap_mb]
        self._bucket_bytes = [size * _MIB for size in bucket_cap_mb_list or sizes]
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        self.require_backward_grad_sync = self.require_forward_param_sync = True

        state = self._not_ignored(module.named_parameters())
        _check_usable(state)
        if broadcast_buffers is not False or forward_sync_buffers is not None:
            state |= self._not_ignored(module.named_buffers())
        if init_sync:
            verify_same_state("DistributedDataParallel", self.process_group, state)
            _broadcast(state.values(), self.process_group)
        self._register_hooks()

    def _not_ignored(self, named: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
        return {name: x for name, x in named if name not in self.parameters_to_ignore}

    def _register_hooks(self) -> None:
        parameters = self._not_ignored(self.module.named_parameters())
        trained = {name: x for name, x in parameters.items() if x.requires_grad}
        sparse: set[Tensor] = {
            x
            for each in self.module.modules()
            if getattr(each, "sparse", False) is True
            for x in each.parameters(recurse=False)
        }
        options = self._bucket_bytes, self.gradient_as_bucket_view, self.static_graph
        self.reducer = Reducer(trained, sparse, self.process_group.secondary, *options)
        reducer = weakref.proxy(self.reducer)  # The parameters may outlive the wrapper.
        for each in trained.values():
            handle = each.register_post_accumulate_grad_hook(lambda x: reducer.arrive(x))
            weakref.finalize(self.reducer, handle.remove)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        note_side_effect("runs DistributedDataParallel")
        if self.broadcast_buffers and self.require_forward_param_sync:
            _broadcast(self._not_ignored(self.module.named_buffers()).values(), self.process_group)
        first = next(iter(self.reducer.names))
        if self.device_ids and first.is_cuda:
            tensors = tensors_in([inputs, kwargs])
            moved = (x.to(self.device_ids[0]) for x in tensors)
            inputs, kwargs = replace_tensors([inputs, kwargs], moved)
        output = self.module(*inputs, **kwargs)
        self.require_forward_param_sync = is_grad_enabled() and self.require_backward_grad_sync
        if self.require_forward_param_sync:
            self.reducer.arm()
            begin = self.reducer.begin
            for each in _tensors_in(output):
                if each.grad_fn is not None:
                    each.register_hook(lambda grad: begin())
        elif is_grad_enabled():
            self.reducer.is_armed = False
        return output

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Turns off averaging, so that gradients accumulate on each rank.

        The first forward and backward pass after the block averages everything that has
        accumulated.
        """
        outer, self.require_backward_grad_sync = self.require_backward_grad_sync, False
        try:
            yield
        finally:
            self.require_backward_grad_sync = outer

    def register_comm_hook(self, state: Any, hook: Callable[[Any, GradBucket], Future]) -> None:
        """Replaces the averaging with `hook(state, bucket)`, which must return a `Future`."""
        if not callable(hook):
            raise TypeError(f"register_comm_hook(): the hook must be callable, not {hook!r}")
        if self.reducer.hook:
            raise RuntimeError("register_comm_hook(): a hook is already registered")
        self.reducer.hook = lambda bucket: hook(state, bucket)

    def _set_static_graph(self) -> None:
        self.static_graph = self.reducer.is_static = True

    @staticmethod
    def _set_params_and_buffers_to_ignore_for_model(module: Module, names: Iterable[str]) -> None:
        vars(module)["_ddp_params_and_buffers_to_ignore"] = list(names)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "reducer"}
        return state | ({"process_group": None} if self.process_group is world() else {})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.process_group = require_group(self.process_group)
        self._register_hooks()


def _check_usable(parameters: Mapping[str, Tensor]) -> None:
    for name, each in parameters.items():
        if is_lazy(each):
            raise RuntimeError(f"{name} has no shape yet; run the module once before wrapping it")
        if each.is_global:
            raise RuntimeError(f"{name} is a global tensor, which needs no DistributedDataParallel")
    if not any(each.requires_grad for each in parameters.values()):
        raise RuntimeError("DistributedDataParallel(): no parameter of the module requires grad")


def verify_same_state(name: str, group: ProcessGroup, state: Mapping[str, Tensor]) -> None:
    """Raises on every rank unless all have tensors of the same shapes and dtypes."""
    own = [
        (key, f"{x.dtype.name} of shape {tuple(x.shape)}" + " with grad" * x.requires_grad)
        for key, x in state.items()
    ]
    first, *others = all_gather_objects(name, group, own)
    for rank, theirs in zip(group.ranks[1:], others, strict=True):
        for a, b in itertools.zip_longest(first, theirs, fillvalue=("nothing more", "")):
            if a[1] != b[1]:
                raise RuntimeError(
                    f"{name}(): the ranks have different models. Rank {group.ranks[0]} has "
                    f"{', '.join(filter(None, a))}, where rank {rank} has "
                    f"{', '.join(filter(None, b))}"
                )


@no_grad()
def _broadcast(tensors: Iterable[Tensor], group: ProcessGroup) -> None:
    """Broadcasts tensors from the first rank, several in each transfer.

    It writes through `.data`, so that autograd does not treat a buffer as overwritten.
    `spectral_norm` and batch norm save their buffers in the forward pass.
    """
    batches: defaultdict[Any, list[Tensor]] = defaultdict(list)
    total = 0
    for x in tensors if group.size() > 1 else ():
        total += x.nbytes
        batches[x.dtype, x.device, total // _BROADCAST_BYTES].append(x.data)
    for batch in batches.values():
        if group.rank() == 0:
            transfer("broadcast", Transfer("Bcast"), group, [cat([x.reshape(-1) for x in batch])])
            continue
        sizes = [x.numel() for x in batch]
        joined = batch[0].new_empty(sum(sizes))
        transfer("broadcast", Transfer("Bcast"), group, [], [joined])
        for x, part in zip(batch, joined.split(sizes), strict=True):
            x.copy_(part.view(x.shape))


def _tensors_in(value: Any) -> Iterator[Tensor]:
    for _, leaf in walk_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(leaf):
            yield from _tensors_in([getattr(leaf, each.name) for each in dataclasses.fields(leaf)])
