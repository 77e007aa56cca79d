"""`Module`: a function with state. `Tree` holds that state, and `Stateful` saves and loads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

from refflow.autograd import no_grad
from refflow.core import dtypes
from refflow.core.devices import Device
from refflow.core.hooks import Hooks, RemovableHandle
from refflow.core.layout import memory_format
from refflow.core.tensor import Tensor
from refflow.nn.modules.state import Stateful
from refflow.ops.conversion import parse_targets
from refflow.ops.creation import empty_like


class Module(Stateful):
    """Subclass it, call `super().__init__()`, set layers as attributes and define `forward`."""

    training: bool
    _forward_pre_hooks: Hooks
    _forward_hooks: Hooks

    def __init__(self) -> None:
        super().__init__()
        vars(self).update(training=True, _forward_pre_hooks=Hooks(), _forward_hooks=Hooks())

    def _no_forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"the module {type(self).__name__} does not define forward")

    forward: Callable[..., Any] = _no_forward  # typed so that a subclass may have any signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self._forward_pre_hooks.by_id and not self._forward_hooks.by_id:
            return self.forward(*args, **kwargs)
        for hook in self._forward_pre_hooks:
            if (changed := hook(self, args)) is not None:
                args = changed if isinstance(changed, tuple) else (changed,)
        output = self.forward(*args, **kwargs)
        for hook in self._forward_hooks:
            if (changed := hook(self, args, output)) is not None:
                output = changed
        return output

    def register_forward_pre_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args)` before `forward`. It may return other arguments."""
        return self._forward_pre_hooks.add(hook, prepend)

    def register_forward_hook(
        self, hook: Callable[..., Any], *, prepend: bool = False
    ) -> RemovableHandle:
        """Calls `hook(module, args, output)` after `forward`. It may return another output."""
        return self._forward_hooks.add(hook, prepend)

    def train(self, mode: bool = True) -> Self:
        """Sets `training` here and below, which layers such as batch norm act on."""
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
        """Converts every tensor. A parameter stays the same object, so optimizers keep track."""
        for child in self.children() if recurse else ():
            child._apply(fn)
        with no_grad():
            for parameter in self.parameters(recurse=False):
                grad, parameter.data = parameter.grad, fn(parameter)
                parameter.grad = None if grad is None else fn(grad)
        for name, buffer in self._buffers.items():
            self._buffers[name] = None if buffer is None else fn(buffer)
        return self

    def to(
        self,
        *targets: Any,
        device: Device | None = None,
        dtype: dtypes.dtype | None = None,
        non_blocking: bool = False,
        memory_format: memory_format | None = None,
    ) -> Self:
        """As `Tensor.to`, in place. Integers keep their dtype, and only images take a format."""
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

    def to_empty(self, *, device: Device | None, recurse: bool = True) -> Self:
        """Moves to a device without the values: the way off `meta`."""
        return self._apply(lambda x: empty_like(x, device=device), recurse)

    def cpu(self) -> Self:
        return self._apply(Tensor.cpu)

    def cuda(self, device: Device | None = None) -> Self:
        return self._apply(lambda x: x.cuda(device))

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

    def extra_repr(self) -> str:
        """The settings that `repr` shows in brackets."""
        return ""

    def _settings(self, *names: str) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)

    def _child_reprs(self) -> list[str]:
        return [f"({name}): {child!r}" for name, child in self._modules.items()]

    def __repr__(self) -> str:
        lines = "\n".join([self.extra_repr(), *self._child_reprs()]).strip("\n").split("\n")
        is_short = len(lines) == 1 and not self._modules
        inside = lines[0] if is_short else "".join(f"\n  {line}" for line in lines) + "\n"
        return f"{type(self).__name__}({inside})"
