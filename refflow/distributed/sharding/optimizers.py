"""The built-in optimizers on global parameters."""

from __future__ import annotations

from typing import Any

from refflow.core.tensor import Tensor
from refflow.distributed.sharding.handlers import handles
from refflow.distributed.sharding.spec import PARTIAL_SUM
from refflow.distributed.sharding.tensor import GlobalTensor
from refflow.optim.optimizer import Group, copy_state_for
from refflow.optim.stepping import Elementwise
from refflow.sbp import broadcast


@handles(Elementwise._step_in_batches)
def _step(optimizer: Elementwise, group: Group) -> None:
    """An elementwise update needs no communication, so each rank steps its local shards."""
    stepped = [x for x in group["params"] if isinstance(x, GlobalTensor) and x._grad is not None]
    for parameter in stepped:
        if PARTIAL_SUM in parameter._spec.nd_sbp:
            raise RuntimeError(
                "cannot optimize a partial_sum; make the parameter split or broadcast"
            )
        parameter._refresh()
    optimizer._step_in_batches(group)
    for parameter in stepped:
        parameter._write_back()


@handles(copy_state_for)
def _copy_state_for(parameter: Tensor, name: Any, value: Tensor) -> Tensor:
    """Loaded state is split as its parameter is if it has the same shape, and else broadcast."""
    if isinstance(parameter, GlobalTensor) and isinstance(value, GlobalTensor):
        sbp = parameter.sbp if value.shape == parameter.shape else [broadcast] * len(parameter.sbp)
        value = value.to_global(parameter.placement, sbp)
    elif value.ndim:
        raise RuntimeError(
            f"the saved {name} and its parameter must be both global or both local. For a global "
            "model, load the state with refflow.load(..., global_src_rank=0)"
        )
    elif isinstance(value, GlobalTensor):
        value = value._full_tensor()
    return copy_state_for(parameter, name, value)
