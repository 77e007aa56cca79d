"""The flags that scripts set for cuDNN.

Without `enabled`, convolutions on the GPU run on refflow's own kernels. The others change nothing:
cuDNN is always asked for the same deterministic algorithms, and never for TF32.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

enabled = True
benchmark = False
benchmark_limit = 10
deterministic = False
allow_tf32 = True


def is_available() -> bool:
    """Whether cuDNN is installed, and has not been found at fault."""
    return version() is not None


def version() -> int | None:
    """As cuDNN numbers itself: 91300 is 9.13.0."""
    from refflow._cuda.kernels.nn import cudnn

    return cudnn.library.version()


@contextmanager
def flags(
    enabled: bool = False,
    benchmark: bool = False,
    benchmark_limit: int = 10,
    deterministic: bool = False,
    allow_tf32: bool = True,
) -> Iterator[None]:
    """Sets the flags until the block ends."""
    wanted = dict(locals())
    outer = {name: globals()[name] for name in wanted}
    globals().update(wanted)
    try:
        yield
    finally:
        globals().update(outer)
