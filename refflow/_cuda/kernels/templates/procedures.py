"""Kernels that are a procedure: ops that arrange the operands around the calls of a library.

Where the library does not take a call, the reference computes it on the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refflow._cuda.kernels.table import backend
from refflow._cuda.runtime import libraries, memory, residency
from refflow.core.dispatch.backend import Kernel, using
from refflow.core.dispatch.call import Call
from refflow.core.dispatch.primitive import Primitive
from refflow.core.dispatch.primitive_modes import without_primitive_modes
from refflow.core.dispatch.queues import BYPASS
from refflow.core.state import thread
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense
from refflow.core.tensor.storage import Array

ROUNDINGS = 200  # By how many a first check may differ from the reference.


@dataclass(frozen=True)
class Procedure:
    """`compute` takes a primitive's operands and attributes, and returns its results.

    The first check runs it on the arrays that `examples` gives for a dtype, with `attributes`, and
    compares magnitudes, since the signs of eigenvectors are free.
    """

    library: Callable[[], libraries.Library]
    primitive: Primitive
    compute: Callable[..., Any]
    takes: Callable[[Call], bool]
    examples: Callable[[dtypes.dtype], Sequence[Array]]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    reads_conjugates = True

    def __call__(self, *metas: TensorMeta, **attributes: Any) -> Kernel | None:
        count = len(metas) - len(self.primitive.operands)
        call = Call(self.primitive, metas[:count], metas[count:], attributes)
        if not self.takes(call) or not self.library().is_available():
            return None
        on, first = residency.gpu_for(metas), metas[count]

        def theirs(*tensors: Tensor) -> None:
            if on.stream in memory.pool_of(on).recorders:  # These libraries wait for the GPU.
                raise memory.RecordingError
            with _as_plain_ops():
                found = _listed(self.compute(*tensors[count:], **attributes))
                for result, values in zip(tensors, found, strict=False):
                    result.data.copy_(values)

        kind = self.primitive, first.dtype
        return self.library().before(
            lambda: backend.fallback(call), theirs, kind, lambda: self._check(first)
        )

    def _check(self, like: TensorMeta) -> None:
        arrays, allowed = self.examples(like.dtype), ROUNDINGS * dtypes.finfo(like.dtype).eps
        expected = _listed(self.primitive.body(*arrays, **self.attributes))
        with _as_plain_ops():
            given = [libraries.uploaded(x, dense(x.shape, like.dtype)) for x in arrays]
            found = _listed(self.compute(*(x.to(like.device) for x in given), **self.attributes))
            for ours, theirs in zip(expected, found, strict=True):
                values = np.abs(theirs.contiguous()._numbers())
                libraries.require_close(values, np.abs(ours), allowed, like.dtype)


def _listed(results: Any) -> Sequence[Any]:
    return results if isinstance(results, tuple) else [results]


@contextmanager
def _as_plain_ops() -> Iterator[None]:
    """Makes ops run at once on the GPU, unseen by autograd and by modes."""
    outer = thread.grad_enabled, thread.function_modes, thread.queue
    try:
        thread.grad_enabled, thread.function_modes, thread.queue = False, (), BYPASS
        with without_primitive_modes(), using(backend):
            yield
    finally:
        thread.grad_enabled, thread.function_modes, thread.queue = outer
