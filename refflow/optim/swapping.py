"""Temporarily swaps other parameters and another state into an optimizer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from refflow.core.tensor import Tensor
from refflow.optim.optimizer import Optimizer


@contextmanager
def swap_in_optimizer_params_and_state(
    optimizer: Optimizer,
    swapin_parameters: Mapping[str, Tensor],
    swapin_optim_state: Mapping[str, Any],
) -> Iterator[None]:
    """Within the block, `optimizer` steps these parameters, from this `state_dict()`.

    The parameters come in the order of the optimizer's own. The state's tensors are shared, not
    copied, so a step changes them.
    """
    if not optimizer.state:
        raise RuntimeError("the optimizer has no state to swap out; take a step first")
    own_state, own_groups = optimizer.state, optimizer.param_groups
    saved = swapin_optim_state["param_groups"]
    found, expected = ([len(g["params"]) for g in each] for each in (saved, own_groups))
    if found != expected or len(swapin_parameters) != sum(expected):
        raise RuntimeError(
            f"the optimizer's groups have {expected} parameters, but the state's have {found}, "
            f"and {len(swapin_parameters)} are given"
        )
    numbers = [number for group in saved for number in group["params"]]
    owners = dict(zip(numbers, swapin_parameters.values(), strict=True))
    state = {owners[number]: dict(own) for number, own in swapin_optim_state["state"].items()}
    optimizer.state = defaultdict(dict, state)
    optimizer.param_groups = [g | {"params": [owners[n] for n in g["params"]]} for g in saved]
    try:
        yield
    finally:
        optimizer.state, optimizer.param_groups = own_state, own_groups
