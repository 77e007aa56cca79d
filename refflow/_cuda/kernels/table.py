"""The CUDA backend, with its table of kernels and two helpers that register a formula."""

from __future__ import annotations

import re
from typing import Any

from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow._cuda.kernels.templates.reduction import Reduction
from refflow._cuda.runtime.cuda_backend import Cuda
from refflow.core.dispatch.primitive import Primitive

backend = Cuda()


def pointwise(
    primitive: Primitive, formula: str, divides: bool = False, takes_complex: bool = False
) -> None:
    """Registers a pointwise kernel.

    `formula` is a C++ expression in the primitive's operand names.
    """
    maker = Pointwise(primitive.name, primitive.operands, formula, divides, takes_complex)
    backend.implements(primitive)(maker)
    # These names exist only in a kernel of its own, not in a chain.
    if not divides and not re.search(r"\b(index|RESULT)\b", formula):
        backend.links[primitive] = formula


def reduction(primitive: Primitive, combine: str, start: str, **others: Any) -> None:
    """Registers a reduction. `Reduction` says what each C++ expression means."""
    backend.implements(primitive)(Reduction(primitive.name, combine, start, **others))
