"""Which primitive runs which kernel."""

from __future__ import annotations

from refflow._fast.fast import Fast
from refflow._fast.pointwise import copy_kernel
from refflow.core.inplace import copy

backend = Fast("fast")

backend.implements(copy)(copy_kernel)
