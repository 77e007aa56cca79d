"""What `install` adds to refflow's namespaces, because libraries need it.

The `names` function of each module here maps a path below `torch` to the object at that path.
"""

from __future__ import annotations

from functools import cache
from typing import Any

from refflow.compat.supplied import (
    accelerators,
    extensions,
    foreach,
    functional,
    futures,
    fx,
    hub,
    inert,
    internals,
    jit,
    library,
    loading,
    operators,
    pytree,
)


@cache
def supplied_names() -> dict[tuple[str, str], Any]:
    """Returns every supplied object under the name of its module and its own name."""
    parts = (
        accelerators,
        extensions,
        foreach,
        functional,
        futures,
        fx,
        hub,
        inert,
        internals,
        jit,
        library,
        loading,
        operators,
        pytree,
    )
    paths = {f"torch.{path}": value for part in parts for path, value in part.names().items()}
    return {path.rpartition(".")[::2]: value for path, value in paths.items()}
