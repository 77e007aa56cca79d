"""`torch.library` and `torch.ops`, for ops that a library writes in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import refflow
from refflow.autograd import Function
from refflow.compat import absent, inert
from refflow.core.tensor import Tensor
from refflow.core.trees import tree_leaves


class Namespace:
    """`torch.ops.<name>`: holds the ops that have been defined in it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"refflow lacks torch.ops.{vars(self).get('_name')}.{name}")


class CustomOp:
    """A function that autograd does not look into: its gradient is the one that is registered."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._name, self._function, self.default = name, function, self
        self._kernels: dict[str, Callable[..., Any]] = {}
        self.register_autograd(self._no_gradient)

    def _no_gradient(self, *args: Any) -> NoReturn:
        raise RuntimeError(f"{self._name} has no gradient; give it one with register_autograd")

    def register_autograd(self, backward: Any, /, *, setup_context: Any = None) -> None:
        @functools.wraps(self._function)
        def forward(*args: Any, **kwargs: Any) -> Any:
            where = [x.device.type for x in tree_leaves(args) if isinstance(x, Tensor)]
            return self._kernels.get(next(iter(where), ""), self._function)(*args, **kwargs)

        methods = {"forward": forward, "backward": backward}
        methods["setup_context"] = setup_context or inert.ignored
        members = {name: staticmethod(method) for name, method in methods.items()}
        self._differentiable: Any = type(self._name, (Function,), members)

    def register_kernel(self, device_types: Any, fn: Any = None, /) -> Any:
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        kinds = [device_types] if isinstance(device_types, str) else device_types
        self._kernels |= dict.fromkeys(kinds, fn)
        return fn

    register_fake = staticmethod(inert.unchanged)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        listed = tree_leaves([each for each in args if not isinstance(each, Tensor)])
        if refflow.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in listed):
            absent.refuse(f"library's gradients for a list of tensors, which {self._name} is given")
        return self._differentiable.apply(*args, **kwargs)


_defined: dict[str, CustomOp] = {}


def custom_op(name: str, fn: Any = None, /, *, mutates_args: Any, **description: Any) -> Any:
    """Defines `torch.ops.space.op` from the name "space::op". Without `fn` it is a decorator."""
    if fn is None:
        return functools.partial(custom_op, name, mutates_args=mutates_args)
    space, _, last = name.partition("::")
    if not (space and last):
        raise ValueError(f"custom_op(): the name must be like 'space::op', not {name!r}")
    holder = vars(refflow.ops).setdefault(space, Namespace(space))
    if not isinstance(holder, Namespace):
        raise ValueError(f"custom_op(): refflow.ops.{space} is refflow's own; choose another name")
    _defined[name] = vars(holder)[last] = CustomOp(name, fn)
    return _defined[name]


def register_autograd(op: Any, backward: Any, /, *, setup_context: Any = None) -> None:
    if not isinstance(found := _defined.get(op, op), CustomOp):
        raise RuntimeError(f"register_autograd(): {op} was not defined by custom_op")
    found.register_autograd(backward, setup_context=setup_context)


def load_library(path: str) -> NoReturn:
    """Libraries take this error to mean that they must do without their compiled part."""
    raise OSError(f"refflow cannot load {path}, which is compiled for PyTorch")


def names() -> dict[str, Any]:
    return {
        "library.Library": absent.lacking("library.Library"),
        "library.custom_op": custom_op,
        "library.register_autograd": register_autograd,
        "ops.load_library": load_library,
        **{f"ops.{space}": Namespace(space) for space in ("aten", "image", "torchvision")},
    }
