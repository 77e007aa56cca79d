"""Kernels from the template `cuda_src/scan.cu`."""

from __future__ import annotations

from refflow._cuda import loops
from refflow._cuda.reduction import Reduction
from refflow._cuda.table import backend
from refflow.core.backend import Kernel
from refflow.core.layout import Layout
from refflow.ops import scans

_SUM = Reduction("cumsum", "a + b", start="0")
_EXPONENTIALS = "Total::none()", "Exponentials<T>{x, 1}", "a.logarithm()"

backend.implements(scans._cumsum)(_SUM.scan)
backend.implements(scans._cumprod)(Reduction("cumprod", "a * b", start="1").scan)
backend.implements(scans._logcumsumexp)(Reduction("logcumsumexp", "a + b", *_EXPONENTIALS).scan)


@backend.implements(scans._last_record)
def last_record(result: Layout, x: Layout, *, dim: int, largest: bool) -> Kernel | None:
    # The positions are negated, so that among equals the last wins.
    better, worst = (">", "lowest") if largest else ("<", "highest")
    combine, start = f"winner(a, b, a.value {better} b.value)", f"nowhere({worst}<T>())"
    records = Reduction("last_record", combine, start, term="indexed(x, -i)", finish="-a.index")
    return records.scan(loops.reshaped(result, x.shape), x, dims=(dim,))
