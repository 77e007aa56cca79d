"""Any module with PyTorch's API, or a part of it, as a target."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import numpy as np

from refflow.core.op import OPS
from refflow.core.storage import Array
from refflow.oracle import source
from refflow.oracle.case import Case, Input
from refflow.oracle.outcome import CannotCheckError, Raised
from refflow.oracle.targets.target import Invocation, Target, UnsupportedError, dtype_name, member

_MAKERS = ("from_numpy", "tensor", "as_tensor", "asarray")
_CASTS = {"bfloat16": "bfloat16", "complex32": "chalf"}  # to the dtypes that NumPy lacks


class ModuleTarget(Target):
    """All that the module must have is a way to make a tensor of a NumPy array.

    A wrapper that has none borrows that of a framework which it imports. Everything else that a
    case needs, the oracle asks of the tensors.
    """

    def __init__(self, name: str) -> None:
        self.module, self.prefix = _imported(name), name
        imported = [each for each in vars(self.module).values() if isinstance(each, ModuleType)]
        makers = [(self.module, maker) for maker in _MAKERS]
        makers += [(owner, "from_numpy") for owner in imported]
        for owner, maker in makers:
            if callable(member(owner, maker)):
                home = name if owner is self.module else owner.__name__
                self._maker, self._maker_path = getattr(owner, maker), f"{home}.{maker}"
                self.imports = tuple(f"import {each}" for each in dict.fromkeys([home, name]))
                return
        raise CannotCheckError(
            f"{name} has no way to make a tensor: it needs one of {', '.join(_MAKERS)}"
        )

    def forms(self, op: str) -> list[str]:
        """Tensors may be borrowed, so a method counts only beside its function or a `Tensor`."""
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

    def make(self, input: Input) -> Any:
        tensor = self.contiguous(input)
        if input.view:
            tensor = getattr(tensor, input.view.method)(*input.view.arguments)
        if input.requires_grad:
            tensor.requires_grad_()
        return tensor

    def contiguous(self, input: Input) -> Any:
        tensor = self._maker(input.base.copy())
        if input.dtype in _CASTS:
            tensor = getattr(tensor, _CASTS[input.dtype])()
        if dtype_name(tensor) != input.dtype:
            raise UnsupportedError(f"it becomes {dtype_name(tensor)}")
        return tensor

    def make_source(self, input: Input) -> str:
        text = f"{self._maker_path}({source.array_literal(input.base, input.recipe)})"
        if input.dtype in _CASTS:
            text += f".{_CASTS[input.dtype]}()"
        if input.view and input.view.method == "__getitem__":
            text += source.subscript(*input.view.arguments)
        elif input.view:
            text += f".{input.view.method}({source.arguments(input.view.arguments, {}, repr)})"
        return text + ".requires_grad_()" * input.requires_grad

    def read(self, tensor: Any) -> Array:
        widen = {"bfloat16": ["float"], "complex32": ["cfloat"]}.get(dtype_name(tensor), [])
        # A tensor may hold its zeros, or its conjugate, as no more than a flag.
        for method in ["detach", "clone", "resolve_conj", "resolve_neg", *widen, "numpy"]:
            if hasattr(tensor, method):
                tensor = getattr(tensor, method)()
        return np.array(tensor)

    def details(self, tensor: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The stride of a dim with one element, or of an empty tensor, means nothing."""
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


def _span(tensor: Any) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.element_size()) if tensor.numel() else 0


def _imported(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise CannotCheckError(f"unknown target {name!r}: give a module's name, not its path")
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            if name == "torch":
                raise CannotCheckError("torch is not installed; run `pip install torch`") from None
            raise CannotCheckError(
                f"unknown target {name!r}: expected torch, numpy, fast, cuda, reference, or a "
                "module that is installed, in the current directory or on PYTHONPATH"
            ) from None
        raise CannotCheckError(f"cannot import {name}: {Raised.of(error)}") from None
