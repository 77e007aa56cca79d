"""`torch.ops`: the ops that libraries define in Python, and the built-in ones under their names."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import refflow
from refflow.autograd import Function
from refflow.compat import absent, catalog, probes
from refflow.core.tensor import Tensor
from refflow.core.trees import tensors_in

Kernel = Callable[..., Any]

DEVICE_KEYS = {"cpu": "CPU", "cuda": "CUDA", "meta": "Meta"}
ANY_DEVICE = "CompositeExplicitAutograd"
_COMPOSITES = ANY_DEVICE, f"{ANY_DEVICE}NonFunctional", "CompositeImplicitAutograd"

defined: dict[str, Operator] = {}
"""The ops that can be called, under names such as "space::op" and "space::op.overload"."""

skipped_extensions: set[str] = set()
"""The compiled extensions that were not loaded. Their ops can be named, but not called."""


class Operator:
    """An op or one of its overloads, with a kernel for each of PyTorch's dispatch keys."""

    def __init__(self, name: str, builtin: Kernel | None = None) -> None:
        self._qualname = self._qualified_op_name = name
        self.namespace, _, self.__name__ = name.partition("::")
        self._opname, _, overload = self.__name__.partition(".")
        self._overloadname = overload or "default"
        self.builtin = builtin  # refflow's own function, which has its own gradient.
        self.kernels: dict[str, Kernel] = {}
        self.signature: inspect.Signature | None = None
        self._gradient: tuple[Kernel, Kernel | None] | None = None

    def name(self) -> str:
        return self._qualname

    def __repr__(self) -> str:
        return self._qualname.replace("::", ".")

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self._qualname,)

    @property
    def default(self) -> Operator:
        return self

    @property
    def overloadpacket(self) -> Operator:
        return find(f"{self.namespace}::{self._opname}")

    def overloads(self) -> list[str]:
        return [each._overloadname for each in self._overloads()] or ["default"]

    def _overloads(self) -> list[Operator]:
        return [op for name, op in defined.items() if name.partition(".")[0] == self._qualname]

    def __getattr__(self, overload: str) -> Operator:
        name = f"{vars(self).get('_qualname')}.{overload}"
        is_open = not overload.startswith("__") and not self._overloads()
        if name not in defined and not (is_open and self._overloadname == "default"):
            raise AttributeError(f"the op {name!r} is not defined")
        return find(name)

    def set_gradient(self, backward: Kernel, setup_context: Kernel | None) -> None:
        self._gradient = backward, setup_context

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.builtin is None and self.signature is None:
            return self._call_an_overload(args, kwargs)
        if self.signature is not None:
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        tensors = tensors_in((args, kwargs))
        devices = {each.device.type for each in tensors} - {"cpu"}
        device = devices.pop() if devices else "cpu"
        for key in _wrapping_keys(device):
            if key in self.kernels:
                return self.kernels[key](*args, **kwargs)
        if self.builtin is not None:
            return self.builtin(*args, **kwargs)
        keys = [key for key in (DEVICE_KEYS[device], *_COMPOSITES) if key in self.kernels]
        if not keys:
            raise NotImplementedError(f"{self._qualname} has no kernel for the device {device!r}")
        if self._gradient and refflow.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return self._record(self.kernels[keys[0]], *self._gradient, args, kwargs)
        return self.kernels[keys[0]](*args, **kwargs)

    def _call_an_overload(self, args: Any, kwargs: Any) -> Any:
        for each in self._overloads():
            if each.signature is not None and _accepts(each.signature, args, kwargs):
                return each(*args, **kwargs)
        if self._overloads():
            raise RuntimeError(f"no overload of {self._qualname} takes these arguments")
        return absent.placeholder(f"torch.ops.{self}")(*args, **kwargs)

    def _record(
        self, kernel: Kernel, backward: Kernel, setup: Kernel | None, args: Any, kwargs: Any
    ) -> Any:
        """Calls the kernel as a custom function, whose gradient is the registered one."""
        nested = tensors_in(([x for x in args if not isinstance(x, Tensor)], kwargs))
        if any(x.requires_grad for x in nested):
            absent.refuse(f"gradients for a list of tensors, which {self._qualname} was given")

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = kernel(*inputs, **kwargs)
            if setup is not None:
                keywords = {"keyword_only_inputs": kwargs} if kwargs else {}
                setup(ctx=ctx, inputs=inputs, output=output, **keywords)
            return output

        members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._opname, (Function,), members)
        return function.apply(*args)


def _wrapping_keys(device: str) -> Iterator[str]:
    """Yields the keys whose kernels run first. Each turns its mode off and calls the op again."""
    if device != "meta" and refflow.is_autocast_enabled(device):
        yield f"Autocast{DEVICE_KEYS[device]}"
    if refflow.is_grad_enabled():
        yield from (f"Autograd{DEVICE_KEYS[device]}", "Autograd")


def _accepts(signature: inspect.Signature, args: Any, kwargs: Any) -> bool:
    """Whether the arguments fit an overload, with tensors exactly where it has them."""
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError:
        return False
    return all(
        x is None or bool(tensors_in(x)) == ("Tensor" in signature.parameters[name].annotation)
        for name, x in given.items()
    )


_named: dict[str, Operator] = {}


def find(name: str) -> Operator:
    """Returns the one object for a name, whether or not the op can be called."""
    name = name.removesuffix(".default")
    if name not in _named:
        space, _, rest = name.partition("::")
        _named[name] = Operator(name, _aten(rest.partition(".")[0]) if space == "aten" else None)
    return _named[name]


def _aten(name: str) -> Kernel | None:
    """Returns refflow's function for one of PyTorch's built-in ops."""
    space, _, rest = name.partition("_")
    places = [(refflow, name), (Tensor, name)]
    places += [(getattr(refflow, space), rest)] if space in ("fft", "linalg", "special") else []
    places += [(refflow.nn.functional, name)] if name in _SAME_IN_FUNCTIONAL.split() else []
    found = (vars(holder).get(member) for holder, member in places)
    return next((each for each in found if hasattr(each, "op")), None)


# The other functions of `nn.functional` differ from the built-in ops in their parameters.
_SAME_IN_FUNCTIONAL = """
    gelu hardsigmoid hardswish hardtanh leaky_relu linear mish relu6 scaled_dot_product_attention
    silu softplus
"""


class Namespace:
    """`torch.ops.<name>`, whose attributes are its ops."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __getattr__(self, member: str) -> Any:
        if member.startswith("__"):
            raise AttributeError(member)
        name, listed = f"{self.name}::{member}", catalog.members(f"torch.ops.{self.name}")
        if name in defined or any(each.startswith(f"{name}.") for each in defined):
            return find(name)
        if member in listed or (skipped_extensions and not listed):
            if find(name).builtin or not probes.is_attribute_probe(probes.caller()):
                return find(name)
            raise AttributeError(f"refflow lacks torch.ops.{self.name}.{member}")
        raise AttributeError(f"the op {name!r} is not defined")


def namespace(name: str) -> Namespace:
    """The `__getattr__` of `torch.ops`, in which every name is a namespace."""
    with suppress(KeyError):
        return _namespaces[name]
    if name.startswith("__"):
        raise AttributeError(name)
    return _namespaces.setdefault(name, Namespace(name))


_namespaces: dict[str, Namespace] = {}


def names() -> dict[str, Any]:
    kinds = "OpOverload", "OpOverloadPacket", "OperatorBase"
    return {f"_ops.{kind}": Operator for kind in kinds}
