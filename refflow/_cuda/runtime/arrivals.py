"""The counters of `cuda_src/common/arrivals.cuh`, by which a kernel finds its last block."""

from __future__ import annotations

from refflow._cuda.runtime import residency
from refflow._cuda.runtime.driver import Gpu
from refflow._cuda.runtime.launch import addresses, per_stream
from refflow._cuda.runtime.source import full_grid
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import device
from refflow.core.tensor.metadata import TensorMeta, dense


def arrivals_meta(where: device) -> TensorMeta:
    return dense((full_grid(),), dtypes.int32, where)


@per_stream
def arrivals(on: Gpu) -> Tensor:
    counters = residency.new_tensor(arrivals_meta(residency.device_of(on)))
    with addresses([counters], written=[0]) as (address,):
        on.call("cuMemsetD8Async", address, 0, counters.nbytes, on.stream)
    return counters
