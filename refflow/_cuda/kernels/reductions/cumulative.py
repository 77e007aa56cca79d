"""Kernels from the template `cuda_src/reductions/scan.cu`."""

from __future__ import annotations

from refflow._cuda.kernels.table import backend
from refflow._cuda.kernels.templates import loops
from refflow._cuda.kernels.templates.reduction import Reduction
from refflow.core.dispatch.backend import Kernel
from refflow.core.tensor.metadata import TensorMeta
from refflow.ops.reductions import cumulative

_SUM = Reduction("cumsum", "a + b", start="0")
_EXPONENTIALS = "Total::none()", "Exponentials<T>{x, 1}", "a.logarithm()"

backend.implements(cumulative._cumsum)(_SUM.scan)
backend.implements(cumulative._cumprod)(Reduction("cumprod", "a * b", start="1").scan)
backend.implements(cumulative._logcumsumexp)(
    Reduction("logcumsumexp", "a + b", *_EXPONENTIALS).scan
)


@backend.implements(cumulative._argcummax)
def last_record(result: TensorMeta, x: TensorMeta, *, dim: int, largest: bool) -> Kernel | None:
    # The positions are negated, so that among equals the last wins.
    better, worst = (">", "lowest") if largest else ("<", "highest")
    combine, start = f"winner(a, b, a.value {better} b.value)", f"nowhere({worst}<T>())"
    records = Reduction("last_record", combine, start, term="indexed(x, -i)", finish="-a.index")
    return records.scan(loops.reshaped(result, x.shape), x, dims=(dim,))
