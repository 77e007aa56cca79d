"""Global tensors: logical tensors of which each rank of a placement holds a shard.

A `GlobalTensor` is its local shard as far as storage, autograd and optimizers are concerned. It
also carries a `ShardingSpec`, which describes the logical tensor. An op on it takes these steps:

- `dispatch` receives the op through `__torch_function__`.
- `tracing` runs the op's body on the logical shapes, to find the primitives that it calls.
- `propagation` picks for each primitive the cheapest of the sbp signatures in `rules`.
- `interpreter` redistributes the operands to match, and computes on the local shards.
- `fallback` runs an op that cannot be traced, by giving every rank the full operands.
"""

# Importing these registers their handlers.
from refflow.distributed.sharding import (
    autograd as autograd,
    dispatch as dispatch,
    optimizers as optimizers,
)
