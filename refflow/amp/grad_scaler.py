"""Loss scaling, which keeps small gradients from underflowing in float16."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from refflow.amp.autocast_mode import has_gpu
from refflow.autograd import no_grad
from refflow.core.tensor import Tensor, dtypes
from refflow.ops.creation.from_data import tensor
from refflow.ops.shape.joining import stack


def _float32(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _refresh_per_optimizer_state() -> dict[str, Any]:
    """PyTorch's scalers refer to a function of this name in their pickles, and never call it."""
    raise NotImplementedError("only PyTorch's GradScaler keeps this state")


class GradScaler:
    """Call `scale(loss).backward()`, `step(optimizer)` and `update()` in each iteration.

    If the gradients overflow, the step is skipped and the scale shrinks by `backoff_factor`. After
    `growth_interval` good steps in a row, it grows by `growth_factor`. A scaler that is not
    `enabled`, such as one for "cuda" without a GPU, does nothing.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if enabled and device == "cuda" and not has_gpu():
            warnings.warn("GradScaler('cuda') is off, because CUDA is not available", stacklevel=2)
            enabled = False
        if enabled and not backoff_factor < 1 < growth_factor:
            raise AssertionError(
                "GradScaler(): needs backoff_factor < 1 < growth_factor, "
                f"not {backoff_factor} and {growth_factor}"
            )
        self._enabled, self._scale = enabled, _float32(init_scale)
        self._growth_factor, self._backoff_factor = growth_factor, backoff_factor
        self._growth_interval, self._good_steps = growth_interval, 0
        self._factor: Tensor | None = None  # The scale as a tensor, created by the first loss.
        # Whether each optimizer, by id, has seen an overflow since the last `update`.
        self._overflowed: dict[int, bool] = {}
        self._stepped: set[int] = set()

    def scale(self, outputs: Any) -> Any:
        """Multiplies a tensor, or each tensor of a container, by the scale."""
        if not self._enabled:
            return outputs
        if isinstance(outputs, Tensor):
            if self._factor is None:
                self._factor = tensor(self._scale, dtype=dtypes.float32, device="cpu")
            return outputs * self._factor
        if not isinstance(outputs, Iterable) or isinstance(outputs, str):
            raise ValueError(f"scale(): expected tensors, not {type(outputs).__name__}")
        scaled = map(self.scale, outputs)
        return type(outputs)(scaled) if isinstance(outputs, list | tuple) else scaled

    @no_grad()
    def unscale_(self, optimizer: Any) -> None:
        """Divides the gradients by the scale now, as clipping needs. `step` will not repeat it."""
        if not self._enabled:
            return
        if id(optimizer) in self._overflowed:
            raise RuntimeError(
                "unscale_(): it or step() was already called since the last update()"
            )
        if self._factor is None:
            raise AssertionError(
                "unscale_(): no loss was scaled; call scale(loss).backward() first"
            )
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        grads = [p.grad for p in parameters if p.grad is not None]
        if any(grad.dtype is dtypes.float16 for grad in grads):
            raise ValueError("cannot unscale float16 gradients; keep the parameters in float32")
        entries = [grad._values() if grad._is_sparse_layout else grad for grad in grads]
        finite = [each.isfinite().all() for each in entries]
        inverse = self._factor.reciprocal()
        for each in entries:
            each.mul_(inverse)
        verdicts = [each.to(finite[0].device) for each in finite]
        self._overflowed[id(optimizer)] = bool(finite) and not stack(verdicts).all()

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Unscales the gradients and calls `optimizer.step`, unless one of them is not finite."""
        if not self._enabled:
            return optimizer.step(*args, **kwargs)
        if "closure" in kwargs:
            raise RuntimeError("step(): a closure cannot be used with a GradScaler")
        if id(optimizer) in self._stepped:
            raise RuntimeError("step(): it was already called since the last update()")
        if id(optimizer) not in self._overflowed:
            self.unscale_(optimizer)
        self._stepped.add(id(optimizer))
        return None if self._overflowed[id(optimizer)] else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Ends the iteration: adjusts the scale, or sets it to `new_scale`."""
        if not self._enabled:
            return
        if new_scale is not None:
            self._rescale(float(new_scale))
        elif not self._overflowed:
            raise AssertionError("update(): no gradients were checked; call step() first")
        elif any(self._overflowed.values()):
            self._good_steps = 0
            self._rescale(self._scale * self._backoff_factor)
        else:
            self._good_steps += 1
            if self._good_steps == self._growth_interval:
                self._good_steps = 0
                if np.isfinite(grown := _float32(self._scale * self._growth_factor)):
                    self._rescale(grown)
        self._overflowed, self._stepped = {}, set()

    def _rescale(self, scale: float) -> None:
        self._scale = _float32(scale)
        if self._factor is not None:  # Make a new tensor, since a graph may have saved the old one.
            self._factor = self._factor.new_tensor(self._scale)

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._scale if self._enabled else 1.0

    def get_growth_factor(self) -> float:
        return self._growth_factor

    def set_growth_factor(self, new_factor: float) -> None:
        self._growth_factor = new_factor

    def get_backoff_factor(self) -> float:
        return self._backoff_factor

    def set_backoff_factor(self, new_factor: float) -> None:
        self._backoff_factor = new_factor

    def get_growth_interval(self) -> int:
        return self._growth_interval

    def set_growth_interval(self, new_interval: int) -> None:
        self._growth_interval = new_interval

    def state_dict(self) -> dict[str, Any]:
        if not self._enabled:
            return {}
        return {
            "scale": self._scale,
            "growth_factor": self._growth_factor,
            "backoff_factor": self._backoff_factor,
            "growth_interval": self._growth_interval,
            "_growth_tracker": self._good_steps,
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if not self._enabled:
            return
        if not state_dict:
            raise RuntimeError("load_state_dict(): the state is empty, as a disabled scaler's is")
        scale, *rest = (state_dict[key] for key in self.state_dict())
        self._growth_factor, self._backoff_factor, self._growth_interval, self._good_steps = rest
        self._rescale(scale)

    def _torch_attributes(self) -> dict[str, Any]:
        return {
            "_device": "cuda" if has_gpu() else "cpu",
            "_init_scale": self._scale,
            "_init_growth_tracker": self._good_steps,
            "_scale": None,
            "_growth_tracker": None,
            "_per_optimizer_states": defaultdict(_refresh_per_optimizer_state),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        GradScaler.__init__(self, enabled=False)
        theirs = self._torch_attributes() if state.get("_scale") is None else {}
        vars(self).update({name: value for name, value in state.items() if name not in theirs})
        if "_init_scale" in state:
            self._scale, self._good_steps = state["_init_scale"], state["_init_growth_tracker"]


class StaticGradScaler(GradScaler):
    """OneFlow's scaler whose scale never changes. A step that overflowed is still skipped."""

    def __init__(self, scale_factor: float) -> None:
        if not scale_factor > 0:
            raise ValueError(
                f"StaticGradScaler(): scale_factor must be positive, not {scale_factor}"
            )
        super().__init__("cpu", scale_factor)

    def update(self, new_scale: float | Tensor | None = None) -> None:
        super().update(self._scale if new_scale is None else new_scale)
