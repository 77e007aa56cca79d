"""The detection ops of `torchvision.ops`. They are defined in `refflow.ops`."""

from typing import TYPE_CHECKING

from refflow import ops as _ops  # noqa: F401
from refflow.core.dispatch.op import namespace as _namespace

if TYPE_CHECKING:
    from refflow._typed.vision import *  # noqa: F403
else:
    globals().update(_namespace("vision"))
