"""A chain of pointwise primitives as one formula, which NVRTC compiles into one kernel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from refflow._cuda.kernels.templates.pointwise import Pointwise
from refflow.core.dispatch.backend import Kernel
from refflow.core.dispatch.primitive import Primitive
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.fusions import Link, Number

MOST_ARRAYS = 8


def chain(
    formulas: Mapping[Primitive, str],
    result: TensorMeta,
    arrays: Sequence[TensorMeta],
    *,
    numbers: Sequence[Number],
    links: Sequence[Link],
) -> Kernel | None:
    """Builds the formula with a lambda for each link, so that each keeps its own operand names."""
    if len(arrays) > MOST_ARRAYS:
        return None
    constants = {f"number{at}": each.value for at, each in enumerate(numbers)}
    names = [f"array{at}" for at in range(len(arrays))]
    slots = [
        *names,
        *(f"Wide<{x.dtype.name}>({name})" for name, x in zip(constants, numbers, strict=True)),
    ]
    lines = []
    for at, link in enumerate(links):
        own = {name: x for name, x in link.attributes if isinstance(x, int | float)}
        constants |= {f"{name}{at}": x for name, x in own.items()}
        parameters = ", ".join(f"auto {name}" for name in (*link.primitive.operands, *own))
        arguments = ", ".join([*(slots[x] for x in link.slots), *(f"{name}{at}" for name in own)])
        # Storing the result rounds it, as a kernel of its own would.
        body = (
            f"using T = Wide<{link.dtype.name}>; {link.dtype.name} stored; "
            f"store(&stored, {formulas[link.primitive]}); return load(&stored);"
        )
        lines.append(f"auto link{at} = []({parameters}) {{ {body} }}({arguments});")
        slots.append(f"link{at}")
    formula = f"[&] {{ {' '.join(lines)} return {slots[-1]}; }}()"
    return Pointwise("chain", names, formula)(result, *arrays, **constants)
