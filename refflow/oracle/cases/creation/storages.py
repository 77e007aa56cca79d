"""Cases for the ops about a tensor's memory."""

from __future__ import annotations

from refflow.oracle.case import Named, call
from refflow.oracle.cases.inputs import Draw
from refflow.oracle.cases.rules import PLAIN, Cases, cases, invalid, rule


@cases(
    "is_storage Tensor.is_shared Tensor.is_pinned Tensor.share_memory_ Tensor.storage "
    "Tensor.untyped_storage"
)
def _of_a_tensor(draw: Draw, op: str) -> Cases:
    yield from rule(PLAIN, call(draw(2, 3)), call(draw.but(layout="transposed")(2, 3)))
    yield from rule("0-d and 0-size", call(draw()), call(draw(0, 2)))


@cases("Tensor.pin_memory")
def _pin_memory(draw: Draw, op: str) -> Cases:
    """Yields only invalid calls, since a valid one depends on whether the target has a GPU."""
    return invalid(call(draw(2), 1.5), call(draw(2), None, None))


@cases("from_file")
def _from_file(draw: Draw, op: str) -> Cases:
    yield from rule("0-size", call(__file__), call(__file__, dtype=Named("int16")))
    yield from invalid(call(__file__, size=2**30), call(f"{__file__}.absent", size=1))
