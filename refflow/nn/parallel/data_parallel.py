"""`DataParallel`, which runs on a single device."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import chain
from typing import Any

from refflow import cuda
from refflow.core.tensor import Tensor
from refflow.core.tensor.devices import Device, device, placed
from refflow.core.trees import tree_map_only
from refflow.nn.modules.module import Module


class DataParallel(Module):
    """Wraps a module as `module`, and runs the whole batch on the first of `device_ids`.

    Without a GPU it simply calls the module. To use several GPUs, start one process for each.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.dim = module, dim
        self.device_ids: list[int] = []
        if not cuda.is_available():
            return
        wanted = range(cuda.device_count()) if device_ids is None else device_ids
        if not wanted:
            raise RuntimeError("DataParallel(): device_ids is empty")
        self.device_ids = [_index(each) for each in wanted]
        self.output_device = _index(self.device_ids[0] if output_device is None else output_device)
        self.src_device_obj = device("cuda", self.device_ids[0])
        if len(self.device_ids) == 1:
            module.to(self.src_device_obj)
        else:
            warnings.warn(f"DataParallel computes on {self.src_device_obj} alone", stacklevel=2)

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if not self.device_ids:
            return self.module(*inputs, **kwargs)
        here = self.src_device_obj
        for name, x in chain(self.module.named_parameters(), self.module.named_buffers()):
            if x.device is not here:
                raise RuntimeError(f"DataParallel: {name} must be on {here}, not on {x.device}")
        inputs, kwargs = _moved((inputs, kwargs), here)
        output = self.module(*inputs, **kwargs)
        if len(self.device_ids) == 1:
            return output
        return _moved(output, device("cuda", self.output_device))


def _index(given: Device) -> int:
    if (index := placed(given).index) is None:
        raise ValueError(f"DataParallel(): expected a GPU, not {given}")
    return index


def _moved(tree: Any, where: device) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(where), tree)
