"""The flags that scripts set for cuDNN.

Without `enabled`, convolutions and attention on the GPU run on refflow's own kernels. `allow_tf32`
lets float32 convolutions use TF32, and unlike PyTorch's it is False until a script sets it. The
others change nothing: cuDNN's heuristics always choose among its deterministic convolutions.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from refflow.core.state import process

enabled = True
benchmark = False
benchmark_limit = 10
deterministic = False
allow_tf32: bool


class _Module(ModuleType):
    @property
    def allow_tf32(self) -> bool:
        return process.tf32.convolution

    @allow_tf32.setter
    def allow_tf32(self, is_allowed: bool) -> None:
        process.tf32 = process.tf32._replace(convolution=bool(is_allowed))


sys.modules[__name__].__class__ = _Module


def is_available() -> bool:
    """Whether cuDNN is installed, and has not been found at fault."""
    return version() is not None


def version() -> int | None:
    """As cuDNN numbers itself: 91300 is 9.13.0."""
    from refflow._cuda.kernels.nn.cudnn import library

    is_usable = not library.is_switched_off and library.api and not library.fault
    return library.version if is_usable else None


@contextmanager
def flags(
    enabled: bool = False,
    benchmark: bool = False,
    benchmark_limit: int = 10,
    deterministic: bool = False,
    allow_tf32: bool = False,
) -> Iterator[None]:
    """Sets the flags until the block ends."""
    wanted, module = dict(locals()), sys.modules[__name__]
    outer = {name: getattr(module, name) for name in wanted}
    try:
        for name, value in wanted.items():
            setattr(module, name, value)
        yield
    finally:
        for name, value in outer.items():
            setattr(module, name, value)
