"""`Module`, the base class of all layers and models.

Its base classes each do one job: `Tree` holds parameters and children, `Stateful` saves and loads
them, and `Hooked` calls `forward`.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any, Self

from refflow.autograd import no_grad
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.devices import Device
from refflow.core.tensor.metadata import memory_format
from refflow.nn.modules.calling import Hooked
from refflow.nn.modules.global_hooks import (
    register_module_backward_hook,
    register_module_buffer_registration_hook,
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_full_backward_hook,
    register_module_full_backward_pre_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from refflow.nn.modules.older import missing_attributes
from refflow.nn.modules.state import _EXTRA_STATE_KEY_SUFFIX, Stateful, _IncompatibleKeys
from refflow.nn.parameter import is_lazy
from refflow.ops.creation.conversion import parse_targets
from refflow.ops.creation.factories import empty_like
from refflow.sbp import broadcast

__all__ = [
    "_EXTRA_STATE_KEY_SUFFIX",
    "Module",
    "_IncompatibleKeys",
    "register_module_backward_hook",
    "register_module_buffer_registration_hook",
    "register_module_forward_hook",
    "register_module_forward_pre_hook",
    "register_module_full_backward_hook",
    "register_module_full_backward_pre_hook",
    "register_module_module_registration_hook",
    "register_module_parameter_registration_hook",
]


class Module(Hooked, Stateful):
    """Subclass this, call `super().__init__()`, assign layers as attributes and define
    `forward`.
    """

    training: bool
    _shown: tuple[str, ...] = ()  # The attributes that the default `extra_repr` shows.
    call_super_init = False  # Whether `__init__` also calls the next base class after `Module`.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (args or kwargs) and not self.call_super_init:
            given = ", ".join([*map(repr, args), *kwargs])
            raise TypeError(f"{type(self).__name__}() takes no arguments, but got {given}")
        vars(self).update(self._blank_state(), training=True)
        if self.call_super_init:
            super().__init__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(vars(self))
        # Its compiled `forward` is bound to the original module.
        if state.pop("_is_compiled", False):
            del state["forward"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._blank_state() | state | missing_attributes(type(self), state))

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Wraps this module's `forward` in `refflow.compile`. A copy of the module runs eagerly."""
        compiled = import_module("refflow.graph").compile(self.forward, *args, **kwargs)
        if not kwargs.get("disable"):
            vars(self).update(forward=compiled, _is_compiled=True)

    def train(self, mode: bool = True) -> Self:
        """Sets `training` on this module and its descendants. Dropout and batch norm
        depend on it.
        """
        if not isinstance(mode, bool):
            raise ValueError(f"train(): mode must be a bool, not {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        for parameter in self.parameters():
            parameter.requires_grad_(requires_grad)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self.parameters():
            parameter._clear_grad(set_to_none)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Converts every tensor. Parameters stay the same objects, so optimizers keep working."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self._parameters.values():
                if parameter is not None:
                    _convert(parameter, fn)
        for name, buffer in self._buffers.items():
            if buffer is not None and is_lazy(buffer):
                _convert(buffer, fn)
            elif buffer is not None:
                self._buffers[name] = fn(buffer)
        return self

    def to(
        self,
        *targets: Any,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        non_blocking: bool = False,
        tensor: Tensor | None = None,
        memory_format: memory_format | None = None,
    ) -> Self:
        """Like `Tensor.to`, but in place. It casts only floats, and re-lays out only images."""
        targets = targets if tensor is None else (tensor, *targets)
        device, dtype, _ = parse_targets(targets, device, dtype)
        if dtype is not None and not dtype.is_inexact:
            raise TypeError(f"to(): a module's dtype must be floating or complex, not {dtype}")
        return self._apply(
            lambda x: x.to(
                device=device,
                dtype=dtype if x.dtype.is_inexact else None,
                memory_format=memory_format if x.ndim in (4, 5) else None,
            )
        )

    def to_global(self, placement: Any = None, sbp: Any = None) -> Self:
        """Like `Tensor.to_global`, but in place. A 0-d tensor, such as a counter, is
        never split.
        """

        def convert(x: Tensor) -> Tensor:
            listed = sbp if isinstance(sbp, list | tuple) else [sbp]
            whole = [each if getattr(each, "dim", None) is None else broadcast for each in listed]
            return x.to_global(placement, sbp if x.ndim or sbp is None else whole)

        return self._apply(convert)

    def to_empty(self, *, device: Device | None, recurse: bool = True) -> Self:
        """Moves to a device without copying values. This is how a module leaves the
        `meta` device.
        """
        return self._apply(lambda x: empty_like(x, device=device), recurse)

    def cpu(self) -> Self:
        return self._apply(Tensor.cpu)

    def cuda(self, device: Device | None = None) -> Self:
        return self._apply(lambda x: x.cuda(device))

    def share_memory(self) -> Self:
        return self._apply(lambda x: x.share_memory_())

    def type(self, dst_type: Any) -> Self:
        """Casts every tensor, including those of integer dtypes."""
        return self._apply(lambda x: x.type(dst_type))

    def _cast_floats(self, dtype: dtypes.dtype) -> Self:
        return self._apply(lambda x: x.to(dtype) if x.is_floating_point() else x)

    def half(self) -> Self:
        return self._cast_floats(dtypes.float16)

    def bfloat16(self) -> Self:
        return self._cast_floats(dtypes.bfloat16)

    def float(self) -> Self:
        return self._cast_floats(dtypes.float32)

    def double(self) -> Self:
        return self._cast_floats(dtypes.float64)

    def _get_name(self) -> str:
        return type(self).__name__

    def extra_repr(self) -> str:
        """Returns the settings that `repr` shows in parentheses."""
        return self._settings(*self._shown)

    def _settings(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _child_reprs(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        extra = self.extra_repr()
        lines = "\n".join([*([extra] if extra else []), *self._child_reprs()]).split("\n")
        is_short = len(lines) == 1 and not self._modules
        inside = lines[0] if is_short else "".join(f"\n  {line}" for line in lines) + "\n"
        return f"{self._get_name()}({inside})"


def _convert(tensor: Tensor, fn: Callable[[Tensor], Tensor]) -> None:
    """Converts a tensor and its gradient in place."""
    if is_lazy(tensor):
        tensor.data = fn(tensor.data)
        return
    grad, converted = tensor.grad, fn(tensor)
    if converted is not tensor:
        tensor.data = converted
    tensor.grad = None if grad is None else fn(grad)
