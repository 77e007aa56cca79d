"""How the keywords that every factory takes, such as `dtype` and `device`, are applied."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from refflow.core.dispatch.arguments import Options
from refflow.core.state import get_default_dtype
from refflow.core.tensor import Tensor, devices, dtypes
from refflow.core.tensor.metadata import TensorMeta, dense, memory_format
from refflow.ops.rules.result_meta import PRESERVE, dense_like


def create(
    options: Options,
    shape: Sequence[int],
    fill: Callable[[TensorMeta], Tensor],
    dtype: dtypes.dtype | None = None,
    model: Tensor | None = None,
    format: memory_format | None = None,
) -> Tensor:
    """Makes a tensor with `fill`. Missing options come from `dtype`, `model` or the defaults."""
    dtype = options.get("dtype") or dtype or (get_default_dtype() if model is None else model.dtype)
    device = options.get("device")
    if device is None:
        device = devices.get_default_device() if model is None else model.device
    device = devices.placed(device)
    if format is PRESERVE and model is not None:
        meta = dense_like(model, dtype)
        meta = meta if meta.device is device else meta.replace(device=device)
    else:
        meta = dense(shape, dtype, device, None if format is None else format.order(len(shape)))
    made = fill(meta).pin_memory() if options.get("pin_memory") else fill(meta)
    return made.requires_grad_() if options.get("requires_grad") else made


def create_like(
    options: Options,
    input: Tensor,
    fill: Callable[[TensorMeta], Tensor],
    format: memory_format | None,
) -> Tensor:
    return create(options, input._desc.shape, fill, None, input, format or PRESERVE)
