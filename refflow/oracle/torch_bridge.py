"""Runs code that is written for PyTorch on refflow's ops, so that it can serve as a reference.

The code runs under one of PyTorch's function modes, and its tensors are empty proxies. The mode
hands every call to refflow's op of the same name, so PyTorch computes nothing. This module uses the
`torch` that the user has imported, and never imports it.

A mode does not see `autograd.Function.apply`, so that method is replaced while a reference runs.
"""

from __future__ import annotations

import copy
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, partial
from typing import Any
from unittest import mock

import refflow
from refflow.autograd import Function
from refflow.core.interop import arrays
from refflow.core.tensor import Tensor, dtypes
from refflow.core.tensor.tensor import from_array
from refflow.nn.utils import rnn
from refflow.nn.utils.weight_norm import with_length
from refflow.oracle import conversion
from refflow.oracle.case import Input

# These functions compute no values, so PyTorch runs them itself.
_PYTORCHS_OWN = {"device", "_set_grad_enabled", "__hash__", "_has_compatible_shallow_copy_type"}
_NAMESPACES = {"_nn": "nn.functional", "_linalg": "linalg", "_fft": "fft", "_special": "special"}
# PyTorch's own modules and distributions call these private functions.
_PRIVATE: dict[str, Callable[..., Any]] = {
    "_is_all_true": lambda x: x.all(),
    "_weight_norm": with_length,
    "_pack_padded_sequence": lambda *args: rnn.pack_padded_sequence(*args)[:2],
    "_pad_packed_sequence": lambda data, batch_sizes, *rest: rnn.pad_packed_sequence(
        rnn.PackedSequence(data, batch_sizes), *rest
    ),
}
_PATCH_LOCK = threading.RLock()  # Only one thread at a time may replace `Function.apply`.


class Bridge:
    """Calls one reference many times, and copies each of its weights on first use."""

    def __init__(self) -> None:
        self._constants: dict[int, tuple[Any, Input]] = {}

    def call(self, function: Any, args: Any, kwargs: Any) -> tuple[Any, dict[str, Tensor]]:
        """Returns the results as refflow's tensors, and the parameters of a module by name."""
        torch, run = sys.modules["torch"], _Run(self._constants)
        parameters = {}
        if isinstance(function, torch.nn.Module):
            # A module may cache tensors in its attributes, so each run gets a copy of it.
            parameters = dict(function.named_parameters())
            members = (each for module in function.modules() for each in vars(module).values())
            tensors = [*parameters.values(), *function.buffers(), *filter(torch.is_tensor, members)]
            function = copy.deepcopy(function, {id(each): each for each in tensors})
        args, kwargs = run.to_torch((args, kwargs))
        with run.active():
            results = function(*args, **kwargs)
        return run.to_refflow(results), run.to_refflow(parameters)


class _Run:
    """Converts between the two frameworks' objects during one run."""

    def __init__(self, constants: dict[int, tuple[Any, Input]]) -> None:
        self._torch, self._constants = sys.modules["torch"], constants
        self._tensors: dict[int, Tensor] = {}

    @contextmanager
    def active(self) -> Iterator[None]:
        """Inside the block, redirects this thread's PyTorch calls to refflow."""
        torch, owner = self._torch, threading.get_ident()
        # `Function.apply` ends by calling the `apply` of this base class.
        base = torch.autograd.function._SingleLevelFunction

        def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != owner:
                return super(base, cls).apply(*args, **kwargs)  # type: ignore[misc]
            with refflow.set_grad_enabled(torch.is_grad_enabled()):
                args = self.to_refflow(args)
                return self.to_torch(_TorchFunction.apply(*args, (self, cls, kwargs)))

        has_compiler = "torch._dynamo" in sys.modules
        with (
            _PATCH_LOCK,
            mock.patch.object(base, "apply", classmethod(apply)),
            torch.set_grad_enabled(refflow.is_grad_enabled()),
            torch.compiler.set_stance("force_eager") if has_compiler else nullcontext(),
            _mode_class(torch)(self),
        ):
            yield

    def dispatch(self, func: Any, args: Any, kwargs: Any) -> Any:
        torch = self._torch
        if getattr(func, "__name__", "") in _PYTORCHS_OWN:
            return func(*args, **kwargs)
        if func is torch.Tensor.register_hook:
            return self.to_refflow(args[0]).register_hook(partial(self._call_hook, args[1]))
        with ExitStack() as stack:
            stack.enter_context(refflow.set_grad_enabled(torch.is_grad_enabled()))
            for device in ("cpu", "cuda"):
                if torch.is_autocast_enabled(device):
                    dtype = self.to_refflow(torch.get_autocast_dtype(device))
                    stack.enter_context(refflow.autocast("cpu", dtype))
            args, kwargs = self.to_refflow((args, kwargs))
            if "device" in kwargs:
                kwargs["device"] = None
            return self.to_torch(_counterpart(torch, func)(*args, **kwargs))

    def _call_hook(self, hook: Callable[[Any], Any], grad: Tensor) -> Any:
        with self.active():
            return self.to_refflow(hook(self.to_torch(grad)))

    def to_refflow(self, value: Any) -> Any:
        torch = self._torch
        if isinstance(value, _proxy_class(torch)):
            return vars(value)["tensor"]
        if isinstance(value, torch.Tensor):
            return self._constant(value)
        if isinstance(value, torch.dtype | torch.memory_format | torch.layout):
            return getattr(refflow, str(value).rpartition(".")[2])
        if isinstance(value, torch.device):
            return refflow.device("cpu")
        return _mapped(self.to_refflow, value)

    def to_torch(self, value: Any) -> Any:
        torch = self._torch
        if isinstance(value, Tensor):
            with torch._C.DisableTorchFunction():
                proxy = torch.Tensor._make_subclass(_proxy_class(torch), torch.empty(0))
            vars(proxy)["tensor"] = value
            return proxy
        if isinstance(value, refflow.Size):
            return torch.Size(value)
        if isinstance(value, refflow.dtype | refflow.memory_format | refflow.layout):
            return getattr(torch, str(value).rpartition(".")[2])
        if isinstance(value, refflow.device):
            return torch.device("cpu")
        return _mapped(self.to_torch, value)

    def _constant(self, real: Any) -> Tensor:
        """Returns this run's copy of a real tensor, such as a weight."""
        if id(real) not in self._tensors:
            with self._torch._C.DisableTorchFunction():
                if id(real) not in self._constants:
                    self._constants[id(real)] = real, conversion.as_input(real)
                requires_grad = real.requires_grad
            _, x = self._constants[id(real)]
            tensor = from_array(arrays.cast(x.base, dtypes.BY_NAME[x.dtype]))
            self._tensors[id(real)] = tensor.requires_grad_(requires_grad)
        return self._tensors[id(real)]


class _TorchFunction(Function):
    """Runs one of PyTorch's custom functions as a node of refflow's autograd.

    The last argument holds the run, the user's class and its keyword arguments.
    """

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        run, function, kwargs = args[-1]
        ctx.run, ctx.function, ctx.attributes = run, function, {}
        inputs, context = run.to_torch(args[:-1]), _TorchContext(ctx)
        with run.active():
            if function.setup_context is sys.modules["torch"].autograd.Function.setup_context:
                return run.to_refflow(function.forward(context, *inputs, **kwargs))
            outputs = function.forward(*inputs, **kwargs)
            function.setup_context(context, inputs, outputs)
            return run.to_refflow(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        run = ctx.run
        with run.active():
            found = run.to_refflow(ctx.function.backward(_TorchContext(ctx), *run.to_torch(grads)))
        return (*found, None) if isinstance(found, tuple) else (found, None)


class _TorchContext:
    """Presents refflow's `ctx` to code that is written for PyTorch."""

    __slots__ = ("__dict__", "_ctx")

    def __init__(self, ctx: Any) -> None:
        self._ctx, self.__dict__ = ctx, ctx.attributes

    @property
    def needs_input_grad(self) -> Any:
        return self._ctx.needs_input_grad[:-1]

    def __getattr__(self, name: str) -> Any:
        run, member = self._ctx.run, getattr(self._ctx, name)
        if callable(member):
            return lambda *args: member(*run.to_refflow(args))
        return run.to_torch(member)


def _mapped(convert: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, dict):
        return {key: convert(each) for key, each in value.items()}
    if isinstance(value, slice):
        return slice(convert(value.start), convert(value.stop), convert(value.step))
    if isinstance(value, list | tuple):
        items = [convert(each) for each in value]
        if hasattr(value, "_make"):
            return value._make(items)
        return items if isinstance(value, list) else tuple(items)
    return value


@cache
def _counterpart(torch: Any, func: Any) -> Callable[..., Any]:
    """Returns refflow's function, method or attribute that has the name of PyTorch's `func`."""
    name = func.__name__
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "__name__", None) or func.__self__.fget.__name__
        if name == "__get__":
            return lambda tensor: getattr(tensor, attribute)
        return lambda tensor, value: setattr(tensor, attribute, value)
    if name in _PRIVATE:
        return _PRIVATE[name]
    if name == "cuda":
        return lambda tensor, *args, **kwargs: tensor
    owner, _, namespace = (getattr(func, "__module__", None) or "").rpartition(".")
    if func.__qualname__.startswith(("Tensor.", "TensorBase.")):
        paths = [f"Tensor.{name}"]
    elif owner == "torch._C" and namespace in _NAMESPACES:
        paths = [f"{_NAMESPACES[namespace]}.{name.removeprefix(namespace[1:] + '_')}"]
    else:
        paths = [f"{owner}.{namespace}.{name}".strip(".").partition(".")[2]]
    known = torch.overrides.resolve_name(func) or f"torch.{paths[0]}"
    for path in (*paths, known.partition(".")[2], name):
        found: Any = refflow
        for part in path.split("."):
            found = getattr(found, part, None)
        if callable(found):
            return found  # type: ignore[no-any-return]
    raise NotImplementedError(f"the reference calls {known}, which refflow does not have")


@cache
def _proxy_class(torch: Any) -> Any:
    def outside_of_the_mode(
        cls: type, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise RuntimeError(
            "this tensor was left behind by a reference that the oracle ran, and has no values"
        )

    return type("Proxy", (torch.Tensor,), {"__torch_function__": classmethod(outside_of_the_mode)})


@cache
def _mode_class(torch: Any) -> Any:
    class Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, run: _Run) -> None:
            super().__init__()
            self._run = run

        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return self._run.dispatch(func, args, kwargs or {})

    return Mode
