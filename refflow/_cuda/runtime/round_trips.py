"""Reports when the host computes a primitive that has no CUDA kernel, which is slow."""

from __future__ import annotations

import os
import warnings
from collections import Counter

counts: Counter[str] = Counter()
strict = os.environ.get("REFFLOW_CUDA_STRICT", "0") not in ("", "0")
_warned_of: set[str] = set()


def note(primitive: str, dtypes: str) -> None:
    """Counts a round trip that is about to be made, or refuses it in strict mode."""
    cause = f"the primitive {primitive} has no CUDA kernel for {dtypes}"
    if strict:
        raise NotImplementedError(f"{cause}, and strict mode forbids computing it on the host")
    counts[primitive] += 1
    if primitive not in _warned_of:
        _warned_of.add(primitive)
        warnings.warn(f"{cause}, so its tensors make a round trip through the host", stacklevel=2)
