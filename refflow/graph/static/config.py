"""The settings in `nn.Graph.config`."""

from __future__ import annotations

import warnings
from typing import Any

from refflow.core.tensor import dtypes


class GraphConfig:
    """Says how a graph runs. Set it in the graph's `__init__`."""

    def __init__(self) -> None:
        self.accumulation_steps = 1
        self.amp_dtype: dtypes.dtype | None = None

    def set_gradient_accumulation_steps(self, value: int) -> None:
        """Makes each call split its batch into `value` parts, and step on their mean gradient."""
        if type(value) is not int or value < 1:
            raise ValueError(f"gradient accumulation needs a positive int of steps, not {value!r}")
        self.accumulation_steps = value

    def enable_amp(self, mode: bool = True, *, dtype: dtypes.dtype = dtypes.float16) -> None:
        """Runs `build` under autocast."""
        if dtype not in (dtypes.float16, dtypes.bfloat16):
            raise ValueError(f"enable_amp(): dtype must be float16 or bfloat16, not {dtype}")
        self.amp_dtype = dtype if mode else None

    def enable_zero(
        self,
        mode: bool = True,
        *,
        stage: int = 2,
        shard_min_size: int = 1024,
        shard_restore_level: int = 1,
    ) -> None:
        """Only warns, because sharding optimizer state is not implemented."""
        if mode:
            warnings.warn(
                "enable_zero(): refflow does not shard optimizer state; the results are the same, "
                "but no memory is saved",
                stacklevel=2,
            )

    def _tune(self, *args: Any, **kwargs: Any) -> None:
        """Accepts a switch that tunes OneFlow's compiler, and that has no effect here."""

    allow_fuse_model_update_ops = allow_fuse_add_to_output = allow_fuse_cast_scale = _tune
    enable_auto_parallel = enable_compress_memory = enable_straighten_algorithm = _tune
    enable_cudnn_conv_heuristic_search_algo = set_outputs_buffer_size = _tune
