"""Global tensors: one value, of which each rank of a placement holds a piece.

A global tensor *is* its piece, for storage, autograd and optimizers, and carries a `Spread` that
says what it is a piece of. An op on it is planned for the whole layouts, as any op is. Each
primitive of that plan then runs on pieces, by a rule or on gathered operands.
"""

# Importing these registers their handlers.
from refflow.distributed.sharding import (
    autograd as autograd,
    dispatch as dispatch,
    optimizers as optimizers,
)
