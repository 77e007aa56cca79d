"""Selective checkpointing, which keeps the results of chosen ops instead of recomputing them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple

from refflow.autograd.grad_mode import no_grad
from refflow.core.dispatch.function_modes import TorchFunctionMode
from refflow.core.dispatch.primitive_modes import Launch, kernel_mode
from refflow.core.tensor import Tensor


class CheckpointPolicy(Enum):
    MUST_SAVE = 0
    PREFER_SAVE = 1
    MUST_RECOMPUTE = 2
    PREFER_RECOMPUTE = 3


class SelectiveCheckpointContext(NamedTuple):
    is_recompute: bool


_SAVING = (CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE, True)
Kept = deque[tuple[Launch, list[Tensor]]]


class _Selecting(TorchFunctionMode):
    """Asks the policy about each op. The kernels of a chosen op run once, and are then replayed."""

    def __init__(self, policy: Callable[..., Any], kept: Kept, is_recompute: bool) -> None:
        self.policy, self.kept = policy, kept
        self.context = SelectiveCheckpointContext(is_recompute)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.policy(self.context, func, *args, **kwargs) not in _SAVING:
            return func(*args, **kwargs)
        with kernel_mode(self._launch):
            return func(*args, **kwargs)

    def _launch(self, launch: Launch, tensors: Sequence[Tensor]) -> None:
        call = launch.call
        results = [x.data for x in tensors[: len(call.results)]]
        if call.primitive.effect or call.primitive.mutates:  # A draw must advance its generator.
            launch.run(tensors)
        elif not self.context.is_recompute:
            launch.run(tensors)
            self.kept.append((launch, [x.clone() for x in results]))
        elif not self.kept:  # An earlier backward pass has used the results up.
            launch.run(tensors)
        else:
            first, values = self.kept.popleft()
            if first.call.primitive is not call.primitive or first.call.results != call.results:
                raise RuntimeError(
                    f"the checkpointed function ran {first.call.primitive.name} at first, but "
                    f"{call.primitive.name} or another shape when it was recomputed"
                )
            with no_grad():
                for result, value in zip(results, values, strict=True):
                    result.copy_(value)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self.context.is_recompute:
            self.kept.clear()


def create_selective_checkpoint_contexts(
    policy_fn_or_list: Callable[..., Any] | list[Any], allow_cache_entry_mutation: bool = False
) -> tuple[TorchFunctionMode, TorchFunctionMode]:
    """Returns the pair that `checkpoint`'s `context_fn` must return to keep some ops' results.

    Give a list of ops, such as `[refflow.matmul, F.linear]`, or a function
    `policy(context, op, *args, **kwargs)` that returns a `CheckpointPolicy`. The results are kept
    as copies, so the function may always overwrite them.
    """
    policy = policy_fn_or_list
    if isinstance(policy, list):
        if not all(hasattr(each, "op") for each in policy):
            raise ValueError(f"the list must hold ops, such as refflow.matmul, not {policy}")
        chosen = {each.op for each in policy}
        policy = lambda context, func, *args, **kwargs: getattr(func, "op", None) in chosen  # noqa: E731
    elif not callable(policy):
        raise TypeError(f"the policy must be a function or a list, not {type(policy).__name__}")
    kept: Kept = deque()
    return _Selecting(policy, kept, False), _Selecting(policy, kept, True)
