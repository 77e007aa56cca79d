"""Any module with PyTorch's API, or a part of it, as a target."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import ModuleType
from typing import Any

import numpy as np

from refflow.core.dispatch.op import OPS
from refflow.core.tensor.storage import Array
from refflow.core.trees import tree_map
from refflow.oracle.bounds.rounding import Profile
from refflow.oracle.case import TANGENT, Case, Derivative, Input, Judged, Named, carrier, cotangent
from refflow.oracle.outcome import CannotCheckError, Outcome, Raised, Value
from refflow.oracle.reports import source
from refflow.oracle.targets.target import (
    Invocation,
    Target,
    UnsupportedError,
    dtype_name,
    is_inexact,
    is_tensor,
    leaves,
    member,
    plain_value,
)

SEED = 7  # The seed for random ops.

_MAKERS = ("from_numpy", "tensor", "as_tensor", "asarray")
# The methods that cast to the dtypes that NumPy lacks.
_CASTS = {"bfloat16": "bfloat16", "complex32": "chalf"}


class ModuleTarget(Target):
    """A target that needs only a way to make a tensor from a NumPy array.

    If the module has no such function, the oracle uses `from_numpy` of a module that it imports.
    Casts and views are then made by calling the tensors' own methods.
    """

    def __init__(self, name: str, device: str | None = None) -> None:
        self.module, self.prefix, self._device = _imported(name), name, device
        imported = [each for each in vars(self.module).values() if isinstance(each, ModuleType)]
        makers = [(self.module, maker) for maker in _MAKERS]
        makers += [(owner, "from_numpy") for owner in imported]
        for owner, maker in makers:
            if callable(member(owner, maker)):
                home = name if owner is self.module else owner.__name__
                self._maker, self._maker_path = getattr(owner, maker), f"{home}.{maker}"
                self.imports = tuple(f"import {each}" for each in dict.fromkeys([home, name]))
                if device:
                    self._use(device, owner, home)
                return
        raise CannotCheckError(
            f"{name} has no way to make a tensor: it needs one of {', '.join(_MAKERS)}"
        )

    def _use(self, device: str, owner: ModuleType, home: str) -> None:
        """Moves inputs to the device, and makes it the default for ops that create tensors."""
        try:
            self.contiguous(Input(np.ones(1, np.float32), "float32"))
            if callable(member(owner, "set_default_device")):
                owner.set_default_device(device)
                self.imports += ("", f"{home}.set_default_device({device!r})")
        except Exception as error:
            cause = Raised.of(error)
            raise CannotCheckError(f"cannot start {self.prefix} on {device!r}: {cause}") from None

    def forms(self, op: str) -> list[str]:
        """Returns the forms of an op to check, such as `add` and `Tensor.add`.

        Methods are included if the module has the op as a function. An op that exists only as a
        method is included if the module has a `Tensor`.
        """
        functions = [form for form in OPS[op].forms if self._has_function(form)]
        methods = [form for form in OPS[op].forms if form.startswith("Tensor.")]
        is_its_own = op.startswith("Tensor.") and member(self.module, "Tensor") is not None
        return functions + methods if functions or is_its_own else []

    def _has_function(self, form: str) -> bool:
        try:
            return not form.startswith("Tensor.") and callable(self.find(form))
        except UnsupportedError:
            return False

    def spell(self, case: Case) -> Invocation:
        return Invocation(case.form, case.args, case.kwargs)

    def derivatives(self) -> set[Derivative]:
        try:
            tensor = self._made(Input(np.ones(1, np.float32), "float32"))
        except UnsupportedError:
            return set()
        autograd = member(self.module, "autograd")
        needs = {
            Derivative.GRADIENT: member(tensor, "backward"),
            Derivative.JVP: member(member(autograd, "forward_ad"), "make_dual"),
            Derivative.HVP: member(autograd, "grad"),
        }
        return {kind for kind, function in needs.items() if callable(function)}

    def profile(self) -> Profile:
        """Returns the shortcuts in precision that the target may take, which widen its bounds.

        On a GPU, PyTorch may let cuDNN use TF32 and Winograd convolutions.
        """
        if not (self._device or "").startswith("cuda"):
            return Profile()
        cudnn = member(member(self.module, "backends"), "cudnn")
        is_torch = self.prefix == "torch"
        return Profile(tf32=is_torch and bool(member(cudnn, "allow_tf32")), winograd=is_torch)

    def make(self, input: Input) -> Any:
        tensor = self.contiguous(input)
        if input.view:
            tensor = getattr(tensor, input.view.method)(*input.view.arguments)
        if input.requires_grad:
            tensor.requires_grad_()
        return tensor

    def contiguous(self, input: Input) -> Any:
        tensor = self._maker(input.base.copy())
        if self._device:
            tensor = tensor.to(self._device)
        if input.dtype in _CASTS:
            tensor = getattr(tensor, _CASTS[input.dtype])()
        elif input.dtype.startswith("float8"):
            tensor = tensor.to(self.find(input.dtype))
        if dtype_name(tensor) != input.dtype:
            raise UnsupportedError(f"it becomes {dtype_name(tensor)}")
        return tensor

    def make_source(self, input: Input) -> str:
        text = f"{self._maker_path}({source.array_literal(input.base, input.recipe)})"
        if self._device:
            text += f".to({self._device!r})"
        if input.dtype in _CASTS:
            text += f".{_CASTS[input.dtype]}()"
        elif input.dtype.startswith("float8"):
            text += f".to({self.prefix}.{input.dtype})"
        if input.view and input.view.method == "__getitem__":
            text += source.subscript(*input.view.arguments)
        elif input.view:
            text += f".{input.view.method}({source.arguments(input.view.arguments, {}, repr)})"
        return text + ".requires_grad_()" * input.requires_grad

    def read(self, tensor: Any) -> Array:
        dtype = dtype_name(tensor)
        widen = [] if carrier(dtype) == dtype else ["cfloat" if "complex" in dtype else "float"]
        # A tensor may only be flagged as zero, conjugated or negated. These calls store its values.
        home = ["cpu"] if self._device else []
        for method in ["detach", "clone", "resolve_conj", "resolve_neg", *widen, *home, "numpy"]:
            if hasattr(tensor, method):
                tensor = getattr(tensor, method)()
        return np.array(tensor)

    def details(self, tensor: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a tensor's strides, aliasing, `requires_grad` and whether its version changed.

        A stride is given as None if its dim has size 1 or the tensor is empty.
        """
        steps = zip(tensor.shape, tensor.stride(), strict=True)
        is_input = [name for name, each in inputs.items() if each is tensor]
        aliased = {
            name: (tensor.data_ptr() - each.data_ptr(), tensor.is_conj())
            for name, each in inputs.items()
            if tensor.numel() and 0 <= tensor.data_ptr() - each.data_ptr() < _span(each)
        }
        return {
            "strides": [step if size > 1 and tensor.numel() else None for size, step in steps],
            "the input that it is": is_input,
            "the inputs that it aliases, with its byte offset and conjugate bit": aliased,
            "requires_grad": tensor.requires_grad,
            "whether its version has moved": bool(is_input) and tensor._version > 0,
        }

    def _run(self, case: Case, strict: bool) -> Outcome:
        is_forward = _is_forward(case)
        with self.module.autograd.forward_ad.dual_level() if is_forward else nullcontext():
            return self._observe(case, strict and not is_forward)

    def _observe(self, case: Case, strict: bool) -> Outcome:
        invocation = self.spell(case)
        tensors = {name: self._made(input) for name, input in case.inputs.items()}
        for name, tangent in case.tangents.items() if _is_forward(case) else ():
            make_dual = self.module.autograd.forward_ad.make_dual
            tensors[name] = make_dual(tensors[name].detach(), self._made(tangent))
        made = {input: tensors[name] for name, input in case.inputs.items()}

        def convert(argument: Any) -> Any:
            if isinstance(argument, Named):
                return self.find(argument.name)
            if isinstance(argument, np.ndarray):
                return argument.copy()  # The target may share the array's memory.
            return made[argument] if isinstance(argument, Input) else argument

        def observed(tensor: Any) -> Value:
            if not is_tensor(tensor):
                return plain_value(tensor)
            details = self.details(tensor, tensors) if strict else {}
            return Value(dtype_name(tensor), self.read(tensor), details)

        args, kwargs = tree_map(convert, (invocation.args, dict(invocation.kwargs)))
        if self._seeds(case):
            self.module.manual_seed(SEED)
        results = dict(leaves("result", self._call(invocation.path, args, kwargs)))
        outcome = Outcome(
            {label: observed(each) for label, each in results.items()},
            {label: observed(each) for label, each in tensors.items()},
        )
        if case.has_gradient:
            outcome.gradients = {
                label: Value(dtype_name(each), self.read(each), {})
                for label, each in self._differentiate(case, results, tensors).items()
                if each is not None
            }
        return outcome

    def _differentiate(
        self, case: Case, results: Mapping[str, Any], inputs: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Differentiates the first floating or complex result. Returns the derivatives by label."""
        tracked = {name: x for name, x in inputs.items() if x.requires_grad}
        floats = [y for y in results.values() if is_tensor(y) and is_inexact(dtype_name(y))]
        if case.derivative is Derivative.GRADIENT:
            self._backward(results)
        elif case.derivative is Derivative.JVP:
            unpack_dual = self.module.autograd.forward_ad.unpack_dual
            return {TANGENT: unpack_dual(floats[0]).tangent} if floats else {}
        elif floats and floats[0].requires_grad:
            grad = self._made(cotangent(tuple(floats[0].shape), dtype_name(floats[0])))
            grads = self.module.autograd.grad(
                floats[0], list(tracked.values()), grad, create_graph=True, allow_unused=True
            )
            pairs = zip(grads, map(self._made, case.tangents.values()), strict=True)
            slope: Any = sum((g * v).sum() for g, v in pairs if g is not None)
            if getattr(slope, "requires_grad", False):
                slope.backward()
        return {f"{name}.grad": x.grad for name, x in tracked.items()}

    def _made(self, input: Input) -> Any:
        try:
            return self.make(input)
        except Exception as error:
            raise UnsupportedError(f"cannot make a {input.dtype} input: {error}") from error

    def _seeds(self, case: Case) -> bool:
        """Whether to seed the target: for seeded cases, and for the randomised `*_lowrank` ops."""
        draws = case.judged is Judged.SEEDED or case.op.endswith("_lowrank")
        return draws and hasattr(self.module, "manual_seed")

    def _call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not path.startswith("Tensor."):
            return _call_if_it_fits(path, self.find(path), args, kwargs)
        name = path.removeprefix("Tensor.")
        if not hasattr(type(args[0]), name):
            raise UnsupportedError(f"there is no {path}")
        bound = getattr(args[0], name)
        return bound if _is_attribute(path) else _call_if_it_fits(path, bound, args[1:], kwargs)

    def _backward(self, results: Mapping[str, Any]) -> None:
        """Calls `backward` on the first result that requires a gradient."""
        for result in results.values():
            if getattr(result, "requires_grad", False):
                result.backward(self._made(cotangent(tuple(result.shape), dtype_name(result))))
                return

    def program(
        self, case: Case, differentiated: tuple[str, Input] | None = None
    ) -> source.Listing:
        names = {input: name for name, input in case.inputs.items()}

        def spell(item: Input | Named) -> str:
            return names[item] if isinstance(item, Input) else f"{self.prefix}.{item.name}"

        lines = ["import numpy as np", *self.imports, ""]
        lines += [f"{name} = {self.make_source(input)}" for name, input in case.inputs.items()]
        if self._seeds(case):
            lines.append(f"{self.prefix}.manual_seed({SEED})")
        path, args, kwargs = self.spell(case)
        if path.startswith("Tensor."):
            callee, args = spell(args[0]) + path.removeprefix("Tensor"), args[1:]
        else:
            callee = f"{self.prefix}.{path}"
        given = "" if _is_attribute(path) else f"({source.arguments(args, kwargs, spell)})"
        if _is_forward(case):
            lines += [f"forward_ad = {self.prefix}.autograd.forward_ad"]
            lines += ["forward_ad.enter_dual_level()"]
            for name, tangent in case.tangents.items():
                direction = self.make_source(tangent)
                lines.append(f"{name} = forward_ad.make_dual({name}.detach(), {direction})")
        lines.append(f"result = {self._call_source(case, callee + given)}")
        if differentiated:
            lines += self._differentiation_source(case, *differentiated)
        return source.Listing(lines + ["forward_ad.exit_dual_level()"] * _is_forward(case))

    def _call_source(self, case: Case, call: str) -> str:
        return call

    def _differentiation_source(self, case: Case, label: str, grad: Input) -> list[str]:
        if case.derivative is Derivative.GRADIENT:
            return [f"{label}.backward({self.make_source(grad)})"]
        if case.derivative is Derivative.JVP:
            return [f"{TANGENT} = forward_ad.unpack_dual({label}).tangent"]
        arguments = f"{label}, [{', '.join(case.tangents)}], {self.make_source(grad)}"
        arguments += ", create_graph=True, allow_unused=True"
        return [
            f"grads = {self.prefix}.autograd.grad({arguments})",
            f"tangents = [{', '.join(map(self.make_source, case.tangents.values()))}]",
            "slope = sum((g * v).sum() for g, v in zip(grads, tangents) if g is not None)",
            "slope.backward()",
        ]


def _is_forward(case: Case) -> bool:
    return case.has_gradient and case.derivative is Derivative.JVP


def _is_attribute(path: str) -> bool:
    entry = OPS.get(path) or OPS.get(path.removeprefix("Tensor."))
    return path.startswith("Tensor.") and entry is not None and entry.is_attribute


def _call_if_it_fits(
    path: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Calls a function. If it lacks a parameter, the case is unsupported and not a fault."""
    try:
        return function(*args, **kwargs)
    except TypeError as error:
        if "out" in kwargs and "out" in str(error):
            raise UnsupportedError(f"{path} does not take out= here") from None
        try:
            inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise UnsupportedError(f"{path} has other parameters: {mismatch}") from None
        except ValueError:
            pass  # A compiled function may have no signature.
        raise


def _span(tensor: Any) -> int:
    """Returns the number of bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0


def _imported(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise CannotCheckError(f"unknown target {name!r}: give a module's name, or a .py file")
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            if name == "torch":
                raise CannotCheckError("torch is not installed; run `pip install torch`") from None
            raise CannotCheckError(
                f"unknown target {name!r}: expected torch, inductor, onnxruntime, tensorflow, "
                "paddle, jax, mlx, tinygrad, numpy, fast, cuda, reference, an adapter's .py file, "
                "or a module that is installed, in the current directory or on PYTHONPATH"
            ) from None
        raise CannotCheckError(f"cannot import {name}: {Raised.of(error)}") from None
