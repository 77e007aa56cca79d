"""PyTorch's `sparse` namespace. The ops are defined in `refflow.ops.sparse`."""

from typing import TYPE_CHECKING

from refflow import ops as _ops  # noqa: F401
from refflow.core.dispatch.op import namespace as _namespace
from refflow.ops.sparse.construction import (
    check_sparse_tensor_invariants as check_sparse_tensor_invariants,
)

if TYPE_CHECKING:
    from refflow._typed.sparse import *  # noqa: F403
else:
    globals().update(_namespace("sparse"))
