"""`torch.library`, with which libraries define ops, kernels and gradients in Python."""

from __future__ import annotations

import enum
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn

import refflow
from refflow.compat import absent
from refflow.compat.supplied import inert
from refflow.compat.supplied.operators import (
    ANY_DEVICE,
    DEVICE_KEYS,
    Kernel,
    Namespace,
    Operator,
    defined,
    find,
    namespace,
    skipped_extensions,
)
from refflow.compat.supplied.schemas import infer_schema, parse_schema
from refflow.core.trees import tree_map_only


def _define(name: str, signature: inspect.Signature) -> Operator:
    space, _, last = name.partition("::")
    if not (space and last):
        raise ValueError(f"the name of an op must be like 'space::op', not {name!r}")
    if not isinstance(vars(refflow.ops).setdefault(space, namespace(space)), Namespace):
        raise ValueError(f"refflow.ops.{space} is refflow's own; choose another namespace")
    op = defined[name] = find(name)
    op.signature = signature
    return op


def _operator(op: Any) -> Operator:
    """Finds an op that is given by its name, as a `CustomOpDef` or as itself."""
    found: Operator = find(op) if isinstance(op, str) else getattr(op, "_opoverload", op)
    return found


class Library:
    """Defines ops in a namespace and registers their kernels."""

    def __init__(self, ns: str, kind: str, dispatch_key: str = "") -> None:
        if kind not in ("DEF", "FRAGMENT", "IMPL"):
            raise ValueError(f"Library(): kind must be DEF, FRAGMENT or IMPL, not {kind!r}")
        self.ns, self.kind, self.dispatch_key = ns, kind, dispatch_key
        self._op_defs: set[str] = set()
        self._kernels: list[tuple[Operator, str]] = []

    def _qualified(self, name: str) -> str:
        return name if "::" in name else f"{self.ns}::{name}"

    def define(self, schema: str, alias_analysis: str = "", *, tags: Any = ()) -> str:
        name, signature = parse_schema(schema)
        if (qualified := self._qualified(name)) in defined and not defined[qualified].builtin:
            raise RuntimeError(f"define(): {qualified} is defined already")
        _define(qualified, signature)
        self._op_defs.add(qualified)
        return name

    def impl(self, op_name: Any, fn: Kernel, dispatch_key: str = "", **options: Any) -> None:
        op = find(self._qualified(op_name)) if isinstance(op_name, str) else _operator(op_name)
        key = dispatch_key or self.dispatch_key or "CompositeImplicitAutograd"
        if op.namespace == "aten" and op.builtin and key in ("CPU", "CUDA"):
            absent.refuse(f"a way to replace the kernel of {op.name()}")
        op.kernels[key] = functools.partial(fn, None) if options.get("with_keyset") else fn
        self._kernels.append((op, key))

    def _register_fake(self, op_name: Any, fn: Kernel, *args: Any, **options: Any) -> None:
        self.impl(op_name, fn, "Meta")

    def _destroy(self) -> None:
        """Removes all that was registered through this object."""
        while self._kernels:
            op, key = self._kernels.pop()
            op.kernels.pop(key, None)
        while self._op_defs:
            defined.pop(self._op_defs.pop()).signature = None


@contextmanager
def _scoped_library(*args: Any, **kwargs: Any) -> Iterator[Library]:
    library = Library(*args, **kwargs)
    try:
        yield library
    finally:
        library._destroy()


def _or_decorator(register: Callable[[Kernel], object], function: Kernel | None) -> Any:
    """Registers the function, or returns a decorator that will."""

    def decorate(decorated: Kernel) -> Kernel:
        register(decorated)
        return decorated

    return decorate if function is None else decorate(function)


def define(qualname: Any, schema: str, *, lib: Library | None = None, tags: Any = ()) -> Any:
    if isinstance(qualname, Library):
        name = qualname.define(schema)
        return _or_decorator(functools.partial(qualname.impl, name), None)
    (lib or Library("", "FRAGMENT")).define(qualname + schema)
    return None


def impl(qualname: Any, types: Any, func: Any = None, *, lib: Library | None = None) -> Any:
    """Registers a kernel. The older form takes a library, the op's name and a dispatch key."""
    if isinstance(qualname, Library):
        return _or_decorator(lambda kernel: qualname.impl(types, kernel, func or ""), None)
    return register_kernel(qualname, types, func, lib=lib)


def register_kernel(
    op: Any, device_types: Any, func: Kernel | None = None, /, *, lib: Library | None = None
) -> Any:
    kinds = [device_types or "default"] if isinstance(device_types, str | None) else device_types
    keys = [(DEVICE_KEYS | {"default": ANY_DEVICE}).get(kind, kind) for kind in kinds]
    library = lib or Library("", "FRAGMENT")

    def register(kernel: Kernel) -> None:
        for key in keys:
            library.impl(op, kernel, key)

    return _or_decorator(register, func)


def register_fake(op: Any, func: Kernel | None = None, /, **options: Any) -> Any:
    """Registers the kernel that gives the shapes of the results, for the `meta` device."""
    return register_kernel(op, "meta", func)


def register_autograd(
    op: Any, backward: Kernel, /, *, setup_context: Kernel | None = None, lib: Any = None
) -> None:
    if (name := _operator(op).name()) not in defined and not skipped_extensions:
        raise RuntimeError(f"register_autograd(): the op {name!r} is not defined")
    _operator(op).set_gradient(backward, setup_context)


def register_autocast(op: Any, device_type: str, cast_inputs: Any, /, *, lib: Any = None) -> None:
    """Makes the op cast its floating-point inputs to a dtype under autocast."""

    def cast(x: Any) -> Any:
        is_cast = x.is_floating_point() and x.device.type == device_type
        return x.to(cast_inputs) if is_cast and x.dtype is not refflow.float64 else x

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with refflow.autocast(device_type, enabled=False):
            return _operator(op)(*tree_map_only(refflow.Tensor, cast, args), **kwargs)

    _operator(op).kernels[f"Autocast{DEVICE_KEYS.get(device_type)}"] = kernel


class CustomOpDef:
    """A function that autograd does not look into. Its gradient is the one that is registered."""

    def __init__(self, name: str, function: Kernel, device_types: Any) -> None:
        functools.update_wrapper(self, function)
        self._qualname, self._opoverload = name, _define(name, inspect.signature(function))
        self._opoverload.kernels.clear()
        self.register_kernel(device_types, function)
        self.register_autograd(self._no_gradient)

    def _no_gradient(self, *args: Any) -> NoReturn:
        raise RuntimeError(f"{self._qualname} has no gradient; give it one with register_autograd")

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._opoverload(*args, **kwargs)

    register_autocast = register_autocast
    register_autograd = register_autograd
    register_fake = register_fake
    register_kernel = register_kernel
    register_vmap = staticmethod(inert.unchanged)


def custom_op(
    name: str, fn: Any = None, /, *, mutates_args: Any, device_types: Any = None, **options: Any
) -> Any:
    """Defines `torch.ops.space.op` from the name "space::op". Without `fn` it is a decorator."""
    if fn is None:
        return lambda function: CustomOpDef(name, function, device_types)
    return CustomOpDef(name, fn, device_types)


class DispatchKeySet(frozenset[Any]):
    """A set of dispatch keys. It is made from one key, and grows by `|`."""

    def __new__(cls, *keys: Any) -> DispatchKeySet:
        return super().__new__(cls, keys)


@contextmanager
def _exclude_keys(keys: DispatchKeySet) -> Iterator[None]:
    """Switches autocast and autograd off, if their keys are among those given."""
    excluded = {key.name for key in keys}
    with ExitStack() as stack:
        for device in "cpu", "cuda":
            if f"Autocast{DEVICE_KEYS[device]}" in excluded and refflow.is_autocast_enabled(device):
                stack.enter_context(refflow.autocast(device, enabled=False))
        if any(name.startswith("Autograd") for name in excluded):
            stack.enter_context(refflow.no_grad())
        yield


_KEYS = """
    CPU CUDA XPU MPS Meta PrivateUse1 Python Autograd AutogradCPU AutogradCUDA AutogradXPU
    AutocastCPU AutocastCUDA AutocastXPU AutocastMPS AutocastPrivateUse1 Functionalize
    CompositeImplicitAutograd CompositeExplicitAutograd ADInplaceOrView BackendSelect
"""


def names() -> dict[str, Any]:
    public = Library, CustomOpDef, custom_op, define, impl, infer_schema, _scoped_library
    registering = register_autocast, register_autograd, register_fake, register_kernel
    return {f"library.{each.__name__}": each for each in (*public, *registering)} | {
        "library.impl_abstract": register_fake,
        "_C.DispatchKey": enum.Enum("DispatchKey", _KEYS.split()),
        "_C.DispatchKeySet": DispatchKeySet,
        "_C._AutoDispatchBelowAutograd": refflow.no_grad,
        "_C._ExcludeDispatchKeyGuard": _exclude_keys,
    }
