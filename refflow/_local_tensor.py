"""The members of OneFlow's global tensor API that an ordinary, local tensor has too.

They are attached here because `refflow.distributed` is imported only once a program needs it.
"""

from __future__ import annotations

from typing import Any

from refflow.core.tensor import Tensor


class LocalMethods:
    """Type checkers see this class as a base of `Tensor`."""

    is_global, is_local = False, True
    placement: Any  # Only a global tensor has these two.
    sbp: Any

    def to_global(self: Any, placement: Any = None, sbp: Any = None, **options: Any) -> Tensor:
        """Calls `refflow.to_global` on this tensor."""
        from refflow.distributed.sharding.conversion import to_global

        return to_global(self, placement, sbp, **options)

    local_to_global = global_to_global = to_global

    def to_local(self, *, copy: bool = False) -> Tensor:
        """Returns this rank's shard of a global tensor. For a local tensor it is an error."""
        raise RuntimeError("to_local(): the tensor is local already")


for _name, _member in vars(LocalMethods).items():
    if not _name.startswith("_"):
        setattr(Tensor, _name, _member)
